import re

import pytest

from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("speech" in n)) for n in EXAMPLES])
def test_each_example_runs_and_prints_or_checks_something(name, model, digits, capsys):
    exec(EXAMPLES[name], {"__name__": __name__, "model": model, "inputs": digits[0], "labels": digits[1]})
    assert "assert" in EXAMPLES[name] or capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
