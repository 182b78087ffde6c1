"""When a graph is worth capturing, and how many are kept. Nothing here touches a tensor."""

from __future__ import annotations

import collections
import enum
import statistics
from collections.abc import Hashable
from typing import Generic, TypeVar

from liger_autopatch.reporting import harmless

G = TypeVar("G")

BUCKETS_PER_DOUBLING = 4
SMALLEST_STEP = 16  # the tokens between two length buckets
LEAST_CALLS = 8  # This many calls are sampled before the first capture.
LEAST_WAITING = 0.75  # The GPU must be idle at this share of the sampled calls.
MOST_CALLS = 256  # At this many samples, the counts are halved.
TIMED_CALLS = 64  # The CPU times of this many recent eager calls are kept.
LEAST_SAVING = 0.08  # A replay must save this share of eager's time, as `Demand.pays` estimates it.
MANY_BYTES, SAVING_FOR_MANY = 2**31, 0.5  # Graphs that hold more bytes must save this larger share.
# On a busy GPU, sample 16 calls and then skip 113. The sum is odd, so that every layer gets sampled.
SAMPLED_CALLS, SKIPPED_CALLS = 16, 113
FIRST_RETIMING = 1024  # A slow replay is timed again after this many refusals, and then after 4 times as many.
CHEAP_TO_PAD = 2**20  # Below this many hidden values, bucket padding costs the GPU next to nothing.
FREE_CAPTURES = 16  # A layer gets this many captures, and then one more for each `REPLAYS_A_CAPTURE` replays.
REPLAYS_A_CAPTURE = 8
MOST_CAPTURES = 48  # A layer with more captures drops the least recently used.
MOST_REMEMBERED = 256  # A layer remembers the keys of this many calls.
# After a layer's first replays, captures take at most this share of the time, so that a new length stalls no step.
UNPACED_REPLAYS, CAPTURING_SHARE = 12, 0.1

NEW = harmless("a size is replayed only once it has recurred")
BUSY = harmless("the GPU is busy without it")
PACED = harmless("its capture waits its turn, so that no step is stalled")
NOT_RECURRING = "its sizes or its weights' addresses do not recur often enough to repay a capture"
NO_ROOM = "the graphs have used up their share of the GPU's memory"


class Kind(enum.Enum):
    """How a call's backward pass works. Each value is its cost to the CPU and to the GPU, in forward passes."""

    NO_GRADIENTS = 0, 0
    SAVES_ACTIVATIONS = 1, 2  # Forward returns copies of the activations that it saves.
    CHECKPOINTED = 2, 3  # The backward graph computes forward again.

    __hash__ = object.__hash__  # Enum's own hash is slower, since it runs Python.


def bucket(length: int) -> int:
    """The length bucket: the padded length whose graphs serve this one."""
    step = max(SMALLEST_STEP, (1 << max(length - 1, 1).bit_length() - 1) // BUCKETS_PER_DOUBLING)
    return -(-length // step) * step


def memory_budget(total: int, peak: int) -> int:
    """The bytes that graphs may hold on a device, given the most that the job itself has needed."""
    return min(total // 16, (total - peak) // 4)


class Lengths:
    """A job that keeps to one length needs no bucket padding, and gets graphs of exactly that length."""

    def __init__(self) -> None:
        self._only: dict[Kind, int | None] = {}

    def want_padding(self, kind: Kind, length: int, elements: int) -> bool:
        if self._only.setdefault(kind, length) != length:
            self._only[kind] = None
        return self._only[kind] is None or elements < CHEAP_TO_PAD


class Demand:
    """Samples whether the GPU is idle, waiting for the CPU, in calls of one size. Only then can graphs save time."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.calls = self.waits = 0
        self._refusals = 0  # the calls in a row that were refused because the GPU was busy
        self._retiming = FIRST_RETIMING
        self.cpu_seconds: collections.deque[float] = collections.deque(maxlen=TIMED_CALLS)  # eager forward times
        self.replay_seconds: float | None = None  # the GPU's time for one replayed forward pass
        self.real_share = 1.0  # the share of that pass's tokens that were not bucket padding
        self.graph_bytes = 0  # the memory that all graphs held at that time
        self.is_forward_busy = False  # Forward also computes the padding, so the GPU waits only in backward.
        self.is_met = False  # Graphs are in use. They keep the GPU busy, so further samples would say nothing.

    def observe(self, is_waiting: bool, cpu_seconds: float) -> None:
        if self.calls >= MOST_CALLS:
            self.calls, self.waits = self.calls // 2, self.waits // 2
        self.calls += 1
        self.waits += is_waiting
        self.cpu_seconds.append(cpu_seconds)

    def objection(self) -> str | None:
        if self.is_met:
            return None
        if self.calls < LEAST_CALLS:
            return NEW
        if self._refusals >= self._retiming:  # Other work may have been on the GPU when it was timed.
            self.replay_seconds, self._retiming = None, 4 * self._retiming
        is_wanted = self.waits >= LEAST_WAITING * self.calls and self.pays()
        self._refusals = 0 if is_wanted else self._refusals + 1
        return None if is_wanted else BUSY

    def skips_sampling(self) -> bool:
        """Whether to refuse this call without a sample. Sampling costs CPU time, which a nearly idle GPU would lose."""
        is_skipped = not self.is_met and self._refusals % (SAMPLED_CALLS + SKIPPED_CALLS) >= SAMPLED_CALLS
        self._refusals += is_skipped
        return is_skipped

    def follow(self, larger: Demand) -> None:
        """If graphs pay at a larger size, they pay at this one too, and need not be timed."""
        if not self.is_met:
            self.is_met, self.cpu_seconds, self.replay_seconds = True, larger.cpu_seconds, larger.replay_seconds

    def pays(self, real_share: float | None = None) -> bool:
        """Whether replay is faster. A GPU that is rarely idle would lose more to padding and copies than it gains."""
        if self.replay_seconds is None:
            return True
        (on_cpu, on_gpu), cpu, replay = self.kind.value, statistics.median(self.cpu_seconds), self.replay_seconds
        real = replay * (real_share or self.real_share)
        eager = (real if self.is_forward_busy else cpu) + max(on_cpu * cpu, on_gpu * real)
        saving = SAVING_FOR_MANY if self.graph_bytes > MANY_BYTES else LEAST_SAVING
        return (1 + on_gpu) * replay <= (1 - saving) * eager


class Pace:
    """Spreads captures over steps. Capturing all layers in one step would make it twice as long as an eager one."""

    def __init__(self) -> None:
        self._next = 0.0

    def note_capture(self, start: float, end: float) -> None:
        self._next = start + (end - start) / CAPTURING_SHARE

    def objection(self, history: History, now: float) -> str | None:
        return PACED if history.replays >= UNPACED_REPLAYS and now < self._next else None


class History(Generic[G]):
    """One layer's captures, and the calls that it has seen. A key holds all that a capture depends on."""

    def __init__(self) -> None:
        self.captures: collections.OrderedDict[Hashable, G] = collections.OrderedDict()
        self._seen: dict[Hashable, str | None] = {}  # A value says why that capture was given up.
        self._attempts = self.replays = 0

    @property
    def is_fresh(self) -> bool:
        return not self._seen

    def find(self, key: Hashable) -> G | None:
        capture = self.captures.get(key)
        if capture is not None:
            self.captures.move_to_end(key)
            self.replays += 1
        return capture

    def objection(self, key: Hashable) -> str | None:
        """Notes a call that has no capture, and says why it should not get one."""
        if key not in self._seen:
            if len(self._seen) >= MOST_REMEMBERED:
                del self._seen[next(iter(self._seen))]
            self._seen[key] = None
            return NEW
        is_earned = self._attempts < FREE_CAPTURES + self.replays // REPLAYS_A_CAPTURE
        return self._seen[key] or (None if is_earned else NOT_RECURRING)

    def note_attempt(self) -> None:
        self._attempts += 1

    def give_up(self, key: Hashable, reason: str) -> None:
        self._seen[key] = reason

    def keep(self, key: Hashable, capture: G) -> None:
        self.captures[key] = capture
        if len(self.captures) > MOST_CAPTURES:
            self.captures.popitem(last=False)
