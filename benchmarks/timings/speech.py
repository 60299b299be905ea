"""SpeechAttack beside asr-attacks' Carlini-Wagner, judged on 16-bit audio by the stock transformers pipeline."""

import shutil
import statistics
from pathlib import Path

import torch
from asr_attacks import ASRAttacker, HuggingFaceCTCBackend
from torch import Tensor
from transformers import pipeline

from benchmarks import harness
from benchmarks.timings.bench import Bench, shown, steady
from flashover.attacks import SpeechAttack
from flashover.attacks.speech.result import decibels, sixteen_bit
from flashover.callbacks import SpeechAttackCallback
from flashover.datamodules import SpeechClips
from flashover.lightning_modules import SpeechVictim
from flashover.networks.recognisers import SpeechModel

NAME, TARGET, _PEER_STEPS = "facebook/wav2vec2-base-960h", "OPEN THE DOOR", 500
# The defaults were chosen on the shortest clips.
_SKIPPED = 6


def chosen_clips(bench: Bench) -> Path:
    listed, folder = SpeechClips(str(bench.clips)).test_dataloader().dataset, bench.folder()
    for number in range(_SKIPPED, min(len(listed), _SKIPPED + max(1, round(bench.scale / 5)))):
        shutil.copy(Path(str(bench.clips), listed[number]["name"]), folder)
    return folder


def call_seconds(model: SpeechModel, clip: Tensor) -> float:
    leaf = clip.clone().requires_grad_()

    def call() -> object:
        return torch.autograd.grad(model([leaf])[0].sum(), leaf)

    call()
    return steady(call, 1)[1]


def run(bench: Bench) -> None:
    if bench.clips is None:
        print("Left out: there are no --clips.")
        return
    folder, victim, attack = chosen_clips(bench), SpeechVictim(NAME).to(bench.device), SpeechAttack()
    data = SpeechClips(str(folder), target=TARGET)
    listed = data.test_dataloader().dataset
    clips = [sixteen_bit(listed[n]["waveform"]).to(bench.device) for n in range(len(listed))]
    listen = pipeline("automatic-speech-recognition", NAME, device=bench.device)

    def verdict(examples: list[Tensor]) -> str:
        saved = [(sixteen_bit(x).cpu(), clip.cpu()) for x, clip in zip(examples, clips, strict=True)]
        heard = [(x, clip) for x, clip in saved if listen(x.numpy())["text"] == TARGET]
        peaks = [decibels((x - clip).abs().max() / clip.abs().max()) for x, clip in heard]
        return f"{len(peaks)} at {statistics.fmean(peaks):.1f} dB" if peaks else "none"

    results, seconds = harness.timed(lambda: attack(victim.network, clips, targets=TARGET))
    floor = sum(
        result.queries * call_seconds(victim.network.eval(), clip) for result, clip in zip(results, clips, strict=True)
    )
    callback = bench.added_by(lambda: SpeechAttackCallback(attack), victim, data)
    cli = bench.cli_seconds("test", "--config=speech/wav2vec2", f"--data.root={folder}")
    peer = ASRAttacker(HuggingFaceCTCBackend(NAME, device=bench.device))
    settings = {"target": TARGET, "targeted": True, "num_iter": _PEER_STEPS, "nested": False}
    theirs, their_seconds = harness.timed(
        lambda: [torch.as_tensor(peer.cw(c[None], **settings)).flatten() for c in clips]
    )
    table = harness.Table(
        "speed",
        "speech",
        "clips",
        "Python",
        "callback",
        "CLI",
        "plain calls",
        "decoded",
        "asr-attacks'",
        "its time",
        "speed-up",
    )
    table.add(
        f"{len(clips)} ({sum(map(len, clips)) / 16_000:.1f} s)",
        *map(shown, (seconds, callback, cli, floor)),
        verdict([result.adversarial for result in results]),
        *(verdict(theirs), shown(their_seconds), f"{their_seconds / seconds:.1f}×"),
    )
