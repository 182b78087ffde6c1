"""One layer's graphs for one size, and how tensors are copied in and out of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..kernels.runtime import Declined
from ..tracing.graph import flatten
from .call import Call, Kind, map_tensors, tensors_in
from .cuda import Graph
from .draws import Draw, Draws
from .ordinary import Setting, leaf_like
from .pool import Buffer, Pool
from .stash import Stash
from .tally import Tally, uncounted

_PLACE = torch.empty(0, device="meta")  # of a tensor in the layer's result


class NeedsExactSize(Declined):
    """The layer can be replayed, but not with a filler."""


def gradients_of(outputs: Sequence[Tensor], leaves: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor | None]:
    """One for each leaf. Backward runs in this thread, to which a capture belongs."""
    wanted = [x for x in leaves if x.requires_grad]
    with torch.autograd.set_multithreading_enabled(False), _torch.disable_autocast():
        found = iter(torch.autograd.grad(outputs, wanted, seeds, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in leaves]


class Capture:
    """It holds the weights' addresses and not the weights, so it may be replayed only for a call with its key."""

    def __init__(self, pool: Pool, setting: Setting, call: Call) -> None:
        self.pool, self.setting, self.kind = pool, setting, call.kind
        self.inputs = [self._buffer(("input", at), x.value, x.token_dim, call) for at, x in enumerate(call.inputs)]
        self.outputs: list[Buffer] = []
        self.seeds: dict[int, Buffer] = {}  # the outputs' gradients, by the output's place
        self.gradients: dict[int, Buffer] = {}  # by the place in `Call.differentiable`, inputs first
        self.result: object = None  # the layer's, with placeholders
        self.draws: list[Draw] = []
        self.saved: Buffer | None = None
        self.read_weights: list[int] = []  # see Stash
        self.live_weights: list[int] = []
        self.tally = Tally()
        self.graphs: list[Graph] = []

        # A trial run compiles the kernels, and shows which buffers are needed.
        with torch.no_grad():
            self._load(call)
        random_state = pool.device.generator.get_state()
        with pool.device.refusing_waits():
            list(self._passes(call))
        if not torch.equal(random_state, pool.device.generator.get_state()):
            raise Declined("it draws random numbers that would not be the ordinary path's")
        passes = self._passes(call)
        try:
            pool.may_allocate = False
            self.graphs = [pool.scratch.capture(lambda: next(passes)) for _ in range(1 + bool(self.seeds))]
        finally:
            pool.may_allocate = True

    def _buffer(self, role: object, like: Tensor, dim: int | None, call: Call) -> Buffer:
        shape = [call.size if at == dim else size for at, size in enumerate(like.shape)]
        return self.pool.buffer(role, shape, like.dtype, dim)

    def _passes(self, call: Call) -> Iterator[None]:
        """Runs the layer from buffers to buffers: first forward, and then backward if it has one."""
        leaves = [
            buffer.tensor.detach().requires_grad_(x.value.requires_grad)
            for buffer, x in zip(self.inputs, call.inputs, strict=True)
        ]
        leaves += map(leaf_like, call.weights)
        ends = self._forward(call, leaves)
        yield
        if ends:
            with torch.no_grad():
                self._backward(call, leaves, ends)
            yield

    def _forward(self, call: Call, leaves: list[Tensor]) -> list[Tensor]:
        draws = Draws(self.pool, 1 if call.is_filled else None)
        stash = Stash(self.pool.device.device, leaves[len(self.inputs) :]) if self.kind is Kind.KEPT else None
        with uncounted() as self.tally, stash or contextlib.nullcontext(), draws:
            result = self.setting.run(call, leaves, self.kind is not Kind.NO_GRADIENTS, is_static=True)
        if result is None:
            refusal = NeedsExactSize if call.size != call.length else Declined
            raise refusal("its code takes another course on a graph's buffers")
        if call.is_filled and call.form.has_eager_attention and not self.tally.ran_only_on("attention"):
            raise NeedsExactSize("its eager attention runs stock code")
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in flatten(result)):
            raise Declined("it returns something besides tensors, which might change with the batch")
        outputs = tensors_in([result])
        _require_own_memory(outputs, leaves, len(call.form.output_dims))
        self.result, self.draws = map_tensors(result, lambda _: _PLACE), draws.made
        dims = call.form.output_dims if call.is_filled else [None] * len(outputs)
        self.outputs = [self._buffer(("output", at), y, dims[at], call) for at, y in enumerate(outputs)]
        ends = {at: y for at, y in enumerate(outputs) if y.requires_grad}
        self.seeds = {at: self._buffer(("seed of backward", at), y, dims[at], call) for at, y in ends.items()}
        with torch.no_grad():
            for buffer, y in zip(self.outputs, outputs, strict=True):
                buffer.tensor.copy_(y)
            if stash is not None:
                self.saved = stash.gather(self.pool)
                self.read_weights, self.live_weights = sorted(stash.read_weights), sorted(stash.live_weights)
        return list(ends.values())

    def _backward(self, call: Call, leaves: list[Tensor], ends: list[Tensor]) -> None:
        found = gradients_of(ends, leaves, [seed.tensor for seed in self.seeds.values()])
        self.gradients = {}
        for at, grad in enumerate(found):
            if grad is not None:
                if grad.layout is not torch.strided:
                    raise Declined("one of its gradients is sparse")
                dim = self.inputs[at].token_dim if at < len(self.inputs) else None
                self.gradients[at] = self._buffer(("gradient", at), grad, dim, call)
                self.gradients[at].tensor.copy_(grad)

    def _load(self, call: Call) -> None:
        for buffer, x in zip(self.inputs, call.inputs, strict=True):
            self.pool.load(buffer, x.value, x.is_range)

    def _replay_forward(self, call: Call) -> None:
        self._load(call)
        for draw in self.draws:
            draw.make(call.length)
        self.graphs[0].replay()

    def forward(self, call: Call) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and what a backward pass that does not recompute will need. Call it without gradients."""
        with self.pool.lock:
            self._replay_forward(call)
            return [buffer.copy_out(call.length) for buffer in self.outputs], self.saved and self.saved.tensor.clone()

    def backward(self, call: Call, saved: Tensor | None, grads: Sequence[Tensor]) -> list[Tensor]:
        """In the order of `gradients`. With nothing saved, the generator must be where it was for forward."""
        with self.pool.lock:
            if self.saved is None or saved is None:
                self._replay_forward(call)
            else:
                self.saved.tensor.copy_(saved)
                for buffer, x in zip(self.inputs, call.inputs, strict=True):
                    if x.is_range:  # attention holds them without saving them
                        self.pool.load(buffer, x.value, x.is_range)
            for seed, grad in zip(self.seeds.values(), grads, strict=True):
                seed.copy_in_with_zeros(grad, call.length)
            self.graphs[1].replay()
            count = len(self.inputs)
            found = [buffer.copy_out(call.length) for at, buffer in self.gradients.items() if at < count]
            of_weights = [buffer.tensor for at, buffer in self.gradients.items() if at >= count]
            return [*found, *_torch.multiply_each(of_weights, 1)] if of_weights else found  # copies, in one launch

    def as_result(self, outputs: Sequence[Tensor]) -> object:
        supply = iter(outputs)
        return next(supply) if self.result is _PLACE else map_tensors(self.result, lambda _: next(supply))


def _require_own_memory(outputs: list[Tensor], leaves: list[Tensor], count: int) -> None:
    """A replay returns contiguous copies, which must pass for what the layer returns."""
    if len(outputs) != count or not all(type(y) is Tensor and y.is_contiguous() for y in outputs):
        raise Declined("it returns attention weights, or some other tensor that is not plain and contiguous")
    taken = {x.untyped_storage().data_ptr() for x in leaves}
    if len({y.untyped_storage().data_ptr() for y in outputs} - taken) != len(outputs):
        raise Declined("its results share memory with each other, its arguments or its weights")
