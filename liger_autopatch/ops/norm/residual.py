"""A residual add with the norm after it: `total = x + branch`, `y = norm(total)`. All are (..., width).

Backward adds the residual stream's gradient inside the norm's own kernel. With no branch, `total` is an alias of `x`,
and that fused add is the only gain. Saves `total` and the weight.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.validation.samples import Sampler
from . import launchers, operation
from .launchers import Norm
from .operation import NO_COPIES, Copies


class Spec(NamedTuple):
    norm: Norm
    copies: Copies
    cast_dtype: torch.dtype | None  # autocast's dtype, if the projections that read `y` would cast it
    copies_parameters: bool  # Those projections recompute `y` from the copies, in case the parameters are modified.


class Inputs(NamedTuple, Generic[T]):
    x: T
    branch: T | None
    weight: T | None
    bias: T | None


class Outputs(NamedTuple, Generic[T]):
    y: T
    total: T
    cast_y: T | None
    total_copy: T | None  # the copy that was saved instead of `total`
    weight_copy: T | None
    bias_copy: T | None


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]  # These are all None, because what is saved instead is among the outputs.
    total: Tensor
    weight: Tensor | None


_NO_INPUTS: Inputs[Tensor | None] = Inputs(None, None, None, None)


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    total = inputs.x if inputs.branch is None else inputs.x + inputs.branch
    y = operation.reference(spec.norm, total, inputs.weight, inputs.bias)
    return Outputs(y, total, y, total, inputs.weight, inputs.bias)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Outputs[Tensor], Saved]:
    x, branch, weight, bias = inputs
    copies_parameters = spec.copies.weight or spec.copies_parameters
    found = launchers.forward(
        spec.norm, x, weight, bias, None, branch, spec.cast_dtype, spec.copies.x, copies_parameters
    )
    total = x if found.total is None else found.total
    kept = total if found.input_copy is None else found.input_copy
    saved = Saved(_NO_INPUTS, kept, found.weight_copy if spec.copies.weight else weight)
    return Outputs(found.y, total, found.cast_y, found.input_copy, found.weight_copy, found.bias_copy), saved


def _sum(first: Gradient, second: Gradient) -> Gradient:
    return first if second is None else second if first is None else first + second


def backward(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    grad_y, grad_total = _sum(grads.y, grads.cast_y), _sum(grads.total, grads.total_copy)
    # Only a second derivative sends gradients to the parameters' copies.
    grad_weight, grad_bias = grads.weight_copy if needs.weight else None, grads.bias_copy if needs.bias else None
    if grad_y is None:
        return Inputs(grad_total, grad_total if needs.branch else None, grad_weight, grad_bias)
    narrower = None if needs.branch == saved.total.dtype else needs.branch
    found = launchers.backward(
        spec.norm, saved.total, saved.weight, None, grad_y, needs.weight, needs.bias, grad_total, narrower
    )
    grad_branch = found.cast_x if narrower else found.x if needs.branch else None
    return Inputs(found.x, grad_branch, _sum(found.weight, grad_weight), _sum(found.bias, grad_bias))


def restore(spec: Spec, saved: Saved, grads: object, needs: Inputs[Need]) -> Inputs[Tensor]:
    """Any two inputs with the right sum will do. The branch is a new leaf, as `total` already leads to the real one."""
    branch = torch.zeros_like(saved.total, requires_grad=True) if needs.branch else None
    return Inputs(saved.total, branch, saved.weight, operation.zero_bias(saved.total, needs.bias))


_operation = Operation("ResidualNorm", forward, backward, reference, restore, sampler=Sampler(operation.describe))


def run(
    norm: Norm, x: Tensor, branch: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    cast_dtype: torch.dtype | None = None, copies: Copies = NO_COPIES, copies_parameters: bool = False,
) -> Outputs[Tensor]:  # fmt: skip
    """Runs the kernel. The caller has checked that it can read the tensors."""
    operation.require_fit(norm, x, branch)
    return _operation(Spec(norm, copies, cast_dtype, copies_parameters), Inputs(x, branch, weight, bias))
