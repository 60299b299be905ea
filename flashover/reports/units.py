"""Distances as the field writes them: in 255ths for L∞ on colour images, and as plain numbers otherwise."""

import math
from collections.abc import Sequence

from flashover.evaluation.records import AttackRecords
from flashover.metrics.evidence import unmasked


def in_255ths(norm: str, attacks: Sequence[AttackRecords]) -> bool:
    shapes = [attack.settings.get("input_shape") or [] for attack in attacks]
    in_colour = all(len(shape) == 3 and shape[0] == 3 for shape in shapes)
    return unmasked(norm) == "linf" and in_colour and all(attack.evidence.magnitude == 1 for attack in attacks)


def distance_text(distance: float, norm: str, attacks: Sequence[AttackRecords]) -> str:
    if not math.isfinite(distance):
        return "-" if math.isnan(distance) else "∞"
    return f"{255 * distance:.3g}/255" if distance and in_255ths(norm, attacks) else f"{distance:.4g}"
