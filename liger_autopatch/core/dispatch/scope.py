"""What a patched call passes to the patched calls inside it, in this thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from torch import Tensor, nn

from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.selection import NOTHING, Kernels
from .patched import PatchedFunction

T = TypeVar("T")
Args: TypeAlias = tuple[Any, ...]  # A dispatcher gets a method's module first, and has the defaults filled in.
Kwargs: TypeAlias = dict[str, Any]
Callee: TypeAlias = tuple[PatchedFunction | None, int]  # The int is the module's id, or `id(None)` for a function.


class Override(NamedTuple):
    """Answers a call in the callee's place, often with a result that was computed ahead."""

    answer: Callable[..., object]  # It gets the call's arguments, and returns None to let the call go ahead.
    region: recompute.Region | None  # Other checkpointed regions ignore it, since their recomputation would lack it.
    takes_keywords: bool = False  # If False, `answer` is not asked about a call that has keywords.

    def result_for(self, args: Args, kwargs: Kwargs) -> object:
        if self.region is not recompute.current_region():
            return None
        if self.takes_keywords:
            return self.answer(args, kwargs)
        return None if kwargs else self.answer(args)


class CallPosition(NamedTuple):
    """Where a planned layer calls one of its descendants."""

    input: object  # the recorded node of the first argument
    draws_before: int  # how many operations may have drawn random numbers when the call starts
    draws_after: int


class LayerFacts(NamedTuple):
    """What a layer's plan shows about the calls inside it. The plan's guards cover all of the layer's descendants."""

    callees: set[Callee]  # These are called exactly once, with no hook, so their decisions can be cached.
    decisions: dict[Hashable, Any]
    plain_linears: set[int]  # the ids of the modules that are only a matmul with their registered parameters
    positions: dict[int, CallPosition]  # by the id of each callee's module
    copied_for_attention: set[int]  # the ids of the modules whose results are copied only for attention to read
    is_launchable: bool  # Kernels can read every tensor in the layer.
    edits_in_place: bool


class Scope:
    """A dispatcher opens one for its call, and afterwards restores the outer one. Features add `ScopeVar`s to it."""

    __slots__ = ("is_decoding", "is_outermost", "kernels", "layer", "overrides", "variables")

    def __init__(self, kernels: Kernels, outer: Scope | None = None) -> None:
        self.kernels = kernels
        self.is_outermost = outer is not None and outer is OUTSIDE  # The script itself made this call.
        self.is_decoding: bool = outer.is_decoding if outer else False  # The nearest model got one token a row.
        self.overrides: dict[Callee, Override] = dict(outer.overrides) if outer else {}
        self.layer: LayerFacts | None = outer.layer if outer else None  # None outside a planned layer
        self.variables: dict[object, Any] = outer.variables if outer else {}

    def override(
        self, patched: PatchedFunction | None, module: nn.Module | None, answer: Callable[..., object],
        takes_keywords: bool = False,
    ) -> None:  # fmt: skip
        """`module` is None for a function."""
        self.overrides[patched, id(module)] = Override(answer, recompute.current_region(), takes_keywords)

    def is_overridden(self, patched: PatchedFunction | None, module: nn.Module) -> bool:
        return (patched, id(module)) in self.overrides

    def decide(self, question: Hashable, callee: Callee, find: Callable[..., T | None], *args: object) -> T | None:
        """`find(*args)`. A planned layer caches the answer, and a checkpoint's recomputation gets the first run's."""
        layer = self.layer
        if layer is None or callee not in layer.callees:
            return recompute.decide_by(question, find, *args)
        key = question, callee[1]
        if key not in layer.decisions:
            layer.decisions[key] = find(*args)
        return layer.decisions[key]


OUTSIDE = Scope(NOTHING)  # the scope of the script's own code


class _Running(threading.local):
    scope = OUTSIDE

    def __init__(self) -> None:
        # These answer calls that the script makes after a model's body has returned.
        self.after_body: dict[PatchedFunction, Override] = {}


running = _Running()


class ScopeVar(Generic[T]):
    """A value that a plan sets for the rest of its own call, and for the calls inside it."""

    def __init__(self, default: T) -> None:
        self.default = default

    def get(self) -> T:
        return running.scope.variables.get(self, self.default)

    def set(self, value: T) -> None:
        scope = running.scope
        scope.variables = {**scope.variables, self: value}


# This is set while a decoding step is captured. Python's time no longer counts there, so every fusion is worth making.
# The tensor holds the counters that the kernels for few rows share.
DECODING_GRAPH = ScopeVar[Tensor | None](None)


def require_launchable(first: Tensor, *others: Tensor | None) -> None:
    """`runtime.require_launchable`, unless a layer's guards have seen to it."""
    layer = running.scope.layer
    if layer is None or not layer.is_launchable:
        runtime.require_launchable(first, *others)
