"""SpeechAttack beside asr-attacks' Carlini-Wagner, judged on 16-bit audio by the stock transformers pipeline."""

import argparse
import statistics

import torch
from asr_attacks import ASRAttacker, HuggingFaceCTCBackend
from transformers import pipeline

from benchmarks import harness
from flashover.attacks import SpeechAttack
from flashover.attacks.speech.referee import decibels, sixteen_bit
from flashover.datamodules import SpeechClips
from flashover.networks.recognisers import HubRecogniser

NAME, TARGET = "facebook/wav2vec2-base-960h", "OPEN THE DOOR"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", required=True, help="a folder, of which the shortest clips are taken")
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--peer_steps", type=int, default=500)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    listed = SpeechClips(options.clips).test_dataloader().dataset
    clips = [sixteen_bit(listed[n]["waveform"]).to(options.device) for n in range(options.samples)]
    ours, peer = HubRecogniser(NAME).to(options.device), ASRAttacker(HuggingFaceCTCBackend(NAME, device=options.device))
    settings = {"target": TARGET, "targeted": True, "num_iter": options.peer_steps, "nested": False}
    attacks = {
        "Flashover": lambda: [result.adversarial for result in SpeechAttack()(ours, clips, targets=TARGET)],
        "asr-attacks": lambda: [torch.as_tensor(peer.cw(clip[None], **settings)).flatten() for clip in clips],
    }
    listen = pipeline("automatic-speech-recognition", NAME, device=options.device)
    print(harness.hardware(options.device), f"; {sum(map(len, clips)) / 16_000:.1f} s of speech\n")
    harness.header("library", "saved clips that decode to the target", "their mean peak noise, dB", "seconds a clip")
    for name, attack in attacks.items():
        examples, seconds = harness.timed(attack)
        saved = [(sixteen_bit(example).cpu(), clip.cpu()) for example, clip in zip(examples, clips, strict=True)]
        peaks = [
            decibels((x - clip).abs().max() / clip.abs().max())
            for x, clip in saved
            if listen(x.numpy())["text"] == TARGET
        ]
        harness.row(
            name, f"{len(peaks)} of {len(clips)}", statistics.fmean(peaks) if peaks else "-", seconds / len(clips)
        )


if __name__ == "__main__":
    main()
