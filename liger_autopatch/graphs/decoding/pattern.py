"""Serves a layer's one-token calls from a graph, or runs its stock code and says why."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, Args, Kwargs, ScopeVar
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.runtime import Declined, KernelError, Unsupported
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing import kv_cache
from liger_autopatch.integrations.caches import Cache, index_of
from liger_autopatch.layer.eager import CallModes
from liger_autopatch.layer.pattern import LayerFinder, LayerPattern, SharingPlans
from .. import cuda
from ..captures import OTHER_STREAM
from ..pool import Pool
from . import cache as caching
from . import check, graph
from .graph import Launch, Places, RunGraph
from .member import LayerCode, Member, StepForm
from .runs import Ahead, DecodingDemand, DecodingDemands, DecodingRun, Handover, Step

NO_MEMORY = "it ran out of memory"
_STEP = ScopeVar[Step | None](None)
# These are apart from replay's pools, in which a training step may be holding its activations.
_pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()
_decoders: weakref.WeakSet[Decoder] = weakref.WeakSet()
_without_room: weakref.WeakSet[Cache] = weakref.WeakSet()


def _cache_in(args: Args, kwargs: Kwargs) -> Cache | None:
    values = [x for x in (*args[2:], *kwargs.values()) if hasattr(x, "update") and not isinstance(x, dict)]
    return next(filter(kv_cache.is_cache, values), None)


class Decoder(Replacement):
    """Serves all the layers that share a `forward`."""

    kernel = "decode"

    def __init__(self, patched: PatchedFunction, pattern: Pattern, layers: Pattern, attention: Pattern) -> None:
        self.patched, self.pattern, self.health = patched, pattern, patched.health(self.kernel)
        self._layers, self._attention = layers, attention
        self._indices: weakref.WeakKeyDictionary[nn.Module, int | None] = weakref.WeakKeyDictionary()
        self.forget()
        _decoders.add(self)

    def forget(self) -> None:
        patched, finder = self.patched, LayerFinder(self.patched, self._layers)
        self.code = LayerCode(patched, self.health, finder, self._attention, {})
        self.revision, self.demands = selection.revision, DecodingDemands()

    def find(self, args: Args, kwargs: Kwargs) -> Decoder | None:
        if len(args) < 2 or type(hidden := args[1]) is not Tensor or 1 not in hidden.shape[1:-1]:
            return None
        is_inference = (
            not torch.is_grad_enabled() and recompute.current_region() is None and DECODING_GRAPH.get() is None
        )
        return self if is_inference and _cache_in(args, kwargs) is not None else None

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        if (step := _STEP.get()) is None:
            _STEP.set(step := Step())
        forming, step.forming = step.forming, None
        result = attempt(self.health, self._serve, None, (args, kwargs, step, forming), counts=False)
        step.latest = patched.stock(*args, **kwargs) if result is None else result
        return step.latest

    def _serve(self, args: Args, kwargs: Kwargs, step: Step, forming: DecodingRun | None) -> object:
        (layer, hidden), cache = args[:2], _cache_in(args, kwargs)
        closed = step.generation.loop
        ahead: Ahead | None = None if closed is None else closed.ahead.pop(layer, None)
        if ahead is not None and ahead.is_current(cache):
            run, call = ahead.run, step.given.form_of(self.patched.names, args, kwargs, cache)
            is_same = call == run.members[0].form.call and step.given.forms == run.forms
            if is_same and (result := self._replay(run, hidden, step, cache, [], ahead.places)) is not None:
                return result
        device = cuda.open_device(hidden.device)
        stream = device.stream()
        if torch.are_deterministic_algorithms_enabled():
            raise Declined(
                "deterministic algorithms are on, and a resumed run would use its graphs from another token on"
            )
        caching.require_dynamic(cache)
        if cache in _without_room:
            raise Declined(NO_MEMORY)
        if self.revision != selection.revision:
            self.forget()
        form, states = self._form_of(args, kwargs, step, cache)
        demand = self.demands.of(layer, form)
        for run in demand.runs:
            if run.holds(layer, step, cache):
                if run.members[0].pool.stream != stream:
                    raise Declined(OTHER_STREAM)
                if (result := self._replay(run, hidden, step, cache, states)) is not None:
                    return result
        demand.calls += 1
        if demand.is_due(step):
            pool = _pools.get(hidden.device) or _pools.setdefault(hidden.device, Pool(device, stream))
            demand.place(self._member(demand, layer, form, cache, pool), hidden, step, forming)
        raise Declined(demand.reason)

    def _form_of(self, args: Args, kwargs: Kwargs, step: Step, cache: Cache) -> tuple[StepForm, list[Tensor]]:
        """The call's form, and the tensors of the layer's recurrent state."""
        layer, device, entries = args[0], args[1].device, cache.layers
        index = self._indices[layer] if layer in self._indices else self._indices.setdefault(layer, index_of(layer))
        if index is not None and index >= len(entries):
            raise Declined(caching.EMPTY if cache.layer_class_to_replicate else "it has no part of the cache")
        entry, states = (None, []) if index is None else caching.describe(entries[index], device)
        call = step.given.form_of(self.patched.names, args, kwargs, cache)
        return StepForm(call, index, entry, len(entries), CallModes.current(device.type)), states

    def _member(self, demand: DecodingDemand, layer: nn.Module, form: StepForm, cache: Cache, pool: Pool) -> Member:
        try:
            if not caching.has_stock_code(cache, form.place):
                raise Declined("its cache's update has been replaced")
            with pool.lock:
                return Member(self.code, layer, form, cache, pool)
        except Declined as reason:
            demand.postpone(str(reason))
            self._indices.pop(layer, None)  # The script may have renumbered its layers.
            raise
        except torch.OutOfMemoryError:
            raise self._out_of_memory(cache) from None

    def _out_of_memory(self, cache: Cache) -> Declined:
        _without_room.add(cache)
        reporting.warn_once("decode", f"{self.patched.name} goes on decoding with stock code: {NO_MEMORY}")
        return Declined(NO_MEMORY)

    def _replay(
        self,
        run: DecodingRun,
        hidden: Tensor,
        step: Step,
        cache: Cache,
        states: list[Tensor],
        places: Places | None = None,
    ) -> object:
        with run.members[0].pool.lock:
            try:
                places = places or graph.locate(run.members if run.graph is None else run.graph.members, cache)
                launch = places and graph.prepare(places, hidden, step.given.tensors, cache, states)
                if launch is None:
                    return None
                run.graph = found = run.graph or self._capture(run, launch)
                results = self._checked_replay(run, found, launch) if check.is_wanted(found) else found.replay(launch)
            except torch.OutOfMemoryError:
                raise self._out_of_memory(cache) from None
            found.commit_first(launch)
        run.count_token()
        return Handover(run, found, launch, results, step).next_result()

    def _capture(self, run: DecodingRun, launch: Launch) -> RunGraph:
        members, run.is_broken = run.members[: len(launch.slabs)], True
        try:
            found = RunGraph(members, launch)
        except torch.OutOfMemoryError:
            for member in members:
                member.spec.refusal = NO_MEMORY
            raise
        except Unsupported as reason:
            if not any(member.spec.refusal for member in members):  # Otherwise the run would be captured again.
                members[0].spec.refusal = str(reason)
            raise
        except (KernelError, WrongResult):
            raise
        except Exception as error:  # Generation must go on, whatever the layer's code has raised.
            raise KernelError(reporting.with_cause("its capture failed", error)) from error
        run.is_broken = False
        for member in members:
            member.code.health.entry.formula = "CUDA graphs of one token's layers"
        return found

    def _checked_replay(self, run: DecodingRun, found: RunGraph, launch: Launch) -> Sequence[object]:
        try:
            return check.checked_replay(found, launch)
        finally:
            if any(member.spec.refusal for member in found.members):
                run.is_broken, run.graph = True, None


class DecodePattern(SharingPlans):
    kernels = ("decode",)
    helps_decoding = True

    def __init__(self, layers: LayerPattern, attention: Pattern) -> None:
        super().__init__(layers)
        self.attention = attention

    def finder(self, patched: PatchedFunction) -> Decoder:
        return Decoder(patched, self, self.layers, self.attention)


def free_decoding_graphs() -> None:
    for decoder in list(_decoders):
        decoder.forget()


def _count_graphs() -> None:
    """Replay's count, which comes first, has set every entry to zero."""
    for decoder in list(_decoders):
        graphs, entry = decoder.demands.graphs(), decoder.health.entry
        entry.graphs += len(graphs)
        entry.graph_bytes += sum(pool.bytes for pool in {x.pool for x in graphs})


reporting.before_reading.append(_count_graphs)
