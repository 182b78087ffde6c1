"""A job from its first step on, with a new batch at every step: its time, its captures, its graphs and its memory."""

from collections.abc import Sequence

from benchmarks import command
from benchmarks.harness.jobs import Job
from benchmarks.training import providers
from benchmarks.training.workloads import WORKLOADS

LINE = "{total_s:.1f} s, of which captures {capture_s:.1f}; {graphs} graphs; peak {peak_gib:.2f} GiB"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.long_run", __doc__)
    add, choices = parser.add_argument, [name for name, workload in WORKLOADS.items() if not workload.under_trainer]
    add("--workloads", nargs="+", choices=choices, default=["padded"], metavar="NAME", help=", ".join(choices))
    add("--steps", nargs="+", type=command.count, default=[50, 200], help="where to take totals (default: 50 200)")
    providers.add_option(parser, ["eager", "ours"])
    command.add_run_options(parser, timeout=400)
    options = parser.parse_args(arguments)
    workloads = [WORKLOADS[name].tiny() if options.tiny else WORKLOADS[name] for name in options.workloads]
    marks = sorted(set(options.steps))
    jobs = [
        Job("benchmarks.training.long_job:measure", (workload, provider, marks), providers.selection_of(provider))
        for workload in workloads
        for provider in providers.runnable(options, workload)
    ]
    with command.Run(options, providers.modules_to_preload(workloads), {job.selection for job in jobs}) as run:
        for job, outcome in run.outcomes(jobs, "long run"):
            workload, provider, _ = job.arguments
            key = {"kernel": "long_run", "provider": provider, "size": workload.size, "configuration": workload.name}
            if outcome.status != "ok":
                run.record(outcome, {"total_s": None}, mode=f"{marks[0]} steps", **key)
                run.say(f"{workload.name}, {provider}: {outcome.status} {outcome.note}")
                continue
            for count, totals in outcome.value.items():
                run.record(outcome, totals, mode=f"{count} steps", **key)
                run.say(f"{workload.name}, {provider}, {count} steps: {LINE.format(**totals)}")
    return int(run.failed)


if __name__ == "__main__":
    command.run_main(main)
