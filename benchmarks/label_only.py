"""LabelOnly beside white-box distances and Foolbox's HopSkipJump, which gets three times its queries."""

import contextlib
import statistics
import tempfile
from functools import partial

import foolbox
import torch
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor, nn

from benchmarks import harness
from flashover.attacks import LabelOnly, MinimumNorm
from flashover.cli.trainer import quieten
from flashover.datamodules import CIFAR10, MNIST
from flashover.lightning_modules import Extraction
from flashover.networks import LeNet


class _Spent(Exception):
    pass


def hop_skip_jump(model: nn.Module, clean: Tensor, label: Tensor, start: Tensor, norm: str, queries: int) -> float:
    """The distance of the nearest point that fooled the model within that many queries, for a batch of one."""
    seen: list[float] = []

    def watch(_: object, given: tuple[Tensor], logits: Tensor) -> None:
        sizes = (given[0] - clean).flatten(1).norm(harness.ORDER[norm], dim=1)
        seen.extend(sizes.where(logits.argmax(1) != label, torch.inf).tolist())
        if len(seen) >= queries:
            raise _Spent

    torch.manual_seed(0)
    with model.register_forward_hook(watch), torch.no_grad(), contextlib.suppress(_Spent):
        attack = foolbox.attacks.HopSkipJumpAttack(steps=1000, constraint=norm)
        attack.run(foolbox.PyTorchModel(model, (0, 1), clean.device), clean, label, starting_points=start)
    return min(seen[:queries])


def extracted(case: harness.Case, root: str) -> nn.Module:
    """A LeNet taught by the probabilities for 2,000 training images."""
    seed_everything(0, verbose=False)
    data = (MNIST if case.name.startswith("mnist") else CIFAR10)(root, batch_size=64)
    with tempfile.TemporaryDirectory() as cache:
        optimizer = partial(torch.optim.AdamW, lr=0.005)
        module = Extraction(LeNet(case.inputs.shape[1:]), case.model, optimizer=optimizer, cache=cache)
        Trainer(accelerator="cpu", max_epochs=10, limit_val_batches=0, **harness.QUIET).fit(module, data)
    return module.network.to(case.inputs.device)


def medians(case: harness.Case, norm: str, queries: int, copy: nn.Module | None, alone: bool) -> list[float | str]:
    def ours(attack: LabelOnly) -> list[float]:
        return attack(lambda x: case.model(x).argmax(1), case.inputs).distance.tolist()

    # Foolbox's own start is noise, which fails where a model gives all noise one class.
    samples = [
        (x[None], y[None], case.inputs[case.labels != y][:1]) for x, y in zip(case.inputs, case.labels, strict=True)
    ]
    found = [
        MinimumNorm(norm)(case.model, case.inputs).distance.tolist(),
        ours(LabelOnly(norm, max_queries=queries)),
        None if alone else [hop_skip_jump(case.model, *sample, norm, 3 * queries) for sample in samples],
        None if copy is None else ours(LabelOnly(norm, surrogate=copy, max_queries=queries)),
    ]
    return ["-" if each is None else statistics.median(each) for each in found]


def main() -> None:
    parser = harness.arguments(__doc__, 30)
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--norms", default="l2,linf")
    parser.add_argument("--copy", action="store_true", help="also with an extracted copy as its prior")
    parser.add_argument("--alone", action="store_true", help="leave HopSkipJump out")
    options = parser.parse_args()
    quieten()
    for number, whole in enumerate(harness.cases(options)):
        case = whole.correct_only()
        copy = extracted(case, options.data) if options.copy else None
        if not number:
            table = harness.Table(
                "threats",
                f"labels {options.queries}",
                "model (n)",
                "norm",
                "white-box",
                "LabelOnly",
                "HopSkipJump",
                "with the copy",
            )
        for norm in options.norms.split(","):
            table.add(case.title, norm, *medians(case, norm, options.queries, copy, options.alone))


if __name__ == "__main__":
    main()
