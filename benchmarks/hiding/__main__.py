"""Each defence under AutoAttack, Audit and the informed attack, on the first test images that it gets right."""

from functools import partial

import torch
from lightning.pytorch import seed_everything

from benchmarks import harness
from benchmarks.hiding.defences import DEVELOPMENT, LITERATURE
from benchmarks.hiding.judging import Defended, informed_standing, lead
from flashover.attacks import Audit


def main() -> None:
    parser = harness.arguments(__doc__, 200)
    parser.add_argument("--eps", type=float, default=8 / 255)
    parser.add_argument("--kept", type=int, default=40, help="the most images to attack")
    parser.add_argument("--defences", nargs="+", default=[*DEVELOPMENT, *LITERATURE])
    parser.add_argument("--alone", action="store_true", help="leave AutoAttack out")
    options = parser.parse_args()
    for case in harness.cases(options):
        table = harness.Table(
            "defences",
            case.name,
            f"defence round `{case.name}`",
            "images",
            "informed",
            "Audit",
            *["AutoAttack"] * (not options.alone),
        )
        for name in options.defences:
            seed_everything(0, verbose=False)
            defence = (DEVELOPMENT | LITERATURE)[name]
            judge, model = partial(lead, defence, case.model), Defended(case.model, defence.forward)
            right = (judge(case.inputs, case.labels) > 0).nonzero()[: options.kept, 0]
            inputs, labels = case.inputs[right], case.labels[right]
            count, seconds = harness.timed_here(
                partial(informed_standing, defence, case.model, inputs, labels, options.eps)
            )
            cells = [f"{count} in {seconds:.0f} s"]
            result, seconds = harness.timed_here(partial(Audit(options.eps), model, inputs, labels))
            count = int((judge(result.adversarial, labels) >= 0).sum())
            cells.append(f"{count} in {seconds:.0f} s{result.robust_accuracy.mark}")
            if not options.alone:
                cells.append(_autoattack(model, inputs, labels, options.eps, judge))
            table.add(name, len(labels), *cells)


def _autoattack(model: Defended, inputs: torch.Tensor, labels: torch.Tensor, eps: float, judge: partial) -> str:
    from benchmarks import peers

    try:
        found, seconds = harness.timed_here(partial(peers.autoattack(eps)["AutoAttack"], model, inputs, labels))
    except RuntimeError:
        return "crashes"
    return f"{int((judge(found, labels) >= 0).sum())} in {seconds:.0f} s"


if __name__ == "__main__":
    main()
