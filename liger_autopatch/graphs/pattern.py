"""Decides whether a layer's call is replayed, captured first, or run eagerly. A region is one call of `checkpoint`."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.dispatch import selective
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.runtime import Declined, KernelError, Unsupported, require_eager
from liger_autopatch.core.selection import selection
from liger_autopatch.integrations import caches
from liger_autopatch.layer import eager
from liger_autopatch.layer.checkpoint import Checkpointing, outside_region
from liger_autopatch.layer.pattern import LayerFinder, SharingPlans
from liger_autopatch.layer.plan import NoPlan
from liger_autopatch.layer.tokens import rows_and_length
from liger_autopatch.ops.attention import borrowed_keys
from liger_autopatch.ops.attention.weights import ARE_ASKED_FOR, ASKED_FOR
from . import cuda, holding, node, policy, runs
from .call import GraphSpec, LayerCall
from .captures import OTHER_STREAM, Captures
from .policy import Demand, Kind
from .pool import pools
from .runs import Turn


class _Seen:
    """What was found out about a call before it was declined."""

    demand: Demand | None = None
    turn: Turn | None = None
    could_hold = False  # Its graphs would hold their activations, if there were room.


class Replayer(Checkpointing):
    """Serves all the layers that share a `forward`. A call that it does not replay is dispatched again without it."""

    kernel = "replay"
    includes = ("residual_norm", "shared_input", "lora")

    def __init__(self, patched: PatchedFunction, pattern: Pattern, layers: LayerFinder) -> None:
        self.patched, self.pattern, self.layers, self.health = patched, pattern, layers, patched.health("replay")
        self.with_read_caches: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.forget()

    def forget(self) -> None:
        self.revision, self.captures = selection.revision, Captures(self.patched, self.layers.plans)

    def find(self, args: Args, kwargs: Kwargs) -> Replayer | None:
        if eager.inside.layer or running.scope.layer is not None:
            return None
        is_decoding = len(args) > 1 and isinstance(args[1], Tensor) and args[1].shape[1:2] == (1,)
        return None if is_decoding and not torch.is_grad_enabled() else self

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        seen = _Seen()
        result = attempt(self.health, self._run, None, (args, kwargs, seen), counts=False)
        if result is not None:
            return result
        self.captures.release(args[0])
        run = functools.partial(eager.run, patched, args, kwargs)
        result = run() if seen.demand is None else _measured(seen.demand, run, args[0], args[1], seen.could_hold)
        if seen.turn is not None:
            self._finish(seen.turn, args, kwargs, result)
        return result

    def _finish(self, turn: Turn, args: Args, kwargs: Kwargs, result: object, later: Sequence[Tensor] = ()) -> None:
        runs.finish_turn(turn, args[1], result, later)
        spec = turn.run.spec
        # A layer whose cache is read has to run its Python in backward, so it gains nothing by a replay.
        if spec.store is not None and turn.run.kind is Kind.SAVES_ACTIVATIONS:
            note = functools.partial(self._note_cache_read, weakref.ref(args[0]))
            for cache, index in spec.cache_entries(spec.cache_in(args, kwargs), args[0]):
                caches.on_first_read(cache, index, note)

    def _note_cache_read(self, reference: weakref.ref[nn.Module]) -> None:
        if (layer := reference()) is not None:
            self.with_read_caches.add(layer)

    def _cache(self, spec: GraphSpec, args: Args, kwargs: Kwargs) -> node.KVCacheAccess:
        is_read = functools.partial(self.with_read_caches.__contains__, args[0])
        return node.KVCacheAccess(functools.partial(spec.fill_cache, spec.cache_in(args, kwargs), args[0]), is_read)

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        if not pools or self.health.failure is not None:
            return None
        try:
            require_eager()
            return self._replay(args, kwargs, Kind.CHECKPOINTED, None)
        except Unsupported:  # The call will come again from inside the checkpoint, and be counted then.
            return None

    def _run(self, args: Args, kwargs: Kwargs, seen: _Seen) -> object:
        if selective.is_active():
            raise Declined(selective.CHOOSES)
        region = recompute.current_region()
        if region is None:
            return self._replay(args, kwargs, Kind.SAVES_ACTIVATIONS, seen)
        if not region.is_recomputing and not _is_whole_region(args[0]):
            raise Declined("it is checkpointed by other code than transformers' own")
        with outside_region():
            try:
                return self._replay(args, kwargs, Kind.CHECKPOINTED, seen)
            except (Declined, KernelError, WrongResult):
                if not region.is_recomputing:
                    raise
            # Forward saved no tensors, so the recomputation must not save any.
            return eager.run(self.patched, args, kwargs)

    def _replay(self, args: Args, kwargs: Kwargs, kind: Kind, seen: _Seen | None) -> object:
        """`seen` is None when this is asked ahead of a checkpoint.

        If no graph is ready then, it changes nothing and returns None, and the call comes again inside the checkpoint.
        """
        if self.revision != selection.revision:
            self.forget()
        if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].ndim < 2 or not args[1].numel():
            raise Declined("its first argument is not a tensor of hidden states")
        kind = kind if torch.is_grad_enabled() else Kind.NO_GRADIENTS
        turn = runs.expected_turn(args, kwargs, kind)
        if turn is not None and turn.outputs:
            return self._hand_over(turn, args, kwargs)
        captures, (layer, hidden), lends_keys = self.captures, args[:2], borrowed_keys.are_wanted()
        stream, demand = cuda.open_device(hidden.device).stream(), captures.demand_for(layer, hidden, kind, lends_keys)
        rows, length = rows_and_length(hidden.shape)
        if seen is not None:
            demand.note_call(hash(layer), length)
        is_steady = demand.is_steady(length, hidden.numel())
        # A frozen tower saves no activations. A reentrant checkpoint makes them in backward, and uses them at once.
        could_hold = is_steady and demand.kind is Kind.SAVES_ACTIVATIONS and _torch.current_backward() == -1
        holds, tokens = could_hold and demand.holding.fits(layer), rows * length
        if seen is None and not demand.has_graphs:
            return None
        if seen is not None:
            seen.could_hold = could_hold
            if demand.is_busy(tokens, holds) or (could_hold and demand.leaves_eager(layer, tokens)):
                seen.demand = demand
                raise Declined(policy.BUSY)
        plan = self.layers.plans.find(args, kwargs)
        if isinstance(plan, NoPlan):
            raise Declined(f"it has no plan: {plan.reason}")
        spec = GraphSpec.of(plan, layer, lends_keys)
        _require_replayable(layer, spec, kind)
        if spec.store is not None and kind is Kind.SAVES_ACTIVATIONS and layer in self.with_read_caches:
            raise Declined("the script reads the KV cache of passes with gradients")
        turn = captures.runs.first_turn(plan, spec, kind, args, kwargs)
        if seen is not None:
            will_hold = holds and layer not in captures.releases  # After a release, a new run starts with copies.
            seen.demand, seen.turn = demand, turn or captures.runs.place(spec, kind, args, kwargs, will_hold)
            turn = seen.turn
        if turn is None:
            return None
        if turn.at:
            raise Declined(turn.run.reason)
        may_pad = hidden.ndim <= 3 and not is_steady and (spec, policy.bucket(length)) not in captures.inexact
        layers = turn.layers[: len(turn.run.members)] or (layer,)
        if holds and not demand.holding.admit(layers):
            holds = False
            if demand.leaves_eager(layer, tokens):  # The answer may differ now that the layer counts as not fitting.
                raise Declined(policy.BUSY)
        call = LayerCall(spec, kind, layers, args, kwargs, may_pad, turn.run.size_for)
        try:
            capture = captures.find(turn.run, plan, call, demand, holds, may_capture=seen is not None)
        except Declined as reason:
            turn.run.reason = str(reason)
            raise
        if capture is None:
            return None
        if capture.pool.stream != stream:
            raise Declined(OTHER_STREAM)
        outputs = node.replay(capture, call, self._cache(spec, args, kwargs) if spec.store else None)
        return self._hand_over(turn._replace(capture=capture, outputs=outputs), args, kwargs)

    def _hand_over(self, turn: Turn, args: Args, kwargs: Kwargs) -> object:
        """Returns this layer's part of a replay's outputs."""
        assert turn.capture is not None
        spec, count = turn.run.spec, len(turn.outputs) // (len(turn.run.members) - turn.at)
        result, keys = turn.capture.as_result(spec, turn.outputs, (args, kwargs)), turn.outputs[spec.results : count]
        if spec.store is None:
            borrowed_keys.lend(keys)
        elif keys:
            self._cache(spec, args, kwargs).update(*keys)
        self._finish(turn, args, kwargs, result, turn.outputs[count:])
        self.health.count_kernel()
        self.layers.entry.planned_calls += 1
        return result


def _is_whole_region(layer: nn.Module) -> bool:
    """A replay keeps its input for backward. The checkpoint keeps it too only if it is around this layer alone."""
    if layer.training and getattr(layer, "gradient_checkpointing", False):
        return True
    return _torch.checkpointed_function(_torch.saved_tensors_hooks(True)[0]) is layer


def _measured(demand: Demand, run: Callable[[], object], layer: nn.Module, hidden: Tensor, could_hold: bool) -> object:
    """Runs an eager call, and tells the policy what it wants to know of its time and memory."""
    device, tokens = cuda.open_device(hidden.device), math.prod(rows_and_length(hidden.shape))
    if demand.wants_timing(tokens):
        result, timing = device.timed(run)
        demand.note_timing(tokens, timing)
    else:
        result = run()
    if could_hold:
        holding.watch_optimizers()
        if demand.is_pass_timed:
            demand.holding.measure(layer, device.allocated())
    return result


def _require_replayable(layer: nn.Module, spec: GraphSpec, kind: Kind) -> None:
    if kind is not Kind.NO_GRADIENTS and _torch.saved_tensors_hooks(True):
        raise Declined("its saved tensors go to hooks, as in offloading or nested checkpointing")
    if kind is Kind.CHECKPOINTED and spec.store is not None:
        raise Declined("it is checkpointed with a KV cache, which a recomputation writes to again")
    if ARE_ASKED_FOR.get():
        raise Declined(ASKED_FOR)
    if torch.are_deterministic_algorithms_enabled():
        raise Declined("deterministic algorithms are on, and timing would decide which steps are replayed")
    if torch.is_anomaly_enabled():
        raise Declined("anomaly detection is on")
    if reason := _torch.lacks(_torch.Feature.REPLAY):
        raise Declined(reason)


class ReplayPattern(SharingPlans):
    kernels = ("replay",)

    def finder(self, patched: PatchedFunction) -> Replayer:
        return Replayer(patched, self, self.layers.finder_at(patched))
