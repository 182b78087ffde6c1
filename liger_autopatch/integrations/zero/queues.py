"""Queues that hold gradients back, and pass them on in an order that does not depend on the order of their arrival.

A weight is known by its number, which is the same on all ranks. Like ZeRO itself, these queues need the same weights to
get a gradient on every rank.
"""

from __future__ import annotations

from collections.abc import Callable

ROUND = 8  # The ranks compare what they hold after this many gradients.
MOST_MISSES = 3  # After this many orders that did not last, the ranks compare in every backward pass.


class SortingQueue:
    """Holds everything until `flush`, which the ranks must call with the same gradients in hand."""

    def __init__(self) -> None:
        self.held: dict[int, Callable[[], None]] = {}

    def add(self, number: int, reduce: Callable[[], None]) -> None:
        self.held[number] = reduce

    def flush(self) -> None:
        for number in sorted(self.held, reverse=True):
            self._release(number)

    def _release(self, number: int) -> None:
        self.held.pop(number)()


class AgreeingQueue(SortingQueue):
    """Passes gradients on during backward, so that few are whole at a time. `flush` ends a backward pass.

    In the first pass, the ranks meet in rounds and release what all of them hold. That gives an order which suits the
    model, however its weights are listed. Later passes follow that order, and so neither communicate nor wait.
    """

    def __init__(self, held_by_all: Callable[[list[int]], list[int]]) -> None:
        super().__init__()
        self._held_by_all = held_by_all
        self._order: list[int] | None = None
        self._released: list[int] = []
        self._arrived: set[int] = set()
        self._misses = 0

    def add(self, number: int, reduce: Callable[[], None]) -> None:
        if number in self._arrived:
            if number not in self.held:
                reduce()  # ZeRO refuses a second gradient, with its own message.
            return
        self._arrived.add(number)
        super().add(number, reduce)
        if self._order is not None:
            while (at := len(self._released)) < len(self._order) and self._order[at] in self.held:
                self._release(self._order[at])
        elif len(self._arrived) % ROUND == 0:
            for common in sorted(self._held_by_all(list(self.held)), reverse=True):
                self._release(common)

    def flush(self) -> None:
        # Under an order, what is left depends only on which weights got a gradient, so all ranks decide alike.
        has_missed = self._order is not None and len(self.held) > ROUND
        super().flush()
        if has_missed:
            self._order, self._misses = None, self._misses + 1
        elif self._order is None and self._released and self._misses < MOST_MISSES:
            self._order = self._released
        self._released, self._arrived = [], set()

    def _release(self, number: int) -> None:
        self._released.append(number)
        super()._release(number)
