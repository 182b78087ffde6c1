"""Calls of transformers' flash attention function, computed from a deferred mask's ranges or from packed documents."""

from __future__ import annotations

import contextlib
import functools
import os
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.batch import varlen
from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.batch.mask import MaskRecipe, recipe_of
from liger_autopatch.batch.terms import Reach, tighter
from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.dispatch import exposure, modes
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.cache import PlanCache
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Plan, Refusal, Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs, require_launchable
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import blocks
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.core.tracing.recording import Abort
from liger_autopatch.integrations import flash
from liger_autopatch.reporting import harmless
from . import borrowed_keys, operation
from .flash import is_faster
from .flash_formula import FlashArguments, FlashFormula, dtype_of, find_formula, packing_arguments
from .flash_rows import in_rows
from .operation import Options
from .pattern import DECODING, require_servable_dropout, safe_to_save, why_attention_is_small, why_unstructured

_UNDERSTOOD = frozenset({*FlashArguments._fields, "deterministic"})
_AS_FAST = harmless("flash attention is as fast where there is no mask")


def _ranges_under(recipe: MaskRecipe, reach: Reach) -> Callable[[], KeyRanges]:
    """The mask's ranges, if they have the call's causality and window. A causal mask can be narrowed to that window."""
    structure, is_in_graph = recipe.structure, exposure.IS_IN_GRAPH.get()
    if recipe.flash is None and not structure.is_unpadded:
        raise Declined("its mask was built for other queries or keys")
    # A flat row with shared prefixes has a dense causal mask where the batch has none.
    built = varlen.CAUSAL if recipe.flash is None else recipe.flash.reach
    if built != reach and not is_in_graph:  # A window as long as the rows hides nothing.
        longest = (structure.in_rows or structure).ranges.keys
        built, reach = (Reach(*[None if x and x >= longest - 1 else x for x in one]) for one in (built, reach))
    if built == reach:
        return lambda: structure.ranges
    is_narrower = tighter(min, built.before, reach.before) == reach.before
    if built.after == reach.after == 0 and reach.before is not None and is_narrower:
        return functools.partial(varlen.with_window, structure.ranges, reach.before, is_in_graph)
    raise Declined("its window or causality is not the one that its mask was built for")


def _without_band(ranges: KeyRanges) -> KeyRanges:
    other, remake = KeyRanges(ranges.first, ranges.end, ranges.keys), ranges.remake
    other.remake = remake and (lambda: _without_band(remake()))
    return other


class _FlashDecision(NamedTuple):
    ranges: Callable[[], KeyRanges]  # In a CUDA graph, a recomputation has to make an unmasked call's ranges again.
    options: Options
    dtype: torch.dtype
    is_deterministic: bool

    def run(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        ranges = self.ranges()
        if self.is_deterministic and ranges.band is not None:  # The backward of torch's flash kernel is not.
            ranges = _without_band(ranges)
        sinks = None if sinks is None else sinks.to(q.dtype, copy=True)
        q, k, v = (x if x.dtype == self.dtype else x.to(self.dtype) for x in (q, k, v))
        with contextlib.nullcontext() if runtime.matmul_dtype(q) == self.dtype else _torch.disable_autocast():
            return operation.run(self.options, q, safe_to_save(k), safe_to_save(v), ranges, sinks)


class FlashPlan(Replacement):
    """With no `found` formula, every call runs stock code for that `reason`."""

    kernel = "attention"

    def __init__(self, patched: PatchedFunction, found: FlashFormula | None, reason: str = "") -> None:
        self.names, self.found, self.reason, self.health = patched.names, found, reason, patched.health("attention")
        self.formula = found.describe() if found else ""
        self._others = frozenset(flash.keywords_read()) - _UNDERSTOOD

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        borrowed_keys.lend(args[2:4])
        given, refusals = FlashArguments.of(self.names, args, kwargs), list[str]()
        sinks = self.found and self.found.sinks(given)
        # A recomputation may get an offloaded mask back as a plain tensor.
        recipe = recompute.decide(FlashPlan, recipe_of(args[4]))

        def own(x: Tensor) -> Tensor:
            """With a mask, stock saves only copies of its inputs and its result, so the script may change those."""
            return x.clone() if recipe and torch.is_grad_enabled() and exposure.may_change(x) else x

        def kernel(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            try:
                decision = recompute.decide_by(self, self._decide, given, recipe, args, kwargs)
                if decision is None:
                    raise Declined("its first run under checkpointing was stock's")
                return own(decision.run(own(q), own(k), own(v), sinks))
            except runtime.Unsupported as reason:
                refusals.append(str(reason))
                raise

        def without_dropout(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            return self._decide(given._replace(dropout=0.0), recipe, args, kwargs).run(q, k, v, sinks)

        def stock(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            """For verification. Flash takes no wider dtype, so the formula is the reference."""
            if q.element_size() > args[1].element_size() or dtype_of(module, q) != dtype_of(*args[:2]):
                ranges, options, *_ = self._decide(given._replace(dropout=0.0), recipe, args, kwargs)
                return operation.reference(options, q, k, v, ranges(), sinks)
            named = dict(zip(self.names[5:], args[5:], strict=True), **kwargs) | {"dropout": 0.0}
            named |= {} if sinks is None else {"s_aux": sinks}
            return in_rows(patched.stock, recipe, (module, q, k, v, args[4]), named)[0]

        output = attempt(self.health, kernel, stock, (*args[:4], sinks), verified_as=without_dropout)
        if output is not None:
            return output, None
        if exposure.IS_IN_GRAPH.get():
            # A graph's masks and positions hold no values that stock could read, and it would wait for the GPU.
            if args[4] is not None or varlen.packing_in_graph(packing_arguments(kwargs), len(args[1])):
                raise Declined(f"its flash attention runs stock code, since {(*refusals, 'a kernel has failed')[0]}")
            kwargs = kwargs | {flash.POSITIONS: None}
        return in_rows(patched.stock, recipe, args, kwargs)

    def require_served(self, kwargs: Kwargs) -> FlashFormula:
        if self.found is None:
            raise Declined(self.reason)
        for name in self._others.intersection(kwargs):
            if kwargs[name] is not None:
                raise Declined(f"it is given {name}, which only flash attention takes")
        return self.found

    def _decide(self, given: FlashArguments, recipe: MaskRecipe | None, args: Args, kwargs: Kwargs) -> _FlashDecision:
        found, (module, q, k, v, mask) = self.require_served(kwargs), args[:5]
        require_launchable(q)
        (rows, _, queries, size), keys, dtype = q.shape, k.shape[2], dtype_of(module, q)
        options, reach = found.options(given, size), found.reach(given)
        is_unpadded = recipe is not None and recipe.structure.is_unpadded
        if not is_unpadded and why_attention_is_small(rows, queries, keys) == DECODING:
            raise Declined(DECODING)
        if q.dtype != torch.float32 and not q.dtype == k.dtype == v.dtype:
            raise Declined(f"queries, keys and values are {q.dtype}, {k.dtype} and {v.dtype}")
        require_servable_dropout(options, is_unpadded)
        if queries != keys and reach != varlen.EVERYTHING and (queries > keys or not given.is_causal):
            raise Declined("its window or causality depends on how queries and keys of different lengths line up")
        if mask is None:
            ranges = self._without_mask(module, q, keys, reach, kwargs)
        elif recipe is None:
            raise Declined(why_unstructured(mask))
        else:
            held = recipe.structure.ranges
            if (*held.first.shape, held.keys) != (rows, queries, keys) or mask.device != q.device:
                raise Declined("its mask was built for other queries or keys")
            if queries != keys and not given.is_causal and not found.has_cross_mask:
                raise Declined("this release of transformers applies the keys' padding to the queries too")
            ranges = _ranges_under(recipe, reach)
            options = options._replace(isolates_padding=rows > 1 or not is_unpadded)  # A flat row has no padding.
        is_deterministic = kwargs.get("deterministic")
        if is_deterministic is None:
            is_deterministic = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
        return _FlashDecision(ranges, options, dtype, is_deterministic)

    def _without_mask(
        self, module: nn.Module, q: Tensor, keys: int, reach: Reach, kwargs: Kwargs
    ) -> Callable[[], KeyRanges]:
        (rows, _, queries, _), device, given = q.shape, q.device, packing_arguments(kwargs)
        if exposure.IS_IN_GRAPH.get():
            packing = varlen.packing_in_graph(given, rows)
        else:
            packing = varlen.packing_of(given, rows, queries, device)
        if packing is not None:
            if queries != keys:
                raise Declined("its documents' queries and keys differ in number")
            return lambda: packing.ranges(reach)
        if runtime.THRESHOLDS and q.is_cuda:
            gpu = runtime.describe_device(device)
            is_as_fast = is_faster(gpu) or flash.uses_hopper(flash.implementation_of(module))
            if reason := _AS_FAST if is_as_fast else why_attention_is_small(rows, queries, keys):
                raise Declined(reason)
        return lambda: varlen.unmasked(rows, queries, keys, reach, device)


class FlashFinder:
    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.pattern, self._patched, self._plans = pattern, patched, PlanCache(patched, pattern)
        self._refused: dict[str, FlashPlan] = {}

    def __len__(self) -> int:
        return len(self._plans)

    def find(self, args: Args, kwargs: Kwargs) -> FlashPlan | None:
        module, q = args[:2]
        if not (isinstance(q, Tensor) and q.ndim == 4 and isinstance(module, nn.Module)):
            return None
        plan = self._plans.find(args, kwargs)
        if isinstance(plan, FlashPlan):
            return plan
        reason = plan.reason if isinstance(plan, Refusal) else "no match: its arguments are not the usual ones"
        if reason not in self._refused:
            self._refused[reason] = FlashPlan(self._patched, None, reason)
        return self._refused[reason]

    def decoding_step(self, args: Args, kwargs: Kwargs, most_keys: int | None) -> tuple[Options, Tensor | None]:
        """The options and sinks of a call with one query a row. Raises Declined unless it sees all the cached keys."""
        plan, given = self.find(args, kwargs), FlashArguments.of(self._patched.names, args, kwargs)
        if plan is None or packing_arguments(kwargs).starts is not None:
            raise Declined("its attention is not that of one token a row to its cached keys")
        found, q = plan.require_served(kwargs), args[1]
        before, sinks = found.reach(given).before, found.sinks(given)
        if before is not None and (most_keys is None or most_keys > before + 1):
            raise Declined("its cache keeps more keys than flash attention's window shows")
        if dtype_of(args[0], q) != runtime.matmul_dtype(q):
            raise Declined("flash attention casts its inputs to another dtype than autocast's")
        return found.options(given, q.shape[3]), None if sinks is None else sinks.to(q.dtype).contiguous()


class FlashPattern(Pattern):
    kernels = ("attention",)
    lookalike = "attention"
    helps_decoding = False

    def __init__(self) -> None:
        self._names: tuple[str, ...] = ()

    def nominates(self, function: types.FunctionType) -> bool:
        return flash.is_flash(function)

    def finder(self, patched: PatchedFunction) -> FlashFinder:
        self._names = patched.names
        return FlashFinder(patched, self)

    def signature(self, args: Args, kwargs: Kwargs) -> object:
        """A plan holds for any values of the arguments, so only their types count."""
        (module, q, k, v), given = args[:4], FlashArguments.of(self._names, args, kwargs)
        sizes = q.shape[1], k.shape[1], q.shape[3], k.shape[3], v.shape[3]
        features = bool(given.dropout), given.is_causal, *[x is None or type(x) for x in given]
        device = q.device, q.dtype, dtype_of(module, q), modes.autocast_state()
        return flash.implementation_of(module), torch.is_grad_enabled(), sizes, device, features

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Plan:
        module, *data = probe.args[:4]
        assert isinstance(module, nn.Module)
        flash.load(flash.implementation_of(module))
        try:
            blocks.guard_code(probe.guards, patched.stock, set())
        except Abort as reason:
            raise Mismatch(str(reason)) from None
        with torch.autocast(probe.device.type, probe.autocast, probe.autocast is not None):
            dtype = dtype_of(module, data[0])
        like = [torch.empty(0, x.shape[1], 0, x.shape[3], dtype=dtype, device=x.device) for x in data]
        given = FlashArguments.of(patched.names, tuple(probe.args), dict(probe.kwargs))
        syncs = runtime.allowing_syncs() if data[0].is_cuda else contextlib.nullcontext()
        # A reentrant checkpoint may ask from the GPU's own backward thread, which is then waiting for this one.
        with torch.autograd.set_multithreading_enabled(False), syncs:
            return FlashPlan(patched, find_formula(patched.stock, (module, *like), given, probe.has_gradients))
