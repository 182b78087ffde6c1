"""`liger-run --compare`: run a program stock and patched, and print the two side by side."""

from __future__ import annotations

import json
import math
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from liger_autopatch.cli import launch, step_recorder
from liger_autopatch.cli.step_recorder import Record


class _RunFailed(Exception):
    pass


def compare(command: list[str], steps: int, report_path: str | None) -> int:
    print(
        f"The script runs twice, stock and then patched, and is stopped after {steps} optimizer step(s) each time.\n"
        "Whatever it writes or uploads before then, it does twice.",
        flush=True,
    )
    try:
        stock = _run("stock", command, steps)
        patched = _run("patched", command, steps)
    except _RunFailed as failure:
        print(f"\nliger-run: {failure}", file=sys.stderr)
        return 1
    print("", _table(stock, patched), "", *_notes(stock, patched, steps), "", patched.report_table, sep="\n")
    if report_path and patched.report:
        Path(report_path).write_text(json.dumps(patched.report, indent=2) + "\n", "utf-8")
    return 0


def _run(name: str, command: list[str], steps: int) -> Record:
    print(f"\n--- {name} run: {shlex.join(command)}", file=sys.stderr, flush=True)
    environment = launch.environment()
    environment.setdefault("PYTHONHASHSEED", "0")
    environment.pop("LIGER_REPORT", None)
    if name == "stock":
        del environment["LIGER_KERNELS"]
    with tempfile.TemporaryDirectory(prefix="liger-compare-") as folder:
        environment[step_recorder.VARIABLE] = f"{steps}:{folder}"
        try:
            # The program's output goes to stderr (descriptor 2), which leaves stdout to the result.
            status = subprocess.call(command, env=environment, stdout=2)
        except OSError as error:
            raise launch.cannot_start(command, error) from None
        record, exception = step_recorder.read_record(Path(folder)), step_recorder.read_error(Path(folder))
    done = len(record.losses)
    if status != 0 and done < steps:
        cause = exception or "its own output is above"
        raise _RunFailed(f"the {name} run failed after {done} optimizer step(s), {_ending(status)}: {cause}")
    if done == 0:
        raise _RunFailed(
            f"the {name} run ended without an optimizer step. --compare counts calls of a torch.optim.Optimizer's "
            "step(), in a Python that has liger-autopatch installed and reads PYTHONPATH"
        )
    return record


def _ending(status: int) -> str:
    return f"with exit status {status}" if status > 0 else f"on signal {-status} ({signal.strsignal(-status)})"


def _table(stock: Record, patched: Record) -> str:
    rows = [("", "stock", "patched", "")]
    for step, (theirs, ours) in enumerate(zip(stock.losses, patched.losses, strict=False), start=1):
        if theirs is not None and ours is not None:
            rows.append((f"loss, step {step}", f"{theirs:.6f}", f"{ours:.6f}", f"difference {ours - theirs:+.1e}"))
    if len(stock.step_ends) > 1 and len(patched.step_ends) > 1:
        warm_up = _warm_up_steps(stock, patched)
        before, after = stock.step_ends[warm_up - 1], patched.step_ends[warm_up - 1]
        rows.append(("warm-up, s", f"{before:.1f}", f"{after:.1f}", f"until the end of step {warm_up}, with loading"))
        before, after = _step_seconds(stock, warm_up), _step_seconds(patched, warm_up)
        rows.append(("step time, ms", f"{before * 1e3:.1f}", f"{after * 1e3:.1f}", f"{before / after:.2f} x the speed"))
    before, after = stock.peak_bytes / 2**30, patched.peak_bytes / 2**30
    label = "peak memory, GiB" + (" (GPU)" if stock.on_gpu else " (host)")
    rows.append((label, f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f} x the memory"))
    return "\n".join(f"{label:24}{left:>12}{right:>12}   {change}".rstrip() for label, left, right, change in rows)


def _warm_up_steps(stock: Record, patched: Record) -> int:
    """Up to the last step that compiled or captured, but at most half. A rare size may be captured at any time."""
    half = min(len(stock.step_ends), len(patched.step_ends)) // 2
    return min(max(patched.unsettled, default=1), half)


def _step_seconds(record: Record, warm_up: int) -> float:
    """The median time from one step's end to the next."""
    return statistics.median(end - start for start, end in pairwise(record.step_ends[warm_up - 1 :]))


def _notes(stock: Record, patched: Record, steps: int) -> list[str]:
    notes = [_loss_note(stock, patched)]
    done = len(stock.losses), len(patched.losses)
    if min(done) < steps:
        notes.append(f"The script ended by itself, after {done[0]} step(s) stock and {done[1]} patched.")
    if min(done) < 2:
        notes.append("Step time needs at least two steps.")
    elif 2 * sum(step > min(done) // 2 for step in patched.unsettled) >= min(done) - min(done) // 2:
        notes.append("The patched run was still warming up in the timed steps: give --steps a larger number.")
    symbols = patched.report["symbols"] if patched.report else []
    if not any(symbol["kernel_calls"] for symbol in symbols):
        notes.append("No kernel ran, so both runs used stock code. See the report below, and liger-run --doctor.")
    elif patched.interpreted:
        notes.append("The kernels ran in Triton's interpreter, so the timing and the memory mean nothing.")
    return notes


def _loss_note(stock: Record, patched: Record) -> str:
    pairs = [(a, b) for a, b in zip(stock.losses, patched.losses, strict=False) if a is not None and b is not None]
    if not pairs:
        return "No loss was seen: the script did not call backward() on a scalar."
    if not all(math.isfinite(loss) for pair in pairs for loss in pair):
        return "Some losses are not finite: see the table."
    theirs, ours = max(pairs, key=lambda pair: abs(pair[1] - pair[0]))
    share = f" ({abs((ours - theirs) / theirs):.4%} of stock's)" if theirs else ""
    return f"Largest difference in loss: {abs(ours - theirs):.1e}{share}."
