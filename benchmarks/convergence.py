"""Trains a 108M-parameter Llama in bf16 on real text, three times at once: stock, stock in another order, and patched.

It passes if the patched run's curves lie no further from stock's than the reordered run's do. The distance is the mean
absolute difference, taken on the held-out loss and on the smoothed training loss. With --padded, each row is cut to a
log-normal length and padded, and the patched run must also have skipped that padding.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import command
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.training import corpus, providers
from benchmarks.training.workloads import Lengths, Shape, Workload

WORKLOAD = Workload("llama-108m", Shape("llama", 768, 2304, 12, 12, 4, 64, 32768), 8, 512)
PADDED = replace(WORKLOAD, name="llama-108m-padded", batch=16, documents=Lengths(200, 512))
RUNS = {"stock": ("eager", 1), "reordered": ("eager", 2), "patched": ("ours", 1)}  # provider and data order
SMOOTHING = 25  # steps
Curve = dict[int, float]


def smoothed(curve: Curve) -> Curve:
    losses = list(curve.values())
    return {step: statistics.fmean(losses[max(0, end - SMOOTHING) : end]) for end, step in enumerate(curve, start=1)}


def distance(curve: Curve, stock: Curve) -> float:
    return statistics.fmean(abs(curve[step] - loss) for step, loss in stock.items())


def follows_stock(curves: dict[str, Curve]) -> bool:
    return distance(curves["patched"], curves["stock"]) <= distance(curves["reordered"], curves["stock"])


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.make_parser("benchmarks.convergence", __doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference and library source")
    parser.add_argument("--steps", type=command.count, default=500)
    parser.add_argument("--padded", action="store_true", help="train on padded batches")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw the curves")
    command.add_run_options(parser)
    return parser.parse_args(arguments)


def train_all(run: command.Run, workload: Workload, text: str) -> dict[str, dict[str, Any]]:
    rows = corpus.tokenise(text, workload.shape.vocabulary, workload.length)
    held_out_batches = 1 if run.options.tiny else 8
    if len(rows) < (needed := 4 * held_out_batches * workload.batch):
        raise ValueError(f"the text has about {rows.size} tokens, and {needed * workload.length} are needed")
    run.say(f"{rows.size} tokens, of which {held_out_batches * workload.batch * workload.length} are held out")
    with tempfile.TemporaryDirectory() as folder:
        data = str(Path(folder, "tokens.npy"))
        np.save(data, rows)
        jobs = [
            Job(
                "benchmarks.training.pretraining:train",
                (workload, provider, data, held_out_batches, run.options.steps, order),
                providers.selection_of(provider),
            )
            for provider, order in RUNS.values()
        ]
        finished = {}
        with run.scheduler.gpu_to_ourselves():  # the three train at once, so none of them has a turn of its own
            outcomes = list(run.outcomes(jobs, "convergence"))
        for job, outcome in outcomes:
            name = list(RUNS)[jobs.index(job)]
            if outcome.status != "ok":
                raise ValueError(f"the {name} run did not finish: {outcome.status} {outcome.note}")
            finished[name] = outcome.value
    return finished


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    workload = PADDED if options.padded else WORKLOAD
    workload = workload.tiny() if options.tiny else workload
    text = corpus.read_text(options.text) if options.text else corpus.python_text(2000 if options.tiny else 12_000_000)
    if options.plot:
        from benchmarks.charts import curves as chart

        chart.check_path(options.plot)
    with command.Run(options, providers.modules_to_preload([workload]), ["all"]) as run:
        finished = train_all(run, workload, text)
        panels = {
            "training": {name: smoothed(finished[name]["training"]) for name in RUNS},
            "held-out": {name: finished[name]["held-out"] for name in RUNS},
        }
        calls = ", ".join(f"{kernel} {count}" for kernel, count in finished["patched"]["calls"].items())
        run.say(f"{finished['stock']['parameters'] / 1e6:.0f}M parameters; kernel calls in the patched run: {calls}")
        if options.padded and "unpad" not in finished["patched"]["calls"]:
            raise ValueError("the patched run skipped no padding; it runs its first three steps in full")
        configuration = f"{workload.name} on {options.text.name}" if options.text else workload.name
        key = {"kernel": "convergence", "size": f"{options.steps}x{workload.size}", "configuration": configuration}
        for panel, curves in panels.items():
            for name, curve in curves.items():
                last, gap = curve[options.steps], distance(curve, curves["stock"])
                run.record(Outcome("ok"), {"last_loss": last, "distance": gap}, provider=name, mode=panel, **key)
                command.say(f"{panel:8} {name:9} last loss {last:.4f}, mean distance from stock {gap:.4f}")
    if options.plot:
        chart.draw(panels, f"{configuration} in bf16, {run.machine['gpu']}", options.plot)
    passed = all(map(follows_stock, panels.values()))
    command.say(
        f"{'PASS' if passed else 'FAIL'}: the kernels change the curves {'no ' * passed}more than data order does"
    )
    return int(not passed)


if __name__ == "__main__":
    command.run_main(main)
