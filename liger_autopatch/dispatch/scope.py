"""Which kernels apply to the code that is running."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

NOTHING: frozenset[str] = frozenset()

# Set by the code around a call, to answer it in the callee's place. It returns None to let the call go ahead.
Offer = Callable[[tuple[Any, ...]], Any]


class _Running(threading.local):
    kernels = NOTHING  # those of the enclosing module, which reach functions and torch's own layers
    rehearsing = False  # a verification is running: nested symbols run stock and count nothing
    has_labels = False  # an enclosing model was given labels
    normed: Any = None  # the latest norm's output and how to rebuild it

    def __init__(self) -> None:
        self.rehearsed: list[Any] = []  # the records of the kernels that ran inside the one being verified
        self.offers: dict[tuple[Any, int], Offer] = {}  # by the callee's symbol and the id of its module


running = _Running()
disabled_depth = 0  # for all threads: backward and DataParallel run model code in threads of their own
applied: dict[int, frozenset[str]] = {}  # to live modules, by their identity
by_package: dict[str, frozenset[str]] = {}  # to the classes of one model type


def identity(module: nn.Module) -> int:
    """DataParallel's replicas share the hook dictionaries of their original, and so its identity."""
    return id(module.__dict__.get("_forward_hooks"))


def apply_to(module: nn.Module, kernels: frozenset[str]) -> None:
    if not kernels:
        applied.pop(identity(module), None)
        return
    if identity(module) not in applied:
        weakref.finalize(module._forward_hooks, applied.pop, identity(module), None)
    applied[identity(module)] = kernels


class Offers(dict[tuple[Any, int], Offer]):
    """Offers that stand for the length of a `with` block."""

    def make(self, symbol: Any, module: nn.Module | None, offer: Offer) -> None:
        key = (symbol, 0 if module is None else id(module))
        self[key] = running.offers[key] = offer

    def __enter__(self) -> Offers:
        return self

    def __exit__(self, *_: object) -> None:
        for key in self:
            running.offers.pop(key, None)
        self.clear()  # offers refer back to this object, and hold tensors that must not wait for the collector
