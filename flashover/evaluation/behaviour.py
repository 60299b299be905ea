"""Knowing a model by what it does, since an edit to its code, or a defence round it, changes no weight."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flashover.digests import digest
from flashover.evaluation.attacker import Attacker, Sample
from flashover.models import checks
from flashover.models.isolation import isolated

_PROJECTIONS = 4


def fingerprint(attacker: Attacker, sample: Sample) -> dict[str, Any]:
    """What records keep, so that a report can tell whether two runs were of one model."""
    probes = _noise_probes(attacker, sample)
    found = responses(attacker, probes, attacker.output)
    return {"probes": digest(*probes, *attacker.probe_context()), "responses": found}


def _noise_probes(attacker: Attacker, sample: Sample) -> list[Tensor]:
    """Inputs that depend on the shape and the bounds alone, so that runs on any samples can be compared."""
    # NumPy promises that this generator's numbers never change.
    noise = torch.from_numpy(np.random.RandomState(0).random_sample((4, *attacker.probe_shape(sample))))
    low, high = (torch.as_tensor(bound, dtype=torch.float64, device="cpu") for bound in attacker.bounds)
    shares = noise[0], noise[1] ** 8, 0.45 + 0.1 * noise[2], noise[3].sort().values  # even, sparse, faint and smooth
    return [(low + (high - low) * share).to(sample.inputs.dtype) for share in shares]


def data_probes(attacker: Attacker, samples: Sequence[Sample]) -> list[Tensor]:
    """Noise, two real samples, and the same moved a little, where a defence shows that leaves clean inputs alone."""
    real = [sample.inputs.clone() for sample in samples if sample.inputs.numel()][:2]
    moved = [inputs.lerp(inputs.flatten().flip(0).view_as(inputs), 0.13) for inputs in real]
    return [*_noise_probes(attacker, samples[0]), *real, *moved]


def responses(attacker: Attacker, probes: Sequence[Tensor], output: Callable[[Tensor], Any]) -> list[list[float]]:
    """A few fixed random projections of the `output` for each probe."""
    with isolated(attacker.network, attacker.device, 0), torch.no_grad(), checks.fitting(probes[0][None]):
        outputs = [_numbers(output(probe.to(attacker.device, copy=True))) for probe in probes]
    return [(flat @ np.random.RandomState(0).standard_normal((len(flat), _PROJECTIONS))).tolist() for flat in outputs]


def _numbers(output: Any) -> NDArray[np.float64]:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping | list | tuple):
        return np.concatenate([[], *map(_numbers, output.values() if isinstance(output, Mapping) else output)])
    if not isinstance(output, Tensor | np.ndarray | np.number | int | float):
        return np.empty(0)
    # Compressed, so that a masked class at -1e9 does not drown the others.
    return torch.as_tensor(output).detach().cpu().double().flatten().nan_to_num(0, 0, 0).asinh().numpy()
