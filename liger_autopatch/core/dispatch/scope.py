"""What a patched call passes to the calls inside it, in this thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from liger_autopatch.batch.mask import DeferredMask
from liger_autopatch.batch.padding import Padding
from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.selection import NOTHING, Kernels
from liger_autopatch.ops.linear.operation import NormSource

if TYPE_CHECKING:
    from .dispatcher import Route, Symbol
    from .health import Health
    from .plans import Replacement

Args: TypeAlias = tuple[Any, ...]  # as a dispatcher gets them: a method's module first, and defaults filled in
Kwargs: TypeAlias = dict[str, Any]
Callee: TypeAlias = "tuple[Symbol | None, int]"  # with the id of its module, or `id(None)` for a function


class Offer(NamedTuple):
    """A wrapper's proposal to answer a call in the callee's place."""

    answer: Callable[..., object]  # is given the call's arguments, and returns None to let the call go ahead
    region: recompute.Region | None  # It holds only here: another region is recomputed without the wrapper around it.
    takes_keywords: bool = False  # `answer` is given them too; otherwise it is not asked about a call that has any


class Normed(NamedTuple):
    """The latest norm's output, from which projections learn how to rebuild their input instead of saving it."""

    is_output: Callable[[Tensor], bool]
    source: NormSource | None
    cast: Tensor | None  # the output as autocast would give it to a matrix product


class Turn(NamedTuple):
    """Where a planned layer calls one of its descendants."""

    input: object  # the node of its first argument
    draws_before: int  # the steps that may have drawn random numbers by then
    draws_after: int


class Settled(NamedTuple):
    """In a planned layer, whose guards cover its descendants: what they have decided, they would decide again."""

    callees: set[Callee]  # those that the layer calls exactly once, and with no hook
    routes: dict[Callee, Route | None]
    replacements: dict[Callee, Replacement | None]  # for the callers that compute a callee themselves
    plain_linears: set[int]  # the ids of the modules that are only a product with their registered parameters
    is_launchable: bool  # kernels can read every tensor in the layer
    turns: dict[int, Turn]  # by the id of each callee's module


class Scope:
    """A dispatcher makes one for its call, and afterwards puts back the one that it found, whatever has happened."""

    __slots__ = (
        "boundaries", "exposed", "has_labels", "is_decoding", "is_in_graph", "is_outermost", "kernels", "may_edit",
        "normed", "offers", "padding", "settled", "wants_weights",
    )  # fmt: skip

    def __init__(self, kernels: Kernels, outer: Scope | None = None) -> None:
        self.kernels = kernels
        self.is_outermost = outer is not None and outer is OUTSIDE  # the script made this call
        self.offers: dict[Callee, Offer] = dict(outer.offers) if outer else {}
        self.has_labels: bool = outer.has_labels if outer else False  # an enclosing model was given labels
        self.wants_weights: bool = outer.wants_weights if outer else False  # one was given `output_attentions`
        self.is_decoding: bool = outer.is_decoding if outer else False  # the nearest one was given one token a row
        self.padding: Padding | None = outer.padding if outer else None  # of its batch, if layers may skip it
        # The keyword by which an enclosing model tells its scans where documents end, and its value.
        self.boundaries: tuple[str, Tensor] | None = outer.boundaries if outer else None
        self.normed: Normed | None = outer.normed if outer else None
        # The tensors that the script can reach: in a layer with no hook inside, its arguments. None is all of them.
        self.exposed: Args | None = outer.exposed if outer else None
        self.is_in_graph: bool = outer.is_in_graph if outer else False  # a layer's arguments are a graph's own copies
        self.may_edit: bool = outer.may_edit if outer else True  # the layer's own code may change tensors in place
        self.settled: Settled | None = outer.settled if outer else None

    def offer(
        self,
        symbol: Symbol | None,
        module: nn.Module | None,
        answer: Callable[..., object],
        takes_keywords: bool = False,
    ) -> None:
        """`module` is None for a function."""
        self.offers[symbol, id(module)] = Offer(answer, recompute.current_region(), takes_keywords)

    def may_change(self, x: Tensor | None) -> bool:
        """Whether this tensor could be changed in place before backward. None is one that is about to be made."""
        return self.may_edit or (x is not None and self.is_reachable(x))

    def is_reachable(self, x: Tensor) -> bool:
        if self.is_in_graph or self.exposed is None:
            return not self.is_in_graph
        if x is self.exposed[1]:  # the hidden states
            return True
        given = [value for value in self.exposed if isinstance(value, Tensor) and type(value) is not DeferredMask]
        return x.untyped_storage().data_ptr() in [each.untyped_storage().data_ptr() for each in given]

    def has_offer(self, symbol: Symbol | None, module: nn.Module) -> bool:
        return (symbol, id(module)) in self.offers


OUTSIDE = Scope(NOTHING)  # of every patched call


class _Running(threading.local):
    scope = OUTSIDE
    # While a kernel is being verified: the kernels that ran as part of it. Patched code then runs stock, uncounted.
    verifying: list[Health] | None = None
    attended: list[Tensor] | None = None  # if set, attention adds the keys and values of each call
    separated = 0  # counts the scans and convolutions that have obeyed DOCUMENTS
    hidden_mode: object = None  # selective checkpointing's, while a kernel works out of its view

    def __init__(self) -> None:
        self.after_body: dict[Symbol, Offer] = {}  # for calls that the script makes once a model's body has returned


running = _Running()


def require_launchable(first: Tensor, *others: Tensor | None) -> None:
    """`runtime.require_launchable`, unless a layer's guards have seen to it."""
    settled = running.scope.settled
    if settled is None or not settled.is_launchable:
        runtime.require_launchable(first, *others)
