"""A pretend CUDA device, made of CPU tensors whose storage is marked.

It refuses mixed devices, and waits of the host during a capture. It records and replays graphs, whose pools stay
reserved until the cache is emptied; computes in real float16; and draws from a generator of its own. As CUDA does, it
divides by a number through its reciprocal, refuses some operators in deterministic mode, and refuses the backward pass
of cuDNN's recurrent layers in eval mode. It knows nothing of the order of streams, cuDNN's kernels or NCCL.
"""

import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, aten = torch.device("cuda", 0), torch.ops.aten
POOL_BYTES = 2**21
_READ_BY_HOST = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "unique_consecutive", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NOT_DETERMINISTIC = {
    aten.median.dim,
    aten._ctc_loss_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten.upsample_bicubic2d_backward.default,
}


def on_card(tensor):
    return isinstance(tensor, Tensor) and getattr(tensor.untyped_storage(), "on_card", False)


def _placed(tensor, on=True):
    tensor.untyped_storage().on_card = on
    return tensor


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _storage(tensor):
    return tensor.untyped_storage()._cdata


@contextmanager
def _unseen():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class Card:
    """What the device is doing, and what it has done."""

    def __init__(self):
        self.generator, self.sync_debug_mode = torch.Generator(), 0
        self.capturing = None
        self.allocating = False  # or the name of a running function whose new tensors belong on the card
        self.lenient = False  # the running function takes some arguments from the host
        self.pools, self.streams = [], 0

    def host_waits(self, cause):
        if self.sync_debug_mode or self.capturing is not None:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    def empty_cache(self):
        self.pools = [graph for graph in self.pools if graph() is not None]

    def memory_reserved(self, device=None):
        return POOL_BYTES * (len(self.pools) + self.streams)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, on):
        ctx.on = on
        return _placed(tensor.clone(), on)

    @staticmethod
    def backward(ctx, gradient):
        return _placed(gradient.clone(), not ctx.on), None


class _Functions(TorchFunctionMode):
    """Shows marked tensors as CUDA's, and moves tensors to and fro."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, card = dict(kwargs or {}), getattr(function, "__name__", ""), self.card
        first_on_card = bool(args) and on_card(args[0])
        if name == "__get__" and first_on_card:
            shown = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (field := getattr(function.__self__, "__name__", "")) in shown:
                return shown[field]
        if name in ("__get__", "__set__", "_parse_to", "device"):
            return function(*args, **kwargs)
        if name == "_cudnn_rnn_flatten_weight":
            return None
        if name in ("to", "cuda", "cpu"):
            return self._moved(name, *args, **kwargs)
        if name in ("numpy", "__array__") and first_on_card:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and first_on_card:
            card.host_waits(name)
        wanted = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda"
        kwargs |= {"device": "cpu"} if wanted else {}
        if (name in ("tensor", "as_tensor") and wanted) or (name == "new_tensor" and first_on_card):
            return self._moved("cuda", function(*args, **kwargs))
        before = card.allocating, card.lenient
        card.allocating, card.lenient = (
            (wanted or any(map(on_card, _tensors((args, kwargs))))) and name,
            name == "ctc_loss",
        )
        try:
            result = function(*args, **kwargs)
        finally:
            card.allocating, card.lenient = before
        in_cudnn = name in ("lstm", "gru", "rnn_tanh") and first_on_card and torch.backends.cudnn.enabled
        if in_cudnn and not args[-3] and result[0].requires_grad:
            result[0].register_hook(_refuse_backward)
        return result

    def _moved(self, name, tensor, *args, copy=False, non_blocking=False, **kwargs):
        on = name == "cuda"
        if name == "to" and args and isinstance(args[0], Tensor):
            on, tensor = on_card(args[0]), tensor.to(args[0].dtype, copy=copy)
        elif name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            on = on_card(tensor) if device is None else device.type == "cuda"
            tensor = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        if on == on_card(tensor):
            return tensor
        self.card.host_waits("a copy")
        return _Copy.apply(tensor, on)


def _refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class _Operators(TorchDispatchMode):
    """Follows CUDA's rules, and marks what its operators make."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, card = kwargs or {}, self.card
        given = _tensors((args, kwargs))
        guessed = [tensor for tensor in given if getattr(tensor.untyped_storage(), "guessed", False)]
        if all(t.ndim and not on_card(t) for t in given if not any(t is g for g in guessed)) and len(guessed) < len(
            given
        ):
            for tensor in guessed:  # a backward pass made it for a part of the graph that is on the host
                _placed(tensor, False)
        if any(map(on_card, given)):
            self._check(operator, args, given)
        elif given or not card.allocating:
            return operator(*args, **kwargs)
        if operator is aten.div.Tensor and not on_card(args[1]) and args[0].dtype == torch.float32:
            operator, args = aten.mul.Tensor, (args[0], float(1 / torch.tensor(float(args[1]))))
        if card.capturing is not None:
            card.capturing.before_writing(operator, args)
        with self._drawing() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
            result = operator(*args, **kwargs)
        borrowed = set(map(_storage, given))
        made = [_placed(tensor) for tensor in _tensors(result) if _storage(tensor) not in borrowed]
        for tensor in made if card.allocating == "grad" and len(guessed) == len(given) else ():
            tensor.untyped_storage().guessed = True
        if card.capturing is not None:
            card.capturing.record(operator, args, kwargs, result, made)
        return result

    def _check(self, operator, args, given):
        name = operator.__name__.split(".")[0]
        from_host = [tensor for tensor in given if not on_card(tensor) and tensor.ndim and tensor.numel()]
        if name in _INDEXING:
            if not on_card(args[0]):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            indices = [index for index in args[1] if index is not None]
            from_host = [tensor for tensor in from_host if all(tensor is not index for index in indices)]
            if any(index.dtype == torch.bool or not on_card(index) for index in indices):
                self.card.host_waits(name)
        if from_host and name not in ("copy_", "_ctc_loss_backward") and not self.card.lenient:
            raise RuntimeError(f"Expected all tensors to be on the same device: {operator}")
        if from_host or name in _READ_BY_HOST:
            self.card.host_waits(name)
        strict = torch.are_deterministic_algorithms_enabled()
        if strict and not torch.is_deterministic_algorithms_warn_only_enabled() and operator in _NOT_DETERMINISTIC:
            raise RuntimeError(f"{operator} on CUDA does not have a deterministic implementation")

    @contextmanager
    def _drawing(self):
        host, own = torch.default_generator, self.card.generator
        saved = host.get_state()
        host.set_state(own.get_state())
        yield
        own.set_state(host.get_state())
        host.set_state(saved)


class Graph:
    """A capture runs its operators to learn their outputs, and then takes back what they wrote."""

    def __init__(self):
        self.tape, self.overwritten = [], []

    def before_writing(self, operator, args):
        for argument, value in zip(operator._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write and isinstance(value, Tensor):
                self.overwritten.append((value.detach(), value.detach().clone()))

    def record(self, operator, args, kwargs, result, made):
        # A graph keeps the addresses of the card's tensors, and the values of the host's.
        kept = tree_map_only(Tensor, lambda t: t.detach() if on_card(t) else t.detach().clone(), (args, kwargs))
        outputs = [t.detach() if any(t is new for new in made) else None for t in _tensors(result)]
        self.tape.append((operator, *kept, outputs))

    def take_back(self):
        with _unseen():
            while self.overwritten:
                tensor, values = self.overwritten.pop()
                tensor.data.copy_(values)

    def replay(self):
        with _unseen():
            for operator, args, kwargs, outputs in self.tape:
                for output, value in zip(outputs, _tensors(operator(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.copy_(value)


class _Stream:
    def wait_stream(self, other):
        pass


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(CUDA, _Accelerator())}


@contextmanager
def pretending():
    card = Card()

    def new_stream(device=None):
        card.streams += 1
        return _Stream()

    @contextmanager
    def capture(graph, **options):
        card.empty_cache()
        card.pools.append(weakref.ref(graph))
        card.capturing = graph
        try:
            yield
        finally:
            card.capturing = None
            graph.take_back()

    stand_ins = {
        "CUDAGraph": Graph,
        "graph": capture,
        "Stream": new_stream,
        "current_stream": lambda device=None: _Stream(),
        "stream": lambda stream: nullcontext(),
        "device": lambda device: nullcontext(),
        "synchronize": lambda device=None: card.host_waits("synchronize"),
        "is_current_stream_capturing": lambda: card.capturing is not None,
        "empty_cache": card.empty_cache,
        "memory_reserved": card.memory_reserved,
        "default_generators": (card.generator,),
        "manual_seed": card.generator.manual_seed,
        "get_rng_state": lambda device=None: card.generator.get_state(),
        "set_rng_state": lambda state, device=None: card.generator.set_state(state),
        "get_device_capability": lambda device=None: (8, 0),
        "get_device_name": lambda device=None: "a pretend card",
        "get_sync_debug_mode": lambda: card.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch, "autocast", _Autocast),
        _Functions(card),
        _Operators(card),
    ):
        yield card
