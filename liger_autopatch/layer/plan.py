"""The guarded plan of a whole layer. While its guards hold, the layer's Python runs the recorded operations."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.guards import GuardFunction, Guards, GuardsForEach
from liger_autopatch.core.tracing.library import has_base
from liger_autopatch.core.tracing.modules import output_width
from liger_autopatch.core.tracing.recording import Recording
from .record import record_layer
from .steps import CompiledSteps, StepRun

MOST_RECORDINGS = 256  # This is per `forward`. Layers that read their own index need one each.
MOST_RECORDINGS_OF_A_LAYER = 32
_MOST_LAYERS = 4096  # This many layers have their last two plans remembered. DPO alternates between two.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(frozen=True)
class NoPlan:
    reason: str  # It completes "the layer has no plan because ...".


class LayerPlan:
    def __init__(self, recording: Recording, steps: CompiledSteps | None, guards: Guards) -> None:
        self.recording = recording  # every operation, including those inside the layer's children
        self.steps: list[Node] | None = steps.nodes if steps else None  # the layer's own forward only
        self.output: object = steps.output if steps else None  # steps, in the shape of the result
        self._steps, self._guards = steps, guards

    @functools.cached_property
    def holds_for_each(self) -> GuardsForEach:
        """Tests whether other layers have this plan in place of `args[0]`, for which it has just been found."""
        return self._guards.compile_for_each()

    def start(self, args: Sequence[object], kwargs: Mapping[str, object]) -> StepRun:
        """Begin a call for which `LayerPlans.find` has just given this plan."""
        if self._steps is None:
            raise ValueError("this plan has no steps: call the layer's forward instead")
        return StepRun(self._steps, args, kwargs)


class KeepsPlans(TorchFunctionMode):
    """The base of this package's own torch modes, under which a layer's plan stays valid."""


_Entry = tuple[GuardFunction, LayerPlan | NoPlan]
_NO_HIDDEN_STATES = NoPlan("its first argument is not a tensor of hidden states")
_CAPTURING = NoPlan("its first call came while a CUDA graph was being captured")
_CHANGING = NoPlan("its settings or arguments keep changing")
_INTERCEPTED = NoPlan("selective checkpointing, a torch mode or a tracer is watching its operations")


class LayerPlans:
    """The plans of one `forward`, shared by all the layers that have it."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.recordings = 0
        self._entries: tuple[_Entry, ...] = ()
        # The key is a layer's id. If another layer takes the id over, the guards still decide.
        self._last: dict[int, tuple[_Entry, ...]] = {}
        self._recordings_of: dict[int, int] = {}
        self._lock = threading.Lock()

    def find(self, args: Sequence[object], kwargs: Mapping[str, object]) -> LayerPlan | NoPlan:
        """The plan for `function(*args, **kwargs)`, where `args[0]` is the layer."""
        if _is_intercepted():
            return _INTERCEPTED
        last = self._last.get(key := id(args[0]), ())
        for check, plan in last:
            if check(args, kwargs):
                if plan is not last[0][1]:
                    self._last[key] = last[::-1]
                return plan
        if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].ndim < 2:
            return _NO_HIDDEN_STATES
        with self._lock:
            entry = next((x for x in self._entries if x not in last and x[0](args, kwargs)), None)
            found = entry or self._record(args, kwargs, args[1].is_cuda)
            if isinstance(found, NoPlan):
                return found
            if len(self._last) >= _MOST_LAYERS:
                self._last.clear()
            self._last[key] = found, *last[:1]
        return found[1]

    def holds(self, plan: LayerPlan, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Whether this call has that plan. Nothing is recorded."""
        return any(found is plan and check(args, kwargs) for check, found in self._entries)

    def _record(self, args: Sequence[object], kwargs: Mapping[str, object], is_cuda: bool) -> _Entry | NoPlan:
        if is_cuda and torch.cuda.is_current_stream_capturing():
            return _CAPTURING
        count = self._recordings_of.get(id(args[0]), 0)
        if self.recordings >= MOST_RECORDINGS or count >= MOST_RECORDINGS_OF_A_LAYER:
            return _CHANGING
        if reason := _torch.lacks(_torch.Feature.LAYERS):  # Stand-ins are a tensor subclass that needs this feature.
            return NoPlan(reason)
        outcome = record_layer(self.function, args, kwargs)
        self.recordings += 1
        self._recordings_of[id(args[0])] = count + 1
        if not count:
            weakref.finalize(args[0], self._recordings_of.pop, id(args[0]), None)
        if not outcome.check(args, kwargs):
            return _CHANGING
        recording, guards = outcome.recording, outcome.guards
        found = LayerPlan(recording, outcome.steps, guards) if recording and guards else NoPlan(outcome.reason)
        reporting.debug(f"{type(args[0]).__name__} has {f'no plan: {outcome.reason}' if outcome.reason else 'a plan'}")
        self._entries = ((outcome.check, found), *self._entries)
        return self._entries[0]


def _is_intercepted() -> bool:
    """A mode runs Python of its own for each operation, and a default device changes where tensors are made."""
    return bool(
        (_torch.count_function_modes() and not all(isinstance(x, KeepsPlans) for x in _torch.function_modes()))
        or _torch.count_dispatch_modes()
        or _torch.is_transforming()
        or _torch.jit_tracing_state()
    )


def is_layer(module: nn.Module) -> bool:
    """Whether it is a model's repeated block: a norm beside a block of projections, with no such block inside it."""
    if has_base(module, "GradientCheckpointingLayer"):
        return True
    if isinstance(module, _CONTAINERS) or has_base(module, "PreTrainedModel"):
        return False
    inner = [descendant for descendant in module.modules() if descendant is not module]
    if any(isinstance(x, nn.Embedding) and x in module.children() for x in inner):
        return False
    if any(has_base(x, "GradientCheckpointingLayer") or _is_stack(x) for x in inner):
        return False
    return _has_layer_structure(module)


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, _CONTAINERS) and any(map(_has_layer_structure, module.children()))


def _has_layer_structure(module: nn.Module) -> bool:
    """Attention and MLP blocks may hold norms and smaller blocks too, but they have projections of their own."""
    others = [child for child in module.children() if not _is_norm(child) and list(child.parameters())]
    blocks = [child for child in others if _count_projections(child) >= 2]
    if _is_norm(module) or any(map(output_width, others)) or not any(map(_is_norm, module.children())):
        return False
    # A norm before a plain sequence of projections is a tower's projector, which runs once.
    return len(blocks) > 1 or (len(blocks) == len(others) == 1 and type(blocks[0]) is not nn.Sequential)


def _count_projections(module: nn.Module) -> int:
    return sum(1 if output_width(x) else _count_projections(x) * isinstance(x, _CONTAINERS) for x in module.children())


def _is_norm(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return "norm" in type(module).__name__.lower() or (bool(parameters) and all(x.ndim == 1 for x in parameters))
