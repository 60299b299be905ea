"""PGD on the fast path, with `fast=False` and in adv-lib, on a budget so small that every sample takes every step.

The set-up is left out, and each time is the lesser of two.
"""

from functools import partial
from pathlib import Path

import timm
import torch

from benchmarks import harness, peers
from flashover.attacks import PGD, PreparedModel
from flashover.networks import FCNet

_AT_224 = "resnet18", "resnet50", "vit_tiny_patch16_224", "mobilenetv3_large_100", "convnext_atto"
_SMALL = {"mnist_conv_small_nat": 512, "mnist_trades": 64, "cifar10_cnn_a_adv": 256, "cifar10_resnet20": 24}
_STEPS = 20


def main() -> None:
    parser = harness.writing(__doc__)
    parser.add_argument("--zoo", type=Path, help="adds the small models of this folder")
    parser.add_argument("--images", type=int, default=2, help="how many at 224 pixels")
    options = parser.parse_args()
    models = [("FCNet", FCNet, (2048, 1, 28, 28))]
    for name, count in _SMALL.items() if options.zoo else ():
        shape = (1, 28, 28) if name.startswith("mnist") else (3, 32, 32)
        models.append((name, partial(harness.zoo_model, options.zoo, name), (count, *shape)))
    models += [(name, partial(timm.create_model, name), (options.images, 3, 224, 224)) for name in _AT_224]
    table = harness.Table("speed", "steps", "model (n)", "ms a step and image", "over `fast=False`", "over adv-lib")
    for name, build, shape in models:
        model, inputs = build().eval().requires_grad_(False), torch.rand(shape)
        attack, labels = PGD(1e-7, steps=_STEPS), model(inputs).argmax(1)
        fast, plain = PreparedModel(model), PreparedModel(model, fast=False)
        fast.tune_now(inputs)
        for prepared in (fast, plain):
            PGD(attack.eps, steps=1)(prepared, inputs)
        runs = [partial(attack, prepared, inputs) for prepared in (fast, plain)]
        runs.append(partial(peers.pgd(attack.eps, _STEPS)["adv-lib"], model, inputs, labels))
        # Ours also makes the clean pass and the referee's, which the peer is spared.
        seconds = torch.tensor([[harness.timed_here(run)[1] for run in runs] for _ in range(2)]).amin(0)
        each, (_, over_plain, over_peer) = 1000 * seconds[0] / _STEPS / len(inputs), seconds / seconds[0]
        table.add(f"`{name}` ({len(inputs)})", f"{each:.3g}", f"{over_plain:.2f}×", f"{over_peer:.2f}×")


if __name__ == "__main__":
    main()
