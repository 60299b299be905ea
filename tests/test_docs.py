import re

import pytest
import torch

from flashover.attacks.trial import Trial
from flashover.goals import Classification
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(("README", "speech", "attacks"))) for n in EXAMPLES],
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings], file
