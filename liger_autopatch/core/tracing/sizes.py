"""Batch sizes as a probe sees them. They are not the user's, so code may pass them on but not act on them."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable
from typing import NoReturn


class Abort(BaseException):
    """Ends a probe, past any `except Exception` in the model's code."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if (log := aborts.get()) is not None:
            log.append(self)


# Where each Abort is noted as it is raised, since a bare `except` in the model's code can still swallow one.
aborts: contextvars.ContextVar[list[Abort] | None] = contextvars.ContextVar("aborts", default=None)


class BatchSize(int):
    __hash__ = int.__hash__

    def _refuse(self, *_: object) -> NoReturn:
        raise Abort("what it does depends on the batch's shape")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __int__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _refuse

    def __eq__(self, other: object) -> bool:
        return int.__eq__(self, other) if isinstance(other, BatchSize) else self._refuse()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _spreading(name: str) -> Callable[[BatchSize, object], object]:
    def method(self: BatchSize, other: object) -> object:
        if isinstance(other, float):
            self._refuse()
        result = getattr(int, name)(self, other)
        return result if result is NotImplemented else BatchSize(operator.index(result))

    return method


for _operation in ("add", "sub", "mul", "floordiv", "mod", "and"):
    for _name in (f"__{_operation}__", f"__r{_operation}__"):
        setattr(BatchSize, _name, _spreading(_name))
