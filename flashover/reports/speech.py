"""Figures, tables and pictures from the records of speech attacks."""

import html
import math
import re
import statistics
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from flashover.metrics import Proportion
from flashover.reports.plots import literal
from flashover.reports.records import AttackRecords, Record


def _mean(records: Sequence[Record], column: str) -> float:
    """Over the clips that were changed. Read it beside the success rate."""
    values = [float(record.extra[column]) for record in records if record.success and record.distance > 0]
    return statistics.fmean(values) if values else math.nan


def _rate(records: Sequence[Record], column: str) -> Proportion:
    return Proportion(sum(str(record.extra[column]).lower() == "true" for record in records), len(records))


def speech_scalars(attack: AttackRecords) -> dict[str, float]:
    records = attack.records
    success = Proportion(sum(record.success for record in records), len(records)).value
    return {
        "success_rate": success,
        "robust_accuracy": 1 - success,
        "median_distance": statistics.median(record.distance for record in records) if records else math.nan,
        "greedy_success_rate": _rate(records, "greedy_success").value,
        "beam_success_rate": _rate(records, "beam_success").value,
        "mean_peak_db": _mean(records, "peak_db"),
        "mean_snr_db": _mean(records, "snr_db"),
        "samples": float(len(records)),
    }


def speech_rows(attacks: Sequence[AttackRecords]) -> list[list[str]]:
    rows = [["attack", "success (95% interval)", "greedy", "beam", "peak dB of successes", "SNR dB", "queries"]]
    for attack in attacks:
        records = attack.records
        success = Proportion(sum(record.success for record in records), len(records))
        decoders = (f"{_rate(records, f'{decoder}_success').value:.0%}" for decoder in ("greedy", "beam"))
        noise = (f"{_mean(records, column):.1f}" for column in ("peak_db", "snr_db"))
        queries = sum(record.queries for record in records) / max(1, len(records))
        rows.append([attack.name, str(success), *decoders, *noise, f"{queries:.0f}"])
    return rows


def transcript_table(records: Sequence[Record], most: int = 200) -> str:
    """Markdown, as TensorBoard shows it."""

    def cell(text: object) -> str:
        return re.sub(r"[|\\`*_\[\]]", lambda mark: f"&#{ord(mark[0])};", html.escape(str(text or "")))

    rows = [(r.extra["clip"], r.label, r.clean_prediction, r.target, r.adversarial_prediction) for r in records[:most]]
    lines = [" | ".join(map(cell, row)) for row in rows]
    return "\n".join(["clip | transcript | heard | target | heard after attack", " | ".join(["---"] * 5), *lines])


def spectrograms(examples: Sequence[tuple[Record, Tensor, Tensor]], rate: int) -> Figure:
    """Each clip, its perturbation and its adversarial form, on one scale of 90 dB."""
    figure = Figure(figsize=(10.5, 0.4 + 1.9 * len(examples)), layout="constrained")
    for row, (record, clean, adversarial) in zip(
        figure.subplots(len(examples), 3, squeeze=False), examples, strict=True
    ):
        waveforms = torch.stack([clean, adversarial - clean, adversarial])
        power = (
            20
            * torch.stft(waveforms, 400, 160, window=torch.hann_window(400), return_complex=True)
            .abs()
            .add(1e-7)
            .log10()
        )
        noise = f"perturbation, peak {float(record.extra['peak_db']):.1f} dB"
        for axes, image, title in zip(
            row, power, (record.clean_prediction, noise, record.adversarial_prediction), strict=True
        ):
            extent, loudest = (0, len(clean) / rate, 0, rate / 2000), float(power.max())
            axes.imshow(
                image.numpy(),
                origin="lower",
                aspect="auto",
                extent=extent,
                vmin=loudest - 90,
                vmax=loudest,
                cmap="magma",
            )
            axes.set_title(literal(str(title)[:44]), size=9)
        row[0].set_ylabel("kHz")
    figure.supxlabel("seconds", size=10)
    return figure
