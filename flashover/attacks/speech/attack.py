"""Making a speech recogniser write a chosen text (Carlini and Wagner 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flashover.attacks.searches import adam
from flashover.attacks.speech.alignments import Alignment
from flashover.attacks.speech.decoding import Decoder
from flashover.attacks.speech.listener import Clip, Listener
from flashover.attacks.speech.losses import LOSSES, LossName, Scores, default_kappa
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.attacks.speech.result import ClipResult, sixteen_bit, verdict
from flashover.attacks.speech.transcription import Transcription
from flashover.attacks.speech.whisper import PreparedWhisper
from flashover.engine.loop import iterate
from flashover.errors import InputError, require
from flashover.models.isolation import isolated
from flashover.models.memory import within_memory
from flashover.networks.recognisers import Recogniser, SpeechModel
from flashover.networks.whisper import WhisperRecogniser
from flashover.settings import Settings
from flashover.threats import Norm, as_norm
from flashover.threats.vectors import direction

# Samples in one step: about 2 minutes of speech, which takes wav2vec2-base some 10 GB.
_STEP_SAMPLES = 2_000_000
# A clip that has not been fooled gets a larger radius after this many steps, and again at these intervals.
_GROW_FROM, _GROW_EVERY, _GROWTH = 80, 20, 1.25
# Long steps find a place for the target, and short ones settle it. The rate halves by then, and ends at this share.
_RATE_HALVES_AT, _LAST_RATE = 20, 0.1
_EXACT_EVERY = 12


def prepare(model: SpeechModel) -> Listener:
    if isinstance(model, WhisperRecogniser):
        return PreparedWhisper(model)
    if isinstance(model, Recogniser):
        return PreparedRecogniser(model)
    raise InputError(f"A speech attack needs a Recogniser or a WhisperRecogniser, not a {type(model).__name__}.")


class _Clips(adam.AdamRows):
    slot: Tensor
    samples: Tensor
    """The clip's length, without padding."""
    delta: Tensor
    radius: Tensor
    best: Tensor
    distance: Tensor
    enough: Tensor
    """The smallest success so far, its size, and the size at which the clip ends."""
    waited: Tensor
    calls: Tensor
    misled: Tensor
    """Whether the model has just denied a success that the steering promised."""


@dataclass(frozen=True)
class SpeechAttack(Settings):
    """Adam on each waveform, inside a ball that shrinks with each success.

    Args:
        loss: What to minimise. `inverted_ctc` is untargeted, and the others need a target. For Whisper, CTC
            stands for the cross-entropy of a text's tokens.
        on: Whether losses that compare scores take logits or probabilities.
        kappa: The loss's margin or weight; each loss has a default.
        alignment: Which symbol each frame should give. A forced one follows the model as the attack goes on.
        ctc_steps: Before another loss, minimises plain CTC for this many steps or until the first success.
        mode: `unbounded` just minimises the loss, and stops at the first success.
        norm: The ball's norm, and that of the distances.
        start_db: The first radius, relative to the clip's own norm. It grows while there is no success.
        enough_db: A clip ends at a success this quiet; None goes on for as long as it gains.
        shrink: After a success, the radius becomes this share of the perturbation's norm.
        rate: Adam's first step, for each sample, as a share of the radius. It falls to a tenth of that.
        steps: The most steps for a clip.
        patience: A clip ends once this many steps have passed since its last success.
        decoder: Which decoder must be fooled.
        beam_width: The width of the beam search.
        error_rate: An untargeted attack succeeds at this word error rate.
        damping: The share of the gradient that goes through each feed-forward block of a `HubRecogniser`. Below 1,
            none goes through the attention weights; 1 gives the true gradient.
    """

    loss: LossName = "ctc"
    on: Scores = "logits"
    kappa: float | None = None
    alignment: Alignment = "forced"
    ctc_steps: int = 1000
    mode: Literal["bounded", "unbounded"] = "bounded"
    norm: Literal["linf", "l2"] = "linf"
    start_db: float = -42.0
    enough_db: float | None = -48.0
    shrink: float = 0.9
    rate: float = 0.3
    steps: int = 1000
    patience: int = 40
    decoder: Decoder = "greedy"
    beam_width: int = 10
    error_rate: float = 0.5
    damping: float = 0.6

    positive = ("shrink", "rate", "steps", "patience", "beam_width", "error_rate", "damping")

    @property
    def targeted(self) -> bool:
        return self.loss != "inverted_ctc"

    @property
    def _norm(self) -> Norm:
        return as_norm(self.norm)

    def __call__(
        self,
        model: SpeechModel | Listener,
        waveforms: Sequence[Tensor],
        transcripts: Sequence[str | None] | None = None,
        targets: Sequence[str | None] | str | None = None,
    ) -> list[ClipResult]:
        """Attacks mono clips in [−1, 1] at the model's rate. A missing transcript is taken from the model."""
        prepared = model if isinstance(model, Listener) else prepare(model)
        require(
            self.loss != "target_against_truth" or not isinstance(prepared, PreparedWhisper),
            "The loss target_against_truth is for CTC models only.",
        )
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

    def _clip(self, model: Listener, waveform: Tensor, transcript: str | None, target: str | None) -> Clip:
        require(waveform.ndim == 1 and waveform.is_floating_point(), "it must be one channel of floats")
        require(len(waveform), "it is empty")
        require(waveform.abs().max() <= 1, "it holds NaN, or values outside [-1, 1]")
        clean = sixteen_bit(waveform.detach().float())
        require(clean.abs().max() > 0, "it is silent")
        require(len(clean) >= model.model.sample_rate // 10, "it is shorter than 0.1 s")
        require(target is not None or not self.targeted, "it has no target")
        target, reading = model.fitted(target or "") if self.targeted else None, model.read(clean)
        words = model.model.spoken
        truth = words(transcript or reading.greedy)
        goal = Transcription(truth, target, words, self.error_rate, self.decoder, self.beam_width)
        return Clip(clean, goal, *model.aim(target, reading), reading.greedy, not goal.holds(reading))

    def _probe(self, model: Listener, clips: list[Clip], x: Tensor, opening: list[bool]) -> tuple[Tensor, list[bool]]:
        """The loss's gradient at padded waveforms, and which of them seem to succeed."""
        x = x.clone().requires_grad_()
        logits = model.steer([row[: len(clip.clean)] for row, clip in zip(x, clips, strict=True)], clips)
        kappa = default_kappa(self.loss, self.on) if self.kappa is None else self.kappa
        losses = [
            LOSSES["ctc" if first and self.targeted else self.loss](
                model.frames(clip, found, self.alignment, self.on), kappa
            )
            for clip, found, first in zip(clips, logits, opening, strict=True)
        ]
        (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), x)
        claims = [model.promising(clip, found.detach()) for clip, found in zip(clips, logits, strict=True)]
        return gradient.nan_to_num(0, 0, 0), claims

    def _search(self, model: Listener, clips: list[Clip]) -> _Clips:
        def step(r: _Clips) -> None:
            live, x = [clips[slot] for slot in r.slot.tolist()], sixteen_bit(r.clean + r.delta)
            model.shortcuts.exact = bool(((r.age % _EXACT_EVERY == 0) | r.misled).any())
            if model.on_passes is not None:
                model.on_passes(len(live))
            opening = (r.distance.isinf() & (r.age < self.ctc_steps))[:, 0].tolist()
            gradient, claims = self._probe(model, live, x, opening)
            wins = [
                claim and clip.goal.holds(model.read(row[: len(clip.clean)]))
                for claim, clip, row in zip(claims, live, x, strict=True)
            ]
            claimed, won = (torch.tensor(flags, device=x.device)[:, None] for flags in (claims, wins))
            r.calls, r.misled = r.calls + 1 + claimed, claimed & ~won & (not model.shortcuts.exact)
            self._advance(r, x, gradient, won)

        model.shortcuts.damping = self.damping
        rows = _Clips()
        rows.clean = pad_sequence([clip.clean for clip in clips], batch_first=True)
        rows.slot = torch.arange(len(clips), device=rows.clean.device)
        rows.samples = rows.clean.new_tensor([[len(clip.clean)] for clip in clips])
        rows.best, rows.delta = rows.clean, torch.zeros_like(rows.clean)
        loudness = self._norm.size(rows.clean)
        rows.radius = loudness * 10 ** (self.start_db / 20)
        rows.enough = loudness * (0 if self.enough_db is None else 10 ** (self.enough_db / 20))
        rows.distance, rows.calls, rows.waited = rows.full(torch.inf), rows.full(1), rows.full(0)
        rows.misled = rows.full(0).bool()
        adam.reset(rows)
        capacity = max(1, _STEP_SAMPLES // rows.clean.shape[1]) if model.batches(rows.clean) else 1
        return within_memory(lambda most: iterate(step, rows, self.steps, most), capacity, len(rows))

    def _advance(self, r: _Clips, x: Tensor, gradient: Tensor, won: Tensor) -> None:
        distance = self._norm.size(x - r.clean)
        better = won & (distance < r.distance)
        r.best, r.distance = torch.where(better, x, r.best), torch.where(better, distance, r.distance)
        r.waited = torch.where(better, 0, r.waited + 1)
        unsolved = r.distance.isinf()
        stuck = unsolved & (r.waited % _GROW_EVERY == 0) & (r.waited >= _GROW_FROM)
        grown = torch.minimum(_GROWTH * r.radius, self._norm.size(r.clean).maximum(r.radius))
        r.radius = torch.where(better, self.shrink * distance, torch.where(stuck, grown, r.radius))
        r.done = ~unsolved & ((r.waited >= self.patience) | (r.distance <= r.enough) | (self.mode == "unbounded"))
        # In units of the mean sample's gradient, so that padding changes nothing.
        scaled = direction(gradient) * r.samples.sqrt()
        mean, pace = adam.moments(r, scaled, (0.9, 0.99), 1e-3)
        real = (torch.arange(x.shape[1], device=x.device) < r.samples).to(x.dtype)
        rate = self.rate * (1 / (1 + r.age / _RATE_HALVES_AT)).clamp_min(_LAST_RATE)
        delta = r.delta - rate * r.radius / self._norm.size(real) * mean * pace
        r.delta = self._norm.project(delta, r.radius) if self.mode == "bounded" else delta
