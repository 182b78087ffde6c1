"""Masked SDPA and eager attention, computed from the structure that a deferred mask holds."""

from __future__ import annotations

import math
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.batch import dense
from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.batch.mask import DeferredMask, MaskRecipe, defer, plain, recipe_of
from liger_autopatch.batch.structure import Structure, without_mask
from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.dispatch import exposure, modes, selective
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.cache import PlanCache
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Plan, Refusal, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs, require_launchable
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.guards import summarise
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations.attention import has_interface, is_sdpa, keywords_read, why_sdpa_is_chosen
from liger_autopatch.reporting import harmless
from . import borrowed_keys, operation, unmasked
from .empty_rows import UNKNOWN, empty_rows_of_sdpa
from .formula import AttentionFormula, find_formula
from .operation import Options
from .scores import ABSORBING, DRAWS
from .weights import ASKED_FOR, why_wanted, with_weights

_BOOLEAN = torch.empty(0, dtype=torch.bool, device="cpu")  # a placeholder for the mask that SDPA would get
DECODING = harmless("it is a decoding step")
FEWEST_QUERIES = 16
FEWEST_SCORES = 2**14  # for each head


def why_attention_is_small(batch: int, queries: int, keys: int) -> str | None:
    """A few queries against many keys leave most of the GPU idle, since the kernels divide their work by query."""
    if queries == 1 or (runtime.THRESHOLDS and queries < FEWEST_QUERIES < keys):
        return DECODING
    if batch * queries * keys < (FEWEST_SCORES if runtime.THRESHOLDS else 1):
        return harmless("stock is as fast at this size")
    return None


def require_servable_dropout(options: Options, is_unpadded: bool) -> None:
    if options.dropout and not is_unpadded:
        raise Declined(DRAWS)
    if options.dropout and selective.is_active():
        raise Declined("it has dropout, whose random numbers selective checkpointing must see")


def _run_stock(patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
    """Stock attention is quadratic in a row's length, so unpadded tokens are first put back into the batch's rows."""
    module, q, k, v, mask, *others = args
    recipe = recipe_of(mask)
    if recipe is not None and recipe.structure.ranges.rows is not None and recipe.structure.in_rows is None:
        raise Declined("its stock attention cannot add a bias to a flat row")  # Only a graph has such a mask.
    if recipe is None or (rows := recipe.structure.in_rows) is None or rows.padding is None:
        return patched.stock(module, q, k, v, plain(mask), *others, **kwargs)
    q, k, v = (rows.padding.fill(x, 2) for x in (q, k, v))
    mask = plain(defer(recipe._replace(structure=rows), mask.dtype))
    return rows.padding.take(patched.stock(module, q, k, v, mask, *others, **kwargs)[0]), None


def _with_flat_mask(args: Args) -> Args | None:
    """The arguments, if they are a flat row's. A recomputation may get an offloaded mask back as a plain tensor."""
    recipe = recipe_of(args[4])
    first = recompute.decide(_with_flat_mask, recipe if recipe and recipe.structure.in_rows is not None else None)
    return first and (args if recipe else (*args[:4], defer(first, args[4].dtype), *args[5:]))


def why_unstructured(mask: object) -> str:
    if type(mask) is DeferredMask:
        return "its mask was used in a way that could have edited it"
    return (
        "its mask has no known structure: it has holes or was built in compiled code, or transformers' mask builders "
        "did not make it"
    )


def safe_to_save(x: Tensor) -> Tensor:
    """Copies a static cache's buffer, which will be overwritten before backward. Stock saves a repeated copy too."""
    is_buffer = x.is_contiguous() and not x.is_inference() and _torch.version_of(x)
    return x.clone() if is_buffer and torch.is_grad_enabled() else x


class _AttentionDecision(NamedTuple):
    structure: Structure | None  # None for a call with no mask
    options: Options
    is_causal: bool = False  # for a call with no mask

    def run(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None) -> Tensor:
        rows = self.structure.in_rows if self.structure is not None and self.structure.attends_in_rows else None
        if rows is None or rows.padding is None:
            return operation.run(self.options, q, k, v, self.ranges(q, k), sinks, bias)
        q, k, v = (rows.padding.fill(x, 2) for x in (q, k, v))
        return rows.padding.take(operation.run(self.options, q, k, v, rows.ranges, sinks, bias))

    def ranges(self, q: Tensor, k: Tensor) -> KeyRanges:
        """A recomputation makes an unmasked call's again. In a CUDA graph, forward's have been overwritten by then."""
        if self.structure is not None:
            return self.structure.ranges
        return without_mask(q.shape[0], q.shape[2], k.shape[2], q.device, self.is_causal)


class AttentionPlan(Replacement):
    kernel = "attention"

    def __init__(self, found: AttentionFormula, is_sdpa: bool) -> None:
        self.found, self.is_sdpa, self.formula = found, is_sdpa, found.describe()

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs, is_causal: bool = False) -> object:
        """`is_causal` is for a call with no mask."""
        borrowed_keys.lend(args[2:4])
        at = self.found.bias

        def kernel(module: nn.Module, *data: Tensor) -> tuple[Tensor, Tensor | None]:
            return self._compute(recompute.decide_by(self, self._decide, args, kwargs, is_causal), module, *data)

        def stock(*given: object) -> object:
            others = args[4:] if at is None else (*args[4:at], given[4], *args[at + 1 :])
            return _run_stock(patched, (*given[:4], *others), kwargs)

        def without_dropout(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            decision = self._decide(args, kwargs, is_causal)
            decision = decision._replace(options=decision.options._replace(dropout=0.0))
            return decision.run(q, k, v, self._sinks(module), bias)

        inputs = args[:4] if at is None else (*args[:4], args[at])
        result = attempt(self.health, kernel, lambda *given: stock(*given)[0], inputs, verified_as=without_dropout)  # type: ignore[index]
        return _run_stock(patched, _with_flat_mask(args) or args, kwargs) if result is None else result

    def _decide(self, args: Args, kwargs: Kwargs, is_causal: bool) -> _AttentionDecision:
        """A checkpoint's recomputation reuses this decision, since an offloaded mask comes back as a plain tensor."""
        (module, q, k, v, mask), options = args[:5], self.found.options
        require_launchable(q)
        (batch, _, queries, _), keys, recipe = q.shape, k.shape[2], recipe_of(mask)
        is_unpadded = recipe is not None and recipe.structure.is_unpadded
        if self.found.bias is not None and recipe is not None and recipe.structure.padding is not None:
            is_unpadded |= recipe.structure.padding.redraws_with_bias
        if not is_unpadded and (reason := why_attention_is_small(batch, queries, keys)):
            raise Declined(reason)
        if kwargs.get("output_attentions"):
            raise Declined(ASKED_FOR)
        if reason := why_sdpa_is_chosen() if self.is_sdpa else self._why_weights_are_needed(module):
            raise Declined(reason)
        require_servable_dropout(options, is_unpadded)
        if mask is None:
            return _AttentionDecision(None, options, is_causal)
        if recipe is None:
            raise Declined(why_unstructured(mask))
        if mask.shape != (batch, 1, queries, keys) or mask.device != q.device:
            raise Declined("its mask was built for other queries or keys")
        if recipe.structure.has_empty_rows:
            if not self._matches_empty_rows(recipe):
                raise Declined(UNKNOWN)
            if self.found.calls_sdpa:
                options = options._replace(empty_rows=empty_rows_of_sdpa(q, k, v))
        return _AttentionDecision(recipe.structure, options)

    def _why_weights_are_needed(self, module: nn.Module) -> str | None:
        return None if self.found.weights_dtype is None else why_wanted(module) or dense.why_unavailable()

    def _matches_empty_rows(self, recipe: MaskRecipe) -> bool:
        fill = recipe.fill
        if fill is None or not self.found.knows_empty_rows:
            return self.found.knows_empty_rows
        return not self.found.calls_sdpa and fill > -math.inf and (fill < ABSORBING or self.found.sinks is not None)

    def _sinks(self, module: nn.Module) -> Tensor | None:
        """Stock saves only a copy of the sinks, so the script may change the parameter before backward."""
        return None if self.found.sinks is None else follow(module, self.found.sinks).flatten().clone()

    def _compute(
        self, decision: _AttentionDecision | None, module: nn.Module, q: Tensor, k: Tensor, v: Tensor,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        if decision is None:
            raise Declined("its first run under checkpointing was stock's")
        found, (structure, options, _) = self.found, decision
        k, v, sinks = safe_to_save(k), safe_to_save(v), self._sinks(module)
        if isinstance(bias, nn.Parameter) and torch.is_grad_enabled():
            bias = bias.clone()  # Stock saves no bias, so the script may change this one before backward.
        output = decision.run(q, k, v, sinks, bias)
        if not self.is_sdpa and output.requires_grad and exposure.may_change(None):
            output = output.clone()  # The kernel saves its result, and eager attention does not.
        # A layer's plan has shown that nothing reads the weights of a flat row.
        if found.weights_dtype is None or (structure and (structure.ranges.copies or structure.attends_in_rows)):
            return output, None
        inputs, ranges = operation.Inputs(q, k, v, sinks, None, bias), decision.ranges(q, k)
        return with_weights(output, module, options, ranges, inputs, found.are_weights_after_sinks, found.weights_dtype)


class _StockAttention(Replacement):
    """The plan for calls that stay stock. Unlike a Refusal, it opens no scope."""

    kernel = "attention"

    def __init__(self, patched: PatchedFunction, reason: str) -> None:
        self.health, self.reason = patched.health("attention"), reason

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        borrowed_keys.lend(args[2:4])
        self.health.count_stock(self.reason)
        flat = _with_flat_mask(args)
        return patched.stock(*args, **kwargs) if flat is None else _run_stock(patched, flat, kwargs)


class _UnmaskedSdpa(_StockAttention):
    """It decides at each call, since a planned layer keeps its plans for all lengths."""

    def __init__(self, patched: PatchedFunction, find_masked: Callable[[Args, Kwargs], Plan | None]) -> None:
        super().__init__(patched, harmless("SDPA is faster where there is no mask"))
        self._find_masked, self._shapes = find_masked, unmasked.SeenShapes()
        self._names = patched.names
        self._bias = next((at for at, name in enumerate(self._names) if name.endswith("bias")), None)

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        q, k = args[1:3]
        has_bias = self._bias is not None and args[self._bias] is not None  # SDPA would then get a dense mask.
        if has_bias or recompute.decide(self, unmasked.goes_to_cudnn(q)):
            is_causal = unmasked.is_causal(self._names, args, kwargs)
            is_square = not is_causal or q.shape[2] == k.shape[2]
            if is_square and (has_bias or self._shapes.is_one_too_many(q, k, is_causal)):
                plan = self._find_masked((*args[:4], _BOOLEAN, *args[5:]), kwargs)
                if isinstance(plan, AttentionPlan) and (has_bias or not plan.found.options.dropout):
                    return plan.call(patched, args, kwargs, is_causal)
        return super().call(patched, args, kwargs)


class AttentionFinder:
    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.pattern, self._plans = pattern, PlanCache(patched, pattern)
        self._is_sdpa, self._keywords = is_sdpa(patched.stock), keywords_read(patched.stock)
        self._patched = patched
        self._refused: dict[str, _StockAttention] = {}
        self._decoding = _StockAttention(patched, DECODING)
        self._unmasked = _UnmaskedSdpa(patched, self._find_masked)

    def __len__(self) -> int:
        return len(self._plans)

    def find(self, args: Args, kwargs: Kwargs) -> Plan | None:
        module, q, k, v, mask = args[:5]
        if not (isinstance(q, Tensor) and q.ndim == 4 and isinstance(module, nn.Module)):
            return None
        if q.shape[2] == 1 and not torch.is_grad_enabled():  # With gradients, a planned layer would cache this answer.
            return self._decoding
        if mask is not None or not self._is_sdpa:
            plan = self._find_masked(args, kwargs)
            if isinstance(plan, Refusal):
                return self._refused.setdefault(plan.reason, _StockAttention(self._patched, plan.reason))
            return plan
        # transformers builds a mask for the same batch while a CUDA graph is captured, which is too late to probe.
        if q.is_cuda and not self._unmasked.health.entry.stock_calls:
            self._find_masked((module, q, k, v, _BOOLEAN, *args[5:]), kwargs)
        return self._unmasked

    def formula_of(self, args: Args, kwargs: Kwargs) -> AttentionFormula:
        """What a call with one query a row computes. Raises Declined if that is not known."""
        if reason := self._is_sdpa and why_sdpa_is_chosen():
            raise Declined(reason)
        mask = _BOOLEAN if args[4] is None and self._is_sdpa else args[4]
        plan = self._find_masked((*args[:4], mask, *args[5:]), kwargs)
        if not isinstance(plan, AttentionPlan):
            raise Declined(f"its attention has no kernel ({plan.reason if isinstance(plan, Refusal) else 'no match'})")
        if plan.found.bias is not None:
            raise Declined("its attention adds a bias")
        return plan.found

    def _find_masked(self, args: Args, kwargs: Kwargs) -> Plan | None:
        if self._keywords is not None:  # Keywords that it does not read may change with every batch.
            kwargs = {name: kwargs[name] for name in self._keywords if name in kwargs}
        return self._plans.find(args, kwargs)


class AttentionPattern(Pattern):
    kernels = ("attention",)
    lookalike = "attention"
    helps_decoding = False

    def nominates(self, function: types.FunctionType) -> bool:
        return has_interface(function)

    def finder(self, patched: PatchedFunction) -> AttentionFinder:
        return AttentionFinder(patched, self)

    def signature(self, args: Args, kwargs: Kwargs) -> object:
        module, q, k, v, mask = args[:5]
        (_, heads, _, size), (_, key_heads, _, key_size), (_, value_heads, _, value_size) = q.shape, k.shape, v.shape
        others = [x.dtype if isinstance(x, Tensor) else summarise(x) for x in (mask, *args[5:], *kwargs.values())]
        autocast = _torch.is_any_autocast_enabled() and modes.autocast_state()
        sizes = heads, key_heads, value_heads, size, key_size, value_size
        data = q.dtype, k.dtype, v.dtype, q.get_device()
        return type(module), torch.is_grad_enabled(), autocast, sizes, data, *others, *kwargs

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement:
        return AttentionPlan(find_formula(probe), is_sdpa(patched.stock))
