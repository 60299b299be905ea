"""Saving examples as PNG files that still fool the model when they are read back."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from flashover.attacks import Attack, AttackResult, PreparedModel
from flashover.errors import require
from flashover.files import replacing


def is_picture(sample: Tensor) -> bool:
    return (sample.ndim == 3 and len(sample) in (1, 3)) or sample.ndim == 2


def export_pngs(
    attack: Attack,
    model: PreparedModel,
    inputs: Tensor,
    result: AttackResult,
    targets: Tensor | None,
    indices: Tensor,
    mask: Tensor | None,
    folder: Path,
) -> list[dict[str, Any]]:
    """Writes a file for each sample that can be fooled in 8 bits, and returns the extra columns of its record."""
    require(is_picture(inputs[0]), f"Inputs of shape {tuple(inputs.shape[1:])} cannot be saved as PNG.")
    on_grid, (low, high) = replace(attack, levels=256), attack.bounds
    if attack.levels != 256:
        result = on_grid(model, inputs, result.labels, targets, indices=indices, mask=mask)
    names = [f"png/{index}.png" for index in indices.tolist()]
    if targets is not None:
        names = [name.replace(".", f"_to_{target}.") for name, target in zip(names, targets.tolist(), strict=True)]
    read_back = inputs.clone()
    saved = result.success & (result.distance > 0)
    for row in saved.nonzero()[:, 0].tolist():
        pixels = ((result.adversarial[row] - low) * (255 / (high - low))).round().to("cpu", torch.uint8)
        with replacing(folder / names[row]) as draft:
            to_pil_image(pixels).save(draft, "PNG")
        with Image.open(folder / names[row]) as image:
            # On the host, since a GPU divides by a reciprocal and gives other floats than a reader of the file gets.
            shares = (pil_to_tensor(image).to(inputs.dtype) / 255).to(inputs.device)
            read_back[row] = (shares * (high - low) + low).view_as(inputs[row])
    verdict = on_grid.judge(model, inputs, read_back, result.labels, targets, mask=mask)
    return [
        {"png_success": success, "png_distance": distance, "file": name if success and has_file else ""}
        for name, has_file, success, distance in zip(
            names, saved.tolist(), verdict.success.tolist(), verdict.distance.tolist(), strict=True
        )
    ]
