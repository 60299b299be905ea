"""A trained generator beside FGSM and PGD-20: the accuracy left, and images a second."""

from functools import partial

from benchmarks import harness
from flashover.attacks import FGSM, PGD, GeneratorAttack, PreparedModel


def main() -> None:
    parser = harness.arguments(__doc__, 1000)
    parser.add_argument("--generator", required=True, help="an AdvExGAN checkpoint, trained against the one model")
    options = parser.parse_args()
    (case,) = harness.cases(options)
    generator = GeneratorAttack(options.generator)
    eps, model = generator.space.eps, PreparedModel(case.model)
    makers = {
        "generator": partial(generator.examples, case.inputs, case.labels),
        "FGSM": partial(FGSM(eps).perturb, model, case.inputs, case.labels, 0),
        "PGD-20": partial(PGD(eps, steps=20).perturb, model, case.inputs, case.labels, 0),
    }
    table = harness.Table("advexgan", case.name, "attack", "accuracy left", "images a second")
    for name, make in makers.items():
        examples, seconds = harness.timed_here(make)
        left = FGSM(eps).judge(model, case.inputs, examples, case.labels).robust_accuracy
        table.add(name, left, round(len(examples) / seconds))


if __name__ == "__main__":
    main()
