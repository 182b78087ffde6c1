"""Proves from a layer's plan that it computes the same for a token in one long row as in its padded batch."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.batch.mask import defer, plain, recipe_of
from liger_autopatch.core.dispatch import verify
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.library import stock_of
from liger_autopatch.core.trees import leaves_of, map_tensors, tensors_in
from liger_autopatch.graphs import bucket_padding as filler
from liger_autopatch.graphs.spec import Form
from liger_autopatch.integrations.attention import is_sdpa
from liger_autopatch.integrations.bodies import ROUTER_LOGITS, collecting
from liger_autopatch.layer.plan import LayerPlan, LayerPlans, NoPlan
from liger_autopatch.ops.attention.empty_rows import empty_rows_of_sdpa
from liger_autopatch.ops.attention.operation import EmptyRows
from .batch import PaddedBatch

_forms: weakref.WeakKeyDictionary[LayerPlan, FlatForm | str] = weakref.WeakKeyDictionary()


class Input(NamedTuple):
    token_dims: list[int]
    has_rows: bool  # its first dimension counts them
    is_read: bool
    is_mask: bool

    def placeholder(self, x: Tensor, tokens: int) -> Tensor:
        """For a tensor that only the plan's guards look at."""
        shape = [tokens if dim in self.token_dims else size for dim, size in enumerate(x.shape)]
        shape[: self.has_rows] = [1] * self.has_rows
        return torch.empty((), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad).expand(shape)

    def parts(self, x: Tensor, batch: PaddedBatch, with_spare: bool) -> list[Tensor]:
        """Its values for the needed tokens, and perhaps for the spare ones."""
        if not self.is_read:
            return [self.placeholder(x, len(places)) for places in (batch.needed, batch.spare)[: 1 + with_spare]]
        if self.is_mask:
            recipe = recipe_of(x)
            assert recipe is not None
            mask = defer(recipe._replace(structure=recipe.structure.for_needed_tokens()), x.dtype)
            return [mask, self.placeholder(x, len(batch.spare))] if with_spare else [mask]
        if not self.token_dims:
            return [x, x]
        [dim], x = self.token_dims, x if self.has_rows else x[None]
        dim += not self.has_rows
        parts = batch.split(x, dim) if with_spare else [batch.take(x, dim)]
        return parts if self.has_rows else [part[0] for part in parts]


class FlatForm(Form):
    """Raises Declined unless tokens meet only in attention, under the layer's mask, and in scans that know the rows."""

    def __init__(self, plan: LayerPlan, layer: nn.Module) -> None:
        super().__init__(plan.recording, layer)
        if self.why_mixing is not None:
            raise Declined(self.why_mixing)
        nodes, tokens = plan.recording.nodes, filler.Tokens(plan.recording)
        self.attentions = [node for node in nodes if node.op == "attention"]
        self.scans = sum(node.op == "scan" for node in nodes)
        for node in nodes:
            _require_rows_apart(node, tokens)
        if self.output_dims != [1] * self.results + [2] * (len(self.output_dims) - self.results):
            raise Declined("it returns something that is not one value for each token")
        values = [node.value for node in nodes if node.op == "input"]
        described = zip(values, self.input_dims, self.is_read, self.is_mask, strict=True)
        self.inputs = [Input(dims, x.shape[:1] == (tokens.batch,), *use) for x, dims, *use in described]
        if any(x.is_read and not x.token_dims and value.ndim for x, value in zip(self.inputs, values, strict=True)):
            raise Declined("it reads an argument that is not one value for each token, such as an encoder's states")

    def require_fit(self, tensors: Sequence[Tensor], batch: PaddedBatch) -> None:
        if tensors[0].shape[:2] != (batch.rows, batch.length):
            raise Declined("its layers get other tokens than its mask describes")
        masks = [recipe_of(x) for x, is_mask in zip(tensors, self.is_mask, strict=True) if is_mask]
        if any(mask is None or mask.structure.padding is not batch for mask in masks):
            raise Declined("its mask is not one that transformers built from the batch's padding, or has been edited")
        if batch.has_empty_rows and not (self.attentions and all(_gives_zeros(x, tensors[0]) for x in self.attentions)):
            raise Declined("a padded position that has a loss sees no key, and so attends to all the padding")

    def parts(self, tensors: Sequence[Tensor], batch: PaddedBatch, with_spare: bool) -> list[Sequence[Tensor]]:
        """A call's tensors for the needed tokens, and perhaps for the spare ones."""
        parts = [use.parts(x, batch, with_spare) for x, use in zip(tensors, self.inputs, strict=True)]
        return list(zip(*parts, strict=False))

    def patched_attention(self) -> PatchedFunction:
        functions = {node.target for node in self.attentions}
        patched = PATCHED.get(functions.pop()) if len(functions) == sum(self.is_mask) == 1 and not self.scans else None
        if patched is None:
            raise Declined("it has scans, or more than one kind of attention, so backward keeps its padding")
        return patched


def _require_rows_apart(node: Node, tokens: filler.Tokens) -> None:
    """`filler.prove` has shown that positions do not mix. A flat row has lost the rows, so those must not either."""
    if node.op == "attention":
        if not isinstance(filler.read_by_attention(node)[4], Node):
            raise Declined("its attention is not given the padding mask")
    elif node.op == "scan" and DOCUMENTS not in node.kwargs:
        raise Declined("its convolutions or scans cannot be told where a row ends")

    def rows_in(x: Tensor) -> int | None:
        return next((dim for dim, size in enumerate(x.shape) if size and size % tokens.batch == 0), None)

    def layout(x: Tensor) -> int | None:
        """What the operation must keep: for a reshape the values between two rows, and otherwise the rows' number."""
        if (dim := rows_in(x)) is None:
            return None
        return x.shape[dim:].numel() if node.op in filler.RESHAPING else x.shape[dim]

    sources = [x.value for x in node.inputs if tokens.dims(x.value) and rows_in(x.value) is not None]
    results = [x for x in leaves_of(node.value) if isinstance(x, Tensor) and x.numel()]
    if sources and not node.op.startswith("new_"):
        dim = node.argument(1, "dim") if node.op.removesuffix("_") in filler.ALONG_A_DIMENSION else None
        is_along_rows = type(dim) is int and dim % sources[0].ndim == rows_in(sources[0])
        if is_along_rows or any(layout(x) != layout(sources[0]) for x in results):
            raise Declined(f"its {node.op} works across rows")


def _gives_zeros(attention: Node, hidden: Tensor) -> bool:
    """Whether a query that sees no key gets zeros, with gradients or without."""
    q, k, v = (x.value for x in filler.read_by_attention(attention)[1:4])
    with torch.enable_grad():
        like = [torch.empty(0, 0, 0, x.shape[3], dtype=x.dtype, device=hidden.device) for x in (q, k, v)]
        kinds = {empty_rows_of_sdpa(like[0].requires_grad_(trains), *like[1:]) for trains in (False, True)}
    return is_sdpa(stock_of(attention.target)) and kinds == {EmptyRows.ZERO}


def with_tensors(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
    """The call with other tensors, which are in the order of `tensors_of`."""
    supply = iter(tensors)
    return map_tensors((args, kwargs), lambda _: next(supply))


def tensors_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_in((*args, *kwargs.values()))


def takes_documents(patched: PatchedFunction, layer: nn.Module) -> bool:
    """Whether it has scans, and may hand them a keyword. Each scan in transformers follows a short convolution."""
    has_keywords = patched.stock.__code__.co_flags & inspect.CO_VARKEYWORDS
    return bool(has_keywords) and any(isinstance(module, nn.Conv1d) for module in layer.modules())


def row_numbers(mask: Tensor) -> Tensor:
    return torch.arange(len(mask), dtype=torch.int32, device=mask.device)[:, None].expand_as(mask)


def find_form(plans: LayerPlans, args: Args, kwargs: Kwargs) -> tuple[LayerPlan, FlatForm]:
    """For a call in the batch's own shape. Router logits are left out of the plan, and to the caller."""
    with collecting({ROUTER_LOGITS: None}):
        plan = plans.find(args, kwargs)
    if isinstance(plan, NoPlan):
        raise Declined(f"its {type(args[0]).__name__} has no plan: {plan.reason}")
    if plan not in _forms:
        try:
            _forms[plan] = FlatForm(plan, args[0])
        except Declined as reason:
            _forms[plan] = f"in its {type(args[0]).__name__}, {reason}"
    if isinstance(form := _forms[plan], str):
        raise Declined(form)
    return plan, form


def prove_call(
    patched: PatchedFunction,
    plans: LayerPlans,
    plan: LayerPlan,
    batch: PaddedBatch,
    args: Args,
    kwargs: Kwargs,
    *lengths: int,
) -> None:
    """That a call whose plan has a FlatForm can run on flat rows of these lengths."""
    form, tensors = _forms[plan], tensors_of(args, kwargs)
    assert isinstance(form, FlatForm)
    form.require_fit(tensors, batch)
    for length in lengths:
        flat = [use.placeholder(x, length) for x, use in zip(tensors, form.inputs, strict=True)]
        with collecting({ROUTER_LOGITS: None}):
            is_same = plans.holds(plan, *with_tensors(args, kwargs, flat))
        if not is_same:
            raise Declined(f"its {type(args[0]).__name__} takes another path for another number of rows or tokens")
    if batch.health.verified < reporting.settings.verify:
        _verify(patched, form, batch, args, kwargs)


def _verify(patched: PatchedFunction, form: FlatForm, batch: PaddedBatch, args: Args, kwargs: Kwargs) -> None:
    """For `LIGER_VERIFY`: stock's layer on the flat row, against stock's layer on the batch."""

    def run(layer: nn.Module, tensors: Sequence[Tensor]) -> Tensor:
        given, named = form.with_blank_cache(*with_tensors(args, kwargs, tensors))
        return tensors_in([patched.stock(layer, *given[1:], **named)])[0]

    def check() -> bool:
        with torch.no_grad():
            padded = tensors_of(args, kwargs)
            both = [[_dense(x) for x in tensors] for tensors in (form.parts(padded, batch, False)[0], padded)]
            verify.check(
                batch.health,
                lambda layer, flat, _: run(layer, flat),
                lambda layer, _, padded: batch.take(run(layer, padded)),
                (args[0], *both),
            )
        return True

    if not attempt(batch.health, check, None, (), counts=False):
        raise Declined(batch.health.failure or reporting.NOT_VERIFIED)


def _dense(x: Tensor) -> Tensor:
    """A copy, so that the script's own mask does not hold its square from now on."""
    return x if (recipe := recipe_of(x)) is None else plain(defer(recipe, x.dtype))  # type: ignore[return-value]
