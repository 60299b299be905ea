"""Speech recognisers whose answer for a clip does not depend on the other clips of its batch."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from flashover.errors import InputError, require
from flashover.extras import import_extra
from flashover.networks.alphabet import Alphabet
from flashover.networks.hub_sources import unloaded

log = logging.getLogger(__name__)


class SpeechModel(nn.Module, ABC):
    """Turns a waveform at its `sample_rate` into text."""

    rebuildable = False  # no checkpoint holds one
    network: Any
    sample_rate: int

    @abstractmethod
    def transcribe(self, waveform: Tensor) -> str:
        """By greedy decoding."""

    @abstractmethod
    def spoken(self, text: str) -> str:
        """The form in which texts are compared for an error rate."""

    def refusal(self, waveform: Tensor) -> str | None:
        """Why the model cannot take this clip, if it cannot."""
        return None


class Recogniser(SpeechModel):
    """Wraps a module from waveforms (clips, samples) and their lengths to logits (clips, frames, symbols).

    Args:
        network: The module. It may return a tuple that starts with the logits.
        symbols: The text of each output.
        blank: Which output is CTC's blank.
        sample_rate: The rate that the module expects.
    """

    def __init__(self, network: nn.Module, symbols: Sequence[str], blank: int = 0, sample_rate: int = 16_000) -> None:
        super().__init__()
        self.network, self.symbols, self.blank, self.sample_rate = network, list(symbols), blank, sample_rate
        self.alphabet = Alphabet(symbols, blank)

    def forward(self, waveforms: Sequence[Tensor], frames: Sequence[int] | None = None) -> list[Tensor]:
        """Each clip's logits, (frames, symbols): one clip at a time or, given each one's `frames`, all together."""
        if frames is None:
            return [self._together([waveform])[0].float() for waveform in waveforms]
        return [logits[:count].float() for logits, count in zip(self._together(waveforms), frames, strict=True)]

    def transcribe(self, waveform: Tensor) -> str:
        return self.alphabet.best_path(self([waveform])[0])

    def spoken(self, text: str) -> str:
        return self.alphabet.spoken(text)

    def _together(self, waveforms: Sequence[Tensor]) -> Tensor:
        lengths = torch.tensor([len(waveform) for waveform in waveforms], device=waveforms[0].device)
        output = self.network(pad_sequence(list(waveforms), batch_first=True), lengths)
        logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
        require(
            logits.ndim == 3 and logits.shape[::2] == (len(waveforms), len(self.symbols)),
            f"The recogniser returned shape {tuple(logits.shape)}, not (clips, frames, {len(self.symbols)} symbols).",
        )
        return logits


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The recogniser {name} could not be loaded: {str(error).splitlines()[0]}") from error


def pretrained(kind: str, name: str) -> tuple[Any, Any, Any]:
    """A Hugging Face model of that class, its feature extractor and its tokenizer.

    They are loaded apart, since a processor with a language model would need that decoder's libraries too.
    """
    transformers = import_extra("transformers", "speech")
    with loading(name):
        # On a GPU, transformers would otherwise download kernels whenever the model changes mode.
        model, report = getattr(transformers, kind).from_pretrained(
            name, trust_remote_code=False, use_kernels=False, dtype=torch.float32, output_loading_info=True
        )
        missing = unloaded(report["missing_keys"])
        require(not missing, f"it has no trained weights for {missing}. Name a model that was trained to transcribe.")
        parts = transformers.AutoFeatureExtractor, transformers.AutoTokenizer
        extractor, tokenizer = (part.from_pretrained(name, trust_remote_code=False) for part in parts)
    return model, extractor, tokenizer


def _has_language_model(name: str) -> bool:
    files = import_extra("transformers.utils", "speech")
    return files.cached_file(name, "alphabet.json", _raise_exceptions_for_missing_entries=False) is not None


class HubRecogniser(Recogniser):
    """A Hugging Face CTC model that reads raw waveforms, such as wav2vec2, HuBERT or WavLM.

    Args:
        name: Its name on the hub, or a folder.
    """

    def __init__(self, name: str = "facebook/wav2vec2-base-960h") -> None:
        model, extractor, tokenizer = pretrained("AutoModelForCTC", name)
        require(
            model.main_input_name == "input_values", f"{name} reads spectrograms, which cannot be attacked by name."
        )
        if _has_language_model(name):
            log.warning("%s comes with a language model. Texts are decoded, and attacks judged, without it.", name)
        # Only training reads it, and most checkpoints leave it random, which would make every load another model.
        if getattr(model.base_model, "masked_spec_embed", None) is not None:
            model.base_model.masked_spec_embed.data.zero_()
        # On loading, some versions of transformers keep the saved delimiter only in this map.
        delimiter = tokenizer.special_tokens_map.get("word_delimiter_token")
        delimiter = delimiter or getattr(tokenizer, "word_delimiter_token", None)
        symbols = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        spaced = [" " if symbol == delimiter else symbol for symbol in symbols]
        super().__init__(model, spaced, tokenizer.pad_token_id, extractor.sampling_rate)
        self.name, self.normalises = name, extractor.do_normalize

    def _together(self, waveforms: Sequence[Tensor]) -> Tensor:
        model: Any = self.network
        if self.normalises:
            waveforms = [(x - x.mean()) * torch.rsqrt(x.var(correction=0) + 1e-7) for x in waveforms]
        if len(waveforms) == 1:
            return model(waveforms[0][None]).logits
        # The front end normalises over time, so padding would leak into it; the encoder has a mask.
        base = model.base_model
        features = [base.feature_extractor(waveform[None])[0].T for waveform in waveforms]
        mask = pad_sequence([part.new_ones(len(part), dtype=torch.bool) for part in features], batch_first=True)
        projected = base.feature_projection(pad_sequence(features, batch_first=True))
        hidden = projected[0] if isinstance(projected, tuple) else projected
        return model.lm_head(base.encoder(hidden, attention_mask=mask)[0])
