"""GPU time and peak memory of each kernel in bf16: forward, backward and both, over a range of sizes.

Times are medians of nine runs from a cold cache, and leave out launch gaps; rows named _host give CPU time.
The floor is the bytes that must move, at the speed of a large copy, or the kernel's matmuls alone. aten is
PyTorch's own fused operation, and flash and flex are its attention kernels for documents and windows. fla is
flash-linear-attention, if it is installed. Every provider's results are first checked against eager's.
"""

import argparse
from collections.abc import Sequence

from benchmarks import command
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.kernel_table import kernel_table
from benchmarks.operations.catalogue import BENCHMARKS, PROVIDERS
from benchmarks.training.providers import peer_note, runnable

SLOW_TO_PREPARE = ("compile", "flex", "fla")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.make_parser("benchmarks.kernels", __doc__)
    add = parser.add_argument
    add("--kernels", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    add("--providers", nargs="+", choices=PROVIDERS, default=PROVIDERS, metavar="NAME", help=", ".join(PROVIDERS))
    command.add_run_options(parser)
    return parser.parse_args(arguments)


def make_jobs(options: argparse.Namespace) -> list[tuple[str, Job]]:
    wanted = runnable(options)
    jobs = []
    for name in dict.fromkeys(options.kernels):
        benchmark = BENCHMARKS[name]
        sizes = (benchmark.tiny,) if options.tiny else benchmark.sizes
        available = [*benchmark.providers, *(() if options.tiny else benchmark.gpu_peers)]
        for compiled in (False, True):
            if providers := [each for each in available if each in wanted and (each in SLOW_TO_PREPARE) == compiled]:
                arguments = (benchmark, sizes, providers)
                jobs.append((name, Job("benchmarks.operations.job:run", arguments, background=compiled)))
    if not jobs:
        raise ValueError("none of these providers has any of these kernels")
    return jobs


def record(run: command.Run, name: str, job: Job, outcome: Outcome) -> None:
    benchmark, sizes, providers = job.arguments
    for size in sizes:
        cells = []
        for provider in providers:
            cell = outcome.value[size, provider] if outcome.status == "ok" else outcome
            if cell.status == "ok":
                cell = Outcome("ok", cell.value, peer_note(provider, has_experts=name == "moe"))
            key = {"kernel": name, "provider": provider, "size": "x".join(map(str, size))}
            measurements = benchmark.measurements_of(provider)
            for mode, metric in measurements:
                value = cell.value[mode, metric] if cell.status == "ok" else None
                run.record(cell, {metric: value}, mode=mode, configuration=benchmark.configuration, **key)
            if cell.status != "ok":
                cells.append(f"{provider} {cell.status} {cell.note}")
            elif provider in benchmark.forward_peers:
                cells.append(f"{provider} {cell.value[measurements[0]]:.3f} forward")
            else:
                cells.append(f"{provider} {cell.value['both', measurements[0][1]]:.3f}")
        run.say(f"{name} {key['size']}: {', '.join(cells)}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    jobs = make_jobs(options)
    with command.Run(options, ["benchmarks.operations.job", "torch._dynamo", "triton"]) as run:
        run.scheduler.wave = len(BENCHMARKS)
        for job, outcome in run.outcomes([job for _, job in jobs], "kernels"):
            record(run, next(name for name, each in jobs if each is job), job, outcome)
    command.say("\n" + kernel_table(run.rows))
    return int(run.failed)


if __name__ == "__main__":
    command.run_main(main)
