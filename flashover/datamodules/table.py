"""Your own data, as a table in a CSV file."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from flashover.datamodules.arrays import Arrays, Part
from flashover.datamodules.csv_files import decimal_mark, number, read_table
from flashover.errors import InputError, require

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_LARGEST = float(np.finfo(np.float32).max)


def _key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


class Table(Arrays):
    """A CSV file with a header, a row for each sample, and a column of classes. Features keep their own units.

    Args:
        root: The file.
        label: The column of class indices or names; by default the one called label, target, class or y.
        columns: The features, in the order that the model takes them; by default every other named column.
        decimal: The decimal mark, where the numbers leave a doubt.
        classes: For labels that are names: that of each of the model's outputs in order.
        test_share: The share of the rows that training leaves for the test.
    """

    safe_text: ClassVar[dict[str, Any]] = dict.fromkeys(("label", "columns"), lambda text: True)

    def __init__(
        self,
        root: str,
        label: str | None = None,
        columns: list[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        classes: list[str] | None = None,
        test_share: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, classes=classes, test_share=test_share, **kwargs)
        require(decimal in (None, ".", ","), f"decimal must be '.' or ',', not {decimal!r}.")
        self.label, self.columns, self.decimal = label, columns, decimal

    @property
    def bounds(self) -> tuple[list[float], list[float]]:
        """The lowest and the highest value of each feature in the file, for an attack's `bounds`."""
        return self._contents[0].min(0).tolist(), self._contents[0].max(0).tolist()

    @property
    def whole_columns(self) -> list[int]:
        """The features that hold only whole numbers, for an attack's `whole_columns`."""
        return (self._contents[0] % 1 == 0).all(0).nonzero()[0].tolist()

    def _arrays(self, part: str) -> Part:
        return *self._contents, None, True

    @cached_property
    def _contents(self) -> tuple[NDArray[np.float32], NDArray[Any]]:
        header, rows, delimiter = read_table(path := Path(self.root))
        require(rows, f"{path} has no rows below its header.")
        *features, label = self._places(header)
        for line, cells in rows:
            require(not any(cells[len(header) :]), f"Line {line} of {path} has more cells than the header.")
            cells += [""] * (len(header) - len(cells))
            require(cells[label], f"Line {line} of {path} has no {header[label]}.")
        decimal = self.decimal or decimal_mark((cells[n] for _, cells in rows for n in features), delimiter, path)

        def value(line: int, cell: str, name: str) -> float:
            found = number(cell, decimal)
            if found is None or abs(found) > _LARGEST:
                raise InputError(
                    f"Line {line} of {path} has {repr(cell) if cell else 'nothing'} for {name}, and a feature must be "
                    f"a number with the decimal mark '{decimal}'. Mend it, or list the features as `columns`."
                )
            return found

        inputs = np.array([[value(line, cells[n], header[n]) for n in features] for line, cells in rows], np.float32)
        indices = [number(cells[label], decimal) for _, cells in rows]
        return inputs, np.array([cells[label] for _, cells in rows] if None in indices else indices)

    def _places(self, header: list[str]) -> list[int]:
        """Those of the features and then the label. Their names are kept, so a checkpoint finds them in any order."""
        keys, named = list(map(_key, header)), ", ".join(filter(None, header))
        usual = [name for name in header if _key(name) in _LABEL_NAMES]
        require(self.label or len(usual) == 1, f"Say which column of {self.root} is the `label`: {named}.")
        label = self.label or usual[0]
        columns = self.columns or [n for n in header if _key(n) not in ("", "unnamed: 0", _key(label))]
        require(
            columns and _key(label) not in map(_key, columns), "`columns` must list the features, without the label."
        )
        for name in (*columns, label):
            require(keys.count(_key(name)) == 1, f"{self.root} needs one column called {name}. It has {named}.")
        self.label, self.columns = label, columns
        return [keys.index(_key(name)) for name in (*columns, label)]
