"""A run's forward and backward graphs for one size, and the copies into and out of them.

`Capture.inputs` and `grad_outputs` are static buffers, which graphs share. `outputs`, `gradients` and `copied` alias
shared memory, which any other graph's replay overwrites. `held` is the capture's own. The weights are read in place,
unless they are `staged` in static buffers. The tensors that `forward` and `backward` return are copies, and alias
nothing.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.records import Gradient, gradients_of
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.trees import leaves_of, map_tensors, tensors_in
from . import corners, loop
from .activations import SavedActivations
from .call import GraphSpec, LayerCall, is_dense
from .corners import Axes
from .counts import CallCounts, uncounted
from .dropout import BufferedDropout, RandomInput
from .policy import NO_ROOM, Kind
from .pool import Buffer, Pool, SavedMemory, copies_of
from .rerun import RerunContext, RerunResult, checkpointed, layers_with, leaf_like

_PLACEHOLDER = torch.empty(0, device="meta")  # It stands for a tensor in the layer's result.


class NeedsExactSize(Declined):
    """The layer can be replayed, but not with bucket padding."""


class TooLarge(Declined):
    """The graphs would need more scratch memory than they may have."""


class _GraphOutput(NamedTuple):
    """A tensor that aliases the graphs' scratch memory."""

    tensor: Tensor
    token_dim: int | None
    axes: Axes | None = None  # If it is set, only a corner of the tensor is real.

    def copy_out(self, call: LayerCall) -> Tensor:
        tensor, dim, axes = self
        if axes is not None:
            return corners.copy_out(tensor, axes.shape(tensor, call.length, call.other_length))
        return tensor.clone() if dim is None else torch.narrow_copy(tensor, dim, 0, call.length)


def gradients_here(outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Gradient]:
    """Runs backward in this thread, since a capture records only its own thread."""
    with torch.autograd.set_multithreading_enabled(False), _torch.disable_autocast():
        return gradients_of(outputs, leaves, grads)


class Capture:
    """It holds the weights' addresses and not the weights, so it may be replayed only for a call with its placement."""

    def __init__(
        self, pool: Pool, context: RerunContext, call: LayerCall, size: int, holds: bool, room: int | None
    ) -> None:
        """`room` is the scratch memory that it may need, which a warm-up measures. None skips the warm-up."""
        self.pool, self.context, self.size, self.padding = pool, context, size, pool.padding(size)
        self.kind, self.holds, self.order = call.kind, holds, next(pool.orders)
        self.inputs = [
            self._buffer(("range" if x.is_range else "input", at), x.value, x.token_dim)
            if x.axes is None
            else pool.buffer(("input", at), x.axes.shape(x.value, size, call.other_size), x.value.dtype)
            for at, x in enumerate(call.inputs)
        ]
        if call.strides:
            role, tensor, _ = self.inputs[0]
            self.inputs[0] = Buffer(role, tensor.as_strided(tensor.shape, call.strides), None)
        self.corners = [buffer.tensor for buffer, x in zip(self.inputs, call.inputs, strict=True) if x.axes is not None]
        weights = enumerate(call.weights if call.is_staged else ())
        self.staged = [self._buffer(("weight", at), x, None).tensor for at, x in weights]
        self.outputs: list[_GraphOutput] = []  # each layer's results and then its keys and values, layer by layer
        self.constant_outputs: list[int] = []  # the indices of the outputs that need no gradient
        self.grad_outputs: dict[int, Buffer] = {}  # The key is the index in `outputs` of a last layer's result.
        self.gradients: dict[int, _GraphOutput] = {}  # The key is an index in `LayerCall.differentiable()`.
        self.result: object = None  # a layer's result, with placeholders
        self.random_inputs: list[RandomInput] = []
        self.held: list[Tensor] = []  # Backward reads these, `copied` and `saved_corners`.
        self.copied: list[Tensor] = []
        self.saved_corners: list[Tensor] = []
        self.read_weights: list[int] = []  # `SavedActivations` explains this and `live_weights`.
        self.live_weights: list[int] = []
        self._scratch_bytes = 0  # The warm-up measures this.
        self.counts = CallCounts()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        if room is not None:
            self._warm_up(call)
            gradients = [x for x in call.weights if x.requires_grad]
            if self._scratch_bytes + sum(x.nbytes for x in (*gradients, *self.staged)) > room:
                raise TooLarge(NO_ROOM)
        passes = self._passes(call)
        self.graphs.append(pool.capture(lambda: next(passes), holds))
        if self.grad_outputs:
            self.graphs.append(pool.capture(lambda: next(passes)))

    def _warm_up(self, call: LayerCall) -> None:
        """Compiles the kernels, allocates the buffers, and declines work that cannot be captured."""
        with torch.no_grad():
            self._load(call, call.weights, True)
        random_state = self.pool.device.generator.get_state()
        with self.pool.device.refusing_syncs():
            list(self._passes(call))
        if not torch.equal(random_state, self.pool.device.generator.get_state()):
            raise Declined("it draws random numbers that would differ from eager's")

    def _buffer(self, role: object, like: Tensor, dim: int | None) -> Buffer:
        shape = [self.size if at == dim else size for at, size in enumerate(like.shape)]
        return self.pool.buffer(role, shape, like.dtype, dim)

    def _passes(self, call: LayerCall) -> Iterator[None]:
        """Runs the layers on the buffers. It yields after forward, and after backward if there is one."""
        self.pool.scratch.reserve(0 if self.holds else self._scratch_bytes)
        leaves = [
            buffer.tensor if x.is_range else self.padding.padded(buffer).requires_grad_(x.value.requires_grad)
            for buffer, x in zip(self.inputs, call.inputs, strict=True)
        ]
        leaves += map(leaf_like, call.weights, self.staged or call.weights)
        ends = self._forward(call, leaves)
        yield
        if ends:
            with torch.no_grad():
                self._backward(call, leaves, ends)
            yield

    def _run_layer(self, call: LayerCall, layer: nn.Module, inputs: Sequence[Tensor]) -> RerunResult:
        dropout = BufferedDropout(self.pool, 1 if call.is_padded else None)
        self.random_inputs = self.random_inputs or dropout.made
        # A torch function mode doubles the time that a capture takes.
        with dropout if call.spec.may_drop else contextlib.nullcontext():
            ran = self.context.run(call, layer, inputs, self.size)
        if ran is None:
            refusal = NeedsExactSize if self.size != call.length else Declined
            raise refusal("its code takes another path on a graph's buffers")
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves_of(ran.result)):
            raise Declined("it returns something besides tensors, which might change with the batch")
        return ran

    def _forward(self, call: LayerCall, leaves: list[Tensor]) -> list[Tensor]:
        spec, scratch, is_warm_up = call.spec, self.pool.scratch, self.pool.may_allocate
        (hidden, *others), weights = leaves[: len(self.inputs)], leaves[len(self.inputs) :]
        ranges = [leaf for leaf, x in zip(leaves, call.inputs, strict=False) if x.is_range]
        activations = SavedActivations(self.pool.device.device, weights, [hidden, *ranges])
        outputs, between = list[Tensor](), list[Tensor]()
        with uncounted() as self.counts:
            for layer in layers_with(call, call.layers, leaves):
                run = functools.partial(self._run_layer, call, layer, (hidden, *others))
                between += [hidden] * bool(outputs)
                # The warm-up measures the activations of one checkpointed layer.
                if self.kind is Kind.CHECKPOINTED and (outputs or not is_warm_up):
                    ran = checkpointed(run)
                else:
                    with activations:
                        ran = run()
                results = spec.own_results(ran.result)
                _require_own_memory(results, [hidden, *leaves], call)
                hidden, start = results[0], len(outputs)
                outputs += (*results, *ran.stored)
        saved = activations.finish()
        if (
            (call.is_padded or call.other_size)
            and spec.has_eager_attention
            and not self.counts.ran_only_on("attention")
        ):
            raise NeedsExactSize("its eager attention runs stock code")
        self.result = map_tensors(ran.result, lambda _: _PLACEHOLDER)
        dims = spec.output_dims * len(call.layers) if call.is_padded else [None] * len(outputs)
        self.outputs = [_GraphOutput(scratch.borrow(y), dim) for y, dim in zip(outputs, dims, strict=True)]
        for at, other in enumerate(spec.output_encoder_dims * len(call.layers) if call.other_size else ()):
            if other:
                self.outputs[at] = self.outputs[at]._replace(axes=Axes((), other))
        self.constant_outputs = [at for at, y in enumerate(outputs) if not y.requires_grad]
        ends = {at: y for at, y in enumerate(results) if y.requires_grad}
        self.grad_outputs = {start + at: self._buffer(("output gradient", at), y, dims[at]) for at, y in ends.items()}
        if is_warm_up:
            # A layer needs about as much scratch again as it saves. Reserved as one block, it is up to a quarter less.
            count = len(call.layers) if self.kind is Kind.SAVES_ACTIVATIONS else 1
            self._scratch_bytes = sum(x.nbytes for x in saved) // count * (1 if self.holds else count + 1)
        elif self.kind is Kind.CHECKPOINTED:
            self.copied = [scratch.borrow(x) for x in between]
        else:
            shared = {x.untyped_storage().data_ptr() for x in self.corners}
            self.saved_corners = [x for x in saved if x.untyped_storage().data_ptr() in shared]
            saved = [x for x in saved if x.untyped_storage().data_ptr() not in shared]
            self.held = [scratch.hold(x) for x in saved if self.holds and not self.pool.is_buffer(x)]
            self.copied = [scratch.borrow(x) for x in saved if not self.holds or self.pool.is_buffer(x)]
            self.read_weights, self.live_weights = sorted(activations.read_weights), sorted(activations.live_weights)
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
        dims = {at: (self.inputs[at].token_dim, x.axes) for at, x in enumerate(call.inputs)}
        borrow = self.pool.scratch.borrow
        self.gradients = {at: _GraphOutput(borrow(grad), *dims.get(at, (None, None))) for at, grad in grads.items()}

    def _load(
        self, call: LayerCall, weights: list[Tensor], runs_forward: bool, grads: Sequence[Tensor] = (),
        has_corners: bool = False,
    ) -> None:  # fmt: skip
        """Copies the inputs in. Backward gets the hidden states and attention's ranges here, so they are not saved."""
        padding, values, self.pool.corners = self.padding, [*grads], None
        if self.staged:
            _torch.copy_each(self.staged, weights)
        padding.move_to(call.length)
        targets = [padding.real(buffer) for buffer in self.grad_outputs.values()] if grads else []
        for buffer, (value, _, is_range, axes) in zip(self.inputs, call.inputs, strict=True):
            if is_range:
                self.pool.load_constant(buffer, value, padding)
            elif runs_forward and axes is not None:
                if not has_corners:
                    corners.load(buffer.tensor, value)
            elif runs_forward or buffer is self.inputs[0]:
                targets.append(padding.real(buffer))
                values.append(value)
        _torch.copy_each(targets, values)
        if runs_forward and self.random_inputs:
            masks = [padding.real(x.buffer) for x in self.random_inputs]
            drawn = [(mask, x.draw(mask)) for x, mask in zip(self.random_inputs, masks, strict=True)]
            if elsewhere := [(mask, value) for mask, value in drawn if value is not mask]:
                _torch.copy_each(*zip(*elsewhere, strict=True))

    def forward(self, call: LayerCall) -> tuple[list[Tensor], SavedMemory]:
        """Copies of the outputs, and the saved activations. Call it without gradients."""
        with self.pool.lock:
            self.pool.vacate(self.order)
            loaded = self._load_forward(call)
            self.graphs[0].replay()
            saved = SavedMemory(self.copied, self.held)
            if self.held:
                self.pool.pending.append((self.order, weakref.ref(saved)))
            outputs = [output.copy_out(call) for output in self.outputs]
            if loaded is not None:
                saved.add(self.saved_corners, [*map(loaded.copy_of, self.saved_corners)])
                if loaded.is_in_stack:
                    loaded.result = weakref.ref(outputs[-len(outputs) // len(call.layers)])
                    self.pool.corners = loaded
            return outputs, saved

    def _load_forward(self, call: LayerCall) -> corners.Loaded | None:
        """Keeps the corners that the layer before has loaded, if they are this call's too."""
        if not self.corners:
            self._load(call, call.weights, True)
            return None
        values, last = [x.value for x in call.inputs if x.axes is not None], self.pool.corners
        is_in_stack = loop.is_called_by_model(call.layers[0])
        kept = last if is_in_stack and last is not None and last.serves(call.args[1], self.corners, values) else None
        self._load(call, call.weights, True, has_corners=kept is not None)
        return kept or corners.Loaded(self.corners, values, is_in_stack)

    def backward(
        self, call: LayerCall, saved: SavedMemory, grads: Sequence[Tensor], weights: list[Tensor]
    ) -> list[Tensor]:
        """Copies of `gradients`. Under checkpointing, the generator must be in the state that it had for forward.

        `weights` are the values to stage, if the call's weights are staged.
        """
        recomputes, count = self.kind is Kind.CHECKPOINTED, len(self.inputs)
        with self.pool.lock:
            if not _torch.is_graph_kept():  # This is their last use, and the graph may overwrite them.
                saved.held = []
            self.pool.vacate(self.order)
            self._load(call, weights, recomputes, grads)
            if saved.copies:
                _torch.copy_each(saved.memory, saved.copies)
            self.graphs[1].replay()
            found = [grad.copy_out(call) for at, grad in self.gradients.items() if at < count]
            return found + copies_of([grad.tensor for at, grad in self.gradients.items() if at >= count])

    def as_result(self, spec: GraphSpec, outputs: Sequence[Tensor], arguments: object) -> object:
        if self.result is _PLACEHOLDER:
            return outputs[0]
        return spec.with_results(self.result, outputs, tensors_in(arguments) if spec.passed_on else ())


def _require_own_memory(outputs: list[Tensor], leaves: list[Tensor], call: LayerCall) -> None:
    """A replay returns copies, which must pass for what the layer returns. Without bucket padding they keep strides."""
    has_layout = Tensor.is_contiguous if call.is_padded else is_dense
    if len(outputs) != call.spec.results or not all(type(y) is Tensor and has_layout(y) for y in outputs):
        raise Declined("it returns attention weights, or some other tensor that is not plain and contiguous")
    taken = {x.untyped_storage().data_ptr() for x in leaves}
    if len({y.untyped_storage().data_ptr() for y in outputs} - taken) != len(outputs):
        raise Declined("its results share memory with each other, its arguments or its weights")
