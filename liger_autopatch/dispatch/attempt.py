"""The one place where a kernel is tried: counting, strict mode, verification and the way back to stock."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .. import recompute, reporting
from ..kernels.runtime import Declined, KernelError, Unsupported, require_eager
from . import verify
from .health import Health
from .scope import Args, running

T = TypeVar("T")


class Finished(Unsupported):
    """A plan gave up after it had called a child, and so finished the call with stock operations itself."""

    def __init__(self, result: object, cause: Exception) -> None:
        self.result, self.cause = result, cause


def _give_up(health: Health, cause: Exception) -> str:
    """Count a call that takes the stock path, and return the reason. In strict mode, refuse it."""
    entry, reason = health.entry, str(cause).strip()
    reason = reason if len(reason) < 300 else f"{reason[:150]} ... {reason[-140:]}"
    health.count_stock(reason)
    if isinstance(cause, (KernelError, verify.WrongResult)):
        health.failure = reason
        topic = "launch" if isinstance(cause, KernelError) else f"verify {entry.module}.{entry.name} {entry.kernel}"
        if not reporting.settings.strict:
            reporting.warn_once(topic, f"{entry.name} goes on with stock code: {reason}")
    if reporting.settings.strict and not isinstance(cause, Declined) and running.verifying is None:
        message = f"{entry.name} cannot run its {entry.kernel} kernel: {reason}. Unset LIGER_STRICT to use stock code."
        raise RuntimeError(message) from cause
    return reason


def attempt(
    health: Health, kernel: Callable[..., T], stock: Callable[..., object] | None, args: Args, counts: bool = True
) -> T | None:
    """`kernel(*args)`, or None if the caller must run stock code.

    `stock` is what verification compares it with. Without `counts`, the caller counts once the result has been used.
    """
    obstacle = recompute.Revisable(health, health.failure)
    if obstacle.answer is not None:
        health.count_stock(obstacle.answer)
        return None
    try:
        if not obstacle.is_recalled:  # if the first run took the kernel, so must its recomputation
            require_eager()
            if stock is not None and reporting.settings.verify and verify.is_due(health):
                verify.check(health, kernel, stock, args)
        result = kernel(*args)
    except Finished as finished:
        _give_up(health, finished.cause)
        return finished.result  # type: ignore[return-value]
    except (Unsupported, KernelError, verify.WrongResult) as cause:
        obstacle.revise(_give_up(health, cause))
        return None
    if counts:
        health.count_kernel()
    return result
