"""Prints the summary line, keeps the report's file up to date, and prints the verification result at exit."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from liger_autopatch import reporting
from liger_autopatch.config import KERNELS, rank
from .records import Entry, Json, Report, describe_shared, describe_skipped, share_skipped

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # The seconds between two writes of the file double within this range.
SHARE_DRIFT = 0.03  # The summary is printed again at exit if the share of skipped tokens has moved by more than this.


@dataclass
class _Announced:
    rank: int | None = None  # It is read when a model first runs, since by exit the process group may be gone.
    told: set[str] | None = None  # the facts in the last summary
    share_told: float = 0.0  # the share of skipped tokens in the last summary
    next_write: float = 0.0
    pause: float = FIRST_PAUSE


_state = _Announced()


def _names(entries: Iterable[Entry]) -> list[str]:
    kernels = {entry.kernel for entry in entries}
    return [kernel for kernel in KERNELS if kernel in kernels]


def _summarise() -> None:
    """Prints once kernels run, and again when another kernel runs, padding is skipped, or more falls back."""
    if not (ran := _names(entry for entry in reporting.entries() if entry.kernel_calls)):
        return
    for complete in reporting.before_summary:
        complete()
    entries = reporting.entries()
    reporting.has_news = False
    fallen, skipped = _names(entry for entry in entries if entry.has_fallen_back), describe_skipped(entries)
    built = next(iter(reporting.logits_built()), None)
    news = {*ran, *[f"-{kernel}" for kernel in fallen], *["skipped"] * bool(skipped), *["built"] * bool(built)}
    if _state.told is not None and news <= _state.told:
        return
    _state.told, _state.share_told = news, share_skipped(entries)
    parts = [f"running {', '.join(ran)}", skipped, describe_shared(entries)]
    if fallen:
        names = [f"{kernel} (in part)" if kernel in ran else kernel for kernel in fallen]
        parts.append(f"fell back to stock code: {', '.join(names)}")
    if built:
        parts.append(f"the full logits were built for {built.cause}")
    if fallen or built:
        parts.append("the report says why" if reporting.settings.report_path else "set LIGER_REPORT=FILE to learn why")
    if reporting.settings.log != "quiet" and _state.rank == 0:
        reporting.say("; ".join(filter(None, parts)))


def model_ran() -> None:
    """The dispatcher calls this as the outermost patched function returns."""
    if _state.rank is None:
        _state.rank = rank()
    if reporting.has_news:
        _summarise()
    if reporting.settings.report_path and (now := time.monotonic()) >= _state.next_write:
        _state.next_write, _state.pause = now + _state.pause, min(2 * _state.pause, LONGEST_PAUSE)
        with contextlib.suppress(OSError):  # `write_last` reports the error at exit.
            write_atomically(_own_path(reporting.settings.report_path), _text(reporting.current().as_dict()))


def _own_path(path: str) -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}.rank{_state.rank}{extension}" if _state.rank else path


def _text(report: Json) -> str:
    return json.dumps(report, indent=2) + "\n"


def write_atomically(path: str, text: str) -> None:
    """Replaces the file by a rename, so that a job that is killed leaves a whole file."""
    target = os.path.realpath(path)
    if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
        raise OSError("it names a stream, which may be the job's own log")
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError("it is not a regular file")
    draft = f"{target}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        Path(draft).write_text(text, "utf-8")
        if os.path.exists(target):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)


def write_last(path: str, report: Json) -> None:
    text = _text(report)
    with contextlib.suppress(OSError):
        return write_atomically(path, text)
    try:  # It may be a pipe, or a file in a read-only folder.
        Path(path).write_text(text, "utf-8")
    except OSError as error:
        reporting.say(f"cannot write the report to {path!r} ({error.strerror}), so here it is:\n{text}")


def _failed(report: Report) -> list[Entry]:
    return [entry for entry in report.symbols if reporting.VERIFICATION_FAILED in (entry.reason or "")]


def verdict(report: Report) -> str:
    """The one-line result of `LIGER_VERIFY`."""
    checked = [entry for entry in report.symbols if entry.max_error is not None]
    failed = _failed(report)
    if not checked and not failed:
        return "verification checked nothing: no kernel ran on a call that could be checked"
    calls = sum(entry.verified_calls for entry in checked)
    names = ", ".join(f"{entry.name} ({entry.kernel})" for entry in failed)
    functions = len({(entry.module, entry.name) for entry in checked})
    parts = [f"verification {f'FAILED for {names}' if failed else 'passed'}: {functions} function(s), {calls} call(s)"]
    if checked:
        worst = max(checked, key=lambda entry: entry.max_error or 0.0)
        parts.append(f"the largest error is {worst.max_error:.1e}, in {worst.name} ({worst.kernel})")
    ran = _names(entry for entry in report.symbols if entry.kernel_calls)
    if unchecked := [kernel for kernel in ran if kernel not in _names([*checked, *failed])]:
        parts.append(f"not checked: {', '.join(unchecked)}")
    if partly := _names(entry for entry in checked if reporting.NOT_VERIFIED in (entry.reason or "")):
        parts.append(f"some calls could not be checked: {', '.join(partly)}")
    return "; ".join(parts)


@atexit.register
def finish() -> None:
    if _state.rank is None:
        return
    report, settings = reporting.current(), reporting.settings
    if settings.report_path:
        write_last(_own_path(settings.report_path), report.as_dict())
    if abs(share_skipped(reporting.entries()) - _state.share_told) > SHARE_DRIFT:
        _state.told = None
    _summarise()
    if _state.rank == 0 and not reporting.has_warned() and not any(entry.kernel_calls for entry in report.symbols):
        reasons = [entry.reason for entry in report.symbols if entry.reason]
        why = max(reasons, key=reasons.count) if reasons else "nothing in it matches the selected kernels"
        reporting.warn_once("idle", f"a model ran, but no kernel did: {why}")
    if settings.verify and settings.log != "quiet" and (_state.rank == 0 or _failed(report)):
        reporting.say(verdict(report) if _state.rank == 0 else f"on rank {_state.rank}, {verdict(report)}")


reporting.on_reset.append(lambda: vars(_state).update(vars(_Announced())))
