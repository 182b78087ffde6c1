"""A linear layer of a gated activation: `y = layer(act(gate) * up)`, with `gate` and `up` as in `activations.py`.

Saves `gate` and `up`, and what `projections.py` saves of the layer. The activation's backward kernel rebuilds the
layer's input, which is not saved.
"""

from __future__ import annotations

from collections.abc import Callable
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
from liger_autopatch.ops.activation import kernels as launchers
from liger_autopatch.ops.activation import operation as activations
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.ops.linear import matmuls as gemms
from liger_autopatch.ops.linear import operation as projections
from liger_autopatch.ops.linear.matmuls import Layer, matrix
from liger_autopatch.ops.linear.operation import Projection, packed_weights, plain_layers
from liger_autopatch.ops.linear.packed import Weights, unpacked


class Spec(NamedTuple):
    variant: ActivationVariant
    scale: float  # of the adapter
    packed: Weights = ()
    is_unread: bool = False  # the result, as at the end of a checkpoint's recomputation


class Inputs(NamedTuple, Generic[T]):
    gate: T
    up: T | None
    layer: Layer[T]


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    low_rank: Tensor | None


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Tensor:
    return projections.reference(activations.reference(spec.variant, inputs.gate, inputs.up), inputs.layer, spec.scale)


def output_of(variant: ActivationVariant, gate: Tensor, up: Tensor | None, projection: Projection) -> Tensor:
    """Where no backward will follow."""
    active = launchers.forward(variant, gate, up, gate.dtype)
    return gemms.outputs_of(active, plain_layers([projection]), projection.scale)[0]


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need] | None = None) -> tuple[Tensor, Saved]:
    active = inputs.gate
    if not spec.is_unread or inputs.layer.lora_a is not None:
        active = launchers.forward(spec.variant, inputs.gate, inputs.up, inputs.gate.dtype)
    if spec.is_unread:
        (y,), (layer,), low_rank = gemms.saved_without_outputs(active, (inputs.layer,), spec.scale)
    else:
        (y,), (layer,), low_rank = projections.multiply(active, (inputs.layer,), spec.scale, spec.packed)
    return y, Saved(Inputs(inputs.gate, inputs.up, layer), low_rank)


def backward(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Gradient]:
    gate, up, layer = saved.inputs
    layers, grads, wanted = (layer,), (matrix(grad),), (needs.layer,)
    grad_low_rank = gemms.low_rank_gradient(layers, saved.low_rank, grads, spec.scale)
    # These rows are first the gradient of the layer's input. The kernel then writes the input itself over them.
    rows = gemms.input_gradient(unpacked(layers, spec.packed), grads, grad_low_rank, grad.dtype)
    found = launchers.backward(spec.variant, gate, up, rows, rebuild_y=gemms.reads_input(wanted))
    (grad_layer,) = gemms.parameter_gradients(rows, layers, saved.low_rank, grads, grad_low_rank, wanted)
    return Inputs(found.gate, found.up, grad_layer)


def _restore(spec: Spec, saved: Saved, grad: Tensor, needs: Inputs[Need]) -> Inputs[Tensor]:
    gate, up, layer = saved.inputs
    (layer,) = unpacked([layer], spec.packed)
    return Inputs(gate, up, projections.restore_layer(layer, gate, gate.shape[-1], grad.shape[-1], needs.layer))


def _sampled(spec: Spec, layer: Layer[Tensor], dtype: torch.dtype) -> tuple[Spec, Layer]:
    return Spec(spec.variant, 0.5), projections.sampled_layer(layer, spec.packed[0] if spec.packed else None, dtype)


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs]:
    spec, layer = _sampled(spec, inputs.layer, inputs.gate.dtype)
    return spec, Inputs(samples.rows(inputs.gate), samples.rows(inputs.up), layer)


def sampler_after_projections(make_spec: Callable[[projections.Spec, Spec], tuple]) -> Sampler:
    """For a whole MLP, whose spec and inputs are those of `projections.py` and then this operation's spec and layer."""

    def describe(specs: tuple[projections.Spec, Spec], inputs: tuple) -> tuple[tuple, tuple]:
        (first_spec, spec), (first, down) = specs, inputs
        parts, first = projections.sampled(first_spec, first)
        if spec.variant.function == "relu":  # A norm's result is inexact, so rounding could flip a derivative.
            parts = None, projections.NO_SOURCE, first_spec.copies_input
        spec, down = _sampled(spec, down, first_spec.dtype)
        return (parts, spec), tuple.__new__(type(inputs), (first, down))

    def complete(specs: tuple, inputs: tuple) -> tuple[tuple, tuple]:
        (parts, spec), (first, down) = specs, inputs
        first_spec, first = projections.completed(parts, first)
        return make_spec(first_spec, spec), tuple.__new__(type(inputs), (first, down))

    return Sampler(describe, complete, device=lambda spec, inputs: inputs.first.x.device)


_operation = Operation("GatedProjection", forward, backward, reference, _restore, sampler=Sampler(_describe))


def spec_of(variant: ActivationVariant, projection: Projection, is_unread: bool) -> Spec:
    return Spec(variant, projection.scale, packed_weights((projection,)), is_unread)


def run(variant: ActivationVariant, gate: Tensor, up: Tensor | None, projection: Projection) -> Tensor:
    """For launchable tensors, and a layer that has passed `projections.require_fit`."""
    if may_launch_directly():
        return output_of(variant, gate, up, projection)
    inputs = Inputs(gate, up, projection.layer)
    return recompute.run_sparingly(run, lambda is_last: _operation(spec_of(variant, projection, is_last), inputs))
