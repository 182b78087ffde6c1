"""Children that are nothing but a matrix product, perhaps with an adapter, and so may be computed by their parent."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, recompute
from ..dispatch.children import plan_of_child
from ..dispatch.health import Health
from ..dispatch.plans import Replacement
from ..dispatch.scope import running
from ..dispatch.symbol import SYMBOLS
from ..kernels.runtime import PLAIN_TYPES, Declined, matmul_dtype
from ..ops import projections
from ..ops.projections import NormSource, Projection
from ..tracing.probe import output_width


class Linear(NamedTuple):
    projection: Projection
    adapter: Health | None = None  # which counts as run when the parent computes it


class LinearReplacement(Replacement):
    """The plan of a layer that may amount to one projection."""

    def as_linear(self, module: nn.Module, x: Tensor) -> Linear | None:
        raise NotImplementedError


def linear_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if output_width(child) is not None]


def plain_linear(child: object, x: Tensor) -> Projection | None:
    if type(child) is not nn.Linear:
        return None
    settled, own = running.scope.settled, child._parameters
    if settled is not None and id(child) in settled.plain_linears:
        return Projection(own["weight"], own["bias"])
    symbol, state = SYMBOLS.get(nn.Linear.forward), child.__dict__
    if symbol is None or not recompute.decide(id(child), _torch.is_unhooked(child)):
        return None
    is_registered = "weight" in own and "bias" in own and "weight" not in state and "bias" not in state
    weight, bias = (own["weight"], own["bias"]) if is_registered else (child.weight, child.bias)
    if weight is None or type(weight) not in PLAIN_TYPES or (bias is not None and type(bias) not in PLAIN_TYPES):
        return None
    is_beside = weight.get_device() == x.get_device() if x.is_cuda else weight.device == x.device
    if not is_beside or weight.layout is not torch.strided:
        return None
    if settled is not None and is_registered and (symbol, id(child)) in settled.callees:
        settled.plain_linears.add(id(child))
    return Projection(weight, bias)


@functools.lru_cache(maxsize=64)
def _empty_like_input(ndim: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((*[0] * (ndim - 1), width), dtype=dtype, device=device)


def as_linear(child: nn.Module, x: Tensor, width: int | None = None) -> Linear | None:
    """The child as a projection of `x`, or of a tensor like it that is `width` wide."""
    if type(child) is nn.Linear:
        projection = plain_linear(child, x)
        return projection and Linear(projection)
    if width is not None:
        x = _empty_like_input(x.ndim, width, matmul_dtype(x), x.device)
    plan = plan_of_child(child, x)
    return plan.as_linear(child, x) if isinstance(plan, LinearReplacement) else None


def require_linears(children: Sequence[nn.Module], x: Tensor) -> list[Linear]:
    layers = [layer for child in children if (layer := as_linear(child, x)) is not None]
    if len(layers) < len(children):
        raise Declined("a projection is hooked, quantised, has dropout or is not a plain linear layer")
    return layers


def count_adapters(layers: Sequence[Linear]) -> None:
    for layer in layers:
        if layer.adapter is not None:
            layer.adapter.count_kernel()


class SharedInput(NamedTuple):
    x: Tensor
    source: NormSource | None  # how backward can rebuild it
    is_copied: bool  # whether backward gets a copy


def _is_attentions_output(x: Tensor) -> bool:
    node = x.grad_fn
    while node is not None and node.name().startswith(("View", "UnsafeView", "ReshapeAlias", "Transpose")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("ScaledDotProduct")


def needs_copy(x: Tensor, layers: Sequence[Projection]) -> bool:
    """Whether stock would let the script change `x` before backward: a frozen layer does not save it, and a wider
    adapter saves a cast. Attention saves its own output."""
    if not torch.is_grad_enabled():
        return False
    for weight, _, lora_a, _, _ in layers:
        if (weight is not None and weight.requires_grad) or (lora_a is not None and lora_a.dtype == x.dtype):
            return False
    return x.dtype == matmul_dtype(x) and running.scope.is_reachable(x) and not _is_attentions_output(x)


def share(x: Tensor, layers: Sequence[Projection]) -> SharedInput:
    """If a norm has just produced `x`, the layers get its copy in autocast's dtype, and learn how to rebuild it."""
    normed = running.scope.normed
    if normed is None or not normed.is_output(x):
        return SharedInput(x, None, needs_copy(x, layers))
    cast = normed.cast
    x = cast if cast is not None and cast.dtype == matmul_dtype(x) else x
    return SharedInput(x, normed.source, False)


def project(x: Tensor, layers: Sequence[Linear]) -> tuple[Tensor, ...]:
    given = [layer.projection for layer in layers]
    x, source, is_copied = share(x, given)
    return projections.run(x, given, source, is_copied)
