"""Time and memory of whole steps: forward, backward and fused AdamW on seeded random weights and tokens.

Each cell is its own process: three warm-up steps, then the median of ten. Where lengths vary it is the mean of five
batches on their second pass. Under a trainer every step has a new batch, and time_ms is the mean of steps 23 to 32, so
that captures count; median_ms is their median. Ours is the same script with LIGER_KERNELS set. The floor is the GPU
time of eager's matmuls, attention and optimizer. Idle time is an unprofiled step's time, less the GPU's busy time when
its batch is repeated under the profiler. Working memory is the peak, less what stays allocated between steps.
first_step_s includes compiling, done beside other cells; benchmarks.first_step measures it undisturbed.

The provider "expert" is the job as someone would tune it by hand: with liger-kernel, flash attention and, wherever
the trainer has them, padding-free batches. The batches have the same documents, so the losses compare.

trl-grpo takes seconds a step, so eager is timed on steps 5 and 6. Each provider samples its own tokens, so nothing
checks that they agree; benchmarks.decoding checks the logits.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import command
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.step_results import loss_disagreements
from benchmarks.step_table import step_table
from benchmarks.training import providers
from benchmarks.training.workloads import WORKLOADS, TrainerSteps, Workload

# Every cell has these. One that trains also has gradient_norm, and one that is profiled idle_ms and idle_share.
# Under a trainer it also has median_ms. GRPO has completion_tokens in place of the losses and the gradient.
METRICS = (
    *("time_ms", "host_ms", "first_step_s"),
    *("peak_gib", "run_peak_gib", "resident_gib", "working_gib", "graph_gib"),
    *("first_loss", "mean_loss", "last_loss"),
)
TIMED_STEPS = 10
TIMED_STEPS_WHEN_SMALL = 50
TRAINER_WARM_UP_STEPS = 22
PROFILED_STEPS_OF_PEER = 2  # A peer launches so many kernels that a trace of every timed batch is slow to read.


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.make_parser("benchmarks.steps", __doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    providers.add_option(parser, [*providers.PEERS, "ours"])
    add("--profile", type=Path, metavar="DIR", help="write each cell's GPU kernels to DIR/profiles.txt")
    add("--quick", action="store_true", help="profile no peer, which leaves out the floor and the peers' idle time")
    add("--wave", type=command.count, default=9, metavar="CELLS", help="how many prepare at once (default: 9)")
    command.add_run_options(parser)
    return parser.parse_args(arguments)


def trainer_steps(workload: Workload, is_ours: bool, options: argparse.Namespace) -> TrainerSteps:
    if not options.tiny and (chosen := workload.our_steps if is_ours else workload.peer_steps):
        return chosen
    warm_up, timed = (2, 2) if options.tiny else (TRAINER_WARM_UP_STEPS, TIMED_STEPS)
    return TrainerSteps(warm_up, timed, timed if is_ours else 0 if options.quick else PROFILED_STEPS_OF_PEER)


def make_job(workload: Workload, provider: str, options: argparse.Namespace) -> Job:
    selection = providers.selection_of(provider)
    workload = workload.as_an_expert_runs_it() if provider == "expert" else workload
    profile = selection is not None or not options.quick
    if workload.under_trainer:
        arguments = (workload, provider, trainer_steps(workload, selection is not None, options))
        return Job("benchmarks.training.trainer_cell:measure", arguments, selection)
    steps = 1 if options.tiny else TIMED_STEPS_WHEN_SMALL if workload.small else TIMED_STEPS
    arguments = (workload, provider, steps, profile)
    return Job("benchmarks.training.cell:measure", arguments, selection, background=provider == "compile")


def make_jobs(options: argparse.Namespace) -> list[Job]:
    jobs = []
    for name in dict.fromkeys(options.workloads):
        workload = WORKLOADS[name].tiny() if options.tiny else WORKLOADS[name]
        jobs += [make_job(workload, provider, options) for provider in providers.runnable(options, workload)]
    if not jobs:
        raise ValueError("none of these providers runs on these workloads")
    return jobs


def record(run: command.Run, workload: Workload, provider: str, outcome: Outcome) -> None:
    key = {"kernel": "step", "mode": workload.task, "size": workload.size, "configuration": workload.name}
    if outcome.status != "ok":
        run.record(outcome, dict.fromkeys(METRICS), provider=provider, **key)
        run.say(f"{workload.name:16} {provider:8} {outcome.status} {outcome.note}")
        return
    metrics = outcome.value.metrics
    notes = list(filter(None, [*outcome.value.notes, providers.peer_note(provider, workload.shape.experts > 0)]))
    run.record(Outcome("ok", note="; ".join(notes)), metrics, provider=provider, **key)
    if provider == "eager" and outcome.value.profile and workload.documents is None:
        run.record(Outcome("ok"), {"time_ms": outcome.value.profile.floor_ms}, provider="floor", **key)
    line = "{time_ms:6.1f} ms (" + "median {median_ms:.1f}, " * workload.under_trainer
    line += "CPU {host_ms:.1f}), peak {peak_gib:.1f} GiB, first step {first_step_s:.1f} s, "
    line += "loss {first_loss:.4f} to {last_loss:.4f}" if "last_loss" in metrics else "{completion_tokens:.1f} tokens"
    run.say(f"{workload.name:16} {provider:8} {line.format(**metrics)} {'; '.join(notes)}".rstrip())
    if outcome.value.reasons and not workload.small:
        command.say(f"         stock path: {'; '.join(outcome.value.reasons)[:400]}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    jobs = make_jobs(options)
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    modules = providers.modules_to_preload(job.arguments[0] for job in jobs)
    with command.Run(options, modules, {job.selection for job in jobs}) as run:
        run.scheduler.wave = options.wave
        for job, outcome in run.outcomes(jobs, "steps"):
            workload, provider = job.arguments[:2]
            record(run, workload, provider, outcome)
            if options.profile and outcome.status == "ok":
                with (options.profile / "profiles.txt").open("a", encoding="utf-8") as file:
                    file.write(f"== {workload.name}, {provider}\n{outcome.value.text()}\n\n")
    command.say("\n" + step_table(run.rows))
    return int(run.failed or bool(loss_disagreements(run.rows)))


if __name__ == "__main__":
    command.run_main(main)
