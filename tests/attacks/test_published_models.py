"""Other people's models on the full data, against published figures and the peers' results."""

import pytest

from benchmarks.harness import zoo_model
from flashover.attacks import Audit, MinimumNorm
from flashover.datamodules import CIFAR10, MNIST

pytestmark = pytest.mark.slow


def first(name, count, root):
    return (MNIST if name.startswith("mnist") else CIFAR10)(root).test_set.__getitems__(range(count))


@pytest.mark.parametrize(
    ("name", "eps", "autoattack"),
    [("cifar10_cnn_a_adv", 2 / 255, 92), ("mnist_cnn_a_adv", 0.3, 149), ("mnist_trades", 0.3, 182)],
)
def test_audit_leaves_no_more_standing_than_autoattack(name, eps, autoattack, zoo, data_root):
    standing = Audit(eps)(zoo_model(zoo, name), *first(name, 200, data_root)).robust_accuracy.count
    assert autoattack - 6 <= standing <= autoattack


@pytest.mark.parametrize("name", ["mnist_conv_small_nat", "mnist_trades", "cifar10_resnet20"])
def test_minimum_norm_fools_every_sample_in_eight_bits(name, zoo, data_root):
    model, (inputs, labels) = zoo_model(zoo, name), first(name, 50, data_root)
    saved = (255 * MinimumNorm(levels=256)(model, inputs, labels).adversarial).round().byte()
    assert (model(saved / 255).argmax(1) != labels).all()
