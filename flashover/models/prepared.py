"""A user's model, examined once and made ready for any number of attacks."""

import copy
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from flashover.errors import require
from flashover.models import checks, memory, rounding, tuning
from flashover.models.agreement import Agreement, Network
from flashover.models.isolation import Model, isolated
from flashover.models.readout import Readout, Unmasking, are_probabilities
from flashover.networks.outputs import logits_in

T = TypeVar("T")

SEARCH_DRAWS, JUDGE_DRAWS = 8, 32
_PROBE_SAMPLES = 4
# Above this many multiplications a sample, a pass costs more than the host's work round it.
_LARGE_MODEL = 5e6
# Copying and checking a small or a large network is repaid by about this many passes of one sample.
_TUNE_AFTER_PASSES = {False: 200, True: 20}
# Compile once the work done would have paid for it several times; counted, not timed, so that runs repeat.
# On a GPU only: a CPU's compiled networks are no faster than the tuned copy, and small ones slower.
_COMPILE_AFTER_MULTIPLICATIONS = 1e15


class PreparedModel:
    """Pass one in place of the model to share the set-up between calls, for as long as the weights stay the same.

    `judge` is the user's own model. `exact` agrees with it to rounding, and `coarse` well enough to steer by.

    Args:
        model: A module or function from inputs to logits.
        fast: False keeps every pass on the user's own model: no copy, reduced precision, compilation or graph.
    """

    def __init__(self, model: Model, fast: bool = True) -> None:
        self.model, self.fast = model, fast
        self.notes: list[str] = []
        self.on_passes: Callable[[int], object] | None = None
        self.anatomy = tuning.Anatomy()
        self.readout = Readout()
        self.random = False
        self.capacity = 1
        self.resolution = 0.0
        """About how far `coarse` is off, as a share of the logits' spread."""
        self.judge: Network = self._read(model)
        self.exact = self.coarse = self.judge
        self._probe: Tensor | None = None
        self._recipe: Callable[[], Network] | None = None
        self._passes = 0
        self._tuned = self._compiled = False

    @property
    def draws(self) -> int:
        """How many calls of a random model make one step's logits."""
        return SEARCH_DRAWS if self.random else 1

    @property
    def frozen(self) -> Network:
        """A full-precision network that leaves no `.grad` on the user's weights, whoever calls `backward`."""
        if (
            self.exact is not self.judge
            or self.random
            or not isinstance(self.model, nn.Module)
            or _scripted(self.model)
        ):
            return self.exact
        return self._read(tuning.tune(self.model, self.anatomy, fold=False, channels_last=False, half=None))

    def plain(self) -> "PreparedModel":
        """The same model with every pass on the judge."""
        plain = copy.copy(self)
        plain.fast, plain.exact, plain.coarse, plain.resolution = False, self.judge, self.judge, 0.0
        return plain

    @property
    def large(self) -> bool:
        return self.anatomy.multiplications > _LARGE_MODEL

    def examine(self, inputs: Tensor) -> None:
        """Finds the model's size and faults, the first time that inputs of this kind are seen."""
        if not self._knows(inputs):
            self.examined_logits(inputs[:_PROBE_SAMPLES])

    def examined_logits(self, inputs: Tensor) -> Tensor:
        """The judge's logits. The first time, comparing them with a pass over two inputs examines the model."""
        if self._knows(inputs):
            return self.logits(inputs)
        random_state, probe = torch.get_rng_state(), inputs[:_PROBE_SAMPLES].clone()
        first = self._first_pass(probe[:2])
        self.judge = self.exact = self.coarse = self._read(self.model)
        self.capacity, self.random, self.resolution = self._rows_at_once(probe), False, 0.0
        self.notes, self._probe, self._tuned = [], probe, False
        logits, drew = self.logits(inputs), not torch.equal(random_state, torch.get_rng_state())
        if (drew or _differ(first, logits[:2])) and self._remedy_unsteadiness(probe, drew):
            logits = self.logits(inputs)
        if self.readout.probabilities:
            self.notes.append("The model returns probabilities, so their logarithms were attacked.")
        if self.readout.rounds:
            self.notes.append("The model rounds, which zeroes its gradients, so they were passed straight through.")
        return logits

    def logits(self, inputs: Tensor, network: Network | None = None) -> Tensor:
        """The judge's logits, or another network's, for any number of inputs."""

        def by_capacity() -> Tensor:
            # A model may write into its input.
            return torch.cat([(network or self.judge)(part.clone()) for part in inputs.split(self.capacity)])

        with torch.no_grad():
            return self.within_memory(by_capacity, len(inputs))

    def within_memory(self, work: Callable[[], T], rows: int) -> T:
        """What `work` gives, with `capacity` lowered for good if its `rows` run out of memory."""

        def at(capacity: int) -> T:
            self.capacity = capacity
            return work()

        return memory.within_memory(at, self.capacity, rows)

    def clean_logits(self, inputs: Tensor, seed: int = 0) -> Tensor:
        """The judge's logits, for a caller outside an attack."""
        with isolated(self.model, inputs.device, seed):
            return self.examined_logits(inputs)

    def required_margin(self, inputs: Tensor, logits: Tensor) -> Tensor:
        """The lead that makes a verdict repeat: above rounding, and three standard errors for a random model."""
        margin = rounding.rounding_margin(logits)
        if self.random:
            top = logits.topk(2).indices
            once = self._read(self.model)
            leads = torch.cat([self.logits(inputs, once).gather(1, top).diff() for _ in range(JUDGE_DRAWS)], 1)
            margin = margin + 3 * leads.std(1, keepdim=True) / JUDGE_DRAWS**0.5
        return margin

    def expect(self, passes: int) -> None:
        """Tunes the model if that many further passes repay it."""
        if self.fast and not self._tuned and self._passes + passes >= _TUNE_AFTER_PASSES[self.large]:
            self._tuned = True
            if isinstance(self.model, nn.Module) and not self.random and self.anatomy.layers:
                self._tune(self.model)
        assert self._probe is not None
        repaid = self._probe.is_cuda and self._passes * self.anatomy.multiplications > _COMPILE_AFTER_MULTIPLICATIONS
        if self.fast and repaid and not self._compiled:
            self.compile()

    def tune_now(self, inputs: Tensor) -> None:
        """For a caller that will go on to use the networks on many batches like this one."""
        with isolated(self.model, inputs.device, 0):
            self.examine(inputs.detach())
            self.expect(_TUNE_AFTER_PASSES[self.large])

    def refresh(self) -> None:
        """Takes up new weights, with the copies that have agreed so far."""
        if self._recipe is not None:
            self.exact, self.coarse = self.judge, self._recipe()
        self._compiled = True  # a compiled copy would be stale after one step

    def count(self, passes: int) -> None:
        self._passes += passes
        if self.on_passes is not None:
            self.on_passes(passes)

    def compile(self) -> None:
        """Compiles the network that takes most of the passes, if it can be and then still agrees."""
        self._compiled = True
        eager, precise = self.coarse, self.coarse is self.exact
        compiled = self._agreement().built(lambda: torch.compile(eager, dynamic=True), precise)
        if compiled is not None:
            self.coarse = compiled
            self.exact = compiled if precise else self.exact

    def _read(self, model: Model) -> Network:
        return partial(self.readout, model)

    def _knows(self, inputs: Tensor) -> bool:
        return self._probe is not None and self._probe.shape[1:] == inputs.shape[1:]

    def _first_pass(self, probe: Tensor) -> Tensor:
        """Sets `anatomy` and `readout` from one watched pass, and returns its logits."""

        def watch(model: Model, given: Tensor) -> tuple[Tensor, Unmasking]:
            with Unmasking() as seen:
                return logits_in(model(given), len(probe)), seen

        dissected = self.model if isinstance(self.model, nn.Module) and not _scripted(self.model) else nn.Identity()
        try:
            with tuning.dissecting(dissected, len(probe)) as self.anatomy:
                scores, seen = watch(self.model, probe.clone().requires_grad_().clone())
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError):
            # Unless the data are at fault, it leaves PyTorch, through NumPy for instance, and so has no gradient.
            with checks.fitting(probe), tuning.dissecting(dissected, len(probe)) as self.anatomy:
                scores, seen = watch(blind := partial(_without_gradient, self.model), probe.clone())
            self.model = blind
        require(scores.is_floating_point(), f"The model returned {scores.dtype} values, not logits.")
        self.readout = Readout(probabilities=are_probabilities(scores), rounds=seen.rounded)
        return self.readout.logits(scores, seen).detach()

    def _remedy_unsteadiness(self, probe: Tensor, drew: bool) -> bool:
        """Whether two passes differed because the model is random or mixes its batch, and not by rounding."""
        once, first = self.judge, self.logits(probe[:2])
        if drew or _differ(first, self.logits(probe[:2])):
            self.random, self.capacity = True, max(1, self.capacity // SEARCH_DRAWS)
            self.judge = self.exact = partial(_averaged, once, JUDGE_DRAWS)
            self.coarse = partial(_averaged, once, SEARCH_DRAWS)
            self.notes.append(f"The model is random, so it was judged by its mean over {JUDGE_DRAWS} draws.")
        elif _differ(first, self.logits(probe)[:2], slack=100):
            self.capacity = 1
            self.notes.append("The model's answer depends on the rest of its batch, so each sample ran alone.")
        return bool(self.notes)

    def _rows_at_once(self, probe: Tensor) -> int:
        """Enough rows to fill a GPU, or as many as keep a CPU's work in its cache."""
        floats = self.anatomy.activations + 24 * probe[0].numel()  # a step has some two dozen input-sized tensors
        if probe.device.type != "cpu":
            return max(8, min(4096, 2**29 // floats))
        # Freeing one large block makes glibc reuse smaller ones, where it would map fresh pages at every step.
        torch.empty(31 << 20, dtype=torch.uint8)
        return 8 * max(1, min(64, round(1_600_000 / floats)))

    def _tune(self, network: nn.Module) -> None:
        assert self._probe is not None

        def build(fold: bool, channels_last: bool, half: torch.dtype | None) -> Network:
            return self._read(tuning.tune(network, self.anatomy, fold=fold, channels_last=channels_last, half=half))

        half = (
            tuning.reduced_precision(self._probe.device, self.anatomy) if self._probe.dtype == torch.float32 else None
        )
        agreement = self._agreement()
        for fold, channels_last in ((True, True), (True, False), (False, True)):
            exact, coarse = (partial(build, fold, channels_last, dtype) for dtype in (None, half))
            if (copied := agreement.built(exact, precise=True)) is not None:
                self.exact, self.coarse, self._recipe = copied, copied, exact
                if half is not None and (copied := agreement.built(coarse, precise=False)) is not None:
                    self.coarse, self._recipe, self.resolution = copied, coarse, torch.finfo(half).eps
                return

    def _agreement(self) -> Agreement:
        assert self._probe is not None
        # Two samples show what depends on the layout of a batch; more would only cost a large model time.
        return Agreement(self.judge, self._probe[: 2 if self.large else _PROBE_SAMPLES])


def _differ(a: Tensor, b: Tensor, slack: float = 1) -> bool:
    return bool(((a - b).abs() > slack * rounding.rounding_margin(a)).any())


def _averaged(network: Network, draws: int, inputs: Tensor) -> Tensor:
    return torch.stack([network(inputs.clone()) for _ in range(draws)]).mean(0)


def _without_gradient(model: Model, inputs: Tensor) -> object:
    with torch.no_grad():
        return model(inputs.detach())


def _scripted(network: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in network.modules())
