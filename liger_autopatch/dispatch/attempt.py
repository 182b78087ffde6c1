"""The one place where a kernel is tried: counting, strict mode, verification and the way back to stock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import reporting
from ..kernels.runtime import Declined, KernelError, Unsupported, require_eager
from ..reporting import Entry
from . import modes, verify
from .scope import identity, running


class Finished(Unsupported):
    """A plan gave up after it had called a child, and so finished the call with stock operations itself."""

    def __init__(self, result: Any, cause: Exception) -> None:
        self.result, self.cause = result, cause


def count_kernel(entry: Entry) -> None:
    """For a kernel that ran as part of another symbol's, and shares its verdict."""
    if running.rehearsing:
        running.rehearsed.append(entry)
    else:
        entry.kernel_calls += 1


def count_stock(entry: Entry, reason: str) -> None:
    entry.stock_calls += 1
    entry.note(reason)


def _retire(entry: Entry, reason: str, topic: str) -> None:
    entry.retired = (reason, torch.autograd._get_sequence_nr())
    if not reporting.settings.strict:
        reporting.warn_once(topic, f"{entry.name} goes on with stock code: {reason}")


def give_up(entry: Entry, cause: Exception, module: nn.Module | None = None) -> None:
    """Count a call that takes the stock path; in strict mode, refuse it."""
    reason = str(cause).strip()
    reason = reason if len(reason) < 300 else f"{reason[:150]} ... {reason[-140:]}"
    count_stock(entry, reason)
    if isinstance(cause, KernelError):
        _retire(entry, reason, "launch")
    elif isinstance(cause, verify.WrongResult):
        _retire(entry, reason, f"verify {entry.module}.{entry.name} {entry.kernel}")
    if entry.retired is not None and module is not None:
        entry.on_kernel.discard(identity(module))
    if reporting.settings.strict and not isinstance(cause, Declined):
        message = f"{entry.name} cannot run its {entry.kernel} kernel: {reason}. Unset LIGER_STRICT to use stock code."
        raise RuntimeError(message) from cause


def is_retired(entry: Entry, module: nn.Module | None = None) -> bool:
    """A checkpointed forward must be repeated as it first ran, even if its kernel has been retired since."""
    key = 0 if module is None else identity(module)
    if entry.retired is None:
        if key:
            entry.on_kernel.add(key)
        return False
    if not modes.is_repeating():
        entry.on_kernel.discard(key)
        return True
    is_older = torch._C._current_autograd_node()._sequence_nr() < entry.retired[1]  # type: ignore[union-attr]
    return key not in entry.on_kernel and not (is_older and entry.kernel_calls)


def attempt(
    entry: Entry,
    kernel: Callable[..., Any],
    stock: Callable[..., Any] | None,
    args: tuple[Any, ...],
    counts: bool = True,
) -> Any:
    """`kernel(*args)`, or None if the caller must run stock code.

    `stock` is what verification compares it with. A module that it computes comes first among the arguments.
    """
    module = args[0] if args and isinstance(args[0], nn.Module) else None
    if is_retired(entry, module) and entry.retired is not None:
        count_stock(entry, entry.retired[0])
        return None
    try:
        require_eager()
        if reporting.settings.verify and stock is not None and verify.is_due(entry):
            verify.check(entry, kernel, stock, args)
        result = kernel(*args)
    except Finished as finished:
        give_up(entry, finished.cause, module)
        return finished.result
    except (Unsupported, KernelError, verify.WrongResult) as cause:
        give_up(entry, cause, module)
        return None
    entry.kernel_calls += counts
    return result
