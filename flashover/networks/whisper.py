"""Whisper, from the waveform on."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.errors import require
from flashover.extras import import_extra
from flashover.networks.recognisers import HubRecogniser, SpeechModel, loading, pretrained


class WhisperRecogniser(SpeechModel):
    """A Hugging Face Whisper model, behind a differentiable form of its processor.

    Args:
        name: Its name on the hub, or a folder.
        language: The language to transcribe, such as `en`. By default Whisper detects it.
    """

    def __init__(self, name: str = "openai/whisper-tiny", language: str | None = None) -> None:
        super().__init__()
        self.name, self.language = name, language
        self.network, self.extractor, self.tokenizer = pretrained("WhisperForConditionalGeneration", name)
        self.tokenizer.clean_up_tokenization_spaces = False  # it does not apply, and warns on decoding
        settings = self.network.generation_config
        require(
            getattr(settings, "no_timestamps_token_id", None) and not getattr(settings, "return_timestamps", False),
            f"{name} must write no timestamps. In its generation_config.json, give no_timestamps_token_id and "
            "switch return_timestamps off.",
        )
        self.sample_rate = self.extractor.sampling_rate
        self.filters: Tensor
        self.register_buffer("filters", torch.tensor(self.extractor.mel_filters).T.float(), persistent=False)
        normalisers = import_extra("transformers.models.whisper.english_normalizer", "speech")
        self._normaliser = normalisers.EnglishTextNormalizer(self.tokenizer.english_spelling_normalizer or {})
        if language is not None:
            codes = import_extra("transformers.models.whisper.tokenization_whisper", "speech").TO_LANGUAGE_CODE
            known = getattr(settings, "lang_to_id", None) or {}
            token = f"<|{codes.get(language.lower(), language.lower())}|>"
            require(token in known, f"{name} cannot be set to the language {language!r}.")

    def refusal(self, waveform: Tensor) -> str | None:
        too_long = len(waveform) > self.extractor.n_samples  # the processor would cut it short
        return f"it is longer than Whisper's window of {self.extractor.chunk_length} s" if too_long else None

    def features(self, waveform: Tensor, samples: int | None = None) -> Tensor:
        """The log-mel spectrogram (1, bands, frames) of a clip, with silence after it up to 30 s or `samples`."""
        size, hop, most = self.extractor.n_fft, self.extractor.hop_length, self.extractor.n_samples
        require(not (problem := self.refusal(waveform)), str(problem))
        padded, window = F.pad(waveform, (0, (samples or most) - len(waveform))), torch.hann_window(size).to(waveform)
        spectrum = torch.view_as_real(torch.stft(padded, size, hop, window=window, return_complex=True))
        level = (self.filters @ spectrum[:, :-1].square().sum(2)).clamp_min(1e-10).log10()
        return (torch.maximum(level, level.max() - 8)[None] + 4) / 4

    def forward(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """The logits of each clip's first token, (1, tokens)."""
        start = torch.tensor([[self.network.generation_config.decoder_start_token_id]], device=self.filters.device)
        return [self.network(self.features(x), decoder_input_ids=start, use_cache=False).logits[0] for x in waveforms]

    def generate(self, waveform: Tensor, **options: Any) -> Any:
        """The stock `generate` on the stock processor's features."""
        require(not (problem := self.refusal(waveform)), str(problem))
        audio = waveform.detach().cpu().numpy()
        given = self.extractor(audio, sampling_rate=self.sample_rate, return_tensors="pt", return_attention_mask=True)
        spoken = {} if self.language is None else {"language": self.language}
        verbosity = import_extra("transformers", "speech").logging
        before = verbosity.get_verbosity()
        verbosity.set_verbosity_error()  # it would repeat its advice on every call
        try:
            return self.network.generate(**given.to(waveform.device), **spoken, **options)
        finally:
            verbosity.set_verbosity(before)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def transcribe(self, waveform: Tensor) -> str:
        return self.text(self.generate(waveform)[0].tolist())

    def spoken(self, text: str) -> str:
        """Through Whisper's own normaliser, so that case, punctuation and the spelling of numbers are no errors."""
        return " ".join(self._normaliser(text.replace("’", "'")).split())


def hub_recogniser(name: str, language: str | None = None) -> SpeechModel:
    """Whisper or a CTC model, whichever `name` is."""
    with loading(name):
        config = import_extra("transformers", "speech").AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type == "whisper":
        return WhisperRecogniser(name, language)
    require(language is None, f"Only Whisper takes a language, and {name} is a {config.model_type} model.")
    return HubRecogniser(name)
