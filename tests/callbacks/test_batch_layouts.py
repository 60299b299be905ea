"""A linear model whose second argument shifts its logits is, for each sample, a linear model with another bias."""

from collections import namedtuple

import pytest
import torch
from lightning.pytorch import LightningModule
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from flashover.attacks import FGSM
from flashover.callbacks import AttackCallback
from flashover.errors import InputError
from flashover.evaluation.batches import BatchKeys, with_entry
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.tensors import TensorAttacker
from tests.support import linear_problem, trainer

X, Y, M, N = torch.rand(3, 1, 2, 2), torch.arange(3), torch.rand(3, 2), torch.arange(3) + 5


def plain(x): ...
def two(x, meta): ...
def second(meta, scan, labels=None): ...
def optional(x, meta=None): ...
def keywords(**given): ...


@pytest.mark.parametrize(
    ("batch", "model", "keys", "fixed", "keyword"),
    [
        ({"cls": Y, "box": M, "photo": X, "image_id": N, "path": ["a", "b", "c"]}, plain, {}, {}, None),
        ({"a": N, "b": Y, "c": X, "d": X + 1}, plain, {"inputs": "c", "labels": "b"}, {}, None),
        ({"photo": X, "meta": N, "cls": Y}, two, {}, {"meta": N}, None),
        ({"photo": X, "age": M, "cls": Y}, two, {}, {"meta": M}, None),
        ({"scan": X, "meta": M, "labels": Y}, second, {}, {"meta": M}, "scan"),
        ({"pixel_values": X, "meta": M, "labels": Y}, keywords, {}, {"meta": M}, "pixel_values"),
        ((X, Y, N), plain, {}, {}, None),
        ((X, M, Y), two, {}, {"meta": M}, None),
        ((X, Y, M), two, {}, {"meta": M}, None),
        (((X, N), Y), two, {}, {"meta": N}, None),
        (({"meta": M, "scan": X}, Y), second, {}, {"meta": M}, "scan"),
        ((X, N, Y), two, {"labels": 2}, {"meta": N}, None),
        ((X, Y, M), optional, {"fixed": [2]}, {"meta": M}, None),
        ((X, Y, M), optional, {"fixed": []}, {}, None),
        (namedtuple("Batch", "x y")(X, Y), optional, {}, {}, None),
    ],
)
def test_the_parts_of_a_batch_are_found(batch, model, keys, fixed, keyword):
    found = BatchKeys(**keys).parts(batch, model)
    assert found.inputs is X
    assert found.labels is Y
    assert {name: id(value) for name, value in found.fixed.items()} == {name: id(v) for name, v in fixed.items()}
    assert found.keyword == keyword
    swapped = with_entry(batch, found.input_key, other := X + 1)
    assert type(swapped) is type(batch)
    assert BatchKeys(**keys).parts(swapped, model).inputs is other
    assert BatchKeys(**keys).parts(batch, model).inputs is X


@pytest.mark.parametrize(
    ("batch", "model", "option"),
    [
        ({"left": X, "right": X, "y": Y}, plain, "input_key"),
        ({"photo": X, "breed": Y, "species": N}, plain, "label_key"),
        ({"photo": X, "breed": ["a", "b", "c"]}, plain, "label_key"),
        ((X, N, Y), two, "label_key"),
        ((X, Y), two, "fixed_keys"),
        ((X, Y, M), optional, "fixed_keys"),
    ],
)
def test_an_ambiguous_batch_says_what_to_name(batch, model, option):
    with pytest.raises(InputError, match=option):
        BatchKeys().parts(batch, model)


class Shifted(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network, self.shifts = network, nn.Embedding(3, 2)

    def forward(self, image, site):
        return self.network(image) + self.shifts(site)

    def test_step(self, *_): ...


@pytest.fixture
def problem():
    network, inputs, _ = linear_problem(classes=2, samples=12)
    model, sites = Shifted(network), torch.arange(12) % 3
    logits, weight = model(inputs, sites).detach(), network[1].weight.detach()
    return model, inputs, sites, logits.argmax(1), logits.diff()[:, 0].abs(), weight[0] - weight[1]


def test_a_direct_call_holds_further_inputs_fixed(problem):
    model, inputs, sites, labels, margins, normal = problem
    distances = margins / normal.norm()
    eps = float(distances.sort().values[5:7].mean())
    for fixed in ({"site": sites}, [sites]):
        found = FGSM(eps, "l2")(model, inputs, labels, fixed=fixed)
        assert torch.equal(found.success, distances < eps)
        assert torch.equal(model(found.adversarial, sites).argmax(1) != labels, distances < eps)


def test_the_callback_holds_further_inputs_fixed_and_saves_the_examples(problem):
    model, inputs, sites, labels, margins, normal = problem
    distances = margins / normal.abs().sum()
    eps = float(distances.sort().values[5:7].mean())
    samples = [{"site": s, "scan": x, "finding": y} for x, s, y in zip(inputs, sites, labels, strict=True)]
    callback = AttackCallback(FGSM(eps), save_examples=True)
    trainer(".", callback, logger=False).test(model, DataLoader(samples, 5), verbose=False)
    (found,) = callback.results
    assert [record.broken for record in found.records] == (distances < eps).tolist()
    saved = load_file(found.folder / "examples.safetensors")
    assert torch.equal(model(saved["adversarial"], sites).argmax(1) != labels, distances < eps)


def test_further_inputs_tell_samples_apart_and_their_evaluation_resumes(problem, tmp_path):
    model, inputs, sites, labels, _, _ = problem
    batch = (inputs[[0, 0]], sites[:2]), labels[[0, 0]]
    for waiting in (2, 0):
        evaluator = Evaluator(TensorAttacker(FGSM(0.01), model, inputs.device), [batch], root=tmp_path)
        evaluator.add(batch)
        assert evaluator.waiting == waiting
        assert len({record.input_digest for record in evaluator.conclude().records}) == 2
