"""The captures of all the layers that have one `forward`: making them as the policy says, and freeing them."""

from __future__ import annotations

import collections
import time
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.runtime import Declined, KernelError
from liger_autopatch.core.selection import selection
from liger_autopatch.layer import checkpoint
from liger_autopatch.layer.eager import CallModes, drawing_from
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from . import cuda, policy
from .call import GraphSpec, LayerCall
from .capture import Capture, NeedsExactSize, TooLarge
from .check import NotNow, check
from .policy import Choice, Demand, History, Kind, Request
from .pool import Pool, pools
from .rerun import RerunContext, without_weights
from .runs import Run, Runs

OTHER_STREAM = "it is called on another stream than the graphs' buffers belong to"
_all: weakref.WeakSet[Captures] = weakref.WeakSet()
_pace = policy.Pace()


class Captures:
    def __init__(self, patched: PatchedFunction, plans: LayerPlans) -> None:
        self.patched, self.plans, self.entry = patched, plans, patched.health("replay").entry
        self.runs = Runs()
        self.demands: dict[Hashable, Demand] = {}
        self.inexact: set[tuple[GraphSpec, int]] = set()  # the sizes at which bucket padding was refused
        self.holding: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # Their graphs hold their activations.
        # This counts how often each layer's graphs have had to give their memory back.
        self.releases: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        _all.add(self)

    def all(self) -> list[Capture]:
        return [capture for history in self.runs.histories() for capture in history.captures()]

    def demand_for(self, layer: nn.Module, hidden: Tensor, kind: Kind, lends_keys: bool) -> Demand:
        if (
            not hidden.requires_grad
            and kind is not Kind.NO_GRADIENTS
            and not any(x.requires_grad for x in layer.parameters())
        ):
            kind = Kind.NO_GRADIENTS  # A frozen tower has no backward pass to pay for.
        key = hidden.device, hidden.shape[min(2, hidden.ndim - 1) :], kind, lends_keys, _torch.is_managed_by_fsdp(layer)
        if key not in self.demands:
            self.demands[key] = Demand(kind, cuda.open_device(hidden.device).peak, lends_keys)
        return self.demands[key]

    def release(self, layer: nn.Module) -> bool:
        """Frees the graphs if they hold this layer's activations, since another call of it needs that memory itself.

        A pass without gradients in training mode, such as a reference pass, is part of the step and needs little.
        """
        is_needed = bool(self.holding) and layer in self.holding and (torch.is_grad_enabled() or not layer.training)
        if is_needed:
            self.releases.update({other: self.releases.get(other, 0) + 1 for other in self.holding})
            free_graphs()
            for demand in self.demands.values():  # New graphs must be captured in the order of their calls.
                demand.is_paused = True
        return is_needed

    def find(
        self, run: Run, plan: LayerPlan, call: LayerCall, demand: Demand, holds: bool, may_capture: bool
    ) -> Capture | None:
        """The capture that serves the call, which may be new. Raises Declined if the call stays eager.

        Without `may_capture`, it only looks for a capture that exists, and returns None if a better one is due.
        """
        history, hidden = run.history, call.args[1]
        holds = holds and history.may_hold(self.releases.get(call.layers[0], 0))
        if call.is_staged:
            if may_capture:
                demand.staged_bytes = sum([x.nbytes for x in call.weights])
            # Layers cannot share graphs that hold their activations, or if each may have other kernels.
            history = history if holds or selection.by_module else self.runs.shared_history(run)
        request = Request(call.key, call.rows, call.length, call.is_padded, holds)
        choice = history.choose(request, demand, time.perf_counter() < _pace.next_capture)
        if not (choice.capture and choice.capture.held) and self.release(call.layers[0]):
            choice = Choice(None)
        if not may_capture and (choice.due or choice.capture is None):
            return None
        history.note_call(request, choice)
        if choice.due and run.is_too_long(hidden, holds):
            self.runs.dissolve(run)
        elif choice.due:
            added = self._add(history, plan, call, request, choice.due, demand)
            return choice.capture if choice.capture and choice.capture.size < added.size else added
        if choice.capture is not None:
            return choice.capture
        is_exact = call.spec.why_exact and choice.reason == policy.NEW
        raise Declined(choice.reason + f", and each length needs its own graph: {call.spec.why_exact}" * bool(is_exact))

    def _add(
        self, history: History[Capture], plan: LayerPlan, call: LayerCall, request: Request, size: int, demand: Demand
    ) -> Capture:
        hidden, tokens = call.args[1], request.rows * size
        device = cuda.open_device(hidden.device)
        pool = pools.get(hidden.device) or pools.setdefault(hidden.device, Pool(device, device.stream()))
        if pool.stream != device.stream():
            raise Declined(OTHER_STREAM)
        memory, start = device.memory(), time.perf_counter()
        holds = request.holds and pool.bytes < policy.holding_budget(*memory)
        is_great = demand.saving(tokens, tokens, holds) >= policy.GREAT_SAVING
        room = policy.memory_budget(*memory) if is_great else min(policy.memory_budget(*memory), policy.MANY_BYTES)
        history.note_attempt()
        try:
            capture = self.capture(pool, self._context(history, plan, call), call, size, holds, room)
        except torch.OutOfMemoryError:
            # All graphs share their memory, so all must go.
            demand.too_large = tokens / 2
            free_graphs()
            message = f"{self.patched.name} ran out of memory in a capture, so only smaller batches will be replayed"
            reporting.warn_once("replay", message)
            raise Declined(policy.NO_ROOM) from None
        except Declined as reason:
            if isinstance(reason, NeedsExactSize):
                self.inexact.add((call.spec, size))
            if isinstance(reason, TooLarge):
                demand.too_large = tokens
            if not isinstance(reason, NotNow):
                history.give_up(request.key, size, str(reason))
            raise
        except Exception as error:  # Training must go on, whatever the layer's code has raised.
            free_graphs()
            if isinstance(error, WrongResult):
                raise
            raise KernelError(reporting.with_cause("its capture failed", error)) from error
        _pace.note_capture(start, time.perf_counter())
        history.keep(request.key, size, capture)
        self.holding.update(call.layers if capture.held else ())
        demand.has_graphs, self.entry.formula = True, "CUDA graphs of whole layers"
        if call.kind is Kind.CHECKPOINTED:
            checkpoint.install_dispatcher()
        return capture

    def capture(self, pool: Pool, context: RerunContext, call: LayerCall, size: int, holds: bool, room: int) -> Capture:
        """Captures and checks a call. It leaves the script's gradients, hooks and random state as they were."""
        generator = pool.device.generator
        modules = [module for layer in call.layers for module in layer.modules()] if selection.by_module else []
        # Runs of two or more are alike if their layers are. Only the first of them is warmed up and checked.
        work = call.work, size, call.weight_layouts(), len(call.layers) > 1, *map(selection.own_choice, modules)
        with pool.lock, torch.inference_mode(False), drawing_from(generator, generator.get_state()):
            capture = Capture(pool, context, call, size, holds, None if work in pool.checked else room)
            if work not in pool.checked:
                check(capture, call)
                pool.checked.add(work)
        return capture

    def _context(self, history: History[Capture], plan: LayerPlan, call: LayerCall) -> RerunContext:
        """A run's captures share their snapshots. Staged ones may be of other layers, whose weights differ in ties."""
        snapshots = [] if call.is_staged else next((other.context.snapshots for other in history.captures()), [])
        if call.kind is Kind.SAVES_ACTIVATIONS and not snapshots:
            snapshots = [without_weights(layer, call.spec.weights(layer)) for layer in call.layers]
        return RerunContext(self.patched, self.plans, plan, CallModes.current(call.args[1].device.type), snapshots)


def free_graphs() -> None:
    """A backward pass that is still to come keeps the graphs that it needs."""
    for captures in list(_all):
        captures.holding.clear()
        for history in captures.runs.histories():
            history.clear()
    pools.clear()


def _count_graphs() -> None:
    held: dict[reporting.Entry, list[Capture]] = collections.defaultdict(list)
    for captures in list(_all):
        held[captures.entry] += captures.all()
    for entry in reporting.entries():
        entry.graphs = sum(len(capture.graphs) for capture in held.get(entry, ()))
        entry.graph_bytes = sum(pool.bytes for pool in {capture.pool for capture in held.get(entry, ())})


reporting.before_reading.append(_count_graphs)
