"""MinimumNorm in L0 beside adv-lib's σ-zero at 1,000 steps, and Patch beside ART's AdversarialPatchPyTorch."""

import torch
from adv_lib.attacks import sigma_zero
from torch import Tensor, nn

from benchmarks import harness
from flashover.attacks import MinimumNorm, Patch


def art_patch(model: nn.Module, inputs: Tensor, labels: Tensor, size: int, steps: int) -> Tensor:
    """Whether each image falls to a patch made for it alone, upright and unscaled, at the centre."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    shape, corner = tuple(inputs.shape[1:]), (inputs.shape[-1] - size) // 2
    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1), device_type="cpu")
    settings = {"rotation_max": 0, "patch_type": "square", "targeted": False, "verbose": False, "batch_size": 1}
    settings |= {"patch_shape": (shape[0], size, size), "patch_location": (corner, corner), "learning_rate": 0.1}
    fooled = []
    for clean, label in zip(inputs.split(1), labels.split(1), strict=True):
        attack = AdversarialPatchPyTorch(classifier, max_iter=steps, **settings)
        attack.generate(clean.numpy(), label.numpy())
        patched = torch.from_numpy(attack.apply_patch(clean.numpy(), scale=size / shape[-1])).float()
        fooled.append(model(patched).argmax(1) != label)
    return torch.cat(fooled)


def main() -> None:
    parser = harness.arguments(__doc__, 50)
    parser.add_argument("--patch", type=int, help="compare patches of this size instead")
    parser.add_argument("--steps", type=int, default=500, help="ART's")
    options = parser.parse_args()
    for number, whole in enumerate(harness.cases(options)):
        case = whole.correct_only()
        given, figure = (case.model, case.inputs, case.labels), "standing" if options.patch else "mean values changed"
        if not number:
            table = harness.Table(
                "threats",
                "patch" if options.patch else "l0",
                "model (n)",
                figure,
                "seconds",
                "ART" if options.patch else "σ-zero",
                "seconds",
                "speed-up",
            )
        if options.patch:
            run = harness.run_ours(Patch(options.patch), case)
            fooled, seconds = harness.timed_here(lambda given=given: art_patch(*given, options.patch, options.steps))
            ours, theirs = int(run.distances.isinf().sum()), int((~fooled).sum())
        else:
            run = harness.run_ours(MinimumNorm("l0-values"), case)
            found, seconds = harness.timed_here(lambda given=given: sigma_zero(*given, num_steps=1000))
            # Its failures count at our distance, which flatters it.
            counts = (
                (found != case.inputs)
                .flatten(1)
                .sum(1)
                .where(case.model(found).argmax(1) != case.labels, run.distances)
            )
            ours, theirs = float(run.distances.mean()), float(counts.mean())
        table.add(case.title, ours, run.seconds, theirs, seconds, f"{seconds / run.seconds:.1f}×")


if __name__ == "__main__":
    main()
