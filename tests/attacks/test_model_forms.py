"""Models as people have them. Each is a linear model in some form, and must get its closed form with no wrapper."""

import copy

import pytest
import torch
from torch import nn

from flashover.attacks import FGSM, MinimumNorm, PreparedModel
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from tests.support import Around, exact_distances, linear_problem


def assert_exact(given, model, inputs, labels, rtol=0.03):
    result = MinimumNorm()(given, inputs, labels)
    assert torch.allclose(result.distance, exact_distances(model, inputs, labels), rtol=rtol, atol=rtol / 10)
    assert result.robust_accuracy.reliable


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z,
        lambda z: z[:, 0],
        torch.sigmoid,
        lambda z: torch.sigmoid(100 * z).squeeze(),
        lambda z: 1 / (1 + (-z).exp()),
    ],
)
@pytest.mark.parametrize("samples", [1, 8])
def test_one_logit_or_one_sigmoid(head, samples):
    model, inputs, labels = linear_problem(classes=2, samples=samples)
    single = nn.Linear(64, 1)
    single.load_state_dict({name: value.diff(dim=0) for name, value in model[1].state_dict().items()})
    assert_exact(Around(single, nn.Flatten(), head), model, inputs, labels)


class Featured(nn.Module):
    """Its features are as many as its classes or not, and its logits are computed from them."""

    def __init__(self, model, width, pack):
        super().__init__()
        self.model, self.widen, self.narrow, self.pack = model, nn.Linear(4, width), nn.Linear(width, 4), pack
        self.narrow.weight.data = self.widen.weight.detach().pinverse()
        self.narrow.bias.data = -self.narrow.weight.detach() @ self.widen.bias.detach()

    def forward(self, x):
        features = self.widen(self.model(x))
        return self.pack(features, self.narrow(features))


@pytest.mark.parametrize("width", [4, 16])
@pytest.mark.parametrize(
    "pack",
    [
        lambda f, z: (f, z),
        lambda f, z: (z, f),
        lambda f, z: [nn.functional.normalize(f), None, z, z.amax(1)],
        lambda f, z: {"hidden": f, "out": z},
    ],
)
def test_logits_are_found_among_features_in_any_order(pack, width):
    model, inputs, labels = linear_problem(classes=4, samples=6)
    network = Featured(model, width, pack)
    assert_exact(network, model, inputs, labels)
    assert torch.allclose(Victim(network)(inputs), model(inputs), atol=1e-2)


def test_two_heads_are_refused_with_what_to_name():
    model, inputs, labels = linear_problem(classes=4)
    other = nn.Linear(64, 7)
    with pytest.raises(InputError, match=r"could each be its logits.*model\(x\)\[0\]"):
        FGSM(0.1)(lambda x: (model(x), other(x.flatten(1))), inputs, labels)


@pytest.mark.parametrize(
    ("head", "goal"), [(torch.sigmoid, "MultiLabel"), (lambda z: z.view(-1, 1, 2, 2), "Segmentation")]
)
def test_an_output_that_is_no_classifiers_is_refused_with_the_goal_to_choose(head, goal):
    model, inputs, labels = linear_problem(classes=4)
    with pytest.raises(InputError, match=goal):
        FGSM(0.1)(Around(model, after=head), inputs, labels)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 0.03), (torch.float16, 0.1), (torch.bfloat16, 0.6)])
@pytest.mark.parametrize("weights_too", [False, True])
def test_other_floating_types(dtype, rtol, weights_too):
    model, inputs, labels = linear_problem(classes=3, samples=8)
    given = copy.deepcopy(model).to(dtype) if weights_too else Around(model, after=lambda z: z.to(dtype))
    clear = exact_distances(model, inputs, labels) > 0.03
    assert_exact(given, model, inputs[clear], labels[clear], rtol)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "export",
    [
        lambda model, x: torch.jit.freeze(torch.jit.script(model.eval())),
        lambda model, x: torch.jit.trace(model, x),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module(),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_exported_models(export):
    model, inputs, labels = linear_problem(classes=3, samples=8)
    assert_exact(export(model, inputs), model, inputs, labels)


class KeepsItsOwnMode(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.scrambles = model, True

    def train(self, mode=True):
        self.scrambles = mode
        return super().train(mode)

    def forward(self, *, pixels):
        return self.model(pixels.flip(3) if self.scrambles else pixels)


def test_a_models_own_train_method_is_called_and_its_input_may_be_a_keyword():
    model, inputs, labels = linear_problem(classes=3, samples=8)
    assert_exact(given := KeepsItsOwnMode(model), model, inputs, labels)
    assert given.scrambles
    assert given.training


def test_a_model_that_wants_more_arguments_is_refused_by_name():
    with pytest.raises(InputError, match="mask"):
        FGSM(0.1)(lambda x, mask: x, torch.rand(2, 3))


def checked(x):
    assert ((x >= 0) & (x <= 1)).all()
    return x


@pytest.mark.parametrize(
    ("wrap", "suspected"),
    [
        (Victim, False),
        (lambda model: Around(model, checked), False),
        (lambda model: Around(model, lambda x: x / torch.tensor([4.0]).sqrt().log1p()), False),
        (lambda model: Around(model, lambda x: (x > 0.5).float() + x), True),
        (lambda model: Around(model, lambda x: torch.zeros(x.shape).add_(x).sqrt()), True),
        (lambda model: Around(model, lambda x: torch.tensor(x.detach().numpy())), True),
    ],
)
def test_only_what_changes_the_input_is_suspected_of_hiding_it(wrap, suspected):
    """A suspected model gets a thorough audit, at several times the cost."""
    model, inputs, _ = linear_problem()
    (prepared := PreparedModel(wrap(model))).clean_logits(inputs)
    assert prepared.subject.diagnosis.bends == suspected
