"""The sounds, transcripts and spectrograms of a speech attack."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure

from flashover.evaluation.attacker import Outcome
from flashover.evaluation.records import Record
from flashover.reports.formats import markdown
from flashover.reports.plots import literal


def add_clips(
    board: Any, tag: str, step: int, records: Sequence[Record], examples: Sequence[Outcome], rate: int
) -> None:
    board.add_text(f"{tag}/transcripts", transcript_table(records), step)
    for outcome in examples:
        for kind, waveform in zip(("clean", "adversarial"), outcome.example, strict=True):
            board.add_audio(f"{tag}/{outcome.records[0].extra['clip']}/{kind}", waveform, step, rate)


def transcript_table(records: Sequence[Record], most: int = 200) -> str:
    """Markdown, as TensorBoard shows it."""

    rows = [(r.extra["clip"], r.label, r.clean_prediction, r.target, r.adversarial_prediction) for r in records[:most]]
    header = ["clip", "transcript", "heard", "target", "heard after attack"]
    return markdown([header, *([str(cell or "") for cell in row] for row in rows)])


def spectrograms(examples: Sequence[Outcome], rate: int) -> Figure:
    """Each clip, its perturbation and its adversarial form, on one scale of 90 dB."""
    figure = Figure(figsize=(10.5, 0.4 + 1.9 * len(examples)), layout="constrained")
    for row, outcome in zip(figure.subplots(len(examples), 3, squeeze=False), examples, strict=True):
        (record,), (clean, adversarial) = outcome.records, outcome.example
        waveforms = torch.stack([clean, adversarial - clean, adversarial])
        spectra = torch.stft(waveforms, 400, 160, window=torch.hann_window(400), return_complex=True)
        power = 20 * spectra.abs().add(1e-7).log10()
        noise = f"perturbation, peak {float(record.extra['peak_db']):.1f} dB"
        titles = record.clean_prediction, noise, record.adversarial_prediction
        extent, top = (0, len(clean) / rate, 0, rate / 2000), float(power.max())
        for axes, image, title in zip(row, power.numpy(), titles, strict=True):
            axes.imshow(image, origin="lower", aspect="auto", extent=extent, vmin=top - 90, vmax=top, cmap="magma")
            axes.set_title(literal(str(title)[:44]), size=9)
        row[0].set_ylabel("kHz")
    figure.supxlabel("seconds", size=10)
    return figure
