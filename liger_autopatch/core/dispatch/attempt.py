"""The one place where a kernel is tried: counting, strict mode, verification and the way back to stock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from liger_autopatch import reporting
from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.runtime import Declined, KernelError, Unsupported, require_eager
from liger_autopatch.core.selection import selection
from . import checking, selective, verify
from .health import Health
from .scope import Args, running

T = TypeVar("T")


class Finished(Unsupported):
    """A plan gave up after it had called a child or drawn a mask, and so finished with stock operations itself."""

    def __init__(self, result: Any, cause: Exception) -> None:
        self.result, self.cause = result, cause


def _give_up(health: Health, cause: Exception) -> str:
    """Count a call that takes the stock path, and return the reason. In strict mode, refuse it."""
    entry, reason = health.entry, str(cause).strip()
    reason = reason if len(reason) < 500 else f"{reason[:300]} ... {reason[-190:]}"
    if isinstance(cause, verify.WrongResult) and not reason.startswith(reporting.VERIFICATION_FAILED):
        reason = f"{reporting.VERIFICATION_FAILED}: {reason}"
    health.count_stock(reason)
    if isinstance(cause, (KernelError, verify.WrongResult)):
        health.failure = reason
        selection.invalidate()
        topic = "launch" if isinstance(cause, KernelError) else f"verify {entry.module}.{entry.name} {entry.kernel}"
        if not reporting.settings.strict:
            reporting.warn_once(topic, f"{entry.name} goes on with stock code: {reason}")
    if reporting.settings.strict and not isinstance(cause, Declined) and not checking.is_on():
        message = f"{entry.name} cannot run its {entry.kernel} kernel: {reason}. Unset LIGER_STRICT to use stock code."
        raise RuntimeError(message) from cause
    return reason


def attempt(
    health: Health, kernel: Callable[..., T], stock: Callable[..., object] | None, args: Args, counts: bool = True,
    is_scan: bool = False, verified_as: Callable[..., object] | None = None,
) -> T | None:  # fmt: skip
    """`kernel(*args)`, or None if the caller must run stock code.

    Verification compares `stock` with the kernel, or with `verified_as` if the kernel's result has another form.
    `is_scan` gives it the scans' wider reference. With `counts=False`, the caller adds the call to the report itself.
    """
    if _torch.count_dispatch_modes() and health.entry.kernel in selective.KERNELS and selective.is_in_view():
        with selective.hidden():
            return attempt(health, kernel, stock, args, counts, is_scan, verified_as)
    region = recompute.current_region()
    obstacle = health.failure if region is None else region.decide(health, health.failure)
    if obstacle is not None:
        health.count_stock(obstacle)
        return None
    mark = 0 if region is None else len(region.journal)
    try:
        if region is None or not region.is_recomputing:  # A recomputation must take the kernel if its first run did.
            if running.scope.layer is None:
                require_eager()
            if reporting.settings.verify and stock is not None and verify.is_due(health):
                verify.check(health, verified_as or kernel, stock, args, is_scan)
        result = kernel(*args)
    except Finished as finished:
        _give_up(health, finished.cause)
        return finished.result
    except (Unsupported, KernelError, verify.WrongResult) as cause:
        obstacle = _give_up(health, cause)
        if region is not None:
            region.revise(mark, obstacle)
        return None
    if counts:
        health.count_kernel()
    return result
