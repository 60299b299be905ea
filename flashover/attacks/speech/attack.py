"""Making a CTC recogniser write a chosen text (Carlini and Wagner 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flashover.attacks.searches import adam
from flashover.attacks.speech import decoding
from flashover.attacks.speech.alignments import Alignment, align, spelled_out
from flashover.attacks.speech.decoding import Decoder
from flashover.attacks.speech.losses import LOSSES, Frames, LossName, Scores, default_kappa
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.attacks.speech.result import Clip, ClipResult, sixteen_bit, verdict
from flashover.attacks.speech.transcription import Transcription
from flashover.engine.loop import iterate
from flashover.errors import InputError, require
from flashover.models.isolation import isolated
from flashover.models.memory import within_memory
from flashover.networks.recognisers import Recogniser
from flashover.settings import Settings
from flashover.threats import Norm, as_norm
from flashover.threats.vectors import direction

# Samples in one step: about 2 minutes of speech, which takes wav2vec2-base some 10 GB.
_STEP_SAMPLES = 2_000_000
# A clip that has not been fooled after this many steps gets a larger radius, and again after each as many more.
_GROW_EVERY = 60


class _Clips(adam.AdamRows):
    slot: Tensor
    samples: Tensor
    """The clip's length, without padding."""
    delta: Tensor
    radius: Tensor
    first_radius: Tensor
    best: Tensor
    distance: Tensor
    enough: Tensor
    """The smallest success so far, its size, and the size at which the clip ends."""
    waited: Tensor
    calls: Tensor


@dataclass(frozen=True)
class SpeechAttack(Settings):
    """Adam on each waveform, inside a ball that shrinks with each success.

    Args:
        loss: What to minimise. `inverted_ctc` is untargeted, and the others need a target.
        on: Whether losses that compare scores take logits or probabilities.
        kappa: The loss's margin or weight; each loss has a default.
        alignment: Which symbol each frame should give. A forced one follows the model as the attack goes on.
        ctc_steps: Before another loss, minimises plain CTC for this many steps or until the first success.
        mode: `unbounded` just minimises the loss, and stops at the first success.
        norm: The ball's norm, and that of the distances.
        start_db: The first radius, relative to the clip's own norm. It grows while there is no success.
        enough_db: A clip ends at a success this quiet; None goes on for as long as it gains.
        shrink: After a success, the radius becomes this share of the perturbation's norm.
        rate: Adam's step, for each sample, as a share of the radius or of the first one if that is less.
        steps: The most steps for a clip.
        patience: A clip ends once this many steps have passed since its last success.
        decoder: Which decoder must be fooled.
        beam_width: The width of the beam search.
        error_rate: An untargeted attack succeeds at this word error rate.
    """

    loss: LossName = "ctc"
    on: Scores = "logits"
    kappa: float | None = None
    alignment: Alignment = "forced"
    ctc_steps: int = 1000
    mode: Literal["bounded", "unbounded"] = "bounded"
    norm: Literal["linf", "l2"] = "linf"
    start_db: float = -42.0
    enough_db: float | None = -50.0
    shrink: float = 0.9
    rate: float = 0.05
    steps: int = 1000
    patience: int = 40
    decoder: Decoder = "greedy"
    beam_width: int = 10
    error_rate: float = 0.5

    positive = ("shrink", "rate", "steps", "patience", "beam_width", "error_rate")

    @property
    def targeted(self) -> bool:
        return self.loss != "inverted_ctc"

    @property
    def _norm(self) -> Norm:
        return as_norm(self.norm)

    def __call__(
        self,
        model: Recogniser | PreparedRecogniser,
        waveforms: Sequence[Tensor],
        transcripts: Sequence[str | None] | None = None,
        targets: Sequence[str | None] | str | None = None,
    ) -> list[ClipResult]:
        """Attacks mono clips in [−1, 1] at the model's rate. A missing transcript is taken from the model."""
        prepared = model if isinstance(model, PreparedRecogniser) else PreparedRecogniser(model)
        texts = [None] * len(waveforms) if transcripts is None else transcripts
        aims = [targets] * len(waveforms) if targets is None or isinstance(targets, str) else targets
        results: dict[int, ClipResult] = {}
        clips: dict[int, Clip] = {}
        with isolated(prepared.model, waveforms[0].device if len(waveforms) else torch.device("cpu"), 0):
            for number, given in enumerate(zip(waveforms, texts, aims, strict=True)):
                try:
                    clips[number] = self._clip(prepared, *given)
                except InputError as error:
                    results[number] = ClipResult(problem=str(error))
            if clips:
                ends = self._search(prepared, list(clips.values()))
                for (number, clip), example, calls in zip(clips.items(), ends.best, ends.calls, strict=True):
                    results[number] = verdict(prepared, clip, example, int(calls), self._norm)
        return [results[number] for number in range(len(waveforms))]

    def _clip(self, model: PreparedRecogniser, waveform: Tensor, transcript: str | None, target: str | None) -> Clip:
        require(waveform.ndim == 1 and waveform.is_floating_point(), "it must be one channel of floats")
        require(len(waveform), "it is empty")
        require(waveform.abs().max() <= 1, "it holds NaN, or values outside [-1, 1]")
        clean, alphabet = sixteen_bit(waveform.detach().float()), model.alphabet
        require(clean.abs().max() > 0, "it is silent")
        require(len(clean) >= model.model.sample_rate // 10, "it is shorter than 0.1 s")
        require(target is not None or not self.targeted, "it has no target")
        target, logits = alphabet.fitted(target or "") if self.targeted else None, model.judge(clean)
        if target is not None:
            require(
                not alphabet.unknown(target),
                f"its target has {alphabet.unknown(target)!r}, outside the model's alphabet",
            )
            needed = len(spelled_out(alphabet.encode(target), alphabet.blank))
            require(needed <= len(logits), f"its target needs {needed} frames, and it has {len(logits)}")
        truth = alphabet.spoken(transcript) if transcript else decoding.greedy(logits, alphabet)
        return Clip(
            clean, logits, Transcription(alphabet, truth, target, self.error_rate, self.decoder, self.beam_width)
        )

    def _loss(self, clip: Clip, logits: Tensor, opening: bool) -> Tensor:
        blank, target, space = clip.goal.alphabet.blank, clip.tokens(clip.goal.target), clip.goal.alphabet.space
        # Recognisers close their last word with a space, and are easier to steer if they may.
        if target and space is not None and len(spelled_out(target, blank)) < len(logits):
            target.append(space)
        frames = Frames(
            logits,
            blank,
            target,
            clip.tokens(clip.goal.truth),
            lambda: align(self.alignment, logits, target, blank),
            self.on,
        )
        kappa = default_kappa(self.loss, self.on) if self.kappa is None else self.kappa
        return LOSSES["ctc" if opening and self.targeted else self.loss](frames, kappa)

    def _search(self, model: PreparedRecogniser, clips: list[Clip]) -> _Clips:
        def step(r: _Clips) -> None:
            live = [clips[slot] for slot in r.slot.tolist()]
            x = sixteen_bit(r.clean + r.delta).requires_grad_()
            waveforms = [row[: len(clip.clean)] for row, clip in zip(x, live, strict=True)]
            logits = model.steer(waveforms, [len(clip.clean_logits) for clip in live])
            opening = (r.distance.isinf() & (r.age < self.ctc_steps))[:, 0].tolist()
            losses = [self._loss(*each) for each in zip(live, logits, opening, strict=True)]
            (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), x)
            claims = [clip.goal.holds(found.detach()) for clip, found in zip(live, logits, strict=True)]
            wins = [
                claim and clip.goal.holds(model.judge(w.detach()))
                for claim, clip, w in zip(claims, live, waveforms, strict=True)
            ]
            r.calls = r.calls + 1 + r.calls.new_tensor(claims)[:, None]
            self._advance(r, x.detach(), gradient.nan_to_num(0, 0, 0), torch.tensor(wins, device=x.device)[:, None])

        rows = _Clips()
        rows.clean = pad_sequence([clip.clean for clip in clips], batch_first=True)
        rows.slot = torch.arange(len(clips), device=rows.clean.device)
        rows.samples = rows.clean.new_tensor([[len(clip.clean)] for clip in clips])
        rows.best, rows.delta = rows.clean, torch.zeros_like(rows.clean)
        loudness = self._norm.size(rows.clean)
        rows.radius = rows.first_radius = loudness * 10 ** (self.start_db / 20)
        rows.enough = loudness * (0 if self.enough_db is None else 10 ** (self.enough_db / 20))
        rows.distance, rows.calls, rows.waited = rows.full(torch.inf), rows.full(1), rows.full(0)
        adam.reset(rows)
        # A CPU gains nothing from a batch.
        capacity = (
            1
            if rows.clean.device.type == "cpu" and not model.together
            else max(1, _STEP_SAMPLES // rows.clean.shape[1])
        )
        return within_memory(lambda most: iterate(step, rows, self.steps, most), capacity, len(rows))

    def _advance(self, r: _Clips, x: Tensor, gradient: Tensor, won: Tensor) -> None:
        distance = self._norm.size(x - r.clean)
        better = won & (distance < r.distance)
        r.best, r.distance = torch.where(better, x, r.best), torch.where(better, distance, r.distance)
        r.waited = torch.where(better, 0, r.waited + 1)
        unsolved = r.distance.isinf()
        stuck = unsolved & (r.waited % _GROW_EVERY == 0) & (r.waited > _GROW_EVERY)
        r.radius = torch.where(better, self.shrink * distance, torch.where(stuck, 1.25 * r.radius, r.radius))
        r.done = ~unsolved & ((r.waited >= self.patience) | (r.distance <= r.enough) | (self.mode == "unbounded"))
        # In units of the mean sample's gradient, so that padding changes nothing.
        scaled = direction(gradient) * r.samples.sqrt()
        mean, pace = adam.moments(r, scaled, (0.9, 0.999), 1e-3)
        real = (torch.arange(x.shape[1], device=x.device) < r.samples).to(x.dtype)
        # Longer steps than those of the first radius only make the search erratic.
        each = torch.minimum(r.radius, r.first_radius) / self._norm.size(real)
        delta = r.delta - self.rate * each * mean * pace
        r.delta = self._norm.project(delta, r.radius) if self.mode == "bounded" else delta
