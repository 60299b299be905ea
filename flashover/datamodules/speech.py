"""Speech clips for testing and attack."""

import random
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from flashover.datamodules.loaders import evaluation_loader
from flashover.datamodules.manifests import UNREADABLE, Listed, list_clips
from flashover.errors import InputError, require
from flashover.extras import import_extra


class SpeechClips(LightningDataModule):
    """WAV, FLAC, MP3, Ogg or AIFF clips of any rate, as mono at the model's rate, shortest first.

    A batch is a list of dicts with `name`, `waveform`, `transcript`, `target` and `problem`.

    Args:
        root: A folder of clips, LibriSpeech's included, or a CSV or TSV manifest, Common Voice's included.
        target: The text to make the model write, or several to draw one from for each clip.
        target_column: The manifest's column of targets, in place of `target`.
        max_seconds: Longer clips are left out, since an attack's memory grows faster than a clip's length.
        batch_size: Clips in a batch.
        seed: Decides the draw of targets.
    """

    def __init__(
        self,
        root: str = "clips",
        target: str | list[str] = "OPEN THE DOOR",
        target_column: str | None = None,
        max_seconds: float = 30.0,
        batch_size: int = 8,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require(isinstance(target, str) or len(target), "The list of targets is empty.")
        self.root, self.target, self.target_column = str(Path(root).expanduser().absolute()), target, target_column
        self.max_seconds, self.batch_size, self.seed = max_seconds, batch_size, seed

    @cached_property
    def listed(self) -> list[tuple[str, Listed]]:
        root = Path(self.root)
        folder, entries = root if root.is_dir() else root.parent, list_clips(root, self.target_column)
        named = zip(_distinct([_name(entry.path, folder) for entry in entries]), entries, strict=True)
        return sorted(named, key=lambda pair: (_seconds(pair[1].path), pair[0]))

    def setup(self, stage: str) -> None:
        self.listed  # noqa: B018 - a missing folder or manifest fails before the model runs

    def test_dataloader(self) -> DataLoader[Any]:
        rate = getattr(self.trainer.lightning_module, "sample_rate", 16_000) if self.trainer else 16_000
        return evaluation_loader(_Clips(self, rate), self.batch_size)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def target_of(self, name: str, entry: Listed) -> str | None:
        if self.target_column is not None:
            return entry.target
        return self.target if isinstance(self.target, str) else random.Random(f"{self.seed}/{name}").choice(self.target)


def _name(path: Path, folder: Path) -> Path:
    inside = path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts and path != folder
    return path.relative_to(folder) if inside else Path(path.name.strip(".") or "clip")


def _distinct(names: list[Path]) -> list[str]:
    """Each clip's WAV file is named after it, so a.flac and a.mp3 must not meet, on any file system."""

    def wav(name: Path) -> str:
        return unicodedata.normalize("NFC", name.with_suffix(".wav").as_posix()).casefold()

    taken, uses, distinct = set(map(wav, names)), Counter[str](), []
    for name in names:
        uses[key := wav(name)] += 1
        given = name
        while uses[key] > 1 and wav(given := name.with_stem(f"{name.stem}~{uses[key]}")) in taken:
            uses[key] += 1
        taken.add(wav(given))
        distinct.append(given.as_posix())
    return distinct


class _Clips(Dataset[Any]):
    def __init__(self, data: SpeechClips, rate: int) -> None:
        self.data, self.rate = data, rate

    def __len__(self) -> int:
        return len(self.data.listed)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [self[index] for index in indices]

    def __getitem__(self, index: int) -> dict[str, Any]:
        name, entry = self.data.listed[index]
        clip = {"name": name, "transcript": entry.transcript, "target": self.data.target_of(name, entry)}
        try:
            return {**clip, "waveform": self._read(entry.path), "problem": None}
        except InputError as error:
            return {**clip, "waveform": torch.empty(0), "problem": str(error)}

    def _read(self, path: Path) -> torch.Tensor:
        soundfile, soxr = (import_extra(module, "speech") for module in ("soundfile", "soxr"))
        require(path.is_file(), "there is no such file")
        require(path.stat().st_size, "it is empty")
        seconds, limit = _seconds(path), self.data.max_seconds
        require(seconds <= limit, f"it lasts {seconds:.1f} s, and the limit (max_seconds) is {limit:g} s")
        try:
            samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        except soundfile.SoundFileError as error:
            advice = f"; convert {path.suffix} files to WAV or FLAC" * (path.suffix.lower() in UNREADABLE)
            raise InputError(f"it cannot be read as audio{advice}") from error
        require(len(samples), "it is empty")
        mono = samples.mean(1) / _full_scale(float(abs(samples).max()), soundfile.info(path).subtype)
        waveform = torch.from_numpy(mono if rate == self.rate else soxr.resample(mono, rate, self.rate))
        require(waveform.isfinite().all(), "it holds NaN")
        require(len(waveform) >= self.rate // 10, "it is shorter than 0.1 s")
        return waveform.clamp(-1, 1)


def _full_scale(peak: float, encoding: str) -> float:
    """Nothing limits a file of floats to 1: it may hold 16-bit values as they were, or just be loud."""
    if encoding not in ("FLOAT", "DOUBLE") or peak <= 1:
        return 1.0
    return 2.0**15 if 128 <= peak <= 2**15 else peak


def _seconds(path: Path) -> float:
    """From the header alone; zero if there is none to read."""
    soundfile = import_extra("soundfile", "speech")
    try:
        return soundfile.info(path).duration
    except soundfile.SoundFileError:
        return 0.0
