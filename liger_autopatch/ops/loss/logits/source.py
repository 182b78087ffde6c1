"""One call of an output head, and the tensors derived from it, which are all materialized together."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.lazy import LazyState
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.ops.loss.launchers import Head, Operands, by_row, materialize
from liger_autopatch.ops.loss.softmax_kernel import Statistics
from liger_autopatch.ops.loss.statistics import Sinks
from liger_autopatch.reporting import Entry
from . import building
from .held import Held, largest, shared_copy
from .steps import LogitsStep, LogitsSummary, run_steps
from .streams import Origin, watch_captures

_deferred: weakref.WeakValueDictionary[int, LogitsSource] = weakref.WeakValueDictionary()  # sources not yet computed
# A logging thread may read logits while the training thread takes a view. A tensor may belong to several sources.
lock = threading.RLock()


class Storage:
    """The memory that a deferred tensor and its views would share."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class KnownStatistics(NamedTuple):
    """Statistics are cached so that several reductions of the same rows take one pass."""

    summary: LogitsSummary
    statistics: Statistics


class HeadNode:
    """The head in the autograd graph. A detached tensor drops this, which frees the model's activations."""

    def __init__(self) -> None:
        self.node: Node | None = None
        self.sinks: Sinks | None = None  # where the fused losses send their gradients
        self.statistics: list[KnownStatistics] = []
        self.held: weakref.ref[Held] | None = None  # what the node holds until its backward has run


Heads: TypeAlias = "dict[LogitsSource, HeadNode | None]"  # None for a source that gets no gradient


class LogitsState(LazyState):
    """What a deferred tensor holds: the step that computes it, and its value once it has one.

    Most tensors come from one head, but a divergence's terms come from two.
    """

    def __init__(self, heads: Heads, step: LogitsStep, storage: Storage) -> None:
        self.storage = storage
        self.become(heads, step)

    @classmethod
    def holding(cls, value: Tensor) -> LogitsState:
        """The state of a wrapper around real logits, with no head behind it."""
        source = LogitsSource(Health(Entry("", "", "")), None, value.shape)
        state = cls({source: None}, source.root, Storage(0))
        source.is_example, state.value = True, value
        return state

    def become(self, heads: Heads, step: LogitsStep) -> None:
        self.heads, self.step = heads, step
        self.summary = step.summary  # None after a write through another view of the storage
        self.source = next(iter(heads))
        for source in heads:
            source.states.add(self)

    def settle(self, value: Tensor, source: LogitsSource) -> None:
        """Takes the value that `source` has computed. Any other head may stay deferred."""
        for other in self.heads:
            other.states.discard(self)
        self.become({source: None}, source.root)
        self.summary, self.value = None, value

    @property
    def head(self) -> HeadNode | None:
        return self.heads[self.source]

    @property
    def distillation(self) -> Health | None:
        return next((source.distillation for source in self.heads if source.distillation), None)

    @property
    def writes(self) -> tuple[LogitsStep, ...]:
        return tuple(write for source in self.heads for write in source.writes)

    def can_defer(self) -> bool:
        return all(source.can_defer() for source in self.heads)


class Watchers:
    """Whether anyone has asked for the gradient of the logits themselves. The autograd graph holds this too."""

    def __init__(self) -> None:
        self.has_asked = False
        self.tensors: list[weakref.ref[Tensor]] = []

    def __bool__(self) -> bool:
        # `backward(inputs=[logits])` may only show as this flag: before torch 2.11 it does not ask the subclass.
        with _torch.disable_subclass_functions():
            return self.has_asked or any([(x := tensor()) is not None and x.retains_grad for tensor in self.tensors])


@contextlib.contextmanager
def _outside_every_mode() -> Iterator[None]:
    with _torch.disable_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), _torch.disable_autocast():
        yield


def head_logits(operands: Operands[Tensor], shape: torch.Size) -> Tensor:
    return materialize(operands).view(shape)


class LogitsSource:
    def __init__(
        self, health: Health, operands: Operands[Tensor] | None, shape: torch.Size, borrows_weight: bool = False
    ) -> None:
        """`borrows_weight` says that the head's weight is still the model's own memory. The caller must then have it
        copied before any of the script's code runs, since an edit through `.data` leaves no trace."""
        self.health, self._operands, self.shape, self._borrows_weight = health, operands, shape, borrows_weight
        self.has_head = isinstance(operands, Head)  # False for logits that already exist
        self.root = LogitsStep(None if operands is None else LogitsSummary(len(shape) - 1, shape[-1]))
        self.trains = False  # whether the logits require a gradient
        self.distillation: Health | None = None  # None unless that kernel is selected
        self.states: weakref.WeakSet[LogitsState] = weakref.WeakSet()
        self.writes: tuple[LogitsStep, ...] = ()
        self.watchers = Watchers()
        self.statistics: list[KnownStatistics] = []  # cached for reductions without gradients
        self.is_example = False  # whether it only wraps a value, as torch.compile's example does
        self.on_outcome: Callable[[bool], None] | None = None
        self.region = recompute.current_region()
        self.origin = Origin(by_row(operands).device if self.has_head and operands else torch.device("cpu"))
        self.is_one_of_many = False  # whether the head has already been called in this forward pass
        self.column_reads = 0
        self.losses = 0  # the number of fused losses with gradients
        self._held_under_hooks: weakref.WeakSet[Held] = weakref.WeakSet()
        self._has_outcome = False
        if self.has_head and operands is not None:
            _deferred[id(self)] = self
            if by_row(operands).is_cuda:
                watch_captures(_materialize_all)

    @property
    def is_dense(self) -> bool:
        return self._operands is None

    def can_defer(self) -> bool:
        """Whether an operation on the logits can be deferred or fused now. The caller holds the lock."""
        return self._operands is not None and self.origin.is_current()

    @property
    def operands(self) -> Operands[Tensor]:
        assert self._operands is not None
        return self._operands

    def hold(self, in_graph: tuple) -> Held:
        """The operands, for an autograd node. Under saved-tensor hooks stock checks nothing for changes: a checkpoint
        reads the weight anew, and an offloader has a copy."""
        held = Held(self.operands, in_graph, is_checked=recompute.current_region() is None)
        if self.has_head and held.is_checked and _torch.saved_tensors_hooks(True) is not None:
            self._held_under_hooks.add(held)
        return held

    def _use_weight(self, weight: Tensor) -> None:
        head = self._operands
        assert isinstance(head, Head)
        self._operands = head._replace(terms=(head.terms[0]._replace(weight=weight), *head.terms[1:]))
        self._borrows_weight = False

    def _needs_copy(self) -> bool:
        return self._borrows_weight and self._operands is not None and bool(self.states)

    def copy_weight(self) -> None:
        """Stops borrowing the head's weight."""
        copy_weights([self], is_training_step=False)

    def share_weight(self) -> None:
        """Shares the weight's copy or cast with earlier calls, if it is larger than the logits or one of many."""
        with lock:
            if isinstance(self._operands, Head) and not self._borrows_weight:
                own = largest(self._operands)
                if self.is_one_of_many or self.shape.numel() < own.numel():
                    self._use_weight(shared_copy(own, self.origin))

    def shrink(self) -> None:
        """Materializes the logits if what the script has kept of them is smaller than their operands."""
        with lock:
            if self._operands is None or not self.states:
                return
            held = sum(x.nbytes for x in leaves_of(self._operands) if x is not None)
            if sum(storage.nbytes for storage in {state.storage for state in self.states}) < held:
                self.materialize(building.KEPT)

    def conclude(self, fused: bool) -> None:
        """The first thing that happens to the logits shows whether deferring them paid off."""
        if not self._has_outcome:
            self._has_outcome = True
            if self.on_outcome is not None:
                self.on_outcome(fused)

    def materialize(self, reader: str) -> None:
        """Computes every live tensor now: after this the script may write to one, and copies must not see that."""
        with lock:
            if self._operands is None:
                return
            states = list(self.states)
            sources = {source.root: source for state in states for source in state.heads} | {self.root: self}
            with self.origin.computing(), _outside_every_mode():
                steps = [state.step for state in states]
                writes = [write for source in sources.values() for write in source.writes]
                values = run_steps(lambda root: head_logits(sources[root].operands, sources[root].shape), steps, writes)
                for state, value in zip(states, values, strict=True):
                    state.settle(value.detach(), self)
                for held in list(self._held_under_hooks):  # A gradient may now reach the real logits.
                    self.copy_weight()
                    held.use_copies(self.operands)
            self._operands = None
            self.writes, self.statistics = (), []
            _deferred.pop(id(self), None)
        for source in sources.values():
            if source.has_head:
                building.note_built(source.health, reader)
            reason = f"the full logits were needed for {reader}"
            if not source._has_outcome:
                source.health.count_stock(reason)
            elif source.has_head:  # A call is counted by what first happens to its logits.
                source.health.entry.note(reason)
            source.conclude(False)


def copy_weights(sources: Sequence[LogitsSource], is_training_step: bool) -> None:
    """Call this as a model's forward returns. The loss has freed its chunk of logits by then, and a script that drops
    the logits frees the copy before backward, so it seldom adds to the step's peak.

    A training step does not look for an equal copy, which would make it wait for the GPU.
    """
    with lock:
        while sources := [source for source in sources if source._needs_copy()]:
            weight = largest(sources[0].operands)
            alike = [source for source in sources if largest(source.operands).is_set_to(weight)]
            alike[0]._use_weight(weight.clone())
            if not is_training_step:
                alike[0].share_weight()
            for source in alike[1:]:
                source._use_weight(largest(alike[0].operands))


def _materialize_all(is_captured: bool) -> bool:
    sources = [source for source in list(_deferred.values()) if source.origin.is_captured == is_captured]
    sources = [source for source in sources if source.states]
    for source in sources:
        source.materialize(building.CAPTURED)
        for state in list(source.states) if is_captured else ():
            assert state.value is not None
            source.origin.make_readable(state.value)  # This joins a side stream to the capture again.
    return bool(sources)
