"""Rotary embedding: each pair `(a, b)` of a head becomes `(a cos - b sin, b cos + a sin)`.

Queries and keys are (batch, heads, length, head size), or have those axes in another order; the tables broadcast over
the heads. Saves only the tables.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import Unsupported, can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from . import kernels
from .kernels import RopeLayout, RopeVariant


class Rotation(NamedTuple):
    variant: RopeVariant
    dtypes: tuple[torch.dtype, ...]  # the outputs' dtypes
    contiguous: bool = False  # If true, the outputs are contiguous rather than laid out like the inputs.


class Pair(NamedTuple, Generic[T]):
    q: T
    k: T | None


class Spec(NamedTuple):
    rotation: Rotation
    layout: RopeLayout
    strides: list[tuple[int, ...]]  # `forward` records the outputs' strides here.


class Inputs(NamedTuple, Generic[T]):
    q: T
    k: T | None
    cos: T
    sin: T


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]  # These are all None, because the rotation is linear.
    cos: Tensor
    sin: Tensor


_NO_INPUTS: Inputs[Tensor | None] = Inputs(None, None, None, None)


def _pairs(x: Tensor, adjacent: bool) -> Sequence[Tensor]:
    return (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)


def reference(variant: RopeVariant, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1] * (1 + variant.entry_per_pair)
    start = x.shape[-1] - width if variant.rotates_tail else 0
    a, b = _pairs(x[..., start : start + width], variant.adjacent_in)
    sin = sin * variant.direction
    cos_a, cos_b = (cos, cos) if variant.entry_per_pair else _pairs(cos, variant.adjacent_in)
    sin_a, sin_b = (sin, sin) if variant.entry_per_pair else _pairs(sin, variant.adjacent_in)
    rotated = (a * cos_a - b * sin_a, b * cos_b + a * sin_b)
    y = torch.stack(rotated, dim=-1).flatten(-2) if variant.adjacent_out else torch.cat(rotated, dim=-1)
    return torch.cat((x[..., :start], y, x[..., start + width :]), dim=-1)


def _rotate(rotation: Rotation, layout: RopeLayout, inputs: Inputs[Tensor]) -> Pair[Tensor]:
    q = kernels.empty_result(inputs.q, rotation.dtypes[0], rotation.contiguous)
    k = kernels.empty_result(inputs.k, rotation.dtypes[-1], rotation.contiguous)
    kernels.launch(rotation.variant, layout, inputs.q, q, inputs.k, k, inputs.cos, inputs.sin, False)
    return Pair(q, k)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Pair[Tensor], Saved]:
    rotated = _rotate(spec.rotation, spec.layout, inputs)
    spec.strides.extend([() if y is None else y.stride() for y in rotated])
    return rotated, Saved(_NO_INPUTS, inputs.cos, inputs.sin)


def _empty_gradient(grad: Gradient, strides: tuple[int, ...], need: Need) -> Gradient:
    """The gradient is laid out like the output, so it passes the model's transposes and views without a copy."""
    return None if grad is None else grad.new_empty_strided(grad.shape, strides, dtype=need)


def backward(spec: Spec, saved: Saved, grads: Pair[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    q_strides, k_strides = spec.strides
    q, k = _empty_gradient(grads.q, q_strides, needs.q), _empty_gradient(grads.k, k_strides, needs.k)
    if grads.q is not None and q is not None:
        kernels.launch(spec.rotation.variant, spec.layout, grads.q, q, grads.k, k, saved.cos, saved.sin, True)
    elif grads.k is not None and k is not None:
        kernels.launch(spec.rotation.variant, spec.layout, grads.k, k, None, None, saved.cos, saved.sin, True)
    return Inputs(q, k, None, None)


def _restore(spec: Spec, saved: Saved, grads: Pair[Gradient], needs: Inputs[Need]) -> Inputs[Tensor]:
    """The rotation is linear, so any queries and keys will do."""
    used = next(grad for grad in grads if grad is not None)
    like = [used if grad is None else grad for grad in grads]
    q, k = (torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in like)
    return Inputs(q, k, saved.cos, saved.sin)


def _reference(spec: Spec, inputs: Inputs[Tensor]) -> list[Tensor | None]:
    variant, tables = spec.rotation.variant, (inputs.cos, inputs.sin)
    return [None if x is None else reference(variant, x, *tables) for x in (inputs.q, inputs.k)]


def _constants(rotated: Pair[Tensor], needs: Inputs[Need]) -> list[Tensor]:
    return [y for y, need in ((rotated.q, needs.q), (rotated.k, needs.k)) if y is not None and not need]


def token_sizes(layout: RopeLayout, tensors: Sequence[Tensor | None]) -> samples.Sizes:
    """The sample's batch and length. Their axes count from the end, since the tables may have fewer dimensions."""
    batch, _, position = layout.axes
    return (batch - 4, 2), (position - 4, samples.length_for(tensors, position - 4, samples.SHORT_LENGTH))


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Rotation, Inputs]:
    sizes = token_sizes(spec.layout, inputs)
    return spec.rotation, Inputs(*[samples.like(x, sizes) for x in inputs])


def _complete(rotation: Rotation, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs[Tensor]]:
    return Spec(rotation, kernels.find_layout(*inputs), []), inputs


_operation = Operation(
    "Rope", forward, backward, _reference, _restore, _constants, sampler=Sampler(_describe, _complete)
)


def run(rotation: Rotation, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> Pair[Tensor]:
    """Runs the kernel. It must be able to read the tensors, and the tables must broadcast against them."""
    layout, inputs = kernels.find_layout(q, k, cos, sin), Inputs(q, k, *kernels.shared_tables(cos, sin))
    if may_launch_directly():
        return _rotate(rotation, layout, inputs)
    return _operation(Spec(rotation, layout, []), inputs)


@or_reference
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, variant: RopeVariant | None = None
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys. The tables get their head axis at `unsqueeze_dim`; narrow ones rotate part of a head."""
    variant = variant or RopeVariant()
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    width = cos.shape[-1] * (1 + variant.entry_per_pair)
    if width % 2 or not 0 < width <= q.shape[-1]:
        raise ValueError(f"the tables rotate {width} values; that must be even and within a head of {q.shape[-1]}")
    if can_launch(q, k, cos, sin):
        dtypes = tuple(torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype)) for x in (q, k))
        with contextlib.suppress(Unsupported):
            return tuple(run(Rotation(variant, dtypes), q, k, cos, sin))  # type: ignore[return-value]
    return reference(variant, q, cos, sin), reference(variant, k, cos, sin)
