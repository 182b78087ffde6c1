"""The gated MLP of `operation.py` in slices of tokens, so that its wide activations never exist for the whole batch.

Saves only its input and its layers. Backward recomputes each slice's gate and up, so a checkpoint's recomputation that
ends with the MLP can skip them. The layers' gradients are summed over the slices in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import recompute
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, map_record, with_leaves
from liger_autopatch.core.runtime import cast, ceil_div, matmul_dtype
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.validation.first_use import may_launch_directly
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.ops.linear import matmuls
from liger_autopatch.ops.linear import operation as linear_op
from liger_autopatch.ops.linear.matmuls import Layer, matrix
from liger_autopatch.ops.linear.operation import NormSource, Projection
from liger_autopatch.ops.norm import operation as norm_op
from . import gated_projection, operation
from .operation import SAMPLER, Inputs, Spec, count_first_layers, reference

TILED_ABOVE = 2**31  # bytes of gate and up
SLICE_BYTES = 2**29
GRADIENT_BYTES = 8  # Tiling costs each trained weight a slice's gradient and the running sum, both in fp32.


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]
    source: linear_op.NormOperands


def is_due(x: Tensor, layers: Sequence[Projection], down: Projection) -> bool:
    weights = [layer.weight for layer in (*layers, down) if layer.weight is not None]
    trained = sum(weight.numel() for weight in weights if weight.requires_grad and torch.is_grad_enabled())
    row_bytes = sum(layer.shape[0] for layer in layers) * matmul_dtype(x).itemsize
    return x.shape[:-1].numel() * row_bytes > TILED_ABOVE + GRADIENT_BYTES * trained


def _slices(spec: Spec, layers: Sequence[Layer]) -> list[slice]:
    """The slices have equal sizes, so that none is too short to fill the GPU."""
    rows = spec.first.shape[:-1].numel()
    row_bytes = sum(len(layer.weight) for layer in layers if layer.weight is not None) * spec.first.dtype.itemsize
    size = ceil_div(rows, min(ceil_div(rows * row_bytes, SLICE_BYTES), rows))
    return [slice(start, start + size) for start in range(0, rows, size)]


def _rows(x: Tensor | None, span: slice) -> Tensor | None:
    return None if x is None else matrix(x)[span]


def _layers_of_slice(inputs: Inputs, span: slice) -> list[Layer]:
    return [layer._replace(mask=_rows(layer.mask, span)) for layer in (*inputs.first.layers, inputs.down)]


def _as_read(layer: Layer[Tensor], like: Tensor) -> Layer[Tensor]:
    """Returns the layer as it is saved. The bias is copied, because stock saves none and the user may modify it."""
    x = like.new_zeros((1, 0 if layer.lora_a is None else layer.lora_a.shape[1]))
    (kept,) = matmuls.saved_without_outputs(x, (layer._replace(mask=None),), 1.0).layers
    return kept._replace(bias=norm_op.copied_if(True, layer.bias), mask=layer.mask)


def _output(spec: Spec, inputs: Inputs) -> Tensor:
    x, inputs = inputs.first.x, operation.with_unpacked(spec, inputs)
    assert inputs.down.weight is not None
    y, rows = x.new_empty((*x.shape[:-1], len(inputs.down.weight))), matrix(x)
    for span in _slices(spec, inputs.first.layers):
        *layers, down = _layers_of_slice(inputs, span)
        gate, *up = matmuls.outputs_of(rows[span], layers, spec.first.scale)
        last = Projection(**down._asdict(), scale=spec.second.scale)
        matrix(y)[span] = gated_projection.output_of(spec.second.variant, gate, up[0] if up else None, last)
    return y


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    x, source = inputs.first.x, linear_op.take_source(spec.first)
    layers, down = tuple(_as_read(layer, x) for layer in inputs.first.layers), _as_read(inputs.down, x)
    y = x.new_empty(0) if spec.second.is_unread else _output(spec, Inputs(linear_op.Inputs(x, None, layers), down))
    first = linear_op.Inputs(linear_op.kept_input(spec.first, x, source), None, layers)
    return y, Saved(Inputs(first, down), source)


def _backward_of_slice(spec: Spec, saved: Saved, span: slice, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    first, source = saved.inputs.first, saved.source._replace(x=_rows(saved.source.x, span))
    x = linear_op.input_rows(spec.first, linear_op.Saved(first._replace(x=_rows(first.x, span)), None, source))
    assert x is not None
    plain = linear_op.Spec(spec.first.scale, x.shape, x.dtype, None, False, [])
    own = Spec(plain, spec.second._replace(packed=(), is_unread=True))
    *layers, down = _layers_of_slice(saved.inputs, span)
    inputs = Inputs(linear_op.Inputs(x, None, tuple(layers)), down)
    return operation.backward(own, operation.forward(own, inputs, needs)[1], grad[span], needs)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    wide = map_record(lambda _: torch.float32, needs)
    grad, saved = matrix(grad), saved._replace(inputs=operation.with_unpacked(spec, saved.inputs))
    totals: list[Gradient] = []
    grad_x = grad.new_empty(spec.first.shape, dtype=spec.first.dtype) if needs.first.x else None
    for span in _slices(spec, saved.inputs.first.layers):
        own_x, *found = leaves_of(_backward_of_slice(spec, saved, span, grad, wide))
        if grad_x is not None:
            matrix(grad_x)[span] = own_x
        totals = [a if a is None else a.add_(b) for a, b in zip(totals, found, strict=True)] if totals else found
        del own_x, found  # This frees them before the next slice allocates its own.
    return with_leaves(saved.inputs, [grad_x, *totals])


def _restore(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs:
    first, down = operation.with_unpacked(spec, saved.inputs)
    x = linear_op.restore_input(spec.first, linear_op.Saved(first, None, saved.source))
    return Inputs(first._replace(x=x), down)


_operation = Operation("TiledMlp", forward, backward, reference, _restore, form_of=count_first_layers, sampler=SAMPLER)


def run(
    variant: ActivationVariant, x: Tensor, layers: Sequence[Projection], down: Projection, source: NormSource | None,
    copies_input: bool = False,
) -> Tensor:  # fmt: skip
    """Takes the same arguments as `operation.run`."""
    operation.require_fit(variant, x, layers, down)
    first_spec, first = linear_op.prepare(cast(x, matmul_dtype(x)), layers, source, copies_input)

    def spec(is_last: bool) -> Spec:
        return Spec(first_spec, gated_projection.spec_of(variant, down, is_last))

    if may_launch_directly():
        return _output(spec(False), Inputs(first, down.layer))
    return recompute.run_sparingly(run, lambda is_last: _operation(spec(is_last), Inputs(first, down.layer)))
