"""Your own data, as arrays in an `.npz` file."""

import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashover.datamodules.in_memory import InMemoryData
from flashover.datamodules.own_data import OwnData
from flashover.datamodules.tensors import Images
from flashover.digests import row_digests
from flashover.errors import InputError, require
from flashover.networks.training_sets import TrainingSet

_UNSPLIT = (("x", "y"), ("images", "labels"))


class Arrays(InMemoryData, OwnData):
    """An `.npz` file with `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`.

    Inputs are uint8 pixels, or floats already in the model's range. Labels are class indices or names; or, for a goal
    that takes them, a row or a map for each sample.

    Args:
        root: The file.
        images: Whether to put the channels first, adding one if there is none; by default as the model takes them.
        classes: For labels that are names: that of each of the model's outputs in order.
        test_share: The share of an unsplit file that training leaves for the test.
    """

    def __init__(
        self,
        root: str,
        images: bool | None = None,
        classes: list[str] | None = None,
        test_share: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(0 <= test_share < 1, f"test_share must be at least 0 and below 1, not {test_share}.")
        self.root, self.images = str(Path(root).expanduser().absolute()), images
        self.classes, self.class_names, self.test_share = classes, list(classes or ()), test_share
        self._to_remember: list[TrainingSet] = []

    @property
    def train_set(self) -> Images:
        chosen = self._split[0]
        self._note_training(self._to_remember)
        return chosen

    @property
    def test_set(self) -> Images:  # type: ignore[override]
        return self.read(train=False)  # never kept, since it depends on the model

    def read(self, train: bool) -> Images:
        x, y, unsplit = self._arrays("train" if train else "test")
        require(
            x.ndim > 1 and len(x) > 0 and len(x) in (y.size, *y.shape[:1]),
            f"{self.root} needs a row of inputs and one label for each sample.",
        )
        require(
            x.dtype == np.uint8 or x.dtype.kind == "f",
            f"The inputs in {self.root} are {x.dtype}; save uint8 or floats.",
        )
        saved = torch.from_numpy(x if x.dtype == np.uint8 else x.astype(np.float32, copy=False))
        inputs = self._laid_out(saved)
        everything = Images(
            inputs, self._class_indices(y.reshape(-1), inputs) if y.size == len(x) else self._label_rows(y)
        )
        if not unsplit:
            return everything
        # A key is a hash of the whole sample, so there is no more of its content to compare.
        if train:
            chosen, self._to_remember = self._for_training(row_digests(saved), lambda _: "")
        else:
            chosen = self._for_test(partial(row_digests, saved), lambda _: "", len(saved))
        return everything if len(chosen) == len(saved) else everything.subset(torch.tensor(chosen))

    def _arrays(self, part: str) -> tuple[NDArray[Any], NDArray[Any], bool]:
        """The inputs and labels of one part, and whether they serve for the other too."""
        require(Path(self.root).is_file(), f"There is no file at {self.root}.")
        try:
            with np.load(self.root) as arrays:
                keys = {key.lower(): key for key in arrays}
                pairs = [pair for pair in ((f"x_{part}", f"y_{part}"), *_UNSPLIT) if set(pair) <= keys.keys()]
                require(pairs, f"{self.root} holds {', '.join(keys)}; expected x and y, or x_{part} and y_{part}.")
                wanted = [keys[key] for key in pairs[0]]
                size = sum(each.file_size for each in arrays.zip.infolist() if each.filename[:-4] in wanted)
                require(
                    size < psutil.virtual_memory().available,
                    f"{self.root} unpacks to {size / 1e9:.1f} GB, more than the free memory.",
                )
                x, y = (np.asarray(arrays[key]) for key in wanted)
                return x, y, pairs[0] in _UNSPLIT and not {"x_train", "x_test"} & keys.keys()
        except InputError:
            raise
        except (MemoryError, OverflowError) as error:
            raise InputError(f"{self.root} is damaged: an array in it claims more values than it holds.") from error
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            advice = " Save text with astype(str), and numbers with astype(float)." * ("Object arrays" in str(error))
            raise InputError(f"{self.root} is not an .npz file of plain arrays: {error}.{advice}") from error

    def _laid_out(self, saved: Tensor) -> Tensor:
        """Series and grey images have the same shape, so the model is asked which it takes."""
        channels_last = saved.ndim == 4 and saved.shape[3] in (1, 3) and saved.shape[1] not in (1, 3)
        if self.images is False or not (channels_last or saved.ndim == 3):
            return saved
        images = saved.permute(0, 3, 1, 2).contiguous() if channels_last else saved[:, None]
        as_saved = None if self.images else self._logits(_example(saved))
        if as_saved is None:
            return images
        as_images = self._logits(_example(images))
        same = as_images is not None and as_images.shape == as_saved.shape and torch.allclose(as_images, as_saved)
        require(
            same or as_images is None or not channels_last,
            f"The model takes the inputs in {self.root} with their channels first or last. "
            "Give --data.images true to put them first, or false to leave them as they are.",
        )
        return images if same else saved

    def _label_rows(self, labels: NDArray[Any]) -> Tensor:
        require(labels.dtype.kind in "biuf", f"The rows of labels in {self.root} are {labels.dtype}; save numbers.")
        return torch.from_numpy(
            labels if labels.dtype == np.uint8 else labels.astype("f4" if labels.dtype.kind == "f" else "i4")
        )

    def _class_indices(self, labels: NDArray[Any], inputs: Tensor) -> Tensor:
        if labels.dtype.kind in "US":
            names = [(name.decode(errors="replace") if isinstance(name, bytes) else name) for name in labels.tolist()]
            return torch.tensor(self._labels([name.strip() for name in names], _example(inputs)))
        whole = labels.dtype.kind in "biuf" and np.isfinite(labels).all() and (labels % 1 == 0).all()
        require(whole, f"{self.root} needs one class index or name for each of its {len(labels)} inputs.")
        return torch.from_numpy(labels.astype(np.int64))


def _example(inputs: Tensor) -> Tensor:
    # Two samples, so that a convolution cannot take the batch for the one channel of a single image.
    pair = inputs[[0, -1]]
    return pair / 255 if pair.dtype == torch.uint8 else pair
