"""Per-head RMSNorm of queries and keys, followed by the default rotation of the whole head, in one pass.

Shapes are those of `rotary.py`, and the weights are (head size,). Saves its inputs.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from ..kernels.norm_rotary import Side, launch
from ..kernels.norms import Norm
from ..kernels.rotary import Layout, RopeVariant, find_layout, shared_tables
from . import norms, rotary
from .operation import Operation
from .records import Gradient, Need, T
from .rotary import Pair


class Spec(NamedTuple):
    norm: Norm
    dtypes: tuple[torch.dtype, ...]  # of the results
    layout: Layout


class Inputs(NamedTuple, Generic[T]):
    q: T
    k: T
    q_weight: T
    k_weight: T
    cos: T
    sin: T


class Saved(NamedTuple):
    inputs: Inputs[Tensor]


def reference(norm: Norm, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotary.reference(RopeVariant(), norms.reference(norm, x, weight), cos, sin)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Pair[Tensor], Saved]:
    sides = Side(inputs.q, inputs.q_weight, spec.dtypes[0]), Side(inputs.k, inputs.k_weight, spec.dtypes[1])
    q, k = launch(spec.norm, spec.layout, *sides, inputs.cos, inputs.sin)
    return Pair(q.out, k.out), Saved(inputs)


def _side(x: Tensor, weight: Tensor, grad: Gradient, need: Need) -> Side:
    return Side(x, weight, x.dtype, torch.zeros_like(x) if grad is None else grad, need)


def backward(spec: Spec, saved: Saved, grads: Pair[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    inputs = saved.inputs
    queries = _side(inputs.q, inputs.q_weight, grads.q, needs.q_weight)
    keys = _side(inputs.k, inputs.k_weight, grads.k, needs.k_weight)
    q, k = launch(spec.norm, spec.layout, queries, keys, inputs.cos, inputs.sin)
    (grad_q, grad_q_weight), (grad_k, grad_k_weight) = [
        (None, None) if grad is None else found for grad, found in ((grads.q, q), (grads.k, k))
    ]
    return Inputs(grad_q, grad_k, grad_q_weight, grad_k_weight, None, None)


def _reference(spec: Spec, inputs: Inputs[Tensor]) -> list[Tensor]:
    sides = (inputs.q, inputs.q_weight), (inputs.k, inputs.k_weight)
    return [reference(spec.norm, x, weight, inputs.cos, inputs.sin) for x, weight in sides]


_operation = Operation("NormRope", forward, backward, _reference)


def run(
    norm: Norm, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The kernel, for launchable tensors and tables as wide as a head."""
    spec = Spec(norm, dtypes, find_layout(q, k, cos, sin))
    return tuple(_operation(spec, Inputs(q, k, q_weight, k_weight, *shared_tables(cos, sin))))
