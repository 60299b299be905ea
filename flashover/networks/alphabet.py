"""The symbols that a CTC recogniser writes with."""

import unicodedata
from collections.abc import Iterable, Sequence

from torch import Tensor

from flashover.errors import require


class Alphabet:
    """Turns text into a recogniser's tokens and back.

    Args:
        symbols: The text of each output. If none is a space, `|` stands for one.
        blank: Which output is CTC's blank.
    """

    def __init__(self, symbols: Sequence[str], blank: int = 0) -> None:
        require(0 <= blank < len(symbols), f"blank is {blank}, but there are {len(symbols)} symbols.")
        space = " " if " " in symbols else "|"
        self.symbols, self.blank = [" " if symbol == space else symbol for symbol in symbols], blank
        self._tokens = {s: token for token, s in enumerate(self.symbols) if token != blank and len(s) == 1}
        self.space = self._tokens.get(" ")

    def fitted(self, text: str) -> str:
        """`text` in the alphabet's case, with single spaces."""
        plain = " ".join(unicodedata.normalize("NFC", text).replace("’", "'").split())
        return "".join(next((f for f in (c, c.upper(), c.lower()) if set(f) <= self._tokens.keys()), c) for c in plain)

    def spoken(self, transcript: str) -> str:
        """A transcript as the recogniser could write it, so without its punctuation."""
        kept = (c if c in self._tokens or c.isalnum() else " " for c in self.fitted(transcript))
        return " ".join("".join(kept).split())

    def unknown(self, text: str) -> str:
        return "".join(dict.fromkeys(c for c in text if c not in self._tokens))

    def encode(self, text: str) -> list[int]:
        return [self._tokens[c] for c in text if c in self._tokens]

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.symbols[token] for token in tokens).strip()

    def best_path(self, logits: Tensor) -> str:
        """Greedy decoding of logits (frames, symbols)."""
        path = logits.argmax(1).unique_consecutive()
        return self.decode(path[path != self.blank].tolist())
