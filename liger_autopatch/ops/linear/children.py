"""Children that are only a matmul, perhaps with an adapter, and so may be computed by their parent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.dispatch import exposure, selective
from liger_autopatch.core.dispatch.attempt import Finished
from liger_autopatch.core.dispatch.children import plan_of_child
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PATCHED
from liger_autopatch.core.dispatch.plans import Replacement
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, ScopeVar, running
from liger_autopatch.core.quantised.four_bit import Packed
from liger_autopatch.core.runtime import PLAIN_TYPES, Declined, KernelError, Unsupported, cast, matmul_dtype
from liger_autopatch.core.tracing import quantised
from liger_autopatch.core.tracing.modules import output_width
from liger_autopatch.core.tracing.wrappers import is_only_wrapped
from liger_autopatch.ops.common.dropout import draw_mask
from . import few_rows, operation
from .flat_dropout import masks_for
from .operation import NormSource, Projection

CALLED_APART = (
    "a projection must be called by itself, as when it is hooked or sharded, is not a plain, LoRA or 4-bit layer, or "
    "computes in another half precision than autocast's"
)
UNPACKED_FROM = 256  # With fewer rows, bitsandbytes may have a faster matmul that reads the packed weight.


class Normed(NamedTuple):
    """A norm's output, with what projections need in order to rebuild it in backward instead of saving it."""

    is_output: Callable[[Tensor], bool]
    source: NormSource | None
    cast: Tensor | None  # the output as autocast would give it to a matmul


LATEST_NORM = ScopeVar[Normed | None](None)


class Dropout(NamedTuple):
    rate: float
    dtype: torch.dtype  # The mask that a seed gives depends on the dtype of the dropped tensor.


class Linear(NamedTuple):
    projection: Projection
    adapter: Health | None = None  # The report counts the adapter as run when the parent computes it.
    dropout: Dropout | None = None  # the dropout on the adapter's input

    def result_dtype(self, dtype: torch.dtype, computed_in: torch.dtype) -> torch.dtype:
        """A quantised layer returns its input's dtype, even under autocast."""
        return computed_in if self.projection.packed is None else dtype

    def drawn(self, like: Tensor) -> Projection:
        """The projection, with the mask that stock would draw now, or with a bit mask where padding is skipped.

        After this the call must not fall back to stock, whose second draw a checkpoint's recomputation would lack.
        """
        if self.dropout is None:
            return self.projection
        if (masks := masks_for(like)) is not None:
            return self.projection._replace(mask=masks.draw(like, self.projection.shape[1], self.dropout.rate))
        shape = torch.Size((*like.shape[:-1], self.projection.shape[1]))
        return self.projection._replace(mask=draw_mask(shape, self.dropout.dtype, like.device, self.dropout.rate))


class LinearReplacement(Replacement):
    """The plan of a layer that may amount to one projection."""

    def as_linear(self, module: nn.Module, x: Tensor) -> Linear | None:
        raise NotImplementedError


def linear_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if output_width(child) is not None]


def plain_linear(child: object, x: Tensor) -> Projection | None:
    if type(child) is not nn.Linear:
        return None
    facts, own = running.scope.layer, child._parameters
    if facts is not None and id(child) in facts.plain_linears:
        return Projection(own["weight"], own["bias"])
    patched, state = PATCHED.get(nn.Linear.forward), child.__dict__
    if patched is None or not recompute.decide(id(child), _torch.is_unhooked(child) or is_only_wrapped(child, (x,))):
        return None
    is_registered = "weight" in own and "bias" in own and "weight" not in state and "bias" not in state
    weight, bias = (own["weight"], own["bias"]) if is_registered else (child.weight, child.bias)
    if weight is None or type(weight) not in PLAIN_TYPES or (bias is not None and type(bias) not in PLAIN_TYPES):
        return None
    is_beside = weight.get_device() == x.get_device() if x.is_cuda else weight.device == x.device
    if not is_beside or weight.layout is not torch.strided:
        return None
    if facts is not None and is_registered and (patched, id(child)) in facts.callees:
        facts.plain_linears.add(id(child))
    return Projection(weight, bias)


def _are_few_for_unpacking(x: Tensor) -> bool:
    is_few = runtime.THRESHOLDS and not torch.is_grad_enabled() and 0 < x.shape[:-1].numel() < UNPACKED_FROM
    return is_few and DECODING_GRAPH.get() is None


def _are_too_few(packed: Packed, x: Tensor) -> bool:
    if packed.is_apart and DECODING_GRAPH.get() is not None:  # `few_rows.py` has only one dtype for all matmuls.
        return True
    return packed.least_rows > 0 and 0 < x.shape[:-1].numel() < packed.least_rows


def quantised_linear(child: nn.Module, x: Tensor) -> Projection | None:
    dtype = matmul_dtype(x)
    if not isinstance(child, nn.Linear) or x.dtype not in (dtype, torch.float32) or _are_few_for_unpacking(x):
        return None
    is_bare = _torch.is_unhooked(child) or is_only_wrapped(child, (x,))
    packed = quantised.packed_weight(child, dtype, x.device) if is_bare else None
    bias = child._parameters.get("bias")
    is_usable = packed is not None and not _are_too_few(packed, x) and (bias is None or type(bias) in PLAIN_TYPES)
    found = Projection(None, bias, packed=packed) if is_usable else None
    at_first = recompute.decide((quantised, id(child)), found)
    return at_first and (found or at_first)


def base_linear(child: nn.Module, x: Tensor) -> Projection | None:
    return plain_linear(child, x) if type(child) is nn.Linear else quantised_linear(child, x)


@functools.lru_cache(maxsize=64)
def _empty_like_input(ndim: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((*[0] * (ndim - 1), width), dtype=dtype, device=device)


def as_linear(child: nn.Module, x: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Linear | None:
    """The child as a projection of `x`, or of a tensor like it that has this width and dtype."""
    if type(child) is nn.Linear:
        projection = plain_linear(child, x)
        return projection and Linear(projection)
    given = x if width is None else _empty_like_input(x.ndim, width, dtype, x.device)
    if isinstance(plan := plan_of_child(child, given), LinearReplacement):
        layer = plan.as_linear(child, given)
    else:
        projection = quantised_linear(child, given)
        layer = projection and Linear(projection)
    packed = layer and layer.projection.packed
    return None if packed and (_are_few_for_unpacking(x) or _are_too_few(packed, x)) else layer


def require_linears(children: Sequence[nn.Module], x: Tensor) -> list[Linear]:
    if selective.is_active():
        raise Declined(selective.CHOOSES)
    layers = [layer for child in children if (layer := as_linear(child, x)) is not None]
    if len(layers) < len(children):
        raise Declined(CALLED_APART)
    return layers


def have_dropout(layers: Sequence[Linear]) -> bool:
    return bool([layer for layer in layers if layer.dropout is not None])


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
    """Whether stock would let the script change `x` before backward: a frozen layer does not save it, and an adapter
    that is wider or has dropout saves a copy. Attention saves its own output."""
    if not torch.is_grad_enabled():
        return False
    for weight, _, lora_a, _, _, mask, _ in layers:
        is_saved_by_adapter = lora_a is not None and lora_a.dtype == x.dtype and mask is None
        if is_saved_by_adapter or (weight is not None and weight.requires_grad):
            return False
    return x.dtype == matmul_dtype(x) and exposure.is_reachable(x) and not _is_attentions_output(x)


def share(x: Tensor, layers: Sequence[Projection]) -> SharedInput:
    """If a norm has just produced `x`, the layers get its copy in autocast's dtype, and learn how to rebuild it."""
    normed = LATEST_NORM.get()
    if normed is None or not normed.is_output(x):
        return SharedInput(x, None, needs_copy(x, layers))
    cast = normed.cast
    x = cast if cast is not None and cast.dtype == matmul_dtype(x) else x
    return SharedInput(x, normed.source, False)


def by_reference(x: Tensor, layer: Projection) -> Tensor:
    """Computes the layer in eager PyTorch, for a call whose kernel fails after it has drawn its mask."""
    return operation.reference(x.to(matmul_dtype(x)), operation.plain_layers([layer])[0], layer.scale)


def project(x: Tensor, layers: Sequence[Linear]) -> Sequence[Tensor]:
    """Computes the layers' outputs together. Dropout masks are drawn in the layers' order."""

    def as_returned(outputs: Sequence[Tensor]) -> list[Tensor]:
        return [cast(y, layer.result_dtype(x.dtype, y.dtype)) for y, layer in zip(outputs, layers, strict=True)]

    if drops := have_dropout(layers):
        operation.require_fit([layer.projection for layer in layers], x.shape[-1], matmul_dtype(x))
    given = [layer.drawn(x) for layer in layers]
    shared, source, is_copied = share(x, given)
    try:
        if (counters := DECODING_GRAPH.get()) is not None and few_rows.suits(shared, given):
            outputs: Sequence[Tensor] = few_rows.run(shared, given, counters)
        else:
            outputs = operation.run(shared, given, source, is_copied)
    except (Unsupported, KernelError) as failure:
        if not drops:
            raise
        raise Finished(as_returned([by_reference(x, layer) for layer in given]), failure) from None
    return outputs if outputs[0].dtype is x.dtype else as_returned(outputs)
