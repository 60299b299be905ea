"""A speech recogniser to be tested and attacked."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torchmetrics.functional.text import char_error_rate, word_error_rate

from flashover import lightning_adapter as adapter
from flashover.callbacks import AttackCallback
from flashover.errors import require
from flashover.evaluation.sample_ids import SampleIds
from flashover.networks.recognisers import Recogniser
from flashover.networks.weights import load_weights_file
from flashover.networks.whisper import hub_recogniser


class SpeechVictim(LightningModule):
    """Reports the word and character error rates of a recogniser, on the clips that have transcripts.

    Args:
        name: A Hugging Face CTC or Whisper model.
        network: Your own module, from waveforms (clips, samples) and lengths to logits (clips, frames, symbols).
        weights: A state dict or safetensors file to load into it.
        symbols: The text of each of its outputs. A space may be written `|`.
        blank: Which of its outputs is CTC's blank.
        sample_rate: The rate that it expects.
        language: The language that Whisper should transcribe, such as `en`. By default it detects one.
    """

    def __init__(
        self,
        name: str = "facebook/wav2vec2-base-960h",
        network: nn.Module | None = None,
        weights: str | None = None,
        symbols: str | list[str] | None = None,
        blank: int = 0,
        sample_rate: int = 16_000,
        language: str | None = None,
    ) -> None:
        super().__init__()
        require((network is None) == (symbols is None), "Give both network and symbols, or neither.")
        require(network is None or language is None, "Only Whisper takes a language.")
        self.network = (
            hub_recogniser(name, language)
            if network is None
            else Recogniser(network, list(symbols or ()), blank, sample_rate)
        )
        if weights is not None:
            load_weights_file(self.network.network, weights, normalisation_given=True)
        self.sample_rate = self.network.sample_rate

    def setup(self, stage: str) -> None:
        adapter.set_up(self.trainer)

    def on_test_epoch_start(self) -> None:
        self._ranks = adapter.ranks(self.trainer)
        self._ids = [SampleIds(loader, self._ranks) for loader in adapter.evaluation_loaders(self.trainer)]
        self._pairs: list[tuple[str, str]] = []
        self._problems: list[str] = []

    def test_step(self, batch: list[dict[str, Any]], batch_idx: int, dataloader_idx: int = 0) -> None:
        model, counts = self.network, self._ids[dataloader_idx].next(len(batch)).counts
        for clip in (clip for clip, counted in zip(batch, counts, strict=True) if counted):
            if problem := clip["problem"] or model.refusal(clip["waveform"]):
                self._problems.append(f"{clip['name']}: {problem}")
            elif truth := model.spoken(clip["transcript"] or ""):
                self._pairs.append((model.spoken(model.transcribe(clip["waveform"])), truth))

    def on_test_epoch_end(self) -> None:
        pairs, problems = self._ranks.gather(self._pairs), self._ranks.gather(self._problems)
        figures = {"transcribed_clips": float(len(pairs)), "unreadable_clips": float(len(problems))}
        if pairs:
            heard, truths = map(list, zip(*pairs, strict=True))
            figures |= {"wer": float(word_error_rate(heard, truths)), "cer": float(char_error_rate(heard, truths))}
        if problems and not any(isinstance(callback, AttackCallback) for callback in adapter.callbacks(self.trainer)):
            rank_zero_warn(f"Left out: {'; '.join(problems)}")
        stage = adapter.stage_name(self.trainer)
        adapter.log_shared(self, {f"{stage}/{name}": value for name, value in figures.items()})

    on_validation_epoch_start = on_test_epoch_start
    validation_step = test_step
    on_validation_epoch_end = on_test_epoch_end
