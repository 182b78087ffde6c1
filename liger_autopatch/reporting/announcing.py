"""What a job says unasked: the summary line, the report's file, and the verdicts at exit."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import threading
import time
from collections.abc import Iterable

from liger_autopatch import reporting
from liger_autopatch.config import KERNELS, rank
from . import Entry, Json, Report

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # seconds between two writes of the file, doubling
SHARE_DRIFT = 0.03  # If the whole job has skipped another share of its tokens than was said, the summary comes again.


class _State:
    def __init__(self) -> None:
        self.rank: int | None = None  # known once a model has run; by exit the process group may be gone
        self.told: set[str] | None = None  # the news in the summaries so far
        self.share_told = 0.0  # of tokens skipped
        self.next_write, self.pause = 0.0, FIRST_PAUSE


_state = _State()


def _names(entries: Iterable[Entry]) -> list[str]:
    kernels = {entry.kernel for entry in entries}
    return [kernel for kernel in KERNELS if kernel in kernels]


def _summarise() -> None:
    """Once kernels run, and again when there is news: another kernel runs, padding is skipped, or more falls back."""
    if not (ran := _names(entry for entry in reporting.entries() if entry.kernel_calls)):
        return
    for complete in reporting.before_summary:
        complete()
    entries = reporting.entries()
    reporting.has_news = False
    fallen, skipped = _names(entry for entry in entries if entry.has_fallen_back), reporting.describe_skipped(entries)
    built = next(iter(reporting.logits_built()), None)
    news = {*ran, *[f"-{kernel}" for kernel in fallen], *["skipped"] * bool(skipped), *["built"] * bool(built)}
    if _state.told is not None and news <= _state.told:
        return
    _state.told, _state.share_told = news, reporting.share_skipped(entries)
    parts = [f"running {', '.join(ran)}", skipped]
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
    """Called as the outermost patched code returns."""
    if _state.rank is None:
        _state.rank = rank()
    if reporting.has_news:
        _summarise()
    if reporting.settings.report_path and (now := time.monotonic()) >= _state.next_write:
        _state.next_write, _state.pause = now + _state.pause, min(2 * _state.pause, LONGEST_PAUSE)
        with contextlib.suppress(OSError):  # the last write reports it
            _replace(_own_path(reporting.settings.report_path), _text(reporting.current().as_dict()))


def _own_path(path: str) -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}.rank{_state.rank}{extension}" if _state.rank else path


def _text(report: Json) -> str:
    return json.dumps(report, indent=2) + "\n"


def _replace(path: str, text: str) -> None:
    """In one step, so that a job that is killed leaves a whole file."""
    target = os.path.realpath(path)
    if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
        raise OSError("it names a stream, which may be the job's own log")
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError("it is not a regular file")
    draft = f"{target}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        if os.path.exists(target):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def write_last(path: str, report: Json) -> None:
    text = _text(report)
    with contextlib.suppress(OSError):
        return _replace(path, text)
    try:  # a pipe, or a file in a folder that takes no new ones
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        reporting.say(f"cannot write the report to {path!r} ({error.strerror}), so here it is:\n{text}")


def _failed(report: Report) -> list[Entry]:
    return [entry for entry in report.symbols if reporting.VERIFICATION_FAILED in (entry.reason or "")]


def verdict(report: Report) -> str:
    """Of `LIGER_VERIFY`."""
    checked = [entry for entry in report.symbols if entry.max_error is not None]
    failed = _failed(report)
    if not checked and not failed:
        return "verification checked nothing: no kernel ran on a call that could be checked"
    calls = sum(entry.verified_calls for entry in checked)
    names = ", ".join(f"{entry.name} ({entry.kernel})" for entry in failed)
    symbols = len({(entry.module, entry.name) for entry in checked})
    parts = [f"verification {f'FAILED for {names}' if failed else 'passed'}: {symbols} symbol(s), {calls} call(s)"]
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
    if abs(reporting.share_skipped(reporting.entries()) - _state.share_told) > SHARE_DRIFT:
        _state.told = None
    _summarise()
    if _state.rank == 0 and not reporting.has_warned() and not any(entry.kernel_calls for entry in report.symbols):
        reasons = [entry.reason for entry in report.symbols if entry.reason]
        why = max(reasons, key=reasons.count) if reasons else "nothing in it matches the selected kernels"
        reporting.warn_once("idle", f"a model ran, but no kernel did: {why}")
    if settings.verify and settings.log != "quiet" and (_state.rank == 0 or _failed(report)):
        reporting.say(verdict(report) if _state.rank == 0 else f"on rank {_state.rank}, {verdict(report)}")


reporting.on_reset.append(lambda: vars(_state).update(vars(_State())))
