import importlib
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from flashover import attacks
from flashover.attacks.trial import Trial
from flashover.cli import main
from flashover.goals import Classification
from tests.support import REPOSITORY, exact_distances, linear_problem

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def programs(page):
    """A walk-through's blocks are one program. Elsewhere each stands alone."""
    found = blocks(page, "python")
    return ["\n".join(found)] if found and page.parent.name == "guides" else found


EXAMPLES = {f"{page.name}-{number}": code for page in PAGES for number, code in enumerate(programs(page))}
SLOW = "README", "speech", "attacks", "harden", "ci", "api"


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(SLOW)) for n in EXAMPLES],
)
def test_each_example_checks_itself_or_fools_its_model(name, model, digits, monkeypatch):
    """An example with no assertion must run an attack, and the model itself must confirm what that reports."""
    attack, fooled = Trial.__call__, []

    def confirmed(trial, given, inputs, labels, targets, *more):
        result, network = attack(trial, given, inputs, labels, targets, *more), getattr(given, "model", given)
        if trial.goal == Classification():
            with torch.no_grad():
                output = torch.as_tensor((network.eval() if hasattr(network, "eval") else network)(result.adversarial))
            answers = output.argmax(1) if output.ndim == 2 else output
            assert torch.equal(answers != result.labels if targets is None else answers == targets, result.success)
        fooled.append(bool((result.success & result.clean_correct).any()))
        return result

    if "assert" not in EXAMPLES[name]:
        monkeypatch.setattr(Trial, "__call__", confirmed)
    exec(EXAMPLES[name], {"__name__": __name__, "model": model, "inputs": digits[0], "labels": digits[1]})
    assert "assert" in EXAMPLES[name] or any(fooled)


def follow(guide, **networks):
    """Runs a walk-through's commands as they are written, on small stand-ins for the reader's files."""
    Path("nets.py").write_text("from torch import nn\ndef Net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 4))")
    for name, network in networks.items():
        torch.save(network.state_dict(), f"{name}.pt")
    for program, *arguments in map(shlex.split, "".join(blocks(DOCS / "guides" / guide, "shell")).splitlines()):
        assert program == "flashover"
        main(arguments)


@pytest.mark.slow
def test_the_walk_through_for_a_paper():
    """Every sample is within the budget, since AutoAttack spends seconds on one that is not."""
    baseline, inputs, labels = linear_problem(classes=4, samples=12)
    distances = exact_distances(baseline, inputs, labels, "linf")
    np.savez("test.npz", x=inputs[distances < 7 / 255], y=labels[distances < 7 / 255])
    follow("paper.md", baseline=baseline, defence=linear_problem(classes=4, samples=12, offset=1.0)[0])
    median = f"{np.median(distances[distances < 7 / 255]):.2g}"[:-1]
    for name in ("Baseline", "Ours"):
        assert re.search(rf"{name} & \d+ & 100.0 & 0.0 \(.*\) & {median}", Path("table.tex").read_text())
    assert Path("table_linf.pdf").read_bytes().startswith(b"%PDF")
    assert all(words in Path("comparison.html").read_text(encoding="utf-8") for words in ("McNemar", "AutoAttack (Cro"))


@pytest.mark.slow
def test_the_walk_through_for_ci():
    model, inputs, labels = linear_problem(classes=4, samples=24)
    robust = exact_distances(model, inputs, labels, "linf") > 2 / 255
    few = torch.cat([robust.nonzero()[:2, 0], (~robust).nonzero()[:2, 0]])
    np.savez("test.npz", x=inputs[few], y=labels[few])
    follow("ci.md", release=model)
    (case,) = json.loads(Path("audit/report.json").read_text())["models"][0]["worst_cases"]
    assert case["robust_accuracy"]["value"] == 0.5
    np.savez("test.npz", x=inputs[~robust], y=labels[~robust])
    with pytest.raises(SystemExit, match="1"):  # although the first run's records are still there
        follow("ci.md", release=model)


def test_each_attack_in_the_table_for_other_libraries_can_be_built():
    table = (DOCS / "migrating.md").read_text(encoding="utf-8").split("| You wrote")[0]
    calls = re.findall(r"`(\w+\(.*?\))`", table)
    assert len(calls) > 10
    for call in calls:
        assert isinstance(eval(call, vars(attacks) | {"eps": 0.1, "alpha": 0.03}), attacks.Attack)


@pytest.mark.parametrize(
    "package", ["attacks", "callbacks", "datamodules", "goals", "lightning_modules", "metrics", "networks", "training"]
)
def test_the_reference_has_every_public_name(package):
    reference = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "reference").glob("*.md"))
    names = importlib.import_module(f"flashover.{package}").__all__
    assert [name for name in names if f"::: flashover.{package}.{name}\n" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings], file
