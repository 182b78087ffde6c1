"""Children that are nothing but a matrix product, perhaps with an adapter, and so may be computed by their parent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch.attempt import count_kernel
from ..dispatch.scope import running
from ..dispatch.symbol import SYMBOLS, plan_of_child
from ..kernels import projections
from ..kernels.checkpointing import as_at_first
from ..kernels.projections import NormSource, Projection
from ..kernels.runtime import PLAIN_TYPES, matmul_dtype
from ..reporting import Entry
from ..tracing.guards import is_unhooked
from ..tracing.probe import output_width


class Layer(NamedTuple):
    projection: Projection
    entry: Entry | None = None  # of the adapter, which counts as run when its parent computes it


class Normed(NamedTuple):
    """A norm's output, from which projections learn how to rebuild their input instead of saving it."""

    is_output: Callable[[Tensor], bool]
    source: NormSource
    cast: Tensor | None  # the output as autocast would give it to a matrix product


def linear_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if output_width(child) is not None]


def plain_linear(child: Any, x: Tensor) -> Projection | None:
    if type(child) is not nn.Linear or nn.Linear.forward not in SYMBOLS or not is_unhooked(child):
        return None
    own: Any = child._parameters
    weight, bias = (own["weight"], own["bias"]) if len(own) == 2 else (child.weight, child.bias)
    if type(weight) not in PLAIN_TYPES or (bias is not None and type(bias) not in PLAIN_TYPES):
        return None
    is_beside = weight.get_device() == x.get_device() if x.is_cuda else weight.device == x.device
    return Projection(weight, bias) if is_beside and weight.layout is torch.strided else None


@functools.lru_cache(maxsize=64)
def _empty_like_input(ndim: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((*[0] * (ndim - 1), width), dtype=dtype, device=device)


def as_layer(child: nn.Module, x: Tensor, width: int | None = None) -> Layer | None:
    """The child as a projection of `x`, or of a tensor like it that is `width` wide."""
    if type(child) is nn.Linear:
        projection = plain_linear(child, x)
        return projection and Layer(projection)
    if width is not None:
        x = _empty_like_input(x.ndim, width, matmul_dtype(x), x.device)
    plan = plan_of_child(child, x)
    return plan.as_layer(child, x) if hasattr(plan, "as_layer") else None  # type: ignore[union-attr]


def count_adapters(layers: Sequence[Layer]) -> None:
    for layer in layers:
        if layer.entry is not None:
            count_kernel(layer.entry)


def with_source(x: Tensor) -> tuple[Tensor, NormSource | None]:
    """If a norm has just produced `x`: its copy in autocast's dtype, and how to rebuild it."""
    normed = running.normed
    if normed is None or not normed.is_output(x):
        return x, None
    if as_at_first(("gradient wanted", id(normed.source.weight)), bool(x._backward_hooks) or x.retains_grad):
        return x, None
    return normed.cast if normed.cast is not None and normed.cast.dtype == matmul_dtype(x) else x, normed.source


def project(x: Tensor, layers: Sequence[Layer]) -> Sequence[Tensor]:
    x, source = with_source(x)
    return projections.run(x, [layer.projection for layer in layers], source)
