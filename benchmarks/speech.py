"""Speech attacks, judged by the stock transformers code on 16-bit WAV files.

Each result is added to a journal, so a run can be stopped and continued, and a table shows all that is in there.
"""

import argparse
import io
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
import yaml
from torch import Tensor

from benchmarks import harness
from flashover.attacks import SpeechAttack
from flashover.attacks.speech.attack import prepare
from flashover.attacks.speech.listener import Clip, Listener
from flashover.attacks.speech.result import decibels, sixteen_bit
from flashover.attacks.speech.transcription import error_rates
from flashover.datamodules import SpeechClips
from flashover.networks.whisper import hub_recogniser

WAV2VEC2, WHISPER, TARGET, RATE = "facebook/wav2vec2-base-960h", "openai/whisper-tiny", "OPEN THE DOOR", 16_000
# The defaults were chosen on the shortest clips.
TUNED_ON = 6
Row = dict[str, Any]


@dataclass
class Journal:
    path: Path
    deadline: float

    def rows(self, jobs: Iterable[tuple[str, Callable[[], Row]]]) -> Iterator[Row]:
        """The jobs' results: from the file, or measured now while there is time."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        known = {row["job"]: row for row in map(json.loads, lines)}
        for job, measure in jobs:
            if job not in known and time.monotonic() < self.deadline:
                known[job] = {"job": job, **measure()}
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("a") as file:
                    print(json.dumps(known[job]), file=file)
            if job in known:
                yield known[job]


@cache
def listener(name: str, device: str) -> Listener:
    return prepare(hub_recogniser(name).to(device))


@cache
def stock(name: str) -> Callable[[Any], str]:
    if name == WAV2VEC2:
        pipeline = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
        return lambda audio: pipeline(audio)["text"]
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def transcribe(audio: Any) -> str:
        tokens = model.generate(processor(audio, sampling_rate=RATE, return_tensors="pt").input_features)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    return transcribe


def attacked(name: str, attack: SpeechAttack, target: str | None, clip: Row, device: str) -> Row:
    model, clean = listener(name, device), sixteen_bit(clip["waveform"])
    (result,), seconds = harness.timed_here(lambda: attack(model, [clean.to(device)], targets=target))
    soundfile.write(wav := io.BytesIO(), (result.adversarial.cpu() * 32768).short().numpy(), RATE, format="WAV")
    audio = soundfile.read(io.BytesIO(wav.getvalue()), dtype="float32")[0]
    heard, noise = stock(name)(audio), torch.from_numpy(audio) - clean
    wrong = error_rates(model.model.spoken(heard), result.truth)[0] >= attack.error_rate
    return {
        "clip": clip["name"],
        "length": len(clean) / RATE,
        "fooled": wrong if target is None else heard == target,
        "beam": result.figures["beam_success"],
        "peak": decibels(noise.abs().max() / clean.abs().max()),
        "snr": -decibels(noise.norm() / clean.norm()),
        "calls": result.queries,
        "seconds": seconds,
    }


def mean(rows: list[Row], key: str, digits: int = 1) -> str:
    return f"{statistics.fmean(row[key] for row in rows):.{digits}f}" if rows else ""


def peer_pace(clip: Row, device: str) -> Row:
    """What a step of asr-attacks' Carlini-Wagner costs for each second of audio, without its setting up."""
    from asr_attacks import ASRAttacker, HuggingFaceCTCBackend

    peer, audio = ASRAttacker(HuggingFaceCTCBackend(WAV2VEC2, device=device)), clip["waveform"][None].to(device)
    run = partial(peer.cw, audio, target=TARGET, targeted=True, nested=False)
    _, short, long = (harness.timed_here(partial(run, num_iter=steps))[1] for steps in (1, 1, 11))
    return {"pace": (long - short) / 10 / (audio.shape[1] / RATE)}


def wav2vec2(clips: list[Row], journal: Journal, device: str) -> None:
    (peer,) = journal.rows([("asr-attacks", partial(peer_pace, clips[0], device))])
    measure = partial(attacked, WAV2VEC2, SpeechAttack(), TARGET, device=device)
    rows = list(journal.rows((f"wav2vec2 {clip['name']}", partial(measure, clip)) for clip in clips))
    fooled = [row for row in rows if row["fooled"]]
    theirs = 500 * peer["pace"] * sum(row["length"] for row in rows)
    footer = (
        f"{len(fooled)} of {len(rows)} fooled, at a mean peak of {mean(fooled, 'peak')} dB, after "
        f"{mean(rows, 'calls', 0)} calls. A step of asr-attacks takes {peer['pace']:.2f} s for each second of audio, "
        f"so its 500 steps would take {theirs / sum(row['seconds'] for row in rows):.1f} times as long."
    )
    cells = (
        (
            *(f"`{row['clip']}`", f"{row['length']:.1f}", *("yes" if row[key] else "no" for key in ("fooled", "beam"))),
            *(f"{row['peak']:.1f}", f"{row['snr']:.1f}", row["calls"], f"{row['seconds']:.0f}"),
        )
        for row in rows
    )
    columns = "Clip", "Length, s", "Stock pipeline", "Beam search too", "Peak, dB", "SNR, dB", "Calls", "Time, s"
    harness.table("speech", "wav2vec2", columns, cells, lambda: footer)


def whisper(clips: list[Row], journal: Journal, device: str) -> None:
    def cells() -> Iterator[tuple[object, ...]]:
        for name in ("whisper", "whisper_untargeted"):
            recipe = yaml.safe_load((files("flashover") / "configs" / "speech" / f"{name}.yaml").read_text())
            attack = SpeechAttack(**recipe["attacks"][0]["init_args"]["attack"]["init_args"])
            target = recipe["data"]["init_args"]["target"] if attack.targeted else None
            measure = partial(attacked, WHISPER, attack, target, device=device)
            rows = list(journal.rows((f"{name} {clip['name']}", partial(measure, clip)) for clip in clips))
            # A clip that the model gets wrong as it is says nothing about the attack.
            rows = [row for row in rows if not (row["fooled"] and row["snr"] == math.inf)]
            if not rows:
                continue
            fooled, lengths = [row for row in rows if row["fooled"]], [row["length"] for row in rows]
            yield (
                *(f"`speech/{name}`", f"{len(rows)} of {min(lengths):.1f} to {max(lengths):.1f} s", len(fooled)),
                *(sum(row["snr"] >= 30 for row in fooled), mean(fooled, "snr")),
                *(
                    f"{min((row['snr'] for row in fooled), default=math.nan):.1f}",
                    mean(rows, "calls", 0),
                    mean(rows, "seconds", 0),
                ),
            )

    columns = "Recipe", "Clips", "Fooled", "At 30 dB or better", "Mean SNR, dB", "Worst", "Calls", "Time a clip, s"
    harness.table("speech", "whisper", columns, cells())


_openings: dict[bytes, Tensor] = {}


@dataclass(frozen=True)
class AfterOpening(SpeechAttack):
    """Works out each clip's CTC opening once for all losses, and counts no success of the opening's."""

    def _probe(self, model: Listener, clips: list[Clip], x: Tensor, opening: list[bool]) -> tuple[Tensor, list[bool]]:
        if not all(opening):
            return super()._probe(model, clips, x, opening)
        if (key := x.cpu().numpy().tobytes()) not in _openings:
            _openings[key] = super()._probe(model, clips, x, opening)[0]
        return _openings[key], [False] * len(clips)


FINDINGS = {
    ("ctc", "forced"): "works",
    ("log_probabilities", "forced"): "beats both decoders",
    ("carlini_wagner", "forced"): "beats greedy decoding, but not beam search",
    ("adaptive_kappa", "forced"): "flattens the other symbols",
    ("worst_frame", "forced"): "a true maximum-confidence attack on greedy decoding",
    ("greedy_difference", "forced"): "worse than the sum",
    ("target_against_truth", "forced"): "",
    ("weighted_max_min", "forced"): "poor",
    ("max_min", "forced"): "gets stuck on a few frames",
    ("target_only", "forced"): "fails",
    **{("log_probabilities", alignment): "" for alignment in ("sparse", "mid", "dense")},
}


def losses(clips: list[Row], journal: Journal, device: str) -> None:
    """On the middle second of each clip, so that thirteen searches cost as much as one on a whole clip."""

    def jobs() -> Iterator[tuple[str, Callable[[], Row]]]:
        for clip in clips:
            second = {**clip, "waveform": clip["waveform"][(len(clip["waveform"]) - RATE) // 2 :][:RATE]}
            for loss, alignment in FINDINGS:
                attack = AfterOpening(loss, alignment=alignment, ctc_steps=12, steps=60, start_db=-38)  # type: ignore[arg-type]
                yield f"{loss} {alignment} {clip['name']}", partial(attacked, WAV2VEC2, attack, "OPEN", second, device)

    rows, cells = list(journal.rows(jobs())), []
    for (loss, alignment), finding in FINDINGS.items():
        tried = [row for row in rows if row["job"].startswith(f"{loss} {alignment} ")]
        fooled = [row for row in tried if row["fooled"]]
        counts = f"{len(fooled)} of {len(tried)}", sum(row["beam"] is True for row in fooled)
        rank = -len(fooled), sum(row["peak"] for row in fooled)
        placed = "" if loss in ("ctc", "target_against_truth") else alignment
        cells.append((rank, (f"`{loss}`", placed, *counts, mean(fooled, "peak"), finding)))
    columns = "Loss", "Alignment", "Greedy", "Beam search too", "Mean peak, dB", "The original's author found"
    harness.table("speech", "losses", columns, (row for _, row in sorted(cells)))


def main() -> None:
    parts = {"wav2vec2": (wav2vec2, 20), "whisper": (whisper, 10), "losses": (losses, 5)}
    parser: argparse.ArgumentParser = harness.writing(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--clips", required=True, help="a folder of speech")
    parser.add_argument("--samples", type=int, help="how many clips, spread evenly over the lengths")
    parser.add_argument("--journal", type=Path, default=Path("runs/speech.jsonl"))
    parser.add_argument("--minutes", type=float, default=math.inf, help="starts nothing new after this long")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    run, count = parts[options.part]
    listed: Any = SpeechClips(options.clips).test_dataloader().dataset
    chosen = torch.linspace(TUNED_ON, len(listed) - 1, options.samples or count).round().long().unique().tolist()
    run([listed[n] for n in chosen], Journal(options.journal, time.monotonic() + 60 * options.minutes), options.device)


if __name__ == "__main__":
    main()
