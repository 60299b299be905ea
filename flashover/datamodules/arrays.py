"""Your own data, as arrays in an `.npz` file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flashover.datamodules.in_memory import InMemoryData
from flashover.datamodules.tensors import Images
from flashover.errors import InputError, require


class Arrays(InMemoryData):
    """An `.npz` file with `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`.

    Inputs are uint8 pixels, or floats already in the model's range. Images may have their channels first or last.

    Args:
        root: The file.
    """

    def __init__(self, root: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = str(Path(root).expanduser().absolute())

    def read(self, train: bool) -> Images:
        part = "train" if train else "test"
        require(Path(self.root).is_file(), f"There is no file at {self.root}.")
        try:
            with np.load(self.root) as arrays:
                keys = {key.lower(): key for key in arrays}
                pairs = ((f"x_{part}", f"y_{part}"), ("x", "y"), ("images", "labels"))
                pair = next((pair for pair in pairs if set(pair) <= keys.keys()), None)
                x, y = (arrays[keys[key]] for key in pair) if pair else (None, None)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.root} is not an .npz file of plain arrays: {error}") from error
        if x is None or y is None:
            raise InputError(f"{self.root} holds {', '.join(keys)}; expected x and y, or x_{part} and y_{part}.")
        require(
            y.size == len(x) > 0 and y.dtype.kind in "iuf" and (y % 1 == 0).all(),
            f"{self.root} needs one class index for each of its {len(x)} inputs.",
        )
        require(
            x.dtype == np.uint8 or x.dtype.kind == "f",
            f"The inputs in {self.root} are {x.dtype}; save uint8 or floats.",
        )
        inputs = torch.from_numpy(x if x.dtype == np.uint8 else x.astype(np.float32))
        if inputs.ndim == 4 and inputs.shape[3] in (1, 3) and inputs.shape[1] not in (1, 3):
            inputs = inputs.permute(0, 3, 1, 2).contiguous()
        return Images(inputs[:, None] if inputs.ndim == 3 else inputs, torch.from_numpy(y.reshape(-1).astype(np.int64)))
