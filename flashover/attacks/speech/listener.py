"""All that the search needs of a recogniser, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from flashover.attacks.speech.alignments import Alignment
from flashover.attacks.speech.losses import Frames, Scores
from flashover.attacks.speech.shortcuts import Shortcuts
from flashover.attacks.speech.transcription import Reading, Transcription
from flashover.networks.recognisers import SpeechModel


@dataclass
class Clip:
    clean: Tensor
    goal: Transcription
    tokens: list[int]
    """What the loss is about."""
    rows: int
    """Of the logits that steer."""
    clean_text: str
    clean_correct: bool


class Listener(ABC):
    """A recogniser made ready for attack. `read` is the user's model; `steer` is a quicker form, with a gradient."""

    def __init__(self, model: SpeechModel, together: bool | None) -> None:
        self.model, self.together, self.shortcuts = model, together, Shortcuts()
        self.on_passes: Callable[[int], object] | None = None

    @abstractmethod
    def read(self, waveform: Tensor) -> Reading: ...

    @abstractmethod
    def fitted(self, target: str) -> str:
        """A target as the model would write it."""

    @abstractmethod
    def aim(self, target: str | None, clean: Reading) -> tuple[list[int], int]:
        """A clip's `tokens` and `rows`. Raises InputError if the model cannot write the target there."""

    @abstractmethod
    def steer(self, waveforms: Sequence[Tensor], clips: Sequence[Clip]) -> list[Tensor]: ...

    @abstractmethod
    def frames(self, clip: Clip, logits: Tensor, alignment: Alignment, on: Scores) -> Frames: ...

    @abstractmethod
    def promising(self, clip: Clip, logits: Tensor) -> bool:
        """Whether logits from `steer` make it worth asking the model itself."""

    def batches(self, waveform: Tensor) -> bool:
        """Whether `steer` gains from several clips at once."""
        return False
