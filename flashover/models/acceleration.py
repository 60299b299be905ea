"""The quickest forms of a model that still agree with it, made once the work ahead repays them."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from flashover.models import tuning
from flashover.models.agreement import Agreement
from flashover.models.diagnosis import Diagnosis
from flashover.models.remedies import Network

# Copying and checking a network is repaid by about this many passes of one sample: by fewer if it is large, and has
# BatchNorm to fold or will run in half precision.
_TUNE_AFTER_PASSES, _WITH_FOLDING, _IN_HALF_PRECISION = 200, 40, 16
# Compile once the work done would have paid for it several times; counted, not timed, so that runs repeat.
# On a GPU only: a CPU's compiled networks are no faster than the tuned copy, and small ones slower.
_COMPILE_AFTER_MULTIPLICATIONS = 1e15
# (channels_last, views), the quickest first.
_LAYOUTS = (True, False), (True, True), (False, True)


class Networks:
    """What searches call: `exact` agrees with the judge to rounding, and `coarse` well enough to steer by."""

    capturable = False
    """Whether their passes may be replayed as CUDA graphs."""

    def __init__(self, exact: Network, coarse: Network | None = None) -> None:
        self.exact, self.coarse = exact, coarse or exact
        self.resolution = 0.0
        """About how far `coarse` is off, as a share of the scores' spread."""

    def expect(self, passes: int) -> None:
        """Is told of the passes that a search is likely to make next."""

    def count(self, passes: int) -> None:
        """Is told of the passes that it has made."""

    def refresh(self) -> None:
        """Takes up the model's new weights."""

    def retreat(self, out_of_memory: bool) -> bool:
        """Gives up the acceleration that may have caused a failure, and says whether there was one."""
        return False


class Accelerated(Networks):
    """Replaces the judge by a tuned copy of `module`, if that is known, and then by a compiled one."""

    capturable = True

    def __init__(self, judge: Network, module: nn.Module | None, diagnosis: Diagnosis, probe: Tensor) -> None:
        super().__init__(judge)
        self._judge, self._diagnosis, self._probe = judge, diagnosis, probe
        self._untuned = module if diagnosis.anatomy.layers and diagnosis.precision < 1e-4 else None
        self._recipe: Callable[[], Network] | None = None
        self._eager: tuple[Network, Network] | None = None
        self._may_compile, self._passes = probe.is_cuda, 0
        anatomy, in_float32 = diagnosis.anatomy, (diagnosis.calling.dtype or probe.dtype) == torch.float32
        self._half = tuning.reduced_precision(probe.device, anatomy) if in_float32 else None
        sooner = _IN_HALF_PRECISION if self._half else _WITH_FOLDING if anatomy.foldable else None
        self._tune_after = sooner if sooner and anatomy.is_large else _TUNE_AFTER_PASSES

    def expect(self, passes: int) -> None:
        if self._untuned is not None and self._passes + passes >= self._tune_after:
            self._tune(self._untuned)
        if (
            self._may_compile
            and self._passes * self._diagnosis.anatomy.multiplications > _COMPILE_AFTER_MULTIPLICATIONS
        ):
            self.compile()

    def count(self, passes: int) -> None:
        self._passes += passes

    def refresh(self) -> None:
        self._may_compile = False  # a compiled copy would be stale after one step
        if self._recipe is not None:
            self.exact, self.coarse = self._judge, self._recipe()

    def retreat(self, out_of_memory: bool) -> bool:
        if self._eager is not None:
            (self.exact, self.coarse), self._eager = self._eager, None
            return True
        if out_of_memory or self._recipe is None:
            return False  # on a card, a tuned copy needs no more memory than the model
        self.exact, self.coarse, self.resolution, self._recipe = self._judge, self._judge, 0.0, None
        return True

    def compile(self) -> None:
        """Compiles the network that takes most of the passes, if it can be and then still agrees."""
        self._may_compile, precise = False, self.coarse is self.exact
        compiled = self._agreement().built(partial(torch.compile, self.coarse, dynamic=True), precise)
        if compiled is not None:
            self._eager = self.exact, self.coarse
            self.exact, self.coarse = compiled if precise else self.exact, compiled

    def _tune(self, module: nn.Module) -> None:
        self._untuned, anatomy, agreement = None, self._diagnosis.anatomy, self._agreement()

        def build(fold: bool, channels_last: bool, views: bool, half: torch.dtype | None) -> Network:
            return self._diagnosis.network(
                tuning.tune(module, anatomy, fold=fold, channels_last=channels_last, half=half, views=views)
            )

        half = self._half
        for fold, layout in product((True, False), _LAYOUTS):
            exact, coarse = (partial(build, fold, *layout, dtype) for dtype in (None, half))
            if (copied := agreement.built(exact, precise=True)) is not None:
                self.exact, self.coarse, self._recipe = copied, copied, exact
                if half is not None and (copied := agreement.built(coarse, precise=False)) is not None:
                    self.coarse, self._recipe, self.resolution = copied, coarse, torch.finfo(half).eps
                return

    def _agreement(self) -> Agreement:
        # Two samples show what depends on the layout of a batch; more would only cost a large model time.
        return Agreement(self._judge, self._probe[:2] if self._diagnosis.anatomy.is_large else self._probe)
