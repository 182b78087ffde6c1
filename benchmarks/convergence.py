"""Trains a 108M-parameter Llama in bf16 on real text, stock and patched, in several orders of the data.

It passes if the patched runs' curves lie no further from their stock runs' than those lie from each other. A distance
is the mean absolute difference, taken on the held-out loss and on the smoothed training loss, and averaged over the
orders: in any one of them, a spike in the loss may magnify rounding. With --padded, each row is cut to a log-normal
length and padded, and the patched runs must also have skipped that padding, in both ways.
"""

import argparse
import itertools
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
PROVIDERS = {"stock": "eager", "patched": "ours"}
SMOOTHING = 25  # steps
Curve = dict[int, float]


def smoothed(curve: Curve) -> Curve:
    losses = list(curve.values())
    return {step: statistics.fmean(losses[max(0, end - SMOOTHING) : end]) for end, step in enumerate(curve, start=1)}


def distance(curve: Curve, stock: Curve) -> float:
    return statistics.fmean(abs(curve[step] - loss) for step, loss in stock.items())


def mean_distances(stock: Sequence[Curve], patched: Sequence[Curve]) -> dict[str, float]:
    """Mean distances from stock's loss curves, of which there is one for each order."""
    return {
        "stock": 0.0,
        "reordered": statistics.fmean(itertools.starmap(distance, itertools.combinations(stock, 2))),
        "patched": statistics.fmean(map(distance, patched, stock)),
    }


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.make_parser("benchmarks.convergence", __doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference and library source")
    parser.add_argument("--steps", type=command.count, default=500)
    parser.add_argument("--orders", type=int, choices=range(2, 9), default=3, metavar="2..8", help="default: 3")
    parser.add_argument("--padded", action="store_true", help="train on padded batches")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw the curves")
    command.add_run_options(parser, timeout=600)  # all the runs share the GPU
    return parser.parse_args(arguments)


def train_all(run: command.Run, workload: Workload, text: str) -> dict[str, list[dict[str, Any]]]:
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
            for provider in PROVIDERS.values()
            for order in range(1, 1 + run.options.orders)
        ]
        with run.scheduler.gpu_to_ourselves():  # they train at once, so none of them has a turn of its own
            outcomes = sorted(run.outcomes(jobs, "convergence"), key=lambda pair: jobs.index(pair[0]))
    for _, outcome in outcomes:
        if outcome.status != "ok":
            raise ValueError(f"a run did not finish: {outcome.status} {outcome.note}")
    finished = iter(outcome.value for _, outcome in outcomes)
    return {name: list(itertools.islice(finished, run.options.orders)) for name in PROVIDERS}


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
        first = finished["patched"][0]
        calls = ", ".join(f"{kernel} {count}" for kernel, count in first["calls"].items())
        run.say(f"{first['parameters'] / 1e6:.0f}M parameters; kernel calls in a patched run: {calls}")
        if options.padded and not all(0 < each["uncomputed"] < each["skipped"] for each in finished["patched"]):
            raise ValueError("a patched run did not skip its padding in both ways; that takes at least two steps")
        configuration = f"{workload.name} on {options.text.name}" if options.text else workload.name
        key = {"kernel": "convergence", "size": f"{options.steps}x{workload.size}", "configuration": configuration}
        panels, passed = {}, True
        for panel, prepare in (("training", smoothed), ("held-out", dict)):
            stock, patched = ([prepare(each[panel]) for each in finished[name]] for name in PROVIDERS)
            panels[panel] = {"stock": stock[0], "reordered": stock[1], "patched": patched[0]}
            gaps = mean_distances(stock, patched)
            passed &= gaps["patched"] <= gaps["reordered"]
            for name, gap in gaps.items():
                last = panels[panel][name][options.steps]
                run.record(Outcome("ok"), {"last_loss": last, "distance": gap}, provider=name, mode=panel, **key)
                command.say(f"{panel:8} {name:9} last loss {last:.4f}, mean distance from stock {gap:.4f}")
    if options.plot:
        chart.draw(panels, f"{configuration} in bf16, {run.machine['gpu']}", options.plot)
    command.say(
        f"{'PASS' if passed else 'FAIL'}: the kernels change the curves {'no ' * passed}more than data order does"
    )
    return int(not passed)


if __name__ == "__main__":
    command.run_main(main)
