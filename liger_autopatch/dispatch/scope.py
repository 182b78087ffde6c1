"""What a patched call passes to the calls inside it, in this thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from .. import recompute
from ..ops.projections import NormSource
from ..selection import NOTHING, Kernels

if TYPE_CHECKING:
    from .health import Health
    from .symbol import Symbol

Args: TypeAlias = tuple[Any, ...]  # as a dispatcher gets them: a method's module first, and defaults filled in
Kwargs: TypeAlias = dict[str, Any]


class Offer(NamedTuple):
    """A wrapper's proposal to answer a call in the callee's place."""

    answer: Callable[[Args], object]  # returns None to let the call go ahead
    region: recompute.Region | None  # It holds only here: another region is recomputed without the wrapper around it.


class Normed(NamedTuple):
    """The latest norm's output, from which projections learn how to rebuild their input instead of saving it."""

    is_output: Callable[[Tensor], bool]
    source: NormSource
    cast: Tensor | None  # the output as autocast would give it to a matrix product


class Scope:
    """A dispatcher makes one for its call, and afterwards puts back the one that it found, whatever has happened."""

    __slots__ = ("exposed", "has_labels", "kernels", "normed", "offers")

    def __init__(self, kernels: Kernels, outer: Scope | None = None) -> None:
        self.kernels = kernels
        self.offers: dict[tuple[Symbol | None, int], Offer] = dict(outer.offers) if outer else {}
        self.has_labels: bool = outer.has_labels if outer else False  # an enclosing model was given labels
        self.normed: Normed | None = outer.normed if outer else None
        # In a layer whose plan shows that nothing changes the tensors made inside it: the addresses of its arguments.
        self.exposed: set[int] | None = outer.exposed if outer else None

    def offer(self, symbol: Symbol | None, module: nn.Module | None, answer: Callable[[Args], object]) -> None:
        """`module` is None for a function."""
        self.offers[symbol, id(module)] = Offer(answer, recompute.current_region())

    def may_change(self, x: Tensor | None) -> bool:
        """Whether this tensor could be changed in place before backward. None is one that is about to be made."""
        return self.exposed is None or (x is not None and x.untyped_storage().data_ptr() in self.exposed)

    def has_offer(self, symbol: Symbol | None, module: nn.Module) -> bool:
        return (symbol, id(module)) in self.offers


class _Running(threading.local):
    scope = Scope(NOTHING)
    # While a kernel is being verified: the kernels that ran as part of it. Patched code then runs stock, uncounted.
    verifying: list[Health] | None = None


running = _Running()
