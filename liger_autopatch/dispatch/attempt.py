"""The one place where a kernel is tried: counting, strict mode, verification and the way back to stock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import reporting
from ..kernels.runtime import Declined, KernelError, Unsupported, require_eager
from ..reporting import Entry
from . import verify
from .scope import running


class Finished(Exception):
    """A plan gave up after it had called a child, and so finished the call with stock operations itself."""

    def __init__(self, result: Any, cause: Exception) -> None:
        self.result, self.cause = result, cause


def count_kernel(entry: Entry) -> None:
    if not running.rehearsing:
        entry.kernel_calls += 1


def count_stock(entry: Entry, reason: str) -> None:
    entry.stock_calls += 1
    entry.note(reason)


def _retire(entry: Entry, reason: str, topic: str) -> None:
    entry.retired = (reason, torch.autograd._get_sequence_nr())
    if not reporting.settings.strict:
        reporting.warn_once(topic, f"{entry.name} goes on with stock code: {reason}")


def give_up(entry: Entry, cause: Exception) -> None:
    """Count a call that takes the stock path; in strict mode, refuse it."""
    reason = str(cause).strip()
    reason = reason if len(reason) < 300 else f"{reason[:150]} ... {reason[-140:]}"
    count_stock(entry, reason)
    if isinstance(cause, KernelError):
        _retire(entry, reason, "launch")
    elif isinstance(cause, verify.WrongResult):
        _retire(entry, reason, f"verify {entry.module}.{entry.name} {entry.kernel}")
    if reporting.settings.strict and not isinstance(cause, Declined):
        message = f"{entry.name} cannot run its {entry.kernel} kernel: {reason}. Unset LIGER_STRICT to use stock code."
        raise RuntimeError(message) from cause


def is_retired(entry: Entry) -> bool:
    """A checkpointed forward must be repeated as it first ran, even if its kernel has been retired since."""
    if entry.retired is None:
        return False
    node = torch._C._current_autograd_node()
    return node is None or not entry.kernel_calls or node._sequence_nr() >= entry.retired[1]


def attempt(
    entry: Entry,
    kernel: Callable[..., Any],
    stock: Callable[..., Any] | None,
    args: tuple[Any, ...],
    also: Entry | None = None,
    counts: bool = True,
) -> Any:
    """`kernel(*args)`, or None if the caller must run stock code.

    `stock` is what verification compares it with. `also` is a symbol that runs inside this one and shares its verdict.
    """
    if entry.retired is not None and is_retired(entry):
        count_stock(entry, entry.retired[0])
        return None
    try:
        require_eager()
        if stock is not None and entry.verified_calls < reporting.settings.verify:
            verify.check(entry, kernel, stock, args)
            if also is not None and entry.max_error is not None:
                also.max_error = max(also.max_error or 0.0, entry.max_error)
        result = kernel(*args)
    except (Unsupported, KernelError, verify.WrongResult) as cause:
        give_up(entry, cause)
        return None
    except Finished as finished:
        give_up(entry, finished.cause)
        return finished.result
    entry.kernel_calls += counts
    return result
