"""Decides, for each call of a layer, between replaying it, capturing it first, and the ordinary path."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from .. import _torch, recompute, reporting
from ..dispatch.attempt import attempt
from ..dispatch.plans import Pattern, Replacement
from ..dispatch.scope import Args, Kwargs, running
from ..dispatch.symbol import Symbol
from ..dispatch.verify import WrongResult
from ..kernels.runtime import Declined, KernelError
from ..layer.pattern import LayerFinder, LayerPattern
from ..layer.plan import LayerPlan, NoPlan, is_layer
from ..patterns.attention_weights import ASKED_FOR
from ..selection import selection
from . import cuda, node, ordinary, policy
from .call import Call, Kind
from .capture import Capture, NeedsExactSize
from .check import Overflow, check
from .form import Form
from .pool import Pool, pools

_OTHER_STREAM = "it is called on another stream than the graphs' buffers belong to"
_replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()


@contextlib.contextmanager
def _outside_region() -> Iterator[None]:
    """Graphs are their own checkpointing. A region that saves nothing is never recomputed."""
    hooks = torch.autograd.graph.saved_tensors_hooks(*_torch.saved_tensors_hooks(True))
    hooks.__exit__()
    try:
        yield
    finally:
        hooks.__enter__()


class Replayer(Replacement):
    """For all the layers that have one `forward`. A call that it does not replay is dispatched again, without it."""

    kernel, formula = "replay", "CUDA graphs of the whole layer"
    includes = ("residual_norm", "shared_input")

    def __init__(self, symbol: Symbol, pattern: Pattern, layers: LayerFinder) -> None:
        self.symbol, self.pattern, self.layers, self.health = symbol, pattern, layers, symbol.health("replay")
        self.forget()
        _replayers.add(self)

    def forget(self) -> None:
        self.revision = selection.revision
        self.forms: dict[LayerPlan, Form | str] = {}
        self.histories: weakref.WeakKeyDictionary[nn.Module, policy.History[Capture]] = weakref.WeakKeyDictionary()
        self.demands: dict[Hashable, policy.Demand] = collections.defaultdict(policy.Demand)
        self.inexact: set[tuple[Form, int]] = set()  # the sizes at which a filler has been refused
        self.too_large = float("inf")  # the hidden states' elements in a capture that ran out of memory

    def __len__(self) -> int:
        return len(self.forms)

    def find(self, args: Args, kwargs: Kwargs) -> Replayer | None:
        if ordinary.inside.layer or running.scope.settled is not None:
            return None
        is_decoding = len(args) > 1 and isinstance(args[1], Tensor) and args[1].shape[1:2] == (1,)
        return None if is_decoding and not torch.is_grad_enabled() else self

    def call(self, symbol: Symbol, args: Args, kwargs: Kwargs) -> object:
        result = attempt(self.health, self._run, None, (args, kwargs), counts=False)
        return ordinary.run(symbol, args, kwargs) if result is None else result

    def _run(self, args: Args, kwargs: Kwargs) -> object:
        region = recompute.current_region()
        if region is None:
            return self._replay(args, kwargs, Kind.KEPT)
        # A replay keeps its input for backward. Only in transformers' own regions does the checkpoint keep it too.
        if not region.is_recomputing and not (args[0].training and getattr(args[0], "gradient_checkpointing", False)):
            raise Declined("it is checkpointed by other code than transformers' own")
        with _outside_region():
            try:
                return self._replay(args, kwargs, Kind.CHECKPOINTED)
            except (Declined, KernelError, WrongResult):
                if not region.is_recomputing:
                    raise
            return ordinary.run(self.symbol, args, kwargs)  # the first run gave the region nothing, and nor may this

    def _replay(self, args: Args, kwargs: Kwargs, kind: Kind) -> object:
        if self.revision != selection.revision:
            self.forget()
        plan = self.layers.plans.find(args, kwargs)
        if isinstance(plan, NoPlan):
            raise Declined(f"it has no plan: {plan.reason}")
        device = cuda.open_device(args[1].device)
        stream, form = device.stream(), self._form(plan, args[0])
        kind = kind if torch.is_grad_enabled() else Kind.NO_GRADIENTS
        _require_ordinary_surroundings(args[0], form, kind)
        call = Call(form, kind, args, kwargs)
        if self.inexact and (form, call.size) in self.inexact:
            call = Call(form, kind, args, kwargs, may_fill=False)
        history = self.histories.get(args[0]) or self.histories.setdefault(args[0], policy.History())
        key = call.key, running.scope.kernels
        capture = history.find(key) or self._capture_if_due(device, stream, plan, call, history, key)
        if capture.pool.stream != stream:
            raise Declined(_OTHER_STREAM)
        result = node.replay(capture, call)
        self.health.count_kernel()
        self.layers.entry.planned_calls += 1
        return result

    def _form(self, plan: LayerPlan, layer: nn.Module) -> Form:
        if plan not in self.forms:
            try:
                self.forms[plan] = Form(plan.recording, layer)
            except Declined as reason:
                self.forms[plan] = str(reason)
        form = self.forms[plan]
        if isinstance(form, str):
            raise Declined(form)
        return form

    def _capture_if_due(
        self, device: cuda.Device, stream: int, plan: LayerPlan, call: Call, history: policy.History[Capture],
        key: Hashable,
    ) -> Capture:  # fmt: skip
        hidden, is_waiting = call.args[1], device.is_waiting()
        if not history.is_warm:
            history.is_warm = True
            raise Declined(policy.NEW)
        elements = hidden.numel() // call.length * call.size
        demand = self.demands[hidden.device, call.kind, policy.bucket(elements)]
        demand.observe(is_waiting)
        if objection := history.objection(key) or demand.objection():
            if call.form.why_exact and objection == policy.NEW:
                objection += f", and each length is a size of its own: {call.form.why_exact}"
            raise Declined(objection)
        pool = pools.get(hidden.device) or pools.setdefault(hidden.device, Pool(device, stream))
        if pool.stream != stream:
            raise Declined(_OTHER_STREAM)
        if elements >= self.too_large or (not demand.is_met and pool.bytes >= policy.memory_budget(*device.memory())):
            history.give_up(key, policy.NO_ROOM)
            raise Declined(policy.NO_ROOM)
        history.note_attempt()
        try:
            capture = self.capture(pool, plan, call)
        except torch.OutOfMemoryError:
            self._give_memory_back(elements)
            raise Declined(policy.NO_ROOM) from None
        except Declined as reason:
            if isinstance(reason, NeedsExactSize):
                self.inexact.add((call.form, call.size))
            elif not isinstance(reason, Overflow):
                history.give_up(key, str(reason))
            raise
        except Exception as error:  # code unlike any that was foreseen must still train
            free_graphs()
            if isinstance(error, WrongResult):
                raise
            raise KernelError(f"its capture failed ({type(error).__name__}: {error})") from error
        history.keep(key, capture)
        demand.is_met, self.health.entry.formula = True, self.formula
        return capture

    def capture(self, pool: Pool, plan: LayerPlan, call: Call) -> Capture:
        """Nothing of the script's is changed: no gradient, hook or random stream."""
        kind, generator = pool.device.device.type, pool.device.generator
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        setting = ordinary.Setting(self.symbol, self.layers.plans, plan, running.scope.kernels, autocast)
        with pool.lock, torch.inference_mode(False), contextlib.ExitStack() as stack:
            stack.callback(generator.set_state, generator.get_state())
            capture = Capture(pool, setting, call)
            check(capture, call)
        return capture

    def _give_memory_back(self, elements: int) -> None:
        """All graphs share their memory, so all must go. Sizes of under half as many tokens may be captured again."""
        limit = min(self.too_large, elements / 2)
        free_graphs()
        self.forget()
        self.too_large = limit
        message = f"{self.symbol.name} ran out of memory in a capture, so only smaller batches will be replayed"
        reporting.warn_once("replay", message)


def _require_ordinary_surroundings(layer: nn.Module, form: Form, kind: Kind) -> None:
    scope = running.scope
    if kind is not Kind.NO_GRADIENTS and _torch.saved_tensors_hooks(True):
        raise Declined("its saved tensors go to hooks, as in offloading or nested checkpointing")
    if _torch.is_managed_by_fsdp(layer):
        raise Declined("its weights are sharded")
    if scope.wants_weights:
        raise Declined(ASKED_FOR)
    if form.has_mixers and scope.documents is not None:
        raise Declined("its convolutions or scans need the batch's rows, which change with every batch")
    if torch.is_anomaly_enabled():
        raise Declined("anomaly detection is on")
    if reason := _torch.lacks(_torch.Feature.REPLAY):
        raise Declined(reason)


def free_graphs() -> None:
    """A backward pass that is still to come keeps the graphs that it needs."""
    for replayer in list(_replayers):
        for history in list(replayer.histories.values()):
            history.captures.clear()
    pools.clear()


def _count_graphs() -> None:
    held: dict[reporting.Entry, list[Capture]] = collections.defaultdict(list)
    for replayer in list(_replayers):
        held[replayer.health.entry] += [x for each in list(replayer.histories.values()) for x in each.captures.values()]
    for entry in reporting.entries():
        entry.graphs = sum(len(capture.graphs) for capture in held.get(entry, ()))
        entry.graph_bytes = sum(pool.bytes for pool in {capture.pool for capture in held.get(entry, ())})


reporting.before_reading.append(_count_graphs)


class ReplayPattern(Pattern):
    kernels = ("replay",)

    def __init__(self, layers: LayerPattern) -> None:
        self.layers = layers  # whose plans it shares

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        return is_layer(module)

    def finder(self, symbol: Symbol) -> Replayer:
        layers = symbol.finder(self.layers)
        assert isinstance(layers, LayerFinder)
        return Replayer(symbol, self, layers)
