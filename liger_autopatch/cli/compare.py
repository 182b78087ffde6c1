"""`liger-run --compare`: run a program stock and patched, and print the two side by side."""

from __future__ import annotations

import math
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from liger_autopatch.reporting import announcing
from . import gpu_time, launch, step_recorder
from .step_recorder import Record

_OUT_OF_MEMORY = re.compile(
    r"^\w*MemoryError|out of memory|can't allocate memory|ALLOC_FAILED|No executable batch size", re.IGNORECASE
)
_UNCHECKPOINTED = "uncheckpointed"  # the name of the third run
_FEWEST_TO_PROFILE = 3  # One step warms up, one is timed and one is profiled.
_EARLY_PROFILE = 5  # This step is profiled too if the stock run failed, since the script may end early.
# The tolerances are relative to stock's largest loss so far, since a loss near zero keeps the noise of earlier steps.
HALF_PRECISION, FULL_PRECISION = 1e-2, 1e-3
FULLEST_TO_TRY = 0.8  # A checkpointed job that fills more of its GPU than this is not tried without checkpointing.
LEAST_GAIN = 0.03  # A smaller difference between two step times may be noise.
NEAR_ZERO = 1e-2  # A loss such as GRPO's is a sum of larger terms that cancel, and has their rounding error.


class _RunFailed(Exception):
    def __init__(self, message: str, record: Record, exception: str | None) -> None:
        super().__init__(message)
        self.record, self.is_out_of_memory = record, bool(_OUT_OF_MEMORY.search(exception or ""))


class _NoSteps(Exception):
    """A run ended without an optimizer step."""


def compare(command: list[str], steps: int, report_path: str | None, is_strict: bool) -> int:
    print(
        f"The script runs twice, stock and then patched, and is stopped after {steps} optimizer step(s) each time.\n"
        "Whatever it writes or uploads before then, it does twice.\n"
        "If it uses gradient checkpointing and leaves GPU memory free, it runs a third time, without checkpointing.",
        flush=True,
    )
    stock_failure = None
    try:
        try:
            stock = _run("stock", command, steps)
        except _RunFailed as failure:  # Any failure may be a lack of memory, so the patched run still goes ahead.
            print(f"\nliger-run: {failure}", file=sys.stderr)
            stock, stock_failure = failure.record, failure
        stock_fits = stock_failure is None
        last = [len(stock.losses)] if stock_fits else [_EARLY_PROFILE, steps]
        patched = _run("patched", command, steps, [step for step in last if step >= _FEWEST_TO_PROFILE])
    except (_RunFailed, _NoSteps) as failure:
        print(f"\nliger-run: {failure}", file=sys.stderr)
        return 1
    verdict = judge(stock, patched)
    notes = _notes(stock if stock_fits else None, patched, steps)
    ending = [*notes, _try_without_checkpointing(command, steps, patched), patched.verification, verdict.text]
    if stock_failure is not None:
        how, outcome = ("ran out of memory", "fits") if stock_failure.is_out_of_memory else ("failed", "runs")
        ending.append(
            f"The stock run {how} after {len(stock.losses)} step(s). With the kernels the job {outcome}: it took "
            f"{len(patched.losses)} step(s) in {patched.peak_bytes / 2**30:.2f} GiB."
        )
    parts = [patched.report_table, _table(stock, patched, stock_fits)]
    if patched.profile:
        step_ms = 1e3 * _step_seconds(patched, _warm_up_steps(patched, patched))
        parts.append(gpu_time.describe(patched.profile, step_ms, patched.on_gpu))
    print("\n" + "\n\n".join(filter(None, (*parts, "\n".join(filter(None, ending))))))
    if report_path and patched.report:
        announcing.write_last(report_path, patched.report)
    return int(not stock_fits or (is_strict and verdict.differs))


def _has_memory_to_spare(record: Record) -> bool:
    return record.peak_bytes <= FULLEST_TO_TRY * record.gpu_capacity


def _try_without_checkpointing(command: list[str], steps: int, patched: Record) -> str | None:
    """Only a run can show that the job fits, and how much of the recomputation the GPU's idle time was hiding."""
    if not (patched.is_checkpointed and _has_memory_to_spare(patched) and len(patched.step_ends) >= 2):
        return None
    try:
        return _checkpointing_cost(patched, _run(_UNCHECKPOINTED, command, steps))
    except (_RunFailed, _NoSteps) as failure:
        if isinstance(failure, _RunFailed) and failure.is_out_of_memory:
            return "The job needs gradient checkpointing: without it, it ran out of memory."
        return f"What gradient checkpointing costs is unknown: {failure}"


def _checkpointing_cost(patched: Record, without: Record) -> str:
    # A script that catches a lack of memory may have stopped early, or gone on with smaller batches.
    if len(without.losses) != len(patched.losses) or judge(patched, without).differs:
        return "What gradient checkpointing costs is unknown: without it, the job took other steps or had other losses."
    before, after = (_step_seconds(record, _warm_up_steps(record, record)) for record in (patched, without))
    if after > before * (1 - LEAST_GAIN):
        return f"Gradient checkpointing costs this job no time: a step without it takes {after * 1e3:.1f} ms."
    return (
        f"Gradient checkpointing costs {1 - after / before:.0%} of the patched step, and these steps fit without it: "
        f"{after * 1e3:.1f} ms in {without.peak_bytes / 2**30:.2f} GiB of {patched.gpu_capacity / 2**30:.0f}.\n"
        "If your longest batch fits too, set gradient_checkpointing=False."
    )


def _run(name: str, command: list[str], steps: int, profiled: Sequence[int] = ()) -> Record:
    print(f"\n--- {name} run: {shlex.join(command)}", file=sys.stderr, flush=True)
    environment = launch.environment()
    environment.setdefault("PYTHONHASHSEED", "0")
    environment.pop("LIGER_REPORT", None)
    if name == "stock":
        del environment["LIGER_KERNELS"]
    if name == _UNCHECKPOINTED:
        environment[step_recorder.WITHOUT_CHECKPOINTING] = "1"
    environment[step_recorder.PROFILED_STEPS] = ",".join(map(str, profiled))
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
        ending = f"with exit status {status}" if status > 0 else f"on signal {-status} ({signal.strsignal(-status)})"
        failed = f"the {name} run failed after {done} optimizer step(s), {ending}"
        raise _RunFailed(f"{failed}: {exception or 'its own output is above'}", record, exception)
    if done == 0:
        raise _NoSteps(
            f"the {name} run ended without an optimizer step. --compare counts calls of a torch.optim.Optimizer's "
            "step(), in a Python that has liger-autopatch installed and reads PYTHONPATH"
        )
    return record


class Verdict(NamedTuple):
    text: str
    differs: bool = False


def _paired_losses(stock: Record, patched: Record) -> list[tuple[int, float, float]]:
    pairs = enumerate(zip(stock.losses, patched.losses, strict=False), start=1)
    return [(step, theirs, ours) for step, (theirs, ours) in pairs if theirs is not None and ours is not None]


def judge(stock: Record, patched: Record) -> Verdict:
    if not (seen := _paired_losses(stock, patched)):
        why = "the script did not call backward() on a scalar" if stock.losses else "the stock run took no step"
        return Verdict(f"No verdict on the losses: {why}.")
    allowed, scale, worst = HALF_PRECISION if stock.has_half_precision else FULL_PRECISION, 0.0, 0.0
    limit = f"rounding {'below fp32' if stock.has_half_precision else 'in fp32'} explains up to {allowed:.1%}"
    for step, theirs, ours in seen:
        if not math.isfinite(theirs) and not math.isfinite(ours):
            return Verdict(f"No verdict on the losses: both runs' are not finite at step {step}.")
        scale = max(scale, abs(theirs)) if math.isfinite(theirs) else scale
        share = abs(ours - theirs) / max(scale, NEAR_ZERO)
        if not share <= allowed:
            amount = f"by {share:.2%}, where {limit}" if math.isfinite(share) else "as one is not finite"
            return Verdict(f"The losses DIFFER at step {step}, {amount}. {_what_next(patched)}", True)
        worst = max(worst, share)
    if scale < NEAR_ZERO:
        return Verdict("No verdict on the losses: they are too near zero to show a fault. Use --verify 3.")
    return Verdict(f"The losses agree within rounding: they are at most {worst:.4%} apart, and {limit}.")


def _what_next(patched: Record) -> str:
    if any(entry.get("skipped_tokens") for entry in patched.entries):
        return "Skipping padding draws other dropout masks: if the job has dropout, compare with -k all,-unpad."
    return "Check each kernel with --verify 3, and that two stock runs agree with each other."


def _loss(value: float) -> str:
    return f"{value:.3e}" if 0 < abs(value) < 1e-3 else f"{value:.6f}"


def _table(stock: Record, patched: Record, stock_fits: bool = True) -> str:
    rows = [("", "stock", "patched", "")]
    for step, theirs, ours in _paired_losses(stock, patched):
        rows.append((f"loss, step {step}", _loss(theirs), _loss(ours), f"difference {ours - theirs:+.1e}"))
    memory, after = "peak memory, GiB" + (" (GPU)" if patched.on_gpu else " (CPU)"), patched.peak_bytes / 2**30
    if stock_fits:
        before = stock.peak_bytes / 2**30
        rows += _times(stock, patched)
        rows.append((memory, f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f} x the memory"))
    else:
        rows += [(label, "-", ours, "") for label, _, ours, _ in _times(patched, patched)]
        rows.append((memory, "-", f"{after:.2f}", ""))
    return "\n".join(f"{label:24}{left:>12}{right:>12}   {change}".rstrip() for label, left, right, change in rows)


def _times(stock: Record, patched: Record) -> list[tuple[str, str, str, str]]:
    if min(len(stock.step_ends), len(patched.step_ends)) < 2:
        return []
    warm_up = _warm_up_steps(stock, patched)
    warm = [f"{record.step_ends[warm_up - 1]:.1f}" for record in (stock, patched)]
    before, after = _step_seconds(stock, warm_up), _step_seconds(patched, warm_up)
    return [
        ("warm-up, s", warm[0], warm[1], f"until the end of step {warm_up}, with loading"),
        ("step time, ms", f"{before * 1e3:.1f}", f"{after * 1e3:.1f}", f"{before / after:.2f} x the speed"),
    ]


def _warm_up_steps(stock: Record, patched: Record) -> int:
    """Counts up to the last step that compiled or captured, but at most half: a rare size may be captured late."""
    half = min(len(stock.step_ends), len(patched.step_ends)) // 2
    return min(max(patched.warming_steps, default=1), half)


def _step_seconds(record: Record, warm_up: int) -> float:
    """The median time from one step's end to the next. The profiler slows its own step down."""
    spans = enumerate(pairwise(record.step_ends[warm_up - 1 :]), start=warm_up + 1)
    return statistics.median(end - start for step, (start, end) in spans if step not in record.profiled_steps)


def _notes(stock: Record | None, patched: Record, steps: int) -> list[str]:
    notes = []
    done = len((stock or patched).losses), len(patched.losses)
    if stock and min(done) < steps:
        notes.append(f"The script ended by itself, after {done[0]} step(s) stock and {done[1]} patched.")
    if min(done) < 2:
        notes.append("Step time needs at least two steps.")
    elif 2 * sum(step > min(done) // 2 for step in patched.warming_steps) >= min(done) - min(done) // 2:
        notes.append("The patched run was still warming up in the timed steps: give --steps a larger number.")
    if not any(entry["kernel_calls"] for entry in patched.entries):
        notes.append("No kernel ran, so both runs used stock code. See the report above, and liger-run --doctor.")
    elif patched.interpreted:
        notes.append("The kernels ran in Triton's interpreter, so the timing and the memory mean nothing.")
    return notes
