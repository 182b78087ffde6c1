"""Per-head RMSNorm and the default rotation in one pass: `y = rope(rms_norm(x))`, for queries and optionally keys.

Shapes are those of `operation.py`, and the weights are (head size,). Tables narrower than a head rotate its start.
Saves its inputs.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.norm import operation as norm_op
from liger_autopatch.ops.norm.launchers import Norm
from . import operation
from .kernels import RopeLayout, RopeVariant, find_layout, shared_tables
from .norm_rope_kernels import Side, launch
from .operation import Pair


class Spec(NamedTuple):
    norm: Norm
    dtypes: tuple[torch.dtype, ...]  # the outputs' dtypes
    layout: RopeLayout
    contiguous: bool  # If true, the outputs are contiguous rather than laid out like the inputs.


class Inputs(NamedTuple, Generic[T]):
    q: T
    k: T | None
    q_weight: T
    k_weight: T | None
    cos: T
    sin: T


class Saved(NamedTuple):
    inputs: Inputs[Tensor]


def reference(norm: Norm, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return operation.reference(RopeVariant(), norm_op.reference(norm, x, weight), cos, sin)


def _sides(inputs: Inputs[Tensor]) -> list[tuple[Tensor, Tensor]]:
    queries = inputs.q, inputs.q_weight
    return [queries] if inputs.k is None or inputs.k_weight is None else [queries, (inputs.k, inputs.k_weight)]


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Pair[Tensor], Saved]:
    sides = [Side(*side, dtype) for side, dtype in zip(_sides(inputs), spec.dtypes, strict=True)]
    q, *k = launch(spec.norm, spec.layout, sides, inputs.cos, inputs.sin, spec.contiguous)
    return Pair(q.out, k[0].out if k else None), Saved(inputs)


def backward(spec: Spec, saved: Saved, grads: Pair[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    inputs = saved.inputs
    sides = [
        Side(x, weight, x.dtype, torch.zeros_like(x) if grad is None else grad, need)
        for (x, weight), grad, need in zip(_sides(inputs), grads, (needs.q_weight, needs.k_weight), strict=False)
    ]
    found = launch(spec.norm, spec.layout, sides, inputs.cos, inputs.sin)
    grad_q, grad_q_weight = (None, None) if grads.q is None else found[0]
    grad_k, grad_k_weight = (None, None) if grads.k is None else found[1]
    return Inputs(grad_q, grad_k, grad_q_weight, grad_k_weight, None, None)


def _reference(spec: Spec, inputs: Inputs[Tensor]) -> Pair[Tensor]:
    q, *k = [reference(spec.norm, x, weight, inputs.cos, inputs.sin) for x, weight in _sides(inputs)]
    return Pair(q, k[0] if k else None)


def _constants(rotated: Pair[Tensor], needs: Inputs[Need]) -> list[Tensor]:
    """Keys that depend on nothing trained need no gradient, even if the queries do."""
    sides = (rotated.q, needs.q or needs.q_weight), (rotated.k, needs.k or needs.k_weight)
    return [y for y, need in sides if y is not None and not need]


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs]:
    sizes = operation.token_sizes(spec.layout, inputs)
    layout = spec.layout._replace(batch=0, length=0)
    return spec._replace(layout=layout), Inputs(*[samples.like(x, sizes) for x in inputs])


def _complete(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs[Tensor]]:
    return spec._replace(layout=find_layout(inputs.q, inputs.k, inputs.cos, inputs.sin)), inputs


_operation = Operation(
    "NormRope", forward, backward, _reference, constants=_constants, sampler=Sampler(_describe, _complete)
)


def run(
    norm: Norm, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor | None, q_weight: Tensor, k_weight: Tensor | None,
    cos: Tensor, sin: Tensor, contiguous: bool = False,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Runs the kernel on tensors that it can read, and returns one output for each of `dtypes`."""
    spec = Spec(norm, dtypes, find_layout(q, k, cos, sin), contiguous)
    return _operation(spec, Inputs(q, k, q_weight, k_weight, *shared_tables(cos, sin)))[: len(dtypes)]
