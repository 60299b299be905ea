"""The manual's new norm and new goal, each through an attack, the callback and the report, against a closed form."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from flashover.attacks import Audit, MinimumNorm
from flashover.callbacks import AttackCallback
from flashover.cli import main
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from tests.support import REPOSITORY, linear_problem, trainer


def from_the_manual(name):
    page = (REPOSITORY / "docs" / "extending.md").read_text(encoding="utf-8")
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)\nresult =", page, re.DOTALL) if f"class {name}" in block
    )
    exec(code, scope := {"__name__": __name__})
    return scope[name]


@pytest.mark.parametrize("new", ["L4", pytest.param("Doubted", marks=[pytest.mark.slow, pytest.mark.longest])])
def test_through_an_attack_the_callback_and_the_report(new):
    model, inputs, labels = linear_problem(classes=2, samples=16)
    lead, slope = model(inputs).detach().diff()[:, 0].abs(), model[1].weight.detach().diff(dim=0)
    exact = lead / slope.norm(4 / 3) if new == "L4" else (lead + torch.tensor(19.0).log()) / slope.norm(1)
    ranked = exact.sort().values[4:-4]
    eps = float(ranked[(ranked[1:] / ranked[:-1]).argmax() :][:2].mean())
    attack = Audit(eps, **{"norm" if new == "L4" else "goal": from_the_manual(new)()})
    assert torch.equal(attack(model, inputs, labels).success, exact < eps)

    tester = trainer("run", AttackCallback(attack))
    (logged,) = tester.test(Victim(model), DataLoader(TensorDataset(inputs, labels), 5), verbose=False)
    assert 16 * logged["test/audit/robust_accuracy"] == (exact > eps).sum()
    main(["report", "run", "--out=page.html"])
    (case,) = json.loads(Path("page.json").read_text())["models"][0]["worst_cases"]
    assert (case["norm"], case["robust_accuracy"]["count"]) == (attack.space.norm.name, (exact > eps).sum())


def test_a_search_that_has_no_step_for_a_norm_refuses_it():
    with pytest.raises(InputError, match="no step for the norm l4"):
        MinimumNorm(from_the_manual("L4")())
