"""A whole gated MLP: `y = down(act(gate(x)) * up(x))`. It is one autograd node, because each node costs CPU time.

`x` is (..., in) and `y` is (..., out). It runs `linear/operation.py` and then `gated_projection.py`, and saves what
they save. For a second derivative it also saves `x` and the first layers, even if they are frozen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic

from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import recompute
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import Unsupported, cast, matmul_dtype
from liger_autopatch.core.validation.first_use import may_launch_directly
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.activation.functions import FUNCTIONS
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.ops.linear import matmuls
from liger_autopatch.ops.linear import operation as linear_op
from liger_autopatch.ops.linear.matmuls import Layer, unpacked
from liger_autopatch.ops.linear.operation import NormSource, Projection, plain_layers
from liger_autopatch.ops.norm import operation as norm_op
from . import gated_projection


class Spec(NamedTuple):
    first: linear_op.Spec
    second: gated_projection.Spec


class Inputs(NamedTuple, Generic[T]):
    first: linear_op.Inputs[T]  # x with the gate and up layers, or with the one layer that packs both
    down: Layer[T]


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]
    first_low_rank: Tensor | None
    source: linear_op.NormOperands
    gate: Tensor
    up: Tensor | None
    down_low_rank: Tensor | None

    @property
    def first(self) -> linear_op.Saved:
        return linear_op.Saved(self.inputs.first, self.first_low_rank, self.source)

    @property
    def second(self) -> gated_projection.Saved:
        down: Layer = self.inputs.down
        return gated_projection.Saved(gated_projection.Inputs(self.gate, self.up, down), self.down_low_rank)


def _second_inputs(projected: Sequence[Tensor], down: Layer[Tensor]) -> gated_projection.Inputs[Tensor]:
    gate, *up = projected
    return gated_projection.Inputs(gate, up[0] if up else None, down)


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Tensor:
    projected = [linear_op.reference(inputs.first.x, layer, spec.first.scale) for layer in inputs.first.layers]
    return gated_projection.reference(spec.second, _second_inputs(projected, inputs.down))


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Tensor, Saved]:
    x, _, given = inputs.first
    projected, layers, low_rank = linear_op.multiply(x, given, spec.first.scale, spec.first.packed)
    y, second = gated_projection.forward(spec.second, _second_inputs(projected, inputs.down))
    if [layer for layer in given if layer.bias is not None]:  # Stock saves no bias, so the user may modify it.
        biases = [norm_op.copied_if(True, layer.bias) for layer in given]
        layers = tuple([layer._replace(bias=bias) for layer, bias in zip(layers, biases, strict=True)])
    source, (gate, up, down) = linear_op.take_source(spec.first), second.inputs
    kept: Inputs = Inputs(linear_op.Inputs(linear_op.kept_input(spec.first, x, source), None, layers), down)
    return y, Saved(kept, low_rank, source, gate, up, second.low_rank)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    second_needs = gated_projection.Inputs(grad.dtype, grad.dtype, needs.down)
    second = gated_projection.backward(spec.second, saved.second, grad, second_needs)
    grads = (second.gate,) if saved.up is None else (second.gate, second.up)
    return Inputs(linear_op.backward(spec.first, saved.first, grads, needs.first), second.layer)


def with_unpacked(spec: Spec, inputs: Inputs) -> Inputs:
    (down,) = unpacked([inputs.down], spec.second.packed)
    return Inputs(inputs.first._replace(layers=unpacked(inputs.first.layers, spec.first.packed)), down)


def _restore(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Tensor]:
    first, down = with_unpacked(spec, saved.inputs)
    down = linear_op.restore_layer(down, saved.gate, saved.gate.shape[-1], grad.shape[-1], needs.down)
    return Inputs(first._replace(x=linear_op.restore_input(spec.first, saved.first)), down)


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[tuple, Inputs]:
    parts, first = linear_op.sampled(spec.first, inputs.first)
    if FUNCTIONS[spec.second.variant.function].has_derivative_jump:
        # The sample leaves out the norm, whose rounding errors could move a value across the derivative's jump.
        parts = None, linear_op.NO_OPERANDS, spec.first.copies_input
    second, down = gated_projection.sampled(spec.second, inputs.down, spec.first.dtype)
    return (parts, second), Inputs(first, down)


def _complete(described: tuple, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs[Tensor]]:
    parts, second = described
    first_spec, first = linear_op.completed(parts, inputs.first)
    return Spec(first_spec, second), Inputs(first, inputs.down)


def count_first_layers(inputs: Inputs[Tensor]) -> int:
    return len(inputs.first.layers)


SAMPLER = Sampler(_describe, _complete, device=lambda spec, inputs: inputs.first.x.device)
_operation = Operation("Mlp", forward, backward, reference, _restore, form_of=count_first_layers, sampler=SAMPLER)


def require_fit(variant: ActivationVariant, x: Tensor, layers: Sequence[Projection], down: Projection) -> None:
    dtype, shapes = matmul_dtype(x), {layer.shape for layer in layers}
    if len(shapes) != 1:
        raise Unsupported("gate and up differ in shape")
    linear_op.require_fit((down,), shapes.pop()[0] // (1 + variant.is_packed), dtype)
    linear_op.require_fit(layers, x.shape[-1], dtype)


def run(
    variant: ActivationVariant, x: Tensor, layers: Sequence[Projection], down: Projection, source: NormSource | None,
    copies_input: bool = False,
) -> Tensor:  # fmt: skip
    """Kernels must be able to read the tensors. `layers` are gate and up, or the one layer that packs both."""
    require_fit(variant, x, layers, down)
    dtype = matmul_dtype(x)
    if may_launch_directly():
        scale = next((layer.scale for layer in layers if layer.lora_a is not None), 1.0)
        gate, *up = matmuls.outputs_of(cast(x, dtype), plain_layers(layers), scale)
        return gated_projection.output_of(variant, gate, up[0] if up else None, down)
    first_spec, first = linear_op.prepare(cast(x, dtype), layers, source, copies_input)

    def operate(is_last: bool) -> Tensor:
        return _operation(Spec(first_spec, gated_projection.spec_of(variant, down, is_last)), Inputs(first, down.layer))

    return recompute.run_sparingly(run, operate)
