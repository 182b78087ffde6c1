"""The second half of a pre-norm layer as one node of the autograd graph: `total = x + branch`, `y = mlp(norm(total))`.

It is `residual_norm.py`, for a norm with no bias, followed by `mlp.py`. It saves what they save.
"""

from __future__ import annotations

from typing import Generic

from torch import Tensor
from typing_extensions import NamedTuple

from .. import recompute
from ..kernels.runtime import cast
from . import mlp, projections, residual_norm
from .operation import Operation
from .records import Gradient, Need, T, map_tensors


class Spec(NamedTuple):
    norm: residual_norm.Spec
    mlp: mlp.Spec


class Inputs(NamedTuple, Generic[T]):
    norm: residual_norm.Inputs[T]
    mlp: mlp.Inputs[T]  # without x


class Outputs(NamedTuple, Generic[T]):
    y: T
    total: T
    total_copy: T | None  # these two are outputs so that a second derivative can flow through them
    weight_copy: T | None


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]
    norm: residual_norm.Saved
    mlp: mlp.Saved  # without its inputs


def _with_x(inputs: mlp.Inputs, x: object) -> mlp.Inputs:
    return mlp.Inputs(projections.Inputs(x, None, inputs.first.layers), inputs.down)


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    normed = residual_norm.reference(spec.norm, inputs.norm)
    y = mlp.reference(spec.mlp, _with_x(inputs.mlp, normed.y.to(spec.mlp.first.dtype)))
    return Outputs(y, normed.total, normed.total_copy, normed.weight_copy)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Outputs[Tensor], Saved]:
    normed, first = residual_norm.forward(spec.norm, inputs.norm, needs.norm)
    if spec.norm.copies_parameters:
        spec.mlp.first.handover.append(projections.Source(first.total, normed.weight_copy))
    x = cast(normed.y, spec.mlp.first.dtype) if normed.cast_y is None else normed.cast_y
    y, second = mlp.forward(spec.mlp, _with_x(inputs.mlp, x), needs.mlp)
    saved = Saved(Inputs(first.inputs, second.inputs), first, second._replace(inputs=None))  # type: ignore[arg-type]
    return Outputs(y, normed.total, normed.total_copy, normed.weight_copy), saved


def backward(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    found: mlp.Inputs
    normed: residual_norm.Outputs
    if grads.y is None:
        found = map_tensors(lambda _: None, needs.mlp)
    else:
        second = saved.mlp._replace(inputs=saved.inputs.mlp)
        found = mlp.backward(spec.mlp, second, grads.y, _with_x(needs.mlp, spec.mlp.first.dtype))
    normed = residual_norm.Outputs(found.first.x, grads.total, None, grads.total_copy, grads.weight_copy, None)
    return Inputs(residual_norm.backward(spec.norm, saved.norm, normed, needs.norm), _with_x(found, None))


def _restore(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Tensor]:
    second = mlp.restore(spec.mlp, saved.mlp._replace(inputs=saved.inputs.mlp), saved.norm.total, needs.mlp)
    return Inputs(residual_norm.restore(spec.norm, saved.norm, grads, needs.norm), _with_x(second, None))


_operation = Operation(
    "NormedMlp", forward, backward, reference, _restore, form_of=lambda inputs: len(inputs.mlp.first.layers)
)


def run(spec: Spec, norm: residual_norm.Inputs[Tensor], layers: mlp.Inputs[Tensor]) -> Outputs[Tensor]:
    """For launchable tensors, with the MLP's spec and inputs from `mlp.prepare`. Its result is as wide as its input."""
    inputs = Inputs(norm, _with_x(layers, None))
    return recompute.run_sparingly(
        run, lambda is_last: _operation(spec._replace(mlp=spec.mlp.unread()) if is_last else spec, inputs)
    )
