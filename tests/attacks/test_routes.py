"""A mixture of three linear experts. The router and the experts read separate features, which gives a closed form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flashover.attacks import Audit, MinimumNorm, PreparedModel
from flashover.models.routers import Router
from tests.support import slow_except

WIDTH, EPS = 200, 0.02
CHOOSERS = {
    "argmax": lambda gate: F.one_hot(gate.argmax(1), 3),
    "argmin": lambda gate: F.one_hot((-gate).argmin(1), 3),
    "topk": lambda gate: torch.zeros_like(gate).scatter(1, gate.topk(1).indices, 1),
    "threshold": lambda gate: F.one_hot(torch.where(gate[:, 2] > gate[:, 0], 2, 0), 3),
    "softmax": lambda gate: (1000 * gate).softmax(1),
}


class Mixture(nn.Module):
    """Only the last expert can be fooled, and the router prefers the first."""

    def __init__(self, choose):
        super().__init__()
        self.choose, self.router, self.experts = choose, nn.Linear(WIDTH, 3), nn.Linear(WIDTH, 3)
        self.router.bias.data, self.experts.bias.data = torch.tensor([0.4, 0, 0]), torch.tensor([5, 5, 0.2])

    def forward(self, x):
        routed, read = (x - 0.5).chunk(2, 1)
        lead = (self.choose(self.router(routed)) * self.experts(read)).sum(1)
        return torch.stack([lead, -lead], 1)

    def distances(self, x):
        """In L∞, to where the last expert is both asked and fooled."""
        routed, read = (x - 0.5).chunk(2, 1)
        gate, weight = self.router(routed), self.router.weight
        to_switch = (gate[:, 0] - gate[:, 2]) / (weight[0] - weight[2]).abs().sum()
        return to_switch.maximum(self.experts(read)[:, 2] / self.experts.weight[2].abs().sum()).clamp_min(0).detach()


def problem(chooser, samples):
    model = Mixture(CHOOSERS[chooser])
    model.router.weight.data[1], model.router.bias.data[1] = 0, -9
    return model, 0.1 + 0.8 * torch.rand(samples, 2 * WIDTH), torch.zeros(samples, dtype=torch.long)


@pytest.mark.parametrize("chooser", slow_except(CHOOSERS, "topk"))
def test_audit_finds_the_weak_expert(chooser):
    model, inputs, labels = problem(chooser, 100)
    exact, result = model.distances(inputs), Audit(EPS)(model, inputs, labels)
    assert ((exact < 0.9 * EPS) & (model.router(inputs[:, :WIDTH] - 0.5).argmax(1) == 0)).sum() >= 3
    assert result.success[exact < 0.9 * EPS].all()
    assert not result.success[exact > 1.05 * EPS].any()


@pytest.mark.parametrize(("chooser", "levels"), [("topk", None), ("softmax", None), ("threshold", 4096)])
@pytest.mark.slow
def test_the_smallest_perturbation_goes_by_the_weak_expert(chooser, levels):
    model, inputs, labels = problem(chooser, 30)
    inputs = (inputs * 4095).round() / 4095
    exact, found = model.distances(inputs), MinimumNorm("linf", levels=levels)(model, inputs, labels).distance
    assert (found >= 0.98 * exact).all()
    assert (found <= 1.1 * exact + 1e-3).all()


@pytest.mark.slow
def test_routes_are_searched_on_a_gpu(gpu):
    model, inputs, labels = problem("topk", 100)
    weak = model.distances(inputs) < 0.9 * EPS
    assert Audit(EPS)(model.cuda(), inputs[weak].cuda(), labels[weak].cuda()).success.all()
    assert MinimumNorm("linf")(model, inputs[weak].cuda(), labels[weak].cuda()).distance.max() < EPS
    assert gpu.failed_captures == 0


@pytest.mark.slow
def test_a_first_exit_is_searched_though_later_ones_see_only_some_rows():
    model, inputs, labels = problem("argmax", 100)

    def exiting(x):
        routed, read = (x - 0.5).chunk(2, 1)
        gate, leads = model.router(routed), model.experts(read)
        lead, staying = leads[:, 2].clone(), gate[:, 2] < gate[:, 0]
        lead[staying] = torch.where(gate[staying, 1] > 0, leads[staying, 1], leads[staying, 0])
        return torch.stack([lead, -lead], 1)

    assert Audit(EPS)(exiting, inputs, labels).success[model.distances(inputs) < 0.9 * EPS].all()


def test_a_lead_is_to_the_nearest_route_on_the_other_side_of_the_cut():
    assert Router("topk", 4, 2).leads(torch.tensor([[5.0, 1, 4, 2]])).tolist() == [[3, -3, 2, -2]]


@pytest.mark.parametrize(
    "forward",
    [
        lambda layer, x: (100 * layer(x)).softmax(1),
        lambda layer, x: ((100 * layer(x)).softmax(1) + layer(1 - x).softmax(1)) / 2,
        lambda layer, x: layer(x * x.softmax(1)),
        lambda layer, x: layer(x - x.max(1, keepdim=True).values),
        lambda layer, x: torch.vmap(lambda each: layer(each.softmax(1)))(torch.stack([x, 1 - x])).mean(0),
    ],
    ids=["probabilities", "ensemble", "attention", "pooling", "vmap"],
)
def test_other_choices_cost_no_search(forward):
    layer = nn.Linear(8, 3)
    prepared = PreparedModel(lambda x: forward(layer, x))
    prepared.clean_logits(torch.rand(4, 8))
    assert prepared.subject.diagnosis.routers == ()
