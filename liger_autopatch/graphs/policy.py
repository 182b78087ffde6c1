"""When a graph is worth capturing, and which one serves a call. Nothing here touches a tensor.

Both are decided from timed eager calls, so no graph is captured only to be timed. All times are for one layer.
"""

from __future__ import annotations

import collections
import enum
import statistics
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import nn

from liger_autopatch.reporting import harmless
from .holding import Holding

G = TypeVar("G")

BUCKETS_PER_DOUBLING = 8
SMALLEST_STEP = 16  # the tokens between two length buckets
CHEAP_TO_PAD = 2**20  # Below this many hidden values, bucket padding costs the GPU next to nothing.
HEADROOM = 0.2  # The longest bucket is this much longer than the longest batch so far.
TIMINGS = 5  # This many eager calls are timed for each doubling of the tokens.
FIRST_RETIMING = 64  # A job with no graphs is timed again after this many passes, and then after 4 times as many.
COPYING = 0.15  # Copying saved activations out of a graph and back adds this share to the GPU's time.
STAGING_RATE = 1e12  # Staged weights are copied at about this many bytes a second.
CHECKPOINTING = 0.25  # Opening a checkpoint, which is not timed, adds this share to the CPU's time.
LEAD = 0.5  # A replayed layer puts the CPU ahead of the GPU by at least this share of the GPU's time for it.
LEAST_SAVING = 0.05  # A graph must save this share of eager's time.
# A graph must save half of eager's time if it has over 2 GiB of scratch memory, or is captured late with spare length.
GREAT_SAVING, MANY_BYTES = 0.5, 2**31
CAPTURE_COST = 2  # A capture takes about as long as the Python of this many eager calls, backward included.
CHECKING_COST = 3  # A warm-up and a check make it this many times as long. Only the first capture of a size has them.
# While a job settles, each size is expected to come this many more times. Afterwards a size is captured only when its
# graphs would already have saved the time that capturing them takes, and `Pace` gives captures this share of the time.
SETTLING_CALLS, EXPECTED_REPEATS, CAPTURING_SHARE = 18, 128, 0.1
FREE_CAPTURES, REPLAYS_A_CAPTURE = 16, 8  # After its free captures, a run earns each with this many replays.
REPLAYS_A_RELEASE = 100  # Graphs that had to give their memory back must have been replayed this often to get it again.
MOST_CAPTURES, MOST_REMEMBERED = 48, 256  # A run with more captures or keys forgets the least recently used.

NEW = harmless("a size is replayed only once it has recurred")
BUSY = harmless("the GPU is busy without it")
NOT_RECURRING = "its sizes or its weights' addresses do not recur often enough to repay a capture"
NO_ROOM = "the graphs have used up their share of the GPU's memory"


class Kind(enum.Enum):
    """How a call's backward pass works. A value is backward's cost to the CPU and to the GPU, in forward passes."""

    NO_GRADIENTS = 0, 0
    SAVES_ACTIVATIONS = 1, 2
    CHECKPOINTED = 2, 3  # The backward graph computes forward again.

    __hash__ = object.__hash__  # Enum's own hash is slower, since it runs Python.


class Timing(NamedTuple):
    """The seconds that the CPU and the GPU each need for an eager forward pass, when neither waits for the other."""

    cpu: float
    gpu: float


def bucket(length: int, smallest_step: int = SMALLEST_STEP, per_doubling: int = BUCKETS_PER_DOUBLING) -> int:
    """The length bucket: the shortest padded length whose graphs can serve this one."""
    step = max(smallest_step, (1 << max(length - 1, 1).bit_length() - 1) // per_doubling)
    return -(-length // step) * step


def memory_budget(total: int, peak: int) -> int:
    """The bytes of scratch memory that graphs may have, given the most that the job itself has needed."""
    return min(total // 16, holding_budget(total, peak))


def holding_budget(total: int, peak: int) -> int:
    """The same for graphs that hold their activations, which then take the place of eager's."""
    return (total - peak) // 4


class Demand:
    """What the calls of one kind and width cost. It changes its estimates only between two passes over the layers."""

    def __init__(self, kind: Kind, peak: Callable[[], int], is_forward_busy: bool = False) -> None:
        """`peak` gives the most bytes that the job has had allocated."""
        self.kind, (self._on_cpu, self._on_gpu) = kind, kind.value
        # Where padding is skipped in backward alone, computing it keeps the GPU busy throughout forward.
        self.is_forward_busy = is_forward_busy
        self.holding = Holding(peak)
        self.has_graphs = False
        self.staged_bytes = 0  # A replay copies this much of a layer's weights in, for each of its passes.
        self.is_paused = False  # Nothing is captured in the rest of this pass.
        self.too_large = float("inf")  # Graphs for this many tokens would not fit.
        self._length: int | None = None  # the length of all calls so far, or 0 if they differ
        self._called: set[int] = set()
        self._passes, self._tries, self._retiming = 0, 0, FIRST_RETIMING
        self._timings: dict[int, list[Timing]] = collections.defaultdict(list)  # by the tokens' bit length
        self._cpu, self._gpu_a_token = 0.0, dict[int, float]()

    def note_call(self, layer: int, length: int) -> None:
        self._length = length if self._length in (None, length) else 0
        if layer in self._called:
            self._begin_pass()
        self._called.add(layer)

    def _begin_pass(self) -> None:
        if self._tries and (done := {bits: x for bits, x in list(self._timings.items()) if len(x) >= TIMINGS}):
            self._cpu = statistics.median(x.cpu for found in done.values() for x in found)
            self._cpu *= 1 + CHECKPOINTING * (self.kind is Kind.CHECKPOINTED)
            self._gpu_a_token = {bits: statistics.median(x.gpu for x in found) for bits, found in done.items()}
        # Staged layers all hold or all copy, since replaying an older shared graph would move held activations out.
        self.holding.end_pass(all_or_none=self.staged_bytes > 0)
        self._called, self._passes, self._tries, self.is_paused = set(), self._passes + 1, 0, False
        if self._passes == self._retiming and not self.has_graphs:  # The load on the CPU may have changed.
            self._retiming *= 4
            self._timings.clear()

    def wants_timing(self, tokens: int) -> bool:
        """The first pass is never timed, since it records plans and compiles kernels."""
        return self._passes > 0 and self._tries < TIMINGS and len(self._timings[tokens.bit_length()]) < TIMINGS

    def note_timing(self, tokens: int, timing: Timing | None) -> None:
        self._tries += 1
        if timing is not None:
            self._timings[tokens.bit_length()].append(Timing(timing.cpu, timing.gpu / tokens))

    @property
    def is_pass_timed(self) -> bool:
        return self._tries > 0

    @property
    def is_known(self) -> bool:
        return bool(self._gpu_a_token)

    @property
    def capture_seconds(self) -> float:
        return CAPTURE_COST * (1 + self._on_cpu) * self._cpu

    def is_steady(self, length: int, elements: int) -> bool:
        """A job that keeps to one length gets graphs of exactly that length, which can hold their activations."""
        return self._length in (None, length) and elements >= CHEAP_TO_PAD

    def _gpu(self, tokens: int) -> float:
        rates, bits = self._gpu_a_token, tokens.bit_length()
        return tokens * rates[bits if bits in rates else min(rates, key=lambda other: abs(other - bits))]

    def eager_seconds(self, tokens: int) -> float:
        cpu, gpu = self._cpu, self._gpu(tokens)
        return (gpu if self.is_forward_busy else max(cpu, gpu)) + max(self._on_cpu * cpu, self._on_gpu * gpu)

    def _replayed_share(self, tokens: int) -> float:
        """The share of a model's layers that are replayed, where not all can hold their activations.

        The first layers' replays queue work, which keeps the GPU busy while the last run eagerly and copy nothing. In
        backward the eager layers come first, so the GPU may wait for them. That must cost less than copying would.
        """
        if self.holding.all_fit or self.staged_bytes or not self._length or not self.is_known:
            return 1.0
        cpu, gpu = self._cpu, self._gpu(tokens)
        if cpu <= gpu or self._on_cpu * cpu - self._on_gpu * gpu > COPYING * (1 + self._on_gpu) * gpu:
            return 1.0
        return (cpu - gpu) / (cpu - gpu + LEAD * gpu)

    def leaves_eager(self, layer: nn.Module, tokens: int) -> bool:
        """Whether the layer would have to copy its activations, and comes after those that need replaying."""
        return not self.holding.fits(layer) and self.holding.depths.get(layer, 0) >= self._replayed_share(tokens)

    def replay_seconds(self, tokens: int, holds: bool) -> float:
        copies = self._replayed_share(tokens) if self.kind is Kind.SAVES_ACTIVATIONS and not holds else 0
        staging = (1 + bool(self._on_gpu)) * self.staged_bytes / STAGING_RATE
        return (1 + self._on_gpu) * self._gpu(tokens) * (1 + COPYING * copies) + staging

    def saving(self, tokens: int, padded: int, holds: bool) -> float:
        """The share of eager's time that a graph for `padded` tokens would save."""
        return 1 - self.replay_seconds(padded, holds) / self.eager_seconds(tokens)

    def is_busy(self, tokens: int, holds: bool) -> bool:
        return self.is_known and not self.has_graphs and self.saving(tokens, tokens, holds) < LEAST_SAVING


class Pace:
    """Spreads captures over steps where longer graphs can serve meanwhile, so that none of those steps is stalled."""

    def __init__(self) -> None:
        self.next_capture = 0.0

    def note_capture(self, start: float, end: float) -> None:
        self.next_capture = start + (end - start) / CAPTURING_SHARE


class Request(NamedTuple):
    """A call, as the policy sees it. Calls with one key can share graphs, if those are long enough."""

    key: Hashable
    rows: int
    length: int
    is_padded: bool
    holds: bool  # Its graphs would keep their saved activations in their own memory.

    @property
    def size(self) -> int:
        return bucket(self.length) if self.is_padded else self.length


@dataclass(slots=True)
class Choice(Generic[G]):
    capture: G | None  # the best graphs so far, if they beat eager
    due: int | None = None  # the size that should be captured now
    reason: str = NEW  # why nothing is due
    lacking: int | None = None  # a size that has no graphs
    loss: float = 0.0  # the seconds that those would have saved


class _Sizes(Generic[G]):
    """What is known about one key, by the size of its graphs."""

    def __init__(self) -> None:
        self.captures: dict[int, G] = {}
        self.losses: dict[int, float] = collections.defaultdict(float)
        self.refusals: dict[int, str] = {}


class History(Generic[G]):
    """One run's captures, and the calls that it has seen. Threads may share it, so it iterates only over copies."""

    def __init__(self, runs: int = 1) -> None:
        self.runs = runs  # Layers with staged weights share one history, and so their graphs.
        self.calls = self.replays = self._attempts = 0
        self._known: collections.OrderedDict[Hashable, _Sizes[G]] = collections.OrderedDict()
        self._most_tokens, self._is_capped = 0, False  # A longest batch that recurs is probably the data's limit.
        # Layers that share this history ask the same question in a row. The first one's answer serves the others.
        self._answered: tuple[Request, Choice[G]] | None = None
        self._answered_until = 0  # It is forgotten once there have been this many calls.

    def captures(self) -> list[G]:
        return [capture for sizes in list(self._known.values()) for capture in list(sizes.captures.values())]

    def clear(self) -> None:
        self._answered = None
        for sizes in list(self._known.values()):
            sizes.captures.clear()

    def may_hold(self, releases: int) -> bool:
        """A job that gains only by holding earns no replays without it, so a long enough wait counts too."""
        return self.replays >= releases * REPLAYS_A_RELEASE or self.calls >= 4**releases * REPLAYS_A_RELEASE

    def choose(self, request: Request, demand: Demand, is_paced: bool) -> Choice[G]:
        """This changes nothing, so a call may ask twice."""
        if (last := self._answered) and last[0] == request:
            return last[1]
        key, rows, length, _, holds = request
        sizes, is_settling = self._known.get(key), self.calls < SETTLING_CALLS * self.runs
        # In a job that mostly replays, a new key will probably recur, as when only some batches skip their padding.
        if sizes is None and is_settling and 2 * self.replays > self.calls:
            return Choice(None, self._longest_size(request, _Sizes(), demand))
        if sizes is None or not demand.is_known or demand.is_paused:
            return Choice(None)
        best, seconds = None, demand.eager_seconds(rows * length)
        captures = sizes.captures.copy()
        shortest = min([size for size in captures if size >= length], default=0)
        if shortest and (replayed := demand.replay_seconds(rows * shortest, holds)) < seconds:
            best, seconds = captures[shortest], replayed
        longest = self._longest_size(request, sizes, demand) if is_settling or not shortest else None
        if longest and is_settling:
            return Choice(best, longest)
        size = request.size
        if longest and demand.saving(rows * length, rows * longest, holds) > GREAT_SAVING:
            size = longest
        if size == shortest or demand.saving(rows * length, rows * size, holds) < LEAST_SAVING:
            return Choice(best, reason=BUSY)
        loss, reason = seconds - demand.replay_seconds(rows * size, holds), self._objection(sizes, size, rows, demand)
        # Graphs that hold their activations must all be captured in one pass, in the order of their calls.
        repeats = EXPECTED_REPEATS if is_settling or holds else int(size in sizes.losses)
        cost = demand.capture_seconds * min(self.runs, CHECKING_COST)
        if sizes.losses.get(size, 0.0) + loss * repeats * self.runs <= cost:
            reason = reason or NEW
        is_due = not reason and not (is_paced and best is not None and not is_settling)
        return Choice(best, size if is_due else None, reason or NEW, size, loss)

    def _objection(self, sizes: _Sizes[G], size: int, rows: int, demand: Demand) -> str | None:
        if rows * size >= demand.too_large:
            return NO_ROOM
        is_earned = self._attempts < FREE_CAPTURES + self.replays // REPLAYS_A_CAPTURE
        return sizes.refusals.get(size) or (None if is_earned else NOT_RECURRING)

    def _longest_size(self, request: Request, sizes: _Sizes[G], demand: Demand) -> int | None:
        """A bucket for lengths that are still to come. Saved activations would grow with it, so they get none."""
        rows, tokens = request.rows, request.rows * request.length
        if not request.is_padded or demand.kind is Kind.SAVES_ACTIVATIONS:
            return None
        is_capped = tokens == self._most_tokens or (self._is_capped and tokens < self._most_tokens)
        longest, headroom = max(tokens, self._most_tokens) // rows, 0 if is_capped else HEADROOM
        size = bucket(int(longest * (1 + headroom)))
        if max(sizes.captures, default=0) >= longest * (1 + headroom / 2) or self._objection(sizes, size, rows, demand):
            return None
        return size if demand.saving(rows * longest, rows * size, False) >= LEAST_SAVING else None

    def note_call(self, request: Request, choice: Choice[G]) -> None:
        self.calls += 1
        self.replays += choice.capture is not None
        if (tokens := request.rows * request.length) >= self._most_tokens:
            self._most_tokens, self._is_capped = tokens, tokens == self._most_tokens
        if (last := self._answered) and last[1] is choice:
            self._answered = last if self.calls < self._answered_until else None
            if not choice.loss:
                return
        elif self.runs > 1:
            self._answered = (request, choice) if choice.capture is not None and not choice.due else None
            self._answered_until = self.calls + self.runs - 1
        sizes = self._known.get(request.key) or self._known.setdefault(request.key, _Sizes())
        self._known.move_to_end(request.key)
        sizes.losses[choice.lacking or request.size] += choice.loss
        if len(self._known) > MOST_REMEMBERED:
            self._known.popitem(last=False)

    def note_attempt(self) -> None:
        self._attempts += 1

    def give_up(self, key: Hashable, size: int, reason: str) -> None:
        self._known[key].refusals[size] = reason

    def keep(self, key: Hashable, size: int, capture: G) -> None:
        self._answered = None
        self._known[key].captures[size], self._known[key].losses[size] = capture, 0.0
        if len(self.captures()) > MOST_CAPTURES:
            oldest = next(sizes.captures for sizes in list(self._known.values()) if sizes.captures)
            del oldest[min(oldest)]
