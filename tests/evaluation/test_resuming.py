"""An evaluation that was cut short goes on from its own work, and from no other's."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from flashover.attacks import FGSM
from flashover.callbacks import AttackCallback
from flashover.callbacks import attack as callback_module
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.ranks import Ranks
from flashover.evaluation.tensors import TensorAttacker
from tests.callbacks.test_attack_callback import Theirs, loader, midway, run
from tests.support import Around, exact_distances, linear_problem

CPU = torch.device("cpu")


@pytest.fixture
def problem():
    model, inputs, labels = linear_problem(classes=2, samples=48)
    return model, inputs, labels, midway(exact_distances(model, inputs, labels, "linf"), 10)


@pytest.fixture
def evaluate(problem, monkeypatch):
    """Runs a test in groups of 10, perhaps only two of them, and gives the records and how many it attacked."""
    attack, attacked, most = TensorAttacker.attack, [], [None]

    def counted(self, samples, exports):
        if len(attacked) == most[0]:
            raise ZeroDivisionError
        attacked.extend(samples)
        return attack(self, samples, exports)

    monkeypatch.setattr(TensorAttacker, "attack", counted)
    monkeypatch.setattr(TensorAttacker, "group_size", lambda *_: 10)
    monkeypatch.setattr(callback_module, "show", lambda *_: None)

    def go(cut=False, model=None, inputs=problem[1], eps=problem[3], batch_size=7, root=".", **options):
        attacked.clear()
        most[0], callback = 20 if cut else None, AttackCallback(FGSM(eps), allow_chance_accuracy=True, **options)
        try:
            module = Theirs(model or Around(problem[0]))
            run(module, loader(inputs, problem[2], batch_size), callback, root=root, logger=False)
        except ZeroDivisionError:
            return None, len(attacked)
        return callback.results[0], len(attacked)

    return go


def other_weights(model):
    model[1].bias.data[0] += 1e-6
    return Around(model)


def only_near_the_data(x):
    """A defence that no noise far from the data shows."""
    return torch.where(((x - 0.5).abs().flatten(1).amax(1) - 0.09).abs().view(-1, 1, 1, 1) < 0.02, x.flip(3), x)


CHANGES = {
    "nothing": (lambda model, inputs: {}, 20),
    "batch size": (lambda model, inputs: {"batch_size": 48}, 20),
    "one sample": (lambda model, inputs: {"inputs": torch.cat([0.9 * inputs[:1], inputs[1:]])}, 19),
    "eps": (lambda model, inputs: {"eps": 0.001}, 0),
    "weights": (lambda model, inputs: {"model": other_weights(model)}, 0),
    "forward": (lambda model, inputs: {"model": Around(model, lambda x: (255 * x).round() / 255)}, 0),
    "forward on data": (lambda model, inputs: {"model": Around(model, only_near_the_data)}, 0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_only_its_own_records_are_used_again(change, evaluate, problem):
    evaluate(cut=True)
    options = CHANGES[change][0](*problem[:2])
    (resumed, attacked), (unbroken, _) = evaluate(**options), evaluate(**options, root="elsewhere")
    assert attacked == 48 - CHANGES[change][1]
    assert [(r.index, r.success) for r in resumed.records] == [(r.index, r.success) for r in unbroken.records]
    assert Path("unfinished").exists() == (CHANGES[change][1] < 20)
    assert not Path("elsewhere/unfinished").exists()


@pytest.mark.parametrize("other", [{"max_samples": 5}, {"max_samples": 40}, {"inputs": torch.full((48, 1, 8, 8), 0.5)}])
def test_another_run_that_ends_deletes_none_of_its_work(other, evaluate):
    evaluate(cut=True)
    evaluate(**other)
    assert evaluate()[1] == 28


def test_exported_files_are_kept_and_made_again_if_lost(evaluate):
    evaluate(cut=True, export_png=True)
    next(Path("unfinished").rglob("*.png")).unlink()
    found, attacked = evaluate(export_png=True)
    files = {record.extra["file"] for record in found.records} - {""}
    assert attacked == 29
    assert files == {f"png/{path.name}" for path in found.folder.rglob("*.png")} != set()


def test_an_edited_attack_starts_again(problem, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    model, inputs, labels, eps = problem
    for sign, broken in (("-", False), ("+ 1 *", True)):
        Path("mine.py").write_text(
            "from flashover.attacks import FGSM\n"
            "class Mine(FGSM):\n"
            "    def search(self, search):\n"
            f"        return super().search(search) if 0 {sign} 1 > 0 else None\n"
        )
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        attacker = TensorAttacker(importlib.import_module("mine").Mine(eps), model, CPU)
        evaluator = Evaluator(attacker, [], root=Path())
        evaluator.add((inputs, labels))
        assert any(record.broken for record in evaluator.conclude().records) == broken


def test_a_damaged_journal_only_costs_its_work(evaluate):
    evaluate(cut=True)
    next(Path("unfinished").rglob("probes.pt")).write_bytes(b"PK")
    assert evaluate()[1] == 48


def test_the_work_of_two_ranks_is_taken_up_by_one(evaluate, problem, monkeypatch):
    model, inputs, labels, eps = problem
    monkeypatch.setattr(Ranks, "__post_init__", lambda _: None)  # these two never speak to each other
    for rank in (0, 1):
        attacker, batches = TensorAttacker(FGSM(eps), Theirs(Around(model)), CPU), loader(inputs, labels, 30)
        Evaluator(attacker, batches, "fgsm", ranks=Ranks(rank, 2), root=Path()).add(next(iter(batches)))
    found, attacked = evaluate()
    assert attacked == 28
    assert sum(not record.broken for record in found.records) == 10
    assert not Path("unfinished").exists()
