"""Groups layers into runs: neighbours with one plan and the same arguments, which are replayed as one.

A run's first call replays all of its layers, and the later calls are handed their results. Each result is a tensor of
its own with a true gradient, so nothing is wrong if the loop ends early. That run is then split into single layers.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.layer.plan import LayerPlan
from . import loop
from .call import GraphSpec
from .capture import Capture
from .policy import NEW, History, Kind, bucket

# The GPU starts on a run only once all of its guards are checked, so a loop's first runs are shorter.
FIRST_LAYERS, MOST_LAYERS = 2, 8
MOST_BYTES = 2**27  # This bounds the memory that a run's layers pile up, and the gradients that DDP gets at once.
SAVED_TO_HIDDEN = 16  # A layer's saved activations are about this many times as large as its hidden states.


class Run:
    def __init__(self, layer: nn.Module, spec: GraphSpec, kind: Kind, most_layers: int) -> None:
        self.spec, self.kind, self.members, self.most_layers = spec, kind, [weakref.ref(layer)], most_layers
        self.history: History[Capture] = History()
        self.shared_history: History[Capture] | None = None  # See `Runs.shared_history`.
        self.gradient_bytes = sum(x.nbytes for x in spec.weights(layer) if x.requires_grad)
        self.reason = NEW  # why its latest pass was not replayed
        self.is_unfinished = False  # The latest pass has not reached its last layer.
        self._other_length: int | None = None  # the second length of all calls so far, or 0 if they differ
        # If a loop ended early, the later layers' dropout would have used up random numbers. Keys and values that get
        # gradients must be nodes of the autograd graph between the layers.
        has_keys = spec.lends_keys or (spec.store is not None and kind is not Kind.NO_GRADIENTS)
        self.may_grow = spec.results == 1 and not spec.may_drop and not has_keys and not spec.passed_on
        self.may_grow &= not _torch.is_managed_by_fsdp(layer)  # The next layer's weights may not be gathered yet.

    def size_for(self, other_length: int) -> int:
        """Pads a second length that varies to a power of two, since each of its sizes needs a whole set of graphs."""
        self._other_length = other_length if self._other_length in (None, other_length) else 0
        return self._other_length or bucket(other_length, per_doubling=1)

    def layer_bytes(self, hidden: Tensor, holds: bool) -> int:
        """The memory that each layer adds to a replay: its weights' gradients, and the copies of what it computes."""
        if self.kind is Kind.NO_GRADIENTS:
            return 2 * hidden.nbytes
        if holds:
            return max(self.gradient_bytes, hidden.nbytes)
        if not (self.gradient_bytes or hidden.requires_grad):  # A frozen tower saves nothing for backward.
            return 2 * hidden.nbytes
        return self.gradient_bytes + hidden.nbytes * (3 if self.kind is Kind.CHECKPOINTED else SAVED_TO_HIDDEN)

    def is_too_long(self, hidden: Tensor, holds: bool) -> bool:
        """Whether its batches have become much larger than the one that it was formed for."""
        return len(self.members) > 1 and len(self.members) * self.layer_bytes(hidden, holds) > 3 * MOST_BYTES


class Turn(NamedTuple):
    """One layer's call, as a part of its run."""

    run: Run
    at: int  # the layer's place in the run
    layers: Sequence[nn.Module]  # what `loop.layers_in_a_row` gives
    arguments: list[object]  # all that the layer gets besides its hidden states
    capture: Capture | None = None
    outputs: Sequence[Tensor] = ()  # those of this layer and of the later ones, if the run has been replayed


_next_turns = WeakTensorKeyDictionary()  # The key is the result that the next layer must be given.


def _arguments(args: Args, kwargs: Kwargs) -> list[object]:
    """Weak references, which `is` can compare, since Python reuses an object's reference.

    A strong one to a KV cache could reach the result through its autograd graph, and so keep both alive for good.
    """
    given = running.scope.kernels, *kwargs, *leaves_of((args[2:], kwargs))
    return [weakref.ref(x) if type(x).__weakrefoffset__ else x for x in given]


def expected_turn(args: Args, kwargs: Kwargs, kind: Kind) -> Turn | None:
    """The call's turn, if it goes on from the call before it with nothing in between."""
    turn: Turn | None = _next_turns.get(args[1])
    if turn is None or turn.layers[0] is not args[0] or turn.run.kind is not kind:
        return None
    given = _arguments(args, kwargs)
    is_same = len(given) == len(turn.arguments) and all(map(operator.is_, given, turn.arguments))
    return turn if is_same and loop.layers_in_a_row(args[0], 1) else None


def finish_turn(turn: Turn, hidden: Tensor, result: object, outputs: Sequence[Tensor] = ()) -> None:
    """`outputs` are those of the later layers."""
    run, at = turn.run, turn.at + 1
    _next_turns.pop(hidden, None)
    run.is_unfinished = at < len(run.members)
    is_like = type(result) is Tensor and (result.shape, result.dtype) == (hidden.shape, hidden.dtype)
    if is_like and len(turn.layers) > 1 and (run.is_unfinished or (run.may_grow and run.history.calls <= 1)):
        _next_turns[result] = Turn(run, at, turn.layers[1:], turn.arguments, turn.capture, outputs)


class Runs:
    """The runs of all the layers that have one `forward`. A layer is in one run for each spec and kind of call."""

    def __init__(self) -> None:
        self._runs: weakref.WeakKeyDictionary[nn.Module, dict[tuple[GraphSpec, Kind], Run]]
        self._runs = weakref.WeakKeyDictionary()
        self._single: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # These were in a run that broke.
        self._shared: weakref.WeakValueDictionary[tuple[GraphSpec, Kind], History[Capture]]
        self._shared = weakref.WeakValueDictionary()

    def histories(self) -> list[History[Capture]]:
        runs = {run for runs in list(self._runs.values()) for run in list(runs.values())}
        return [*(run.history for run in runs), *list(self._shared.values())]

    def shared_history(self, run: Run) -> History[Capture]:
        """The history of all the runs like this one whose weights are staged. It lives as long as any of them."""
        if run.shared_history is None:
            run.shared_history = self._shared.setdefault((run.spec, run.kind), History(runs=0))
            run.shared_history.runs += 1
        return run.shared_history

    def first_turn(self, plan: LayerPlan, spec: GraphSpec, kind: Kind, args: Args, kwargs: Kwargs) -> Turn | None:
        """The call's turn, if it begins a run whose other layers pass the plan's guards and are next in its loop."""
        run = self._runs.get(args[0], {}).get((spec, kind))
        if run is None or run.members[0] != weakref.ref(args[0]):
            return None
        if len(run.members) == 1:
            return Turn(run, 0, (), [])
        layers = loop.layers_in_a_row(args[0], len(run.members))
        if run.is_unfinished or layers != [member() for member in run.members]:
            return None
        is_intact = all(map(_torch.is_unhooked, layers)) and plan.holds_for_each(layers[1:], args, kwargs)
        return Turn(run, 0, layers, _arguments(args, kwargs)) if is_intact else None

    def place(self, spec: GraphSpec, kind: Kind, args: Args, kwargs: Kwargs, holds: bool) -> Turn:
        """Finds the turn of a call that `first_turn` has refused. Its layer may join a run, or begin a new one."""
        layer, turn = args[0], expected_turn(args, kwargs, kind)
        runs = self._runs.setdefault(layer, {})
        if run := runs.get((spec, kind)):
            if turn is not None and turn.run is run:
                return turn
            self._single.update(self.dissolve(run))
        if turn is not None and turn.run.spec is spec and layer not in self._single:
            run = turn.run
            if len(run.members) == turn.at < min(run.most_layers, MOST_BYTES // run.layer_bytes(args[1], holds)):
                run.members.append(weakref.ref(layer))
                runs[spec, kind] = run
                return turn
        most_layers = min(2 * turn.run.most_layers if turn else FIRST_LAYERS, MOST_LAYERS)
        runs[spec, kind] = run = Run(layer, spec, kind, most_layers)
        # The layer after a full run gets a turn too, from which it learns that its own run may be longer.
        layers = () if layer in self._single else loop.layers_in_a_row(layer, most_layers + 1)
        return Turn(run, 0, layers, _arguments(args, kwargs))

    def dissolve(self, run: Run) -> list[nn.Module]:
        """Forgets a run and its graphs, and returns its layers."""
        layers = [layer for member in run.members if (layer := member()) is not None]
        for layer in layers:
            self._runs.get(layer, {}).pop((run.spec, run.kind), None)
        return layers
