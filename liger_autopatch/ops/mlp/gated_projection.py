"""A gated activation and the linear layer after it: `y = layer(act(gate) * up)`.

`gate` and `up` are as in `activation/operation.py`, and `y` is (..., out). Saves `gate`, `up`, and what
`linear/operation.py` saves of the layer. The activation's backward kernel recomputes the layer's input.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import recompute
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.activation import kernels as activation_kernels
from liger_autopatch.ops.activation import operation as activation_op
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.ops.linear import matmuls
from liger_autopatch.ops.linear import operation as linear_op
from liger_autopatch.ops.linear.matmuls import Layer, Weights, matrix, unpacked
from liger_autopatch.ops.linear.operation import Projection, packed_weights, plain_layers


class Spec(NamedTuple):
    variant: ActivationVariant
    scale: float  # the adapter's scale
    packed: Weights = ()
    is_unread: bool = False  # Nothing reads the output, as at the end of a checkpoint's recomputation.


class Inputs(NamedTuple, Generic[T]):
    gate: T
    up: T | None
    layer: Layer[T]


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    low_rank: Tensor | None


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Tensor:
    return linear_op.reference(activation_op.reference(spec.variant, inputs.gate, inputs.up), inputs.layer, spec.scale)


def output_of(variant: ActivationVariant, gate: Tensor, up: Tensor | None, projection: Projection) -> Tensor:
    """Computes only the output, for calls that have no backward pass."""
    active = activation_kernels.forward(variant, gate, up, gate.dtype)
    return matmuls.outputs_of(active, plain_layers([projection]), projection.scale)[0]


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need] | None = None) -> tuple[Tensor, Saved]:
    active = inputs.gate
    if not spec.is_unread or inputs.layer.lora_a is not None:
        active = activation_kernels.forward(spec.variant, inputs.gate, inputs.up, inputs.gate.dtype)
    if spec.is_unread:
        (y,), (layer,), low_rank = matmuls.saved_without_outputs(active, (inputs.layer,), spec.scale)
    else:
        (y,), (layer,), low_rank = linear_op.multiply(active, (inputs.layer,), spec.scale, spec.packed)
    return y, Saved(Inputs(inputs.gate, inputs.up, layer), low_rank)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    gate, up, layer = saved.inputs
    layers, grads, wanted = (layer,), (matrix(grad),), (needs.layer,)
    grad_low_rank = matmuls.low_rank_gradient(layers, saved.low_rank, grads, spec.scale)
    # `rows` starts as the gradient of the layer's input. The kernel then overwrites it with that input.
    rows = matmuls.input_gradient(unpacked(layers, spec.packed), grads, grad_low_rank, grad.dtype)
    found = activation_kernels.backward(spec.variant, gate, up, rows, rebuild_y=matmuls.reads_input(wanted))
    (grad_layer,) = matmuls.parameter_gradients(rows, layers, saved.low_rank, grads, grad_low_rank, wanted)
    return Inputs(found.gate, found.up, grad_layer)


def _restore(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Tensor]:
    gate, up, layer = saved.inputs
    (layer,) = unpacked([layer], spec.packed)
    return Inputs(gate, up, linear_op.restore_layer(layer, gate, gate.shape[-1], grad.shape[-1], needs.layer))


def sampled(spec: Spec, layer: Layer[Tensor], dtype: torch.dtype) -> tuple[Spec, Layer]:
    return Spec(spec.variant, 0.5), linear_op.sampled_layer(layer, spec.packed[0] if spec.packed else None, dtype)


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs]:
    spec, layer = sampled(spec, inputs.layer, inputs.gate.dtype)
    return spec, Inputs(samples.rows(inputs.gate), samples.rows(inputs.up), layer)


_operation = Operation("GatedProjection", forward, backward, reference, _restore, sampler=Sampler(_describe))


def spec_of(variant: ActivationVariant, projection: Projection, is_unread: bool) -> Spec:
    return Spec(variant, projection.scale, packed_weights((projection,)), is_unread)


def run(variant: ActivationVariant, gate: Tensor, up: Tensor | None, projection: Projection) -> Tensor:
    """Kernels must be able to read the tensors, and the layer must have passed `linear_op.require_fit`."""
    if may_launch_directly():
        return output_of(variant, gate, up, projection)
    inputs = Inputs(gate, up, projection.layer)
    return recompute.run_sparingly(run, lambda is_last: _operation(spec_of(variant, projection, is_last), inputs))
