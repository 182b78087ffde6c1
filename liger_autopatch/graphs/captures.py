"""The captures of all the layers that have one `forward`, and the decision to make another."""

from __future__ import annotations

import collections
import contextlib
import time
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.runtime import Declined, KernelError
from liger_autopatch.core.selection import selection
from liger_autopatch.layer import checkpoint
from liger_autopatch.layer.eager import CallModes, drawing_from
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from . import cuda, policy
from .call import GraphSpec, LayerCall
from .capture import Capture, NeedsExactSize
from .check import NotNow, check
from .policy import Kind
from .pool import Pool, pools
from .rerun import RerunContext, without_weights

OTHER_STREAM = "it is called on another stream than the graphs' buffers belong to"
_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is not aligned to this many bytes.
_all: weakref.WeakSet[Captures] = weakref.WeakSet()
_pace = policy.Pace()
_LARGER_SIZES_TRIED = 2


class Captures:
    def __init__(self, patched: PatchedFunction, plans: LayerPlans) -> None:
        self.patched, self.plans, self.entry = patched, plans, patched.health("replay").entry
        self.histories: weakref.WeakKeyDictionary[nn.Module, policy.History[Capture]] = weakref.WeakKeyDictionary()
        self.demands: dict[Hashable, policy.Demand] = {}
        self.lengths = policy.Lengths()
        self.inexact: set[tuple[GraphSpec, int]] = set()  # the sizes at which bucket padding was refused
        self.too_large = float("inf")  # Hidden states with this many values would not fit in a capture.
        _all.add(self)

    def find(self, call: LayerCall) -> Capture | None:
        history = self.histories.get(call.layer)
        return None if history is None else history.find((call.work, call.placement))

    def find_larger(self, call: LayerCall, args: Args, kwargs: Kwargs) -> tuple[LayerCall, Capture] | None:
        """A longer bucket's graphs, if they beat eager on this call and its own are not about to be captured."""
        history, hidden = self.histories.get(call.layer), args[1]
        if history is None or not call.is_padded:
            return None
        sizes = sorted({x.size for x in history.captures.values() if x.kind is call.kind and x.size > call.size})
        for size in sizes[:_LARGER_SIZES_TRIED]:
            demand = self.demand_for(hidden, call.kind, size)
            if not demand.is_met or not demand.pays(call.length / size):
                continue
            padded = LayerCall(call.spec, call.kind, args, kwargs, size=size)
            if (padded.work, padded.placement) in history.captures:
                self.demand_for(hidden, call.kind).follow(demand)
                capture = self.find(padded) if self._objection(history, call) else None
                return None if capture is None else (padded, capture)
        return None

    def _objection(self, history: policy.History[Capture], call: LayerCall) -> str | None:
        return history.objection((call.work, call.placement)) or _pace.objection(history, time.perf_counter())

    def demand_for(self, hidden: Tensor, kind: Kind, size: int = 0) -> policy.Demand:
        length = max(hidden.shape[1], 1)
        key = hidden.device, kind, policy.bucket(hidden.numel() // length * policy.bucket(size or length))
        return self.demands.get(key) or self.demands.setdefault(key, policy.Demand(kind))

    @contextlib.contextmanager
    def observing(self, call: LayerCall) -> Iterator[None]:
        """Times an eager call. Calls that record a plan or allocate are left out, since they are slow in any job."""
        demand, history = self.demand_for(call.args[1], call.kind), self.histories.get(call.layer)
        if demand.is_met or history is None or history.is_fresh:
            yield
            return
        device = cuda.open_device(call.args[1].device)
        is_waiting, allocations, start = device.is_waiting(), device.allocations(), time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        if device.allocations() == allocations:
            demand.is_forward_busy = call.spec.lends_keys
            demand.observe(is_waiting or demand.is_forward_busy, seconds)

    def add_if_due(self, device: cuda.CudaDevice, stream: int, plan: LayerPlan, call: LayerCall) -> Capture:
        hidden, key = call.args[1], (call.work, call.placement)
        history = self.histories.get(call.layer)
        if history is None:
            self.histories[call.layer] = policy.History()
            raise Declined(policy.NEW)
        demand = self.demand_for(hidden, call.kind)
        if objection := self._objection(history, call) or demand.objection():
            if call.spec.why_exact and objection == policy.NEW:
                objection += f", and each length needs its own graph: {call.spec.why_exact}"
            raise Declined(objection)
        pool = pools.get(hidden.device) or pools.setdefault(hidden.device, Pool(device, stream))
        if pool.stream != stream:
            raise Declined(OTHER_STREAM)
        if call.elements >= self.too_large or (
            not demand.is_met and pool.bytes >= policy.memory_budget(*device.memory())
        ):
            history.give_up(key, policy.NO_ROOM)
            raise Declined(policy.NO_ROOM)
        history.note_attempt()
        start = time.perf_counter()
        try:
            capture = self.capture(pool, plan, call, demand)
        except torch.OutOfMemoryError:
            self._give_memory_back(call.elements)
            raise Declined(policy.NO_ROOM) from None
        except Declined as reason:
            if isinstance(reason, NeedsExactSize):
                self.inexact.add((call.spec, call.size))
            elif not isinstance(reason, NotNow):
                history.give_up(key, str(reason))
            raise
        except Exception as error:  # Training must go on, whatever the layer's code has raised.
            free_graphs()
            if isinstance(error, WrongResult):
                raise
            raise KernelError(reporting.with_cause("its capture failed", error)) from error
        _pace.note_capture(start, time.perf_counter())
        history.keep(key, capture)
        self.entry.formula = "CUDA graphs of the whole layer"
        if call.kind is Kind.CHECKPOINTED:
            checkpoint.install_dispatcher()
        return capture

    def capture(self, pool: Pool, plan: LayerPlan, call: LayerCall, demand: policy.Demand) -> Capture:
        """Captures, checks and times a call. It leaves the script's gradients, hooks and random state as they were."""
        device = pool.device
        generator, modes = device.generator, CallModes.current(device.device.type)
        context = RerunContext(self.patched, self.plans, plan, modes, self._snapshot(plan, call))
        addresses, strides, packed = call.placement
        chosen = [selection.own_choice(module) for module in call.layer.modules()] if selection.by_module else []
        work = call.work, strides, *chosen, *[address % _ALIGNMENT for address in (*addresses, *packed)]
        with pool.lock, torch.inference_mode(False), drawing_from(generator, generator.get_state()):
            capture = Capture(pool, context, call, needs_warmup=work not in pool.checked)
            if work not in pool.checked:
                check(capture, call)
                pool.checked.add(work)
            if not demand.is_met:
                with torch.no_grad():
                    demand.replay_seconds = device.seconds(lambda: capture.forward(call))
                demand.real_share, demand.graph_bytes = call.length / call.size, pool.bytes
                demand.is_met = demand.pays()
        if not demand.is_met:
            raise NotNow(policy.BUSY)
        return capture

    def _snapshot(self, plan: LayerPlan, call: LayerCall) -> nn.Module | None:
        """A layer's captures of all sizes share one snapshot."""
        if call.kind is not Kind.SAVES_ACTIVATIONS:
            return None
        others = [x.context for x in self.histories[call.layer].captures.values() if x.kind is Kind.SAVES_ACTIVATIONS]
        return next((other.snapshot for other in others if other.plan is plan), None) or without_weights(call.layer)

    def _give_memory_back(self, elements: int) -> None:
        """All graphs share their memory, so all must go. Sizes of under half as many tokens may be captured again."""
        self.too_large = min(self.too_large, elements / 2)
        free_graphs()
        self.histories.clear()
        self.demands.clear()
        message = f"{self.patched.name} ran out of memory in a capture, so only smaller batches will be replayed"
        reporting.warn_once("replay", message)


def free_graphs() -> None:
    """A backward pass that is still to come keeps the graphs that it needs."""
    for captures in list(_all):
        for history in list(captures.histories.values()):
            history.captures.clear()
    pools.clear()


def _count_graphs() -> None:
    held: dict[reporting.Entry, list[Capture]] = collections.defaultdict(list)
    for captures in list(_all):
        held[captures.entry] += [x for history in list(captures.histories.values()) for x in history.captures.values()]
    for entry in reporting.entries():
        entry.graphs = sum(len(capture.graphs) for capture in held.get(entry, ()))
        entry.graph_bytes = sum(pool.bytes for pool in {capture.pool for capture in held.get(entry, ())})


reporting.before_reading.append(_count_graphs)
