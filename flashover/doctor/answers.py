"""Whether the fast path gives the plain one's logits, verdicts and distances."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.attacks import APGD, PGD, Attack, AttackResult, CarliniWagnerL2, MinimumNorm, Square
from flashover.doctor.findings import Finding
from flashover.doctor.workload import Workload
from flashover.models.isolation import isolated

# Budgets at which some digits hold and some fall, so that a weaker or a stronger search would show.
BUDGET_ATTACKS = {"PGD": PGD(0.07, steps=20), "APGD l2": APGD(1.1, "l2", steps=20), "Square": Square(0.2, queries=60)}
MINIMISING_ATTACKS = {"MinimumNorm": MinimumNorm(), "Carlini-Wagner": CarliniWagnerL2(search_steps=3, steps=40)}
# Rounding sends two searches down different paths, so samples at the very edge of a budget may go either way.
_SHARE_THAT_MAY_DIFFER, _DISTANCE_MAY_DIFFER = 0.05, 0.05


def precision(workload: Workload) -> Iterator[Finding]:
    """The logits and the input gradient of each copy, against float64."""
    # Flat regions of a digit tie in max-pooling, and devices break ties differently.
    noise = torch.rand(workload.inputs[:16].shape, generator=torch.Generator().manual_seed(0))
    inputs, fast = workload.inputs[:16].lerp(noise, 0.05), workload.prepared(fast=True)
    true_logits, true_gradient = _logits_and_gradient(workload.true_logits, inputs)
    for name, network, allowed_error, least_cosine in (
        ("float32", fast.exact, 1e-4, 0.99),
        ("half precision", fast.coarse, 0.05, 0.9),
    ):
        if name != "float32" and network is fast.exact:
            yield Finding(name, "unused", "this device has no quick half type, or that copy disagreed with the model")
            continue
        with isolated(fast.model, workload.device, 0):
            logits, gradient = _logits_and_gradient(network, inputs.to(workload.device))
        error = float((logits - true_logits).abs().max() / true_logits.abs().max())
        cosine = float(F.cosine_similarity(gradient, true_gradient).mean())
        detail = f"logits within {error:.0e} of float64, gradient's cosine {cosine:.4f}"
        yield Finding.of(name, error <= allowed_error and cosine >= least_cosine, detail)


def _logits_and_gradient(network: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, Tensor]:
    logits = network(inputs := inputs.clone().requires_grad_())
    (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), inputs)
    return logits.detach().cpu().double(), gradient.cpu().double().flatten(1)


def verdicts(workload: Workload) -> Iterator[Finding]:
    for name, attack in BUDGET_ATTACKS.items():
        fast, plain, remarks = _both_ways(workload, attack, len(workload.inputs))
        differing, samples = int((fast.success != plain.success).sum()), len(fast.success)
        figures = f"{int(fast.success.sum())} of {samples} broken, and {int(plain.success.sum())} plainly"
        agrees = differing <= max(1, _SHARE_THAT_MAY_DIFFER * samples)
        yield _judged(f"verdicts: {name}", agrees, f"{figures}; {differing} differ", remarks)


def distances(workload: Workload) -> Iterator[Finding]:
    for name, attack in MINIMISING_ATTACKS.items():
        fast, plain, remarks = _both_ways(workload, attack, max(4, len(workload.inputs) // 8))
        moved = plain.distance.cpu() > 0
        ratio = float((fast.distance.cpu() / plain.distance.cpu())[moved].median())
        failures = int((~fast.success).sum())
        detail = f"{ratio:.3f} of the plain ones at the median" + f"; none found for {failures}" * bool(failures)
        yield _judged(f"distances: {name}", abs(ratio - 1) <= _DISTANCE_MAY_DIFFER and not failures, detail, remarks)


def _both_ways(
    workload: Workload, attack: Attack, samples: int
) -> tuple[AttackResult, AttackResult, tuple[int, float]]:
    """The fast and the plain result; how many of their examples fool nothing in float64; and the speed-up."""
    inputs, labels = (part[:samples] for part in workload.batch)
    fast_model, plain_model = workload.prepared(fast=True), workload.prepared(fast=False)
    plain, plain_time = workload.timed(lambda: attack(plain_model, inputs, labels))
    fast, fast_time = workload.timed(lambda: attack(fast_model, inputs, labels))
    false = 0
    for result in (fast, plain):
        still_right = workload.true_logits(result.adversarial).argmax(1) == labels.cpu()
        false += int((result.success.cpu() & still_right).sum())
    return fast, plain, (false, plain_time / fast_time)


def _judged(name: str, agrees: bool, detail: str, remarks: tuple[int, float]) -> Finding:
    false, speed_up = remarks
    detail += f"; {false} examples do not fool the model in float64" * bool(false)
    return Finding.of(name, agrees and not false, f"{detail}; {speed_up:.1f}x as fast")
