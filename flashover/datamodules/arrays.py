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
from flashover.datamodules.tensors import Images, ImagesToAttack
from flashover.digests import row_digests
from flashover.errors import InputError, require
from flashover.evaluation.batches import MASK_NAME
from flashover.networks.training_sets import TrainingSet
from flashover.threats.features import broadcasts
from flashover.threats.masks import read_mask

Part = tuple[NDArray[Any], NDArray[Any] | None, NDArray[Any] | None, bool]
"""The inputs, labels and masks of the training or the test set, and whether they serve for the other too."""

_UNSPLIT = (("x", "y"), ("images", "labels"))


class Arrays(InMemoryData, OwnData):
    """An `.npz` file with `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`.

    Inputs are uint8 pixels, or floats already in the model's range. Labels are class indices or names; or, for a goal
    that takes them, a row or a map for each sample. Without them, the model's own answers count as right. An array
    `attack_mask` (or `attack_mask_test`) is true where each sample may change.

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
        x, y, masks, unsplit = self._arrays("train" if train else "test")
        require(y is not None or not train, f"{self.root} has no labels, which training and validation need.")
        require(
            x.ndim > 1 and len(x) > 0 and (y is None or len(x) in (y.size, *y.shape[:1])),
            f"{self.root} needs a row of inputs and one label for each sample.",
        )
        require(
            x.dtype == np.uint8 or x.dtype.kind == "f",
            f"The inputs in {self.root} are {x.dtype}; save uint8 or floats.",
        )
        saved = torch.from_numpy(x if x.dtype == np.uint8 else x.astype(np.float32, copy=False))
        inputs, labels = self._laid_out(saved), None
        if y is not None:
            labels = self._class_indices(y.reshape(-1), inputs) if y.size == len(x) else self._label_rows(y)
        if labels is not None and masks is None:
            everything = Images(inputs, labels)
        else:
            everything = ImagesToAttack(inputs, labels, None if masks is None else self._masks(masks, saved, inputs))
        if not unsplit:
            return everything
        # A key is a hash of the whole sample, so there is no more of its content to compare.
        if train:
            chosen, self._to_remember = self._for_training(row_digests(saved), lambda _: "")
        else:
            chosen = self._for_test(partial(row_digests, saved), lambda _: "", len(saved))
        return everything if len(chosen) == len(saved) else everything.subset(torch.tensor(chosen))

    def _arrays(self, part: str) -> Part:
        require(Path(self.root).is_file(), f"There is no file at {self.root}.")
        try:
            with np.load(self.root) as arrays:
                keys = {key.lower(): key for key in arrays}
                usual = (f"x_{part}", f"y_{part}"), *_UNSPLIT
                pairs = [pair for pair in usual if set(pair) <= keys.keys()]
                if all(key.startswith(("x", "images", MASK_NAME)) for key in keys):  # nothing in it could be the labels
                    pairs = [pair for pair in usual if pair[0] in keys]
                require(pairs, f"{self.root} holds {', '.join(keys)}; expected x and y, or x_{part} and y_{part}.")
                mask = MASK_NAME if pairs[0] in _UNSPLIT else f"{MASK_NAME}_{part}"
                misnamed = mask not in keys and part == "test" and any(key.startswith(MASK_NAME) for key in keys)
                require(not misnamed, f"In {self.root}, the masks of {pairs[0][0]} must be called {mask}.")
                wanted = [keys.get(key) for key in (*pairs[0], mask)]
                size = sum(each.file_size for each in arrays.zip.infolist() if each.filename[:-4] in wanted)
                require(
                    size < psutil.virtual_memory().available,
                    f"{self.root} unpacks to {size / 1e9:.1f} GB, more than the free memory.",
                )
                y, masks = (None if key is None else np.asarray(arrays[key]) for key in wanted[1:])
                return (
                    np.asarray(arrays[wanted[0]]),
                    y,
                    masks,
                    pairs[0] in _UNSPLIT and not {"x_train", "x_test"} & keys.keys(),
                )
        except InputError:
            raise
        except (MemoryError, OverflowError) as error:
            raise InputError(f"{self.root} is damaged: an array in it claims more values than it holds.") from error
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            advice = " Save text with astype(str), and numbers with astype(float)." * ("Object arrays" in str(error))
            raise InputError(f"{self.root} is not an .npz file of plain arrays: {error}.{advice}") from error

    def _laid_out(self, saved: Tensor) -> Tensor:
        """Series and grey images have the same shape, so the model is asked which it takes."""
        channels_last = _has_channels_last(saved)
        if self.images is False or not (channels_last or saved.ndim == 3):
            return saved
        images = _channels_first(saved)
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

    def _masks(self, masks: NDArray[Any], saved: Tensor, inputs: Tensor) -> Tensor:
        """Laid out as the inputs are. One saved as a picture has 255 for true, and may lack the channels' axis."""
        free = read_mask(np.where(masks == 255, 1, masks) if masks.dtype == np.uint8 else masks)
        if free.ndim == 3 and saved.ndim == 4:
            free = free.unsqueeze(3 if _has_channels_last(saved) else 1)
        require(
            free.ndim == saved.ndim and len(free) == len(saved) and broadcasts(free.shape, saved.shape),
            f"The masks in {self.root} have shape {masks.shape}, and its inputs {tuple(saved.shape)}.",
        )
        return free if inputs is saved else _channels_first(free)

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


def _has_channels_last(saved: Tensor) -> bool:
    return saved.ndim == 4 and saved.shape[3] in (1, 3) and saved.shape[1] not in (1, 3)


def _channels_first(saved: Tensor) -> Tensor:
    return saved.permute(0, 3, 1, 2).contiguous() if saved.ndim == 4 else saved[:, None]


def _example(inputs: Tensor) -> Tensor:
    # Two samples, so that a convolution cannot take the batch for the one channel of a single image.
    pair = inputs[[0, -1]]
    return pair / 255 if pair.dtype == torch.uint8 else pair
