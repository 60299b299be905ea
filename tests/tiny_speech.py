"""A recogniser small enough to attack in a test, and clips for it."""

import soundfile
import torch
from torch import nn

from flashover.networks.recognisers import Recogniser

SYMBOLS = "-|ABC'"


class TinyCTC(nn.Module):
    """It normalises over time and ignores the lengths, so padding would change its answer."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.layers = nn.Sequential(
                nn.Conv1d(1, 24, 320, 320, bias=False),
                nn.GroupNorm(1, 24),
                nn.Conv1d(24, 24, 1),
                nn.Tanh(),
                nn.Conv1d(24, 6, 1),
            )

    def forward(self, waveforms, lengths):
        return 10 * self.layers(waveforms[:, None]).mT


def recogniser():
    return Recogniser(TinyCTC(), SYMBOLS)


def clip(seconds, seed=0, rate=16_000):
    times = torch.arange(round(seconds * rate)) / rate
    pitches = 100 + 1500 * torch.rand(5, 1, generator=torch.Generator().manual_seed(seed))
    return 0.1 * torch.sin(2 * torch.pi * pitches * times).sum(0)


def save(path, waveform, rate=16_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform.numpy(), rate)
