"""A table of text as LaTeX or Markdown, in which whatever a user wrote stays text."""

import html
import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # after a row's end, these would start its options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "–": "--",
    "ε": r"$\varepsilon$",
    "∞": r"$\infty$",
}
# pdfLaTeX stops at any character beyond these, so those are shown by their code points.
_LATEX_PARTS = re.compile(r"\bL([∞210])(?=[ ,)]|$)|(.)")
_LATIN = re.compile(r"[ -~À-ÏÑ-Ýß-ïñ-ýÿĀ-ăĆ-ďĒ-ėĚ-ģĹ-ľŁ-ňŌ-ťŨ-űŴ-ž]")


def latex_text(text: str) -> str:
    def spelled(part: re.Match[str]) -> str:
        if part[1]:
            return r"$\ell_\infty$" if part[1] == "∞" else rf"$\ell_{part[1]}$"
        return _LATEX.get(part[2]) or (part[2] if _LATIN.match(part[2]) else f"U+{ord(part[2]):04X}")

    return _LATEX_PARTS.sub(spelled, " ".join(text.split()))


def latex(rows: Rows, text_columns: int) -> str:
    """A `tabular` that needs the booktabs package. A header breaks at each newline, and figures go to the right."""
    sides = "l" * text_columns + "r" * (len(rows[0]) - text_columns)
    headings = [r"\\".join(map(latex_text, heading.split("\n"))) for heading in rows[0]]
    header = [rf"\shortstack[{side}]{{{h}}}" if r"\\" in h else h for side, h in zip(sides, headings, strict=True)]
    top, *body = (" & ".join(cells) + r" \\" for cells in [header, *(map(latex_text, row) for row in rows[1:])])
    start = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{sides}}}", r"\toprule"]
    return "\n".join([*start, top, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def markdown_text(text: str) -> str:
    """As entities, which every dialect reads alike."""
    escaped = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[|\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])", lambda mark: f"&#{ord(mark[0])};", escaped)


def markdown(rows: Rows, text_columns: int | None = None) -> str:
    rule = ["---" if text_columns is None or n < text_columns else "---:" for n in range(len(rows[0]))]
    header, *body = (list(map(markdown_text, row)) for row in rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *body))
