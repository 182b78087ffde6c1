"""Proves from a layer's plan that a token gets the same result in a flat row as in its padded batch."""

from __future__ import annotations

import inspect
import itertools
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
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import map_tensors, tensors_in
from liger_autopatch.integrations import flash
from liger_autopatch.integrations.attention import is_sdpa
from liger_autopatch.integrations.bodies import ROUTER_LOGITS, collecting
from liger_autopatch.layer.plan import LayerPlan, LayerPlans, NoPlan
from liger_autopatch.layer.spec import LayerSpec
from liger_autopatch.layer.tokens import ALONG_A_DIMENSION, RESHAPING, Tokens, is_causal, is_flash, read_by_attention
from liger_autopatch.ops.attention.empty_rows import empty_rows_of_sdpa
from liger_autopatch.ops.attention.flash_rows import flash_as_formula
from liger_autopatch.ops.attention.operation import EmptyRows, bias_for_flat_row
from .batch import PaddedBatch


class FlatInput(NamedTuple):
    token_dims: list[int]
    has_rows: bool  # Its first dimension counts the batch's rows.
    is_read: bool
    is_mask: bool
    has_bias: bool  # The layer is given a bias, which keeps the batch's own shape.

    def placeholder(self, x: Tensor, tokens: int) -> Tensor:
        """A tensor with the flat shape and no values, for the plan's guards to look at."""
        shape = [tokens if dim in self.token_dims else size for dim, size in enumerate(x.shape)]
        shape[: self.has_rows] = [1] * self.has_rows
        return torch.empty((), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad).expand(shape)

    def parts(self, x: Tensor, batch: PaddedBatch, with_skipped: bool) -> list[Tensor]:
        """The flat row of `x` for the needed tokens, and perhaps that for the skipped ones."""
        if not self.is_read:
            return [self.placeholder(x, len(places)) for places in (batch.needed, batch.skipped)[: 1 + with_skipped]]
        if self.is_mask:
            recipe = recipe_of(x)
            assert recipe is not None
            mask = defer(recipe._replace(structure=recipe.structure.for_needed_tokens(batch, self.has_bias)), x.dtype)
            return [mask, self.placeholder(x, len(batch.skipped))] if with_skipped else [mask]
        if not self.token_dims:
            return [x, x]
        [dim], x = self.token_dims, x if self.has_rows else x[None]
        dim += not self.has_rows
        parts = batch.split(x, dim, with_skipped)
        return parts if self.has_rows else [part[0] for part in parts]


class FlatSpec(LayerSpec):
    """Raises Declined unless tokens meet only in attention, under the layer's mask, and in scans that know the rows."""

    def __init__(self, recording: Recording, layer: nn.Module, lends_keys: bool) -> None:
        super().__init__(recording, layer, lends_keys)
        if self.why_mixing is not None:
            raise Declined(self.why_mixing)
        nodes, tokens = recording.nodes, Tokens.of(recording)
        self.scans = sum(node.op == "scan" for node in nodes)
        self.flash_looks_ahead = any(is_flash(node) and not is_causal(node, layer) for node in self.attentions)
        for node in nodes:
            _require_rows_apart(node, tokens)
        if self.output_dims != [1] * self.results + [2] * (len(self.output_dims) - self.results):
            raise Declined("it returns something that is not one value for each token")
        self.inputs: list[FlatInput] = []
        described = zip(self.input_values, self.input_dims, self.is_bias, self.is_read, self.is_mask, strict=True)
        for x, dims, is_bias, is_read, is_mask in described:
            if is_read and not dims and x.ndim:
                raise Declined("it reads an argument that is not one value for each token, such as an encoder's states")
            has_rows = not is_bias and x.shape[:1] == (tokens.batch,)
            self.inputs.append(FlatInput([] if is_bias else dims, has_rows, is_read, is_mask, any(self.is_bias)))
        if self.store is not None and self.store.entries[0].part is not None:
            raise Declined("it is given an encoder-decoder's cache")

    def require_fit(self, tensors: Sequence[Tensor], batch: PaddedBatch) -> None:
        if tensors[0].shape[:2] != (batch.rows, batch.length):
            raise Declined("its layers get other tokens than its mask describes")
        for bias in itertools.compress(tensors, self.is_bias):
            has_whole_rows = batch.needs_no_pad and len(batch.needed) + len(batch.skipped) == batch.rows * batch.length
            if not has_whole_rows or (len(bias), *bias.shape[2:]) != (1, batch.length, batch.length):
                raise Declined("its attention's bias differs by row, or more than each row's real tokens are needed")
        masks = [recipe_of(x) for x, is_mask in zip(tensors, self.is_mask, strict=True) if is_mask]
        if any(mask is None or not batch.fits(mask.structure) for mask in masks):
            raise Declined("its mask is not one that transformers built from the batch's padding, or has been edited")
        if self.flash_looks_ahead and any(mask and mask.flash and mask.flash.reach.after == 0 for mask in masks):
            raise Declined("its mask was built to be causal, but its flash attention is not")
        if batch.has_empty_rows:
            _serve_empty_rows(batch, {_empty_rows_of(x, tensors[0]) for x in self.attentions} or {None})

    def parts(self, tensors: Sequence[Tensor], batch: PaddedBatch, with_skipped: bool) -> list[Sequence[Tensor]]:
        """A call's tensors for the needed tokens, and perhaps for the skipped ones."""
        parts = [use.parts(x, batch, with_skipped) for x, use in zip(tensors, self.inputs, strict=True)]
        return list(zip(*parts, strict=False))

    def patched_attention(self) -> PatchedFunction:
        functions = {node.target for node in self.attentions}
        patched = PATCHED.get(functions.pop()) if len(functions) == sum(self.is_mask) == 1 and not self.scans else None
        if patched is None:
            raise Declined("it has scans, or more than one kind of attention, so backward keeps its padding")
        return patched


def _require_rows_apart(node: Node, tokens: Tokens) -> None:
    """`LayerSpec` has shown that positions do not mix. A flat row also needs the batch's rows not to mix."""
    if node.op == "attention":
        if not isinstance(mask := read_by_attention(node)[4], Node):
            raise Declined("its attention is not given the padding mask")
        if is_flash(node) and mask.value.ndim == 4 and node.kwargs.get(flash.STARTS) is not None:
            raise Declined("its rows hold packed documents")  # Only `batch/sharing/` gives flash such a mask.
    elif node.op == "scan" and DOCUMENTS not in node.kwargs:
        raise Declined("its convolutions or scans cannot be told where a row ends")

    def rows_in(x: Tensor) -> int | None:
        return next((dim for dim, size in enumerate(x.shape) if size and size % tokens.batch == 0), None)

    def layout(x: Tensor) -> int | None:
        """What the operation must keep: the values in a row for a reshape, and otherwise the number of rows."""
        if (dim := rows_in(x)) is None:
            return None
        return x.shape[dim:].numel() if node.op in RESHAPING else x.shape[dim]

    sources = [x.value for x in node.inputs if tokens.dims(x.value) and rows_in(x.value) is not None]
    results = [x for x in tensors_in(node.value) if x.numel()]
    if sources and not node.op.startswith("new_"):
        dim = node.argument(1, "dim") if node.op.removesuffix("_") in ALONG_A_DIMENSION else None
        is_along_rows = type(dim) is int and dim % sources[0].ndim == rows_in(sources[0])
        if is_along_rows or any(layout(x) != layout(sources[0]) for x in results):
            raise Declined(f"its {node.op} works across rows")


def _empty_rows_of(attention: Node, hidden: Tensor) -> EmptyRows | None:
    """What SDPA or flash gives a query that sees no key, with gradients or without. It is None for the others."""
    if is_flash(attention):
        return EmptyRows.ZERO
    q, k, v = (x.value for x in read_by_attention(attention)[1:4])
    with torch.enable_grad():
        like = [torch.empty(0, 0, 0, x.shape[3], dtype=x.dtype, device=hidden.device) for x in (q, k, v)]
        kinds = {empty_rows_of_sdpa(like[0].requires_grad_(trains), *like[1:]) for trains in (False, True)}
    return kinds.pop() if is_sdpa(stock_of(attention.target)) and len(kinds) == 1 else None


def _serve_empty_rows(batch: PaddedBatch, kinds: set[EmptyRows | None]) -> None:
    """A flat row's ranges serve all the layers, so they are widened only if every layer so far wants that."""
    if kinds != {EmptyRows.ZERO} and len(batch.skipped):
        raise Declined("a padded position that has a loss sees no key, and so attends to all the padding")
    batch.empty_rows |= kinds
    if batch.empty_rows == {EmptyRows.ALL} and not batch.has_flat_ranges:
        batch.widens_empty_rows = True
    elif batch.empty_rows != {EmptyRows.ALL if batch.widens_empty_rows else EmptyRows.ZERO}:
        batch.attends_in_rows = True


def with_tensors(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
    """The call with other tensors, which are in the order of `tensors_in((args, kwargs))`."""
    supply = iter(tensors)
    return map_tensors((args, kwargs), lambda _: next(supply))


def takes_documents(patched: PatchedFunction, layer: nn.Module) -> bool:
    """Whether it has scans, and may hand them a keyword. Each scan in transformers follows a short convolution."""
    has_keywords = patched.stock.__code__.co_flags & inspect.CO_VARKEYWORDS
    return bool(has_keywords) and any(isinstance(module, nn.Conv1d) for module in layer.modules())


def row_numbers(mask: Tensor) -> Tensor:
    return torch.arange(len(mask), dtype=torch.int32, device=mask.device)[:, None].expand_as(mask)


def find_plan(plans: LayerPlans, args: Args, kwargs: Kwargs) -> LayerPlan:
    """The plan for a call in the batch's own shape. The caller has to deal with router logits."""
    with collecting({ROUTER_LOGITS: None}):
        plan = plans.find(args, kwargs)
    if isinstance(plan, NoPlan):
        raise Declined(f"its {type(args[0]).__name__} has no plan: {plan.reason}")
    return plan


def flat_spec(plan: LayerPlan, layer: nn.Module) -> FlatSpec:
    try:
        return FlatSpec.of(plan, layer)
    except Declined as reason:
        raise Declined(f"in its {type(layer).__name__}, {reason}") from None


def find_spec(plans: LayerPlans, args: Args, kwargs: Kwargs) -> tuple[LayerPlan, FlatSpec]:
    plan = find_plan(plans, args, kwargs)
    return plan, flat_spec(plan, args[0])


def prove_call(
    patched: PatchedFunction,
    plans: LayerPlans,
    plan: LayerPlan,
    batch: PaddedBatch,
    args: Args,
    kwargs: Kwargs,
    *lengths: int,
) -> None:
    """Raises Declined unless this call, whose plan has a FlatSpec, can run on flat rows of these lengths."""
    spec, tensors = FlatSpec.of(plan, args[0]), tensors_in((args, kwargs))
    spec.require_fit(tensors, batch)
    for length in lengths:
        flat = [use.placeholder(x, length) for x, use in zip(tensors, spec.inputs, strict=True)]
        with collecting({ROUTER_LOGITS: None}):
            is_same = plans.holds(plan, *with_tensors(args, kwargs, flat))
        if not is_same:
            raise Declined(f"its {type(args[0]).__name__} takes another path for another number of rows or tokens")
    if batch.health.verified < reporting.settings.verify:
        _verify(patched, spec, batch, args, kwargs)


def _verify(patched: PatchedFunction, spec: FlatSpec, batch: PaddedBatch, args: Args, kwargs: Kwargs) -> None:
    """For `LIGER_VERIFY`, compares stock's layer on the flat row with stock's layer on the batch."""
    # A dense mask cannot say which keys a padded position needs if it sees none.
    compared = (batch.real_on_cpu if batch.attends_in_rows else batch.needed_on_cpu).to(args[1].device)

    def run(layer: nn.Module, tensors: Sequence[Tensor]) -> Tensor:
        given, named = spec.with_blank_cache(*with_tensors(args, kwargs, tensors))
        return tensors_in(patched.stock(layer, *given[1:], **named))[0]

    def check() -> bool:
        with torch.no_grad(), flash_as_formula():
            padded = tensors_in((args, kwargs))
            both = [_with_flat_biases(spec, spec.parts(padded, batch, False)[0]), padded]
            if not any(map(is_flash, spec.attentions)):
                both = [[_dense(x) for x in tensors] for tensors in both]
            verify.check(
                batch.health,
                lambda layer, flat, _: batch.fill(run(layer, flat))[compared],
                lambda layer, _, padded: run(layer, padded)[compared],
                (args[0], *both),
            )
        return True

    if not attempt(batch.health, check, None, (), counts=False):
        raise Declined(batch.health.failure or reporting.NOT_VERIFIED)


def _with_flat_biases(spec: FlatSpec, flat: Sequence[Tensor]) -> list[Tensor]:
    """Stock attention needs a bias with a value for each pair of tokens in the flat row."""
    rows = next((recipe.structure.ranges.rows for recipe in map(recipe_of, flat) if recipe is not None), None)
    return [
        bias_for_flat_row(x, rows) if rows and is_bias else x for x, is_bias in zip(flat, spec.is_bias, strict=True)
    ]


def _dense(x: Tensor) -> Tensor:
    """Builds the dense mask from a copy, so that the script's own deferred mask does not keep it in memory."""
    return x if (recipe := recipe_of(x)) is None else plain(defer(recipe, x.dtype))  # type: ignore[return-value]
