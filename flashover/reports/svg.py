"""A chart as SVG, for the page. Importing Matplotlib would take several times as long as the rest of a report."""

import html
import math
import textwrap

from flashover.reports.curves import Chart, Line

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 58, 500, 12, 282
_LEGEND_TOP, _LEGEND_LINE, _LEGEND_CHARACTERS = 344, 18, 56
# As Matplotlib's, in the same order. Dashes and marks tell the series apart in a grey print.
_COLOURS = "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"
_DASHES = "none", "8 3", "12 3 2 3", "2 3"
_MARKS = (
    "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
    "m-5-5h10v10h-10z",
    "m0-6l6 11h-12z",
    "m0-6l6 6-6 6-6-6z",
    "m0 6l6-11h-12z",
)


def svg(chart: Chart) -> str:
    parts, below = _axes(chart), _LEGEND_TOP
    for number, line in enumerate(chart.lines):
        corners = dict.fromkeys(f"H{_across(chart, eps):.1f}V{_down(left):.0f}" for eps, left in line.steps)
        curve = f"M{_LEFT} {_down(line.steps[0][1]):.0f}{''.join(corners)}" if line.steps else ""
        parts.append(_drawn(number, curve, [(_across(chart, eps), _down(left)) for eps, left in line.points]))
        parts.append(_key(number, line, below - 4))
        for text in textwrap.wrap(line.label, _LEGEND_CHARACTERS) or [""]:
            parts.append(_text(text, _LEFT + 40, below, "start"))
            below += _LEGEND_LINE
    size = f'width="{_WIDTH}" height="{below}" viewBox="0 0 {_WIDTH} {below}"'
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1c2430" style="background:#fff"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(parts)}</svg>'


def _across(chart: Chart, eps: float) -> float:
    return _LEFT + (_RIGHT - _LEFT) * eps / chart.end


def _down(accuracy: float) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * accuracy / 100


def _ticks(end: float) -> list[float]:
    """Up to eight round numbers from zero."""
    power = 10 ** math.floor(math.log10(end / 7))
    step = next(power * digit for digit in (1, 2, 5, 10) if end / (power * digit) < 8)
    return [step * n for n in range(int(end / step) + 1)]


def _axes(chart: Chart) -> list[str]:
    columns = {f"{eps:g}": _across(chart, eps) for eps in _ticks(chart.end)}
    rows = {str(accuracy): _down(accuracy) for accuracy in range(0, 101, 20)}
    grid = [f"M{x:.1f} {_TOP}V{_BOTTOM}" for x in columns.values()] + [f"M{_LEFT} {y}H{_RIGHT}" for y in rows.values()]
    return [
        f'<path d="{"".join(grid)}" stroke="#e3e6eb"/>',
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" stroke="#566173" fill="none"/>',
        *(_text(label, x, _BOTTOM + 19) for label, x in columns.items()),
        *(_text(label, _LEFT - 9, y + 4, "end") for label, y in rows.items()),
        _text(chart.x_label, (_LEFT + _RIGHT) / 2, _BOTTOM + 39),
        f'<g transform="rotate(-90)">{_text(chart.y_label, -(_TOP + _BOTTOM) / 2, 15)}</g>',
    ]


def _drawn(number: int, curve: str, points: list[tuple[float, float]]) -> str:
    colour, dashes, mark = (styles[number % len(styles)] for styles in (_COLOURS, _DASHES, _MARKS))
    marks = "".join(f"M{x:.1f} {y:.1f}{mark}" for x, y in points)
    stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
    return f'<path d="{curve}" {stroke} fill="none"/><path d="{marks}" fill="{colour}"/>'


def _key(number: int, line: Line, y: float) -> str:
    return _drawn(number, f"M{_LEFT} {y}h32" * bool(line.steps), [(_LEFT + 16, y)] * bool(line.points))


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    shown = html.escape("".join(filter(str.isprintable, text)))  # XML has no place for control characters
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{shown}</text>'
