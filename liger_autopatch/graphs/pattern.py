"""Decides, for each call of a layer, between replaying it, capturing it first, and the ordinary path."""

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
from liger_autopatch.layer.plan import LayerPlan, NoPlan
from liger_autopatch.ops.attention import borrowed_keys
from liger_autopatch.ops.attention.weights import ARE_ASKED_FOR, ASKED_FOR
from . import cuda, node
from .call import Call, Form
from .captures import OTHER_STREAM, Captures
from .policy import BUSY, Kind


class Replayer(Checkpointing):
    """For all the layers that have one `forward`. A call that it does not replay is dispatched again, without it."""

    kernel = "replay"
    includes = ("residual_norm", "shared_input")

    def __init__(self, patched: PatchedFunction, pattern: Pattern, layers: LayerFinder) -> None:
        self.patched, self.pattern, self.layers, self.health = patched, pattern, layers, patched.health("replay")
        self.with_read_caches: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.forget()

    def forget(self) -> None:
        self.revision, self.captures = selection.revision, Captures(self.patched, self.layers.plans)
        self.forms: dict[tuple[LayerPlan, bool], Form | str] = {}

    def __len__(self) -> int:
        return len(self.forms)

    def find(self, args: Args, kwargs: Kwargs) -> Replayer | None:
        if eager.inside.layer or running.scope.layer is not None:
            return None
        is_decoding = len(args) > 1 and isinstance(args[1], Tensor) and args[1].shape[1:2] == (1,)
        return None if is_decoding and not torch.is_grad_enabled() else self

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        declined: list[Call] = []
        result = attempt(self.health, self._run, None, (args, kwargs, declined), counts=False)
        if result is not None:
            return result
        if not declined:
            return eager.run(patched, args, kwargs)
        with self.captures.observing(declined[0]):
            result = eager.run(patched, args, kwargs)
        self._watch_cache(declined[0], args, kwargs)
        return result

    def _watch_cache(self, call: Call, args: Args, kwargs: Kwargs) -> None:
        """A layer whose cache is read has to run its Python in backward, so it gains nothing by a replay."""
        if call.form.store is not None and call.kind is Kind.KEPT:
            note = functools.partial(self._note_cache_read, weakref.ref(call.layer))
            caches.on_first_read(call.form.cache_in(args, kwargs), call.form.cache_index(call.layer), note)

    def _note_cache_read(self, reference: weakref.ref[nn.Module]) -> None:
        if (layer := reference()) is not None:
            self.with_read_caches.add(layer)

    def _cache(self, form: Form, args: Args, kwargs: Kwargs) -> node.Cache:
        cache, index = form.cache_in(args, kwargs), form.cache_index(args[0])
        is_read = functools.partial(self.with_read_caches.__contains__, args[0])
        return node.Cache(lambda keys, values: cache.update(keys, values, index), is_read)

    def in_place_of_region(self, args: Args, kwargs: Kwargs) -> object:
        history = self.captures.histories.get(args[0])
        if history is None or not history.captures or self.health.failure is not None:
            return None
        try:
            require_eager()
            return self._replay(args, kwargs, Kind.CHECKPOINTED, None)
        except Unsupported:  # the call will come again from inside its region, and be counted then
            return None

    def _run(self, args: Args, kwargs: Kwargs, declined: list[Call]) -> object:
        if selective.is_active():
            raise Declined(selective.CHOOSES)
        region = recompute.current_region()
        if region is None:
            return self._replay(args, kwargs, Kind.KEPT, declined)
        # A replay keeps its input for backward. Only in transformers' own regions does the checkpoint keep it too.
        if not region.is_recomputing and not (args[0].training and getattr(args[0], "gradient_checkpointing", False)):
            raise Declined("it is checkpointed by other code than transformers' own")
        with outside_region():
            try:
                return self._replay(args, kwargs, Kind.CHECKPOINTED, declined)
            except (Declined, KernelError, WrongResult):
                if not region.is_recomputing:
                    raise
            return eager.run(self.patched, args, kwargs)  # the first run gave the region nothing, and nor may this

    def _replay(self, args: Args, kwargs: Kwargs, kind: Kind, declined: list[Call] | None) -> object:
        """A call that has no capture is put in `declined` and may get one. Without that list, it returns None."""
        if self.revision != selection.revision:
            self.forget()
        if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].ndim < 2:
            raise Declined("its first argument is not a tensor of hidden states")
        captures, device = self.captures, cuda.open_device(args[1].device)
        kind = kind if torch.is_grad_enabled() else Kind.NO_GRADIENTS
        if captures.demand_for(args[1], kind).rests():
            raise Declined(BUSY)
        stream, plan = device.stream(), self.layers.plans.find(args, kwargs)
        if isinstance(plan, NoPlan):
            raise Declined(f"it has no plan: {plan.reason}")
        form = self._form(plan, args[0])
        _require_ordinary_surroundings(args[0], form, kind)
        if form.store is not None and kind is Kind.KEPT and args[0] in self.with_read_caches:
            raise Declined("the script reads the KV cache of passes with gradients")
        may_fill = args[1].ndim == 3 and captures.lengths.want_filler(kind, args[1].shape[1], args[1].numel())
        call = Call(form, kind, args, kwargs, may_fill)
        if captures.inexact and (form, call.size) in captures.inexact:
            call = Call(form, kind, args, kwargs, may_fill=False)
        capture = captures.find(call)
        if capture is None:
            if declined is None:
                return None
            declined.append(call)
            capture = captures.add_if_due(device, stream, plan, call)
        if capture.pool.stream != stream:
            raise Declined(OTHER_STREAM)
        outputs = node.replay(capture, call, self._cache(form, args, kwargs) if form.store else None)
        self._watch_cache(call, args, kwargs)
        borrowed_keys.lend(outputs[form.results :])
        self.health.count_kernel()
        self.layers.entry.planned_calls += 1
        return capture.as_result(outputs)

    def _form(self, plan: LayerPlan, layer: nn.Module) -> Form:
        key = plan, borrowed_keys.are_wanted()
        if key not in self.forms:
            try:
                self.forms[key] = Form(plan.recording, layer, lends_keys=key[1])
            except Declined as reason:
                self.forms[key] = str(reason)
        form = self.forms[key]
        if isinstance(form, str):
            raise Declined(form)
        return form


def _require_ordinary_surroundings(layer: nn.Module, form: Form, kind: Kind) -> None:
    if kind is not Kind.NO_GRADIENTS and _torch.saved_tensors_hooks(True):
        raise Declined("its saved tensors go to hooks, as in offloading or nested checkpointing")
    if kind is Kind.CHECKPOINTED and form.store is not None:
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
