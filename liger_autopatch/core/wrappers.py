"""What is known of each module's wrapper: the `forward` that a library or the script has given that one instance.

`core/tracing/wrappers.py` finds out whether a wrapper only passes a call on. Its verdicts are kept here.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn


class WrapperVerdict(NamedTuple):
    holds: Callable[[Sequence[object], Mapping[str, object]], bool]  # the guards, whose only argument is the module
    passes_on: bool


@dataclass
class WrapperHistory:
    latest: dict[Hashable, WrapperVerdict] = field(default_factory=dict)  # The key is a kind of call.
    recordings: int = 0


histories: dict[int, WrapperHistory] = {}  # The key is a module's id.


def history_of(module: nn.Module) -> WrapperHistory:
    if id(module) not in histories:
        weakref.finalize(module, histories.pop, id(module), None)
    return histories.setdefault(id(module), WrapperHistory())


def still_passes_on(module: nn.Module) -> bool:
    """Whether the module's wrapper has been shown to pass a call on, and nothing that it reads has changed."""
    history = histories.get(id(module))
    verdicts = tuple(history.latest.values()) if history else ()
    return any(verdict.passes_on and verdict.holds((module,), {}) for verdict in verdicts)
