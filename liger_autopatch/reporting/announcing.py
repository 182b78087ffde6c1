"""Prints the summary, keeps the report's file up to date, and prints the verification result at exit."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from liger_autopatch import reporting
from liger_autopatch.config import rank
from .records import Json, Report
from .summary import Settling, summarise
from .verification import failed_entries, verdict

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0  # The seconds between two writes of the file double within this range.


@dataclass
class _Announced:
    rank: int | None = None  # It is read when a model first runs, since by exit the process group may be gone.
    settling: Settling | None = None
    is_summarised: bool = False
    next_write: float = 0.0
    pause: float = FIRST_PAUSE


_state = _Announced()


def _summarise(report: Report) -> None:
    """Prints the summary, unless that has been done or no kernel has run yet."""
    if not _state.is_summarised and any(entry.kernel_calls for entry in report.symbols):
        _state.is_summarised = True
        if reporting.settings.log != "quiet" and _state.rank == 0:
            reporting.say(summarise(report, reporting.settings.report_path))


def _summarise_if_settled(is_training: bool) -> None:
    settling = _state.settling = _state.settling or Settling()
    settling.note_pass(is_training, reporting.has_news)
    reporting.has_news = False
    if settling.is_over():
        _state.settling = None  # If no kernel has run, the wait starts again.
        _summarise(reporting.current(may_synchronise=False))


def model_ran(is_training: bool = False) -> None:
    """The dispatcher calls this as the outermost patched function returns. A recomputation is no training pass."""
    if _state.rank is None:
        _state.rank = rank()
    if not _state.is_summarised:
        _summarise_if_settled(is_training)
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


def _why_idle(report: Report) -> str:
    tallies = [tally for entry in report.symbols for tally in entry.by_reason]
    if not tallies:
        return "nothing in it matches the selected kernels"
    reasons = [tally.reason for tally in tallies]
    commonest = max(tallies, key=lambda tally: reasons.count(tally.reason))
    return f"{commonest.reason} (remedy: {commonest.remedy})"


@atexit.register
def finish() -> None:
    if _state.rank is None:
        return
    report, settings = reporting.current(), reporting.settings
    if settings.report_path:
        write_last(_own_path(settings.report_path), report.as_dict())
    _summarise(report)
    if _state.rank == 0 and not reporting.has_warned() and not any(entry.kernel_calls for entry in report.symbols):
        reporting.warn_once("idle", f"a model ran, but no kernel did: {_why_idle(report)}")
    if settings.verify and settings.log != "quiet" and (_state.rank == 0 or failed_entries(report)):
        reporting.say(verdict(report) if _state.rank == 0 else f"on rank {_state.rank}, {verdict(report)}")


reporting.on_reset.append(lambda: vars(_state).update(vars(_Announced())))
