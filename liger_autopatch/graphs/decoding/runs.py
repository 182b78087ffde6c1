"""Groups a model's layers into runs, each served by one graph, and decides when a graph is worth capturing.

A run's first call replays all of its layers, and each later call is handed its result once its arguments have proved
to be the expected ones. So a layer can join a run only if the model's loop does nothing before calling it, and if every
tensor among its arguments was already given to an earlier layer.
"""

from __future__ import annotations

import collections
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.runtime import Declined
from liger_autopatch.integrations.caches import Cache
from liger_autopatch.reporting import harmless
from .. import loop
from .forms import StepTensors
from .generation import ClosedLoop, Generation, current_generation
from .graph import Launch, Places, RunGraph, locate
from .member import Member, StepForm

# Recording, capturing and checking a graph take about as long as EARNING stock tokens. A call gets a graph once it has
# come that often, or else after FIRST_CALLS if `generate` may go on for that many tokens more.
FIRST_CALLS, EARNING = 4, 48
MOST_FORMS, MOST_RUNS = 32, 12  # A layer remembers this many forms of its call, and this many runs for each.
# Of a layer's RECENT_RUNS latest runs, one may fail to repay its capture. Each further one doubles the next wait.
RECENT_RUNS = 6
NEW = harmless("a graph is captured only once the tokens can repay it")
UNPAID = "its latest graphs did not repay their capture, as when sharding moves its weights or its rows keep changing"

# A run once guessed these layers' arguments wrongly, so each now begins a run.
_unforeseen: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Step:
    """What the layers of one model call have shown so far."""

    def __init__(self) -> None:
        self.given = StepTensors()
        self.forming: DecodingRun | None = None  # the run that the latest layer has begun or joined
        self.following: Sequence[nn.Module] = ()  # the layers that the model's loop calls after that one
        self.latest: object = None  # that layer's result
        self._generation: Generation | None = None

    @property
    def generation(self) -> Generation:
        self._generation = self._generation or current_generation()
        return self._generation


@dataclass
class Earnings:
    """How many tokens a run has served. The count outlives the run."""

    tokens: int = 0


class DecodingRun:
    """Neighbouring layers, and the graph that serves them once it has been captured."""

    def __init__(self, first: Member, step: Step) -> None:
        self.members, self.forms = [first], step.given.forms.copy()
        self.graph: RunGraph | None = None
        self.is_broken, self.earnings = False, Earnings()

    def accepts(self, member: Member, hidden: Tensor, step: Step) -> bool:
        """Whether the layer can join this run.

        Only a run's first layer may keep its state or keys in static buffers. A layer with dropout stays alone, since
        its draws could not be taken back if the model's loop did not call it.
        """
        last, layer = self.members[-1], member.layer()
        is_next = hidden is step.latest and step.following[:1] == [layer] and layer not in _unforeseen
        is_simple = all(x.spec.keeps_form and not x.spec.may_drop for x in (last, member))
        is_simple &= not member.states and member.static_keys is None
        is_foreseen = len(step.given.forms) == len(self.forms) and member.form.modes == last.form.modes
        return is_next and is_simple and is_foreseen and self.graph is None and bool(loop.layers_from(layer))  # type: ignore[arg-type]

    def holds(self, layer: nn.Module, step: Step, cache: Cache) -> bool:
        """Whether the run serves this call of its first layer."""
        if self.is_broken or step.given.forms != self.forms or not self.members[0].fits(cache):
            return False
        checked = None if (closed := step.generation.loop) is None else closed.checked
        if checked is not None and self in checked:
            return True
        if len(self.members) > 1:
            layers = loop.layers_from(layer)[: len(self.members)]
            if layers != [member.layer() for member in self.members] or not all(map(_torch.is_unhooked, layers)):
                return False
        if not all(member.holds(cache) for member in self.members):
            return False
        if checked is not None:
            checked[self] = [x for member in self.members for x in member.memory()]
        return True

    def count_token(self) -> None:
        self.earnings.tokens += 1
        if self.graph is not None:
            self.graph.counts.count()

    def prepare_next_token(self, closed: ClosedLoop | None, launch: Launch) -> None:
        members, cache = self.members[: len(launch.slabs)], launch.cache
        is_worth = closed is not None and not launch.states and all([slab and slab.room for slab in launch.slabs])
        if closed and is_worth and (layer := members[0].layer()) and (places := locate(members, cache)):
            closed.ahead[layer] = Ahead(self, cache, places)


class DecodingDemand:
    """One form of one layer's call: how often it has come without a graph, and the runs that begin with it."""

    def __init__(self, recent: collections.deque[Earnings]) -> None:
        self.calls, self.reason = 0, NEW
        self.runs: list[DecodingRun] = []
        self._recent = recent  # All the forms of the layer's call share it.

    def _unpaid(self) -> int:
        """How many captures the layer's recent runs have left unpaid, between them."""
        return len(self._recent) - sum([x.tokens for x in tuple(self._recent)]) // EARNING

    def is_due(self, step: Step) -> bool:
        if (unpaid := self._unpaid()) > 1:
            return self.calls >= EARNING * 2 ** (unpaid - 1)
        return self.calls >= EARNING or (self.calls >= FIRST_CALLS and step.generation.remaining >= EARNING)

    def postpone(self, reason: str) -> None:
        """No graph can serve the layer now. That may change, as when a hook is removed, so it is tried again later."""
        self.calls, self.reason = -EARNING, reason

    def place(self, member: Member, hidden: Tensor, step: Step, forming: DecodingRun | None) -> None:
        """The layer joins the run of the layer before it, or begins one. The graph is captured at the next token."""
        self.calls, self.reason = 0, NEW
        if self._unpaid() > 1:  # Each run that is kept has its guards checked at every token.
            self.reason, self.runs = UNPAID, [run for run in self.runs if run.earnings.tokens >= EARNING]
        if forming is not None and forming.accepts(member, hidden, step):
            forming.members = [*forming.members, member]
        else:
            forming = DecodingRun(member, step)
            self.runs = [forming, *[run for run in self.runs if not run.is_broken]][:MOST_RUNS]
        self._recent.append(forming.earnings)
        step.forming, step.following = forming, loop.layers_from(member.layer())[1:]  # type: ignore[arg-type]


class LayerDemands(NamedTuple):
    by_form: collections.OrderedDict[StepForm, DecodingDemand]  # The form that came last is at the end.
    recent: collections.deque[Earnings]  # what the latest runs with this layer in them have earned


class DecodingDemands:
    """The demands of all the layers that have one `forward`."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[nn.Module, LayerDemands] = weakref.WeakKeyDictionary()

    def of(self, layer: nn.Module, form: StepForm) -> DecodingDemand:
        known, recent = self._known.get(layer) or self._known.setdefault(
            layer, LayerDemands(collections.OrderedDict(), collections.deque(maxlen=RECENT_RUNS))
        )
        demand = known.pop(form, None) or DecodingDemand(recent)
        known[form] = demand
        if len(known) > MOST_FORMS:
            known.popitem(last=False)
        return demand

    def graphs(self) -> list[RunGraph]:
        demands = [demand for known, _ in list(self._known.values()) for demand in list(known.values())]
        return [run.graph for demand in demands for run in demand.runs if run.graph is not None]


class Ahead(NamedTuple):
    """A run's next token, prepared while the GPU still works on this one. The GPU waits for what is done later."""

    run: DecodingRun
    cache: Cache
    places: Places

    def is_current(self, cache: Cache) -> bool:
        """`generate` reorders or crops all of a cache's entries alike, so the first one speaks for the others."""
        slab, first = self.places.slabs[0], self.run.members[0]
        is_served = self.run.graph is not None and cache is self.cache
        return is_served and slab is not None and slab.is_current(cache.layers[first.form.place])


class Handover:
    """Answers the calls of a run's later layers with the results of its replay."""

    def __init__(self, run: DecodingRun, graph: RunGraph, launch: Launch, results: Sequence[object], step: Step):
        self.run, self.graph, self.launch, self.results, self.step, self.at = run, graph, launch, results, step, 0
        self._given: Args | None = None  # what the latest layer was given

    def next_result(self) -> object:
        at, members = self.at, self.graph.members
        self.graph.commit(self.launch, at)
        self.at += 1
        if self.at < len(members):
            following = members[self.at]
            running.scope.override(following.code.patched, following.layer(), self._answer, takes_keywords=True)
        else:
            self.run.prepare_next_token(self.step.generation.loop, self.launch)
        return self.results[at]

    def _is_foreseen(self, member: Member, args: Args, kwargs: Kwargs) -> bool:
        """Most layers get the very objects that the layer before them got, which is quicker to see."""
        given, before = (*args[2:], *kwargs, *kwargs.values()), self._given
        self._given = given
        is_repeated = before is not None and len(given) == len(before) and all(map(operator.is_, given, before))
        if is_repeated and self.graph.repeats_arguments[self.at]:
            return True
        try:
            call = self.step.given.form_of(member.code.patched.names, args, kwargs, self.launch.cache)
        except Declined:
            return False
        return call == member.form.call

    def _answer(self, args: Args, kwargs: Kwargs) -> object:
        member = self.graph.members[self.at]
        running.scope.overrides.pop((member.code.patched, id(args[0])), None)
        if args[1] is self.results[self.at - 1] and self._is_foreseen(member, args, kwargs):
            return self.next_result()
        _unforeseen.add(args[0])
        self.run.is_broken, self.run.graph = True, None
        return None
