"""A residual add with the norm after it: `total = x + branch`, `y = norm(total)`. All are (..., width).

Backward adds the gradient of `total`, which comes down the residual stream, in the norm's own pass. With no branch,
`total` is an alias of `x`, and that is the whole gain. Saves `total` and the weight.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from ..kernels import norms as launchers
from ..kernels.norms import Norm
from . import norms
from .norms import NO_COPIES, Copies
from .operation import Operation
from .records import Gradient, Need, T


class Spec(NamedTuple):
    norm: Norm
    copies: Copies
    cast_dtype: torch.dtype | None  # autocast's, if the projections that read `y` would cast it


class Inputs(NamedTuple, Generic[T]):
    x: T
    branch: T | None
    weight: T | None
    bias: T | None


class Outputs(NamedTuple, Generic[T]):
    y: T
    total: T
    cast_y: T | None
    total_copy: T | None  # what was saved in the place of `total`


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]  # only the weight
    total: Tensor


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    total = inputs.x if inputs.branch is None else inputs.x + inputs.branch
    y = norms.reference(spec.norm, total, inputs.weight, inputs.bias)
    return Outputs(y, total, y, total)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Outputs[Tensor], Saved]:
    x, branch, weight, bias = inputs
    found = launchers.forward(spec.norm, x, weight, bias, None, branch, spec.cast_dtype, spec.copies.x)
    total = x if found.total is None else found.total
    kept = Inputs(None, None, norms.copied_if(spec.copies.weight, weight), None)
    saved = Saved(kept, total if found.input_copy is None else found.input_copy)
    return Outputs(found.y, total, found.cast_y, found.input_copy), saved


def _sum(first: Gradient, second: Gradient) -> Gradient:
    return first if second is None else second if first is None else first + second


def backward(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    grad_y, grad_total = _sum(grads.y, grads.cast_y), _sum(grads.total, grads.total_copy)
    if grad_y is None:
        return Inputs(grad_total, grad_total if needs.branch else None, None, None)
    narrower = None if needs.branch == saved.total.dtype else needs.branch
    found = launchers.backward(
        spec.norm, saved.total, saved.inputs.weight, None, grad_y, needs.weight, needs.bias, grad_total, narrower
    )
    grad_branch = found.cast_x if narrower else found.x if needs.branch else None
    return Inputs(found.x, grad_branch, found.weight, found.bias)


def _restore(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Tensor]:
    """Any two inputs with the right sum will do."""
    branch = torch.zeros_like(saved.total) if needs.branch else None
    return Inputs(saved.total, branch, saved.inputs.weight, norms.zero_bias(saved.total, needs.bias))


_operation = Operation("ResidualNorm", forward, backward, reference, _restore)


def run(
    norm: Norm, x: Tensor, branch: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    cast_dtype: torch.dtype | None = None, copies: Copies = NO_COPIES,
) -> Outputs[Tensor]:  # fmt: skip
    """The kernel, for launchable tensors."""
    norms.require_fit(norm, x, branch)
    return _operation(Spec(norm, copies, cast_dtype), Inputs(x, branch, weight, bias))
