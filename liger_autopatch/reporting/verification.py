"""The verdict that ends a job under `LIGER_VERIFY`."""

from __future__ import annotations

import textwrap

from .records import NOT_VERIFIED, VERIFICATION_FAILED, Entry, Report, kernels_of

_WIDTH = 105


def failed_entries(report: Report) -> list[Entry]:
    return [entry for entry in report.symbols if VERIFICATION_FAILED in (entry.reason or "")]


def verdict(report: Report) -> str:
    """The kernels' counts add up to the total, and to the report's `verified_calls`. Each kernel that ran is listed."""
    symbols, failed = report.symbols, failed_entries(report)
    checked = [entry for entry in symbols if entry.verified_calls]
    if not checked and not failed:
        return "verification checked nothing: no kernel ran on a call that could be checked"
    calls = {name: sum(x.verified_calls for x in checked if x.kernel == name) for name in kernels_of(checked)}
    names = ", ".join(f"{entry.name} ({entry.kernel})" for entry in failed)
    lines = [f"verification {f'FAILED for {names}' if failed else 'passed'}: {sum(calls.values())} call(s) checked"]
    # A kernel that ran inside a checked one shares its error, and has no call of its own.
    inside = [name for name in kernels_of(x for x in symbols if x.max_error is not None) if name not in calls]
    ran = kernels_of(entry for entry in symbols if entry.kernel_calls)
    lists = {
        "by kernel": [f"{name} {count}" for name, count in calls.items()],
        "checked inside those calls": inside,
        "not checked": [name for name in ran if name not in (*calls, *inside, *kernels_of(failed))],
        "some calls could not be checked": kernels_of(x for x in checked if NOT_VERIFIED in (x.reason or "")),
    }
    for title, items in lists.items():
        if items:
            lines += textwrap.wrap(f"{title}: {', '.join(items)}", _WIDTH, subsequent_indent="  ")
    if measured := [entry for entry in checked if entry.max_error is not None]:
        worst = max(measured, key=lambda entry: entry.max_error or 0.0)
        lines.append(f"the largest error is {worst.max_error:.1e}, in {worst.name} ({worst.kernel})")
    return "\n  ".join(lines)
