"""Whisper made ready for attack. Given the tokens before it, each token is scored like a frame of a CTC model."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.attacks.speech.alignments import Alignment
from flashover.attacks.speech.listener import Clip, Listener
from flashover.attacks.speech.losses import Frames, Scores
from flashover.attacks.speech.transcription import Reading
from flashover.errors import require
from flashover.models.tuning import frozen_twin
from flashover.networks.whisper import WhisperRecogniser

# Encoder frames past the end of a clip that its samples still reach, through the window and the convolutions.
_REACH = 3


class _Tokens(Frames):
    def ctc(self, tokens: list[int]) -> Tensor:
        """A text has one alignment here, so its likelihood is the cross-entropy."""
        return F.cross_entropy(self.logits, self.path[:, 0], reduction="sum")


class _Script:
    """A prompt and a text, and which of their tokens `generate` chooses, among which."""

    def __init__(self, model: Any, tokens: list[int]) -> None:
        self.model, self.settings, self.tokens = model, model.network.generation_config, tokens
        self.first = tokens.index(self.settings.no_timestamps_token_id) + 1
        self.languages = list((getattr(self.settings, "lang_to_id", None) or {}).values())
        self.detects = model.language is None and tokens[1] in self.languages
        self.chosen = [1] * self.detects + list(range(self.first, len(tokens)))

    def logits(self, encoded: Tensor) -> Tensor:
        network, given = self.model.network, torch.tensor([self.tokens[:-1]], device=encoded.device)
        hidden = network.get_decoder()(given, encoder_hidden_states=encoded, use_cache=False)[0][0]
        logits = network.proj_out(hidden[[place - 1 for place in self.chosen]])
        barred = torch.zeros(logits.shape, dtype=torch.bool)
        barred[:, self.settings.suppress_tokens or []] = True
        barred[int(self.detects), self.settings.begin_suppress_tokens or []] = True
        if self.detects:
            barred[0] = True
            barred[0, self.languages] = False
        return torch.where(barred.to(logits.device), logits.detach().amin(1, keepdim=True), logits)

    def spell(self, logits: Tensor) -> str:
        best = [*logits.argmax(1).tolist(), self.settings.eos_token_id]
        return self.model.text(best[: best.index(self.settings.eos_token_id)])


class _WhisperReading(Reading):
    def __init__(self, model: Any, waveform: Tensor) -> None:
        self.model, self.waveform, network = model, waveform, model.network
        self.written = model.generate(waveform)[0].tolist()
        self.greedy, settings = model.text(self.written), network.generation_config
        begun = model.generate(waveform, max_new_tokens=1, return_dict_in_generate=True).sequences[0].tolist()
        self.prompt = begun[: begun.index(settings.no_timestamps_token_id) + 1]
        tokens = [*self.prompt, *self.written, settings.eos_token_id]
        self.script = _Script(model, tokens[: network.config.max_target_positions])
        with torch.no_grad():
            self.logits = self.script.logits(network.get_encoder().forward.encoded[0])

    def spell(self, logits: Tensor) -> str:
        return self.script.spell(logits)

    def beam(self, width: int) -> str:
        return self.model.text(self.model.generate(self.waveform, num_beams=width)[0].tolist())

    def log_probability(self) -> float:
        return float(self.logits.log_softmax(1).amax(1).sum())


class _EncodedOnce:
    """`generate` encodes a clip to detect its language, and again to transcribe it."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward, self.features = forward, torch.empty(0)

    def __call__(self, input_features: Tensor, **options: Any) -> Any:
        if not torch.equal(input_features, self.features.to(input_features.device)):
            self.features, self.encoded = input_features, self.forward(input_features, **options)
        return type(self.encoded)(**self.encoded)  # beam search widens it in place


class PreparedWhisper(Listener):
    """Whisper pads every clip to 30 s, and attends to the padding. Its keys and values change slowly, so `steer` keeps
    them from the last exact pass, and encodes only the clip's own frames."""

    model: WhisperRecogniser

    def __init__(self, recogniser: WhisperRecogniser) -> None:
        super().__init__(recogniser, together=False)
        self._own_frames = 0
        self._padding: dict[str, Tensor] = {}

    @cached_property
    def _judge(self) -> Any:
        twin: Any = frozen_twin(self.model)
        encoder = twin.network.get_encoder()
        encoder.forward = _EncodedOnce(encoder.forward)
        return twin

    @cached_property
    def _short(self) -> Any:
        twin = frozen_twin(self.model)
        for name, module in twin.named_modules():
            if name.endswith(("k_proj", "v_proj")) and (".encoder." in name or ".encoder_attn." in name):
                module.register_forward_hook(partial(self._with_padding, name))
        return twin

    def read(self, waveform: Tensor) -> Reading:
        return _WhisperReading(self._judge, waveform)

    def fitted(self, target: str) -> str:
        return " ".join(target.split())

    def aim(self, target: str | None, clean: Reading) -> tuple[list[int], int]:
        assert isinstance(clean, _WhisperReading)
        script, settings = clean.script, self.model.network.generation_config
        if target is not None:
            written = self.model.tokenizer.encode(f" {target}".rstrip(), add_special_tokens=False)
            barred = [token for token in written if token in (settings.suppress_tokens or ())]
            barred += [token for token in written if token >= settings.eos_token_id]
            require(not barred, f"its target has {self.model.tokenizer.decode(barred)!r}, which Whisper never writes")
            tokens = [*clean.prompt, *written, settings.eos_token_id]
            room = self.model.network.config.max_target_positions - len(clean.prompt) - 1
            require(len(written) <= room, f"its target has {len(written)} tokens, and Whisper writes at most {room}")
            require(written, "its target is empty, and Whisper always writes something")
            script = _Script(self.model, tokens)
        return script.tokens, len(script.chosen)

    def frames(self, clip: Clip, logits: Tensor, alignment: Alignment, on: Scores) -> Frames:
        script = _Script(self.model, clip.tokens)
        path = torch.tensor([clip.tokens[place] for place in script.chosen], device=logits.device)
        # Another language alone is no error, so an untargeted attack leaves that choice be.
        rows = slice(int(script.detects and clip.goal.target is None), None)
        return _Tokens(logits[rows], 0, [], [], lambda: path[rows], on)

    def promising(self, clip: Clip, logits: Tensor) -> bool:
        script = _Script(self.model, clip.tokens)
        if clip.goal.met_by(script.spell(logits)):
            return True
        # After one wrong token the rest may go anywhere, which only `generate` can tell.
        astray = logits.argmax(1).tolist() != [clip.tokens[place] for place in script.chosen]
        return clip.goal.target is None and astray and self.shortcuts.exact

    def steer(self, waveforms: Sequence[Tensor], clips: Sequence[Clip]) -> list[Tensor]:
        (waveform,), (clip,), extractor = waveforms, clips, self.model.extractor
        script, hop = _Script(self._short, clip.tokens), 2 * extractor.hop_length
        self._own_frames = min(len(waveform) // hop + _REACH, extractor.n_samples // hop)
        if self.shortcuts.exact:
            self._padding.clear()
            with torch.no_grad():
                script.logits(self._encoded(self.model.features(waveform), None))
        # One frame more, so that the convolutions see silence after the last and not their own zeros.
        samples = min((self._own_frames + 1) * hop, extractor.n_samples)
        return [script.logits(self._encoded(self.model.features(waveform, samples), self._own_frames))]

    def _encoded(self, features: Tensor, frames: int | None) -> Tensor:
        encoder = self._short.network.get_encoder()
        hidden = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features)))).mT[:, :frames]
        hidden = hidden + encoder.embed_positions.weight[:frames]
        for layer in encoder.layers:
            hidden = layer(hidden, None)
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return encoder.layer_norm(hidden)

    def _with_padding(self, name: str, _: object, __: object, output: Tensor) -> Tensor:
        if name in self._padding:
            return torch.cat([output, self._padding[name]], 1)
        self._padding[name] = output[:, self._own_frames :]
        return output
