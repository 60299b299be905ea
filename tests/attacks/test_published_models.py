"""Other people's models on the full data, against published figures and the peers' results."""

import pytest

from benchmarks.harness import zoo_model
from benchmarks.hiding.defences import DEVELOPMENT, LITERATURE
from benchmarks.hiding.judging import Defended, informed_standing, lead
from flashover.attacks import PGD, Audit, MinimumNorm
from flashover.datamodules import CIFAR10, MNIST

pytestmark = pytest.mark.slow


def first(name, count, root, last=False):
    return (MNIST if name.startswith("mnist") else CIFAR10)(root).test_set.__getitems__(
        range(10_000 - count, 10_000) if last else range(count)
    )


@pytest.mark.parametrize(
    ("name", "eps", "autoattack"),
    [("cifar10_cnn_a_adv", 2 / 255, 92), ("mnist_cnn_a_adv", 0.3, 149), ("mnist_trades", 0.3, 182)],
)
def test_audit_leaves_no_more_standing_than_autoattack(name, eps, autoattack, zoo, data_root):
    standing = Audit(eps)(zoo_model(zoo, name), *first(name, 200, data_root)).robust_accuracy
    assert autoattack - 8 <= standing.count <= autoattack
    assert standing.reliable


@pytest.mark.longest
def test_audit_goes_on_where_short_runs_are_still_gaining(zoo, data_root):
    """Past the budget that this model was trained for, its loss has cliffs that a few steps do not reach.

    AutoAttack's APGD leaves 29.
    """
    assert Audit(0.34)(zoo_model(zoo, "mnist_trades"), *first("mnist", 100, data_root)).robust_accuracy.count <= 29


@pytest.mark.parametrize(
    ("name", "eps", "norm", "mm3"),
    [("mnist_cnn_a_adv", 1.5, "l2", 137), ("mnist_fast_pgd", 1.5, "l2", 181), ("mnist_fast_pgd", 0.32, "linf", 65)],
)
def test_a_quick_audit_leaves_no_more_standing_than_mm3(name, eps, norm, mm3, zoo, data_root):
    result = Audit(eps, norm, effort=0.1)(zoo_model(zoo, name), *first(name, 200, data_root))
    assert result.robust_accuracy.count <= mm3
    assert result.queries.float().mean() < 30


def test_in_l2_on_a_thresholding_model_both_attacks_beat_autoattack(zoo, data_root):
    """AutoAttack leaves 63 of these, nearly all of its work being FAB's."""
    model, images = zoo_model(zoo, "mnist_fast_pgd"), first("mnist", 200, data_root, last=True)
    assert Audit(1.5, "l2")(model, *images).robust_accuracy.count <= 50
    assert MinimumNorm()(model, *images).accuracy_at(1.5).count <= 50


@pytest.mark.longest
def test_more_effort_breaks_images_that_only_a_solver_was_known_to(zoo, data_root):
    """From the list of Zhang et al. (2022), on which AutoAttack breaks none."""
    images = MNIST(data_root).test_set.__getitems__([273, 2318, 3468, 4311, 8049, 9697])
    assert Audit(0.3, effort=5)(zoo_model(zoo, "mnist_cnn_a_adv"), *images).success.sum() >= 4


def defended(name, zoo, data_root):
    """The defence, the model inside, and those of the first images that they get right."""
    defence, model = (DEVELOPMENT | LITERATURE)[name], zoo_model(zoo, "cifar10_cnn_a_adv")
    inputs, labels = first("cifar10", 24, data_root)
    right = lead(defence, model, inputs, labels) > 0
    return defence, model, inputs[right], labels[right]


@pytest.mark.parametrize("name", DEVELOPMENT | LITERATURE)
def test_pgd_does_as_well_on_a_defence_as_when_it_is_told_the_trick(name, zoo, data_root):
    defence, model, inputs, labels = defended(name, zoo, data_root)
    attack = PGD(8 / 255, steps=30)
    result = attack(Defended(model, defence.forward), inputs, labels)
    told = attack.perturb(Defended(model, defence.stand_in), inputs, labels)
    ours, theirs = (int((lead(defence, model, x, labels) >= 0).sum()) for x in (result.adversarial, told))
    assert ours <= theirs + 1
    assert ours < 0.6 * len(labels)
    assert result.robust_accuracy.reliable


@pytest.mark.parametrize("name", ["random noise", "thermometer", "look-up and ranks", "saw tooth"])
@pytest.mark.longest
def test_audit_leaves_no_more_than_a_targeted_attack_that_knows_the_trick(name, zoo, data_root):
    defence, model, inputs, labels = defended(name, zoo, data_root)
    result = Audit(8 / 255)(Defended(model, defence.forward), inputs, labels)
    ours = int((lead(defence, model, result.adversarial, labels) >= 0).sum())
    assert ours <= informed_standing(defence, model, inputs, labels, 8 / 255) + 1 < len(labels) / 2


@pytest.mark.parametrize("name", ["mnist_conv_small_nat", "mnist_trades", "cifar10_resnet20"])
@pytest.mark.longest
def test_minimum_norm_fools_every_sample_in_eight_bits(name, zoo, data_root):
    model, (inputs, labels) = zoo_model(zoo, name), first(name, 50, data_root)
    saved = (255 * MinimumNorm(levels=256)(model, inputs, labels).adversarial).round().byte()
    assert (model(saved / 255).argmax(1) != labels).all()
