"""Decides whether a layer's call is replayed, captured first, or run eagerly. A region is one call of `checkpoint`."""

from __future__ import annotations

import functools
import weakref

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
from liger_autopatch.ops.attention import borrowed_keys
from liger_autopatch.ops.attention.weights import ARE_ASKED_FOR, ASKED_FOR
from . import cuda, node
from .call import GraphSpec, LayerCall
from .captures import OTHER_STREAM, Captures
from .policy import BUSY, Kind


class Replayer(Checkpointing):
    """Serves all the layers that share a `forward`. A call that it does not replay is dispatched again without it."""

    kernel = "replay"
    includes = ("residual_norm", "shared_input")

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
        declined: list[LayerCall] = []
        result = attempt(self.health, self._run, None, (args, kwargs, declined), counts=False)
        if result is not None:
            return result
        if not declined:
            return eager.run(patched, args, kwargs)
        with self.captures.observing(declined[0]):
            result = eager.run(patched, args, kwargs)
        self._watch_cache(declined[0], args, kwargs)
        return result

    def _watch_cache(self, call: LayerCall, args: Args, kwargs: Kwargs) -> None:
        """A layer whose cache is read has to run its Python in backward, so it gains nothing by a replay."""
        if call.spec.store is not None and call.kind is Kind.SAVES_ACTIVATIONS:
            note = functools.partial(self._note_cache_read, weakref.ref(call.layer))
            caches.on_first_read(call.spec.cache_in(args, kwargs), call.spec.cache_index(call.layer), note)

    def _note_cache_read(self, reference: weakref.ref[nn.Module]) -> None:
        if (layer := reference()) is not None:
            self.with_read_caches.add(layer)

    def _cache(self, spec: GraphSpec, args: Args, kwargs: Kwargs) -> node.KVCacheAccess:
        cache, index = spec.cache_in(args, kwargs), spec.cache_index(args[0])
        is_read = functools.partial(self.with_read_caches.__contains__, args[0])
        return node.KVCacheAccess(lambda keys, values: cache.update(keys, values, index), is_read)

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        history = self.captures.histories.get(args[0])
        if history is None or not history.captures or self.health.failure is not None:
            return None
        try:
            require_eager()
            return self._replay(args, kwargs, Kind.CHECKPOINTED, None)
        except Unsupported:  # The call will come again from inside the checkpoint, and be counted then.
            return None

    def _run(self, args: Args, kwargs: Kwargs, declined: list[LayerCall]) -> object:
        if selective.is_active():
            raise Declined(selective.CHOOSES)
        region = recompute.current_region()
        if region is None:
            return self._replay(args, kwargs, Kind.SAVES_ACTIVATIONS, declined)
        # A replay keeps its input for backward. Only in transformers' own regions does the checkpoint keep it too.
        if not region.is_recomputing and not (args[0].training and getattr(args[0], "gradient_checkpointing", False)):
            raise Declined("it is checkpointed by other code than transformers' own")
        with outside_region():
            try:
                return self._replay(args, kwargs, Kind.CHECKPOINTED, declined)
            except (Declined, KernelError, WrongResult):
                if not region.is_recomputing:
                    raise
            # Forward saved no tensors, so the recomputation must not save any.
            return eager.run(self.patched, args, kwargs)

    def _replay(self, args: Args, kwargs: Kwargs, kind: Kind, declined: list[LayerCall] | None) -> object:
        """A call with no capture is added to `declined`, and may be captured. If that is None, it returns None."""
        if self.revision != selection.revision:
            self.forget()
        if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].ndim < 2:
            raise Declined("its first argument is not a tensor of hidden states")
        captures, device = self.captures, cuda.open_device(args[1].device)
        kind = kind if torch.is_grad_enabled() else Kind.NO_GRADIENTS
        if captures.demand_for(args[1], kind).skips_sampling():
            raise Declined(BUSY)
        stream, plan = device.stream(), self.layers.plans.find(args, kwargs)
        if isinstance(plan, NoPlan):
            raise Declined(f"it has no plan: {plan.reason}")
        spec = GraphSpec.of(plan, args[0], borrowed_keys.are_wanted())
        _require_replayable(args[0], spec, kind)
        if spec.store is not None and kind is Kind.SAVES_ACTIVATIONS and args[0] in self.with_read_caches:
            raise Declined("the script reads the KV cache of passes with gradients")
        may_pad = args[1].ndim == 3 and captures.lengths.want_padding(kind, args[1].shape[1], args[1].numel())
        call = LayerCall(spec, kind, args, kwargs, may_pad)
        if captures.inexact and (spec, call.size) in captures.inexact:
            call = LayerCall(spec, kind, args, kwargs, may_pad=False)
        capture = captures.find(call)
        if capture is None and (larger := captures.find_larger(call, args, kwargs)):
            call, capture = larger
        if capture is None:
            if declined is None:
                return None
            declined.append(call)
            capture = captures.add_if_due(device, stream, plan, call)
        if capture.pool.stream != stream:
            raise Declined(OTHER_STREAM)
        outputs = node.replay(capture, call, self._cache(spec, args, kwargs) if spec.store else None)
        self._watch_cache(call, args, kwargs)
        borrowed_keys.lend(outputs[spec.results :])
        self.health.count_kernel()
        self.layers.entry.planned_calls += 1
        return capture.as_result(outputs)


def _require_replayable(layer: nn.Module, spec: GraphSpec, kind: Kind) -> None:
    if kind is not Kind.NO_GRADIENTS and _torch.saved_tensors_hooks(True):
        raise Declined("its saved tensors go to hooks, as in offloading or nested checkpointing")
    if kind is Kind.CHECKPOINTED and spec.store is not None:
        raise Declined("it is checkpointed with a KV cache, which a recomputation writes to again")
    if _torch.is_managed_by_fsdp(layer):
        raise Declined("its weights are sharded")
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
