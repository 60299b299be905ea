"""A mixture of three linear experts. The router and the experts read separate features, which gives a closed form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flashover.attacks import Audit, PreparedModel
from flashover.models.routers import Router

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

    def slack(self, x):
        """Positive where no perturbation both reaches the last expert and fools it."""
        routed, read = (x - 0.5).chunk(2, 1)
        gate, weight = self.router(routed), self.router.weight
        to_switch = gate[:, 0] - gate[:, 2] - EPS * (weight[0] - weight[2]).abs().sum()
        return to_switch.maximum(self.experts(read)[:, 2] - EPS * self.experts.weight[2].abs().sum())


def problem(chooser, samples):
    model = Mixture(CHOOSERS[chooser])
    model.router.weight.data[1], model.router.bias.data[1] = 0, -9
    return model, 0.1 + 0.8 * torch.rand(samples, 2 * WIDTH), torch.zeros(samples, dtype=torch.long)


@pytest.mark.parametrize("chooser", CHOOSERS)
def test_audit_finds_the_weak_expert(chooser):
    model, inputs, labels = problem(chooser, 100)
    slack, result = model.slack(inputs), Audit(EPS)(model, inputs, labels)
    assert ((slack < -0.02) & (model.router(inputs[:, :WIDTH] - 0.5).argmax(1) == 0)).sum() >= 3
    assert result.success[slack < -0.02].all()
    assert not result.success[slack > 0.02].any()


@pytest.mark.slow
def test_routes_are_searched_on_a_gpu(gpu):
    model, inputs, labels = problem("topk", 100)
    weak = model.slack(inputs) < -0.02
    assert Audit(EPS)(model.cuda(), inputs[weak].cuda(), labels[weak].cuda()).success.all()
    assert gpu.failed_captures == 0


def test_a_first_exit_is_searched_though_later_ones_see_only_some_rows():
    model, inputs, labels = problem("argmax", 100)

    def exiting(x):
        routed, read = (x - 0.5).chunk(2, 1)
        gate, leads = model.router(routed), model.experts(read)
        lead, staying = leads[:, 2].clone(), gate[:, 2] < gate[:, 0]
        lead[staying] = torch.where(gate[staying, 1] > 0, leads[staying, 1], leads[staying, 0])
        return torch.stack([lead, -lead], 1)

    assert Audit(EPS)(exiting, inputs, labels).success[model.slack(inputs) < -0.02].all()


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
