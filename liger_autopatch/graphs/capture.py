"""One layer's forward and backward graphs for one size, and the copies into and out of them.

`Capture.inputs` and `grad_outputs` are static buffers, which graphs share. `outputs`, `gradients` and `saved` alias the
shared scratch memory, so any other graph's replay overwrites them. The weights are read in place. The tensors that
`forward` and `backward` return are copies, and alias nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.records import Gradient, gradients_of
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.trees import leaves_of, map_tensors, tensors_in
from .activations import SavedActivations
from .call import LayerCall
from .counts import CallCounts, uncounted
from .dropout import BufferedDropout, RandomInput
from .policy import Kind
from .pool import Buffer, Pool
from .rerun import RerunContext, RerunResult, layer_with, leaf_like

# This many times the saved activations' bytes are reserved as one block. In dense and padded jobs, any factor from 1.5
# to 2.5 made the scratch memory up to a quarter smaller.
SCRATCH_TO_SAVED = 2
_PLACEHOLDER = torch.empty(0, device="meta")  # It stands for a tensor in the layer's result.


class NeedsExactSize(Declined):
    """The layer can be replayed, but not with bucket padding."""


class _GraphOutput(NamedTuple):
    """A tensor that aliases the graphs' scratch memory."""

    tensor: Tensor
    token_dim: int | None

    def copy_out(self, length: int) -> Tensor:
        tensor, dim = self
        return tensor.clone() if dim is None else torch.narrow_copy(tensor, dim, 0, length)


def gradients_here(outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Gradient]:
    """Runs backward in this thread, since a capture records only its own thread."""
    with torch.autograd.set_multithreading_enabled(False), _torch.disable_autocast():
        return gradients_of(outputs, leaves, grads)


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies all the tensors with one kernel launch."""
    return list(_torch.multiply_each(tensors, 1)) if tensors else []


class Capture:
    """It holds the weights' addresses and not the weights, so it may be replayed only for a call with its placement."""

    def __init__(self, pool: Pool, context: RerunContext, call: LayerCall, needs_warmup: bool) -> None:
        self.pool, self.context, self.kind, self.padding = pool, context, call.kind, pool.padding(call.size)
        self.size = call.size
        self.inputs = [
            self._buffer(("range" if x.is_range else "input", at), x.value, x.token_dim, call)
            for at, x in enumerate(call.inputs)
        ]
        self.outputs: list[_GraphOutput] = []
        self.constant_outputs: list[int] = []  # the indices of the outputs that need no gradient
        self.grad_outputs: dict[int, Buffer] = {}  # The key is the result's index.
        self.gradients: dict[int, _GraphOutput] = {}  # The key is an index in `LayerCall.differentiable()`.
        self.result: object = None  # the layer's result, with placeholders
        self.random_inputs: list[RandomInput] = []
        self.saved: list[Tensor] = []
        self.read_weights: list[int] = []  # `SavedActivations` explains this and `live_weights`.
        self.live_weights: list[int] = []
        self._saved_bytes = 0  # The warm-up measures this.
        self.counts = CallCounts()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        if needs_warmup:
            self._warm_up(call)
        passes = self._passes(call)
        try:
            pool.may_allocate = False
            self.graphs.append(pool.scratch.capture(lambda: next(passes)))
            if self.grad_outputs:
                self.graphs.append(pool.scratch.capture(lambda: next(passes)))
        finally:
            pool.may_allocate = True

    def _warm_up(self, call: LayerCall) -> None:
        """Compiles the kernels, allocates the buffers, and declines work that cannot be captured."""
        with torch.no_grad():
            self._load(call, True)
        random_state = self.pool.device.generator.get_state()
        with self.pool.device.refusing_syncs():
            list(self._passes(call))
        if not torch.equal(random_state, self.pool.device.generator.get_state()):
            raise Declined("it draws random numbers that would differ from eager's")

    def _buffer(self, role: object, like: Tensor, dim: int | None, call: LayerCall) -> Buffer:
        shape = [call.size if at == dim else size for at, size in enumerate(like.shape)]
        return self.pool.buffer(role, shape, like.dtype, dim)

    def _passes(self, call: LayerCall) -> Iterator[None]:
        """Runs the layer on the buffers. It yields after forward, and after backward if there is one."""
        self.pool.scratch.reserve(SCRATCH_TO_SAVED * self._saved_bytes)
        leaves = [
            buffer.tensor if x.is_range else self.padding.padded(buffer).requires_grad_(x.value.requires_grad)
            for buffer, x in zip(self.inputs, call.inputs, strict=True)
        ]
        leaves += map(leaf_like, call.weights)
        ends = self._forward(call, leaves)
        yield
        if ends:
            with torch.no_grad():
                self._backward(call, leaves, ends)
            yield

    def _forward(self, call: LayerCall, leaves: list[Tensor]) -> list[Tensor]:
        spec, borrow, layer = call.spec, self.pool.scratch.borrow, layer_with(call, call.layer, leaves)
        activations = None
        if self.kind is Kind.SAVES_ACTIVATIONS or (self.kind is Kind.CHECKPOINTED and self.pool.may_allocate):
            ranges = [leaf for leaf, x in zip(leaves, call.inputs, strict=False) if x.is_range]
            activations = SavedActivations(self.pool.device.device, leaves[len(self.inputs) :], [leaves[0], *ranges])

        def run() -> RerunResult | None:
            dropout = BufferedDropout(self.pool, 1 if call.is_padded else None)
            self.random_inputs = self.random_inputs or dropout.made
            # A torch function mode doubles the time that a capture takes.
            with dropout if spec.may_drop else contextlib.nullcontext():
                return self.context.run(call, layer, leaves, self.kind is not Kind.NO_GRADIENTS, is_static=True)

        with uncounted() as self.counts, activations or contextlib.nullcontext():
            if activations is None and self.kind is Kind.CHECKPOINTED:
                # The backward graph then holds the recomputation, which leaves out the layer's last matmul.
                with torch.enable_grad():
                    ran = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
            else:
                ran = run()
        if ran is None:
            refusal = NeedsExactSize if call.size != call.length else Declined
            raise refusal("its code takes another path on a graph's buffers")
        if call.is_padded and spec.has_eager_attention and not self.counts.ran_only_on("attention"):
            raise NeedsExactSize("its eager attention runs stock code")
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves_of(ran.result)):
            raise Declined("it returns something besides tensors, which might change with the batch")
        results = tensors_in(ran.result)
        _require_own_memory(results, leaves, spec.results)
        self.result = map_tensors(ran.result, lambda _: _PLACEHOLDER)
        outputs = [*results, *ran.stored]
        dims = spec.output_dims if call.is_padded else [None] * len(outputs)
        self.outputs = [_GraphOutput(borrow(y), dim) for y, dim in zip(outputs, dims, strict=True)]
        self.constant_outputs = [at for at, y in enumerate(outputs) if not y.requires_grad]
        ends = {at: y for at, y in enumerate(results) if y.requires_grad}
        self.grad_outputs = {at: self._buffer(("output gradient", at), y, dims[at], call) for at, y in ends.items()}
        if activations is not None:
            saved = activations.finish()
            self._saved_bytes = sum(x.nbytes for x in saved)
            if self.kind is Kind.SAVES_ACTIVATIONS:
                self.saved = [borrow(memory) for memory in saved]
                self.read_weights = sorted(activations.read_weights)
                self.live_weights = sorted(activations.live_weights)
        return list(ends.values())

    def _backward(self, call: LayerCall, leaves: list[Tensor], ends: list[Tensor]) -> None:
        padded = [at for at, x in enumerate(call.inputs) if not x.is_range]
        for at in [0] if self.kind is Kind.SAVES_ACTIVATIONS else padded:  # Other graphs have reused their memory.
            self.padding.pad_into(leaves[at].data, self.inputs[at])
        with uncounted():
            found = gradients_here(ends, leaves, [self.padding.zeroed(buffer) for buffer in self.grad_outputs.values()])
        if any(grad is not None and grad.layout is not torch.strided for grad in found):
            raise Declined("one of its gradients is sparse")
        # Hold every gradient until the last is made, or a later one could reuse an earlier one's memory.
        grads = {at: grad.contiguous() for at, grad in enumerate(found) if grad is not None}
        dims = dict(enumerate(buffer.token_dim for buffer in self.inputs))
        self.gradients = {at: _GraphOutput(self.pool.scratch.borrow(grad), dims.get(at)) for at, grad in grads.items()}

    def _load(self, call: LayerCall, runs_forward: bool, grads: Sequence[Tensor] = ()) -> None:
        """Copies the inputs in. Backward gets the hidden states and attention's ranges here, so they are not saved."""
        padding, values = self.padding, [*grads]
        padding.move_to(call.length)
        targets = [padding.real(buffer) for buffer in self.grad_outputs.values()] if grads else []
        for buffer, (value, _, is_range) in zip(self.inputs, call.inputs, strict=True):
            if is_range:
                self.pool.load_constant(buffer, value, padding)
            elif runs_forward or buffer is self.inputs[0]:
                targets.append(padding.real(buffer))
                values.append(value)
        _torch.copy_each(targets, values)
        if runs_forward and self.random_inputs:
            masks = [padding.real(x.buffer) for x in self.random_inputs]
            _torch.copy_each(masks, [x.make(mask.shape) for x, mask in zip(self.random_inputs, masks, strict=True)])

    def forward(self, call: LayerCall) -> tuple[list[Tensor], list[Tensor]]:
        """Copies of the outputs and of the saved activations. Call it without gradients."""
        with self.pool.lock:
            self._load(call, True)
            self.graphs[0].replay()
            return [output.copy_out(call.length) for output in self.outputs], _copies(self.saved)

    def backward(self, call: LayerCall, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        """Copies of `gradients`. Under checkpointing, the generator must be in the state that it had for forward."""
        recomputes, count = self.kind is Kind.CHECKPOINTED, len(self.inputs)
        with self.pool.lock:
            self._load(call, recomputes, grads)
            if saved:
                _torch.copy_each(self.saved, saved)
            self.graphs[1].replay()
            found = [grad.copy_out(call.length) for at, grad in self.gradients.items() if at < count]
            return found + _copies([grad.tensor for at, grad in self.gradients.items() if at >= count])

    def as_result(self, outputs: Sequence[Tensor]) -> object:
        supply = iter(outputs)
        return next(supply) if self.result is _PLACEHOLDER else map_tensors(self.result, lambda _: next(supply))


def _require_own_memory(outputs: list[Tensor], leaves: list[Tensor], count: int) -> None:
    """A replay returns contiguous copies, which must pass for what the layer returns."""
    if len(outputs) != count or not all(type(y) is Tensor and y.is_contiguous() for y in outputs):
        raise Declined("it returns attention weights, or some other tensor that is not plain and contiguous")
    taken = {x.untyped_storage().data_ptr() for x in leaves}
    if len({y.untyped_storage().data_ptr() for y in outputs} - taken) != len(outputs):
        raise Declined("its results share memory with each other, its arguments or its weights")
