"""Time a token of `generate` as GRPO calls it: sampling, after 384 left-padded tokens, on seeded random weights.

Each cell is its own process. time_ms runs from the first token's logits to the end of the call, so it leaves out the
prefill. Ours and compile are timed on 256 tokens, after a call of the same length. The others are timed on 24, after a
longer prompt that gives the same mean context, and so is ours where the kernel `decode` does not run. eager meets only
new lengths, so cuDNN plans for each; no-cudnn is eager without cuDNN's attention; compile is transformers' static cache
under torch.compile, which takes minutes and is stopped after five times --timeout.

first_call_s includes compiling, done beside other cells unless --wave is 1. start_up_s is that, less what its tokens
take at the timed pace. The floor is the weights and the cache that a token reads, at the speed of a large copy.
logit_error is the relative distance of the last logits from those of one stock pass over the same tokens.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import command
from benchmarks.decoding_table import KERNEL, decoding_table
from benchmarks.generation.measurement import NOT_DECODED
from benchmarks.generation.workloads import DECODING, FULL, PEERS, TINY
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.training import providers
from benchmarks.training.workloads import Workload

# Every cell has these. One that is profiled also has idle_ms and idle_share.
METRICS = ("time_ms", "prefill_ms", "first_call_s", "start_up_s", "peak_gib", "tokens", "logit_error")
LINE = (
    "{time_ms:6.2f} ms a token, prefill {prefill_ms:.0f} ms, first call {first_call_s:.1f} s, "
    "peak {peak_gib:.1f} GiB, logit error {logit_error:.4f}"
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.make_parser("benchmarks.decoding", __doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=DECODING, default=DECODING, metavar="NAME", help=", ".join(DECODING))
    providers.add_option(parser, [*PEERS, "ours"])
    add("--profile", type=Path, metavar="DIR", help="write our GPU kernels for one token to DIR/decoding.txt")
    add("--wave", type=command.count, default=9, metavar="CELLS", help="how many prepare at once (default: 9)")
    command.add_run_options(parser)
    return parser.parse_args(arguments)


def make_jobs(options: argparse.Namespace) -> list[Job]:
    jobs = []
    for name in dict.fromkeys(options.workloads):
        workload, schedule = (DECODING[name].tiny(), TINY) if options.tiny else (DECODING[name], FULL)
        for provider in providers.runnable(options, workload):
            selection = providers.selection_of(provider)
            arguments = (workload, provider, schedule, bool(options.profile and selection))
            background = provider == "compile" and options.wave > 1
            jobs.append(Job("benchmarks.generation.cell:measure", arguments, selection, background=background))
    if not jobs:
        raise ValueError("none of these providers runs on these workloads")
    return jobs


def record(run: command.Run, workload: Workload, provider: str, outcome: Outcome) -> None:
    key = {"kernel": KERNEL, "mode": "generate", "size": workload.size, "configuration": workload.name}
    label = f"{workload.name:14} {provider:8}"
    if outcome.status != "ok":
        run.record(outcome, dict.fromkeys(METRICS), provider=provider, **key)
        run.say(f"{label} {outcome.status} {outcome.note}")
        return
    found, note = outcome.value, "; ".join(outcome.value.notes)
    first_call = run.scheduler.unpaused_seconds(*found.first_call)
    metrics = found.metrics | {"first_call_s": first_call, "start_up_s": max(0, first_call - found.steady_first_call_s)}
    run.record(Outcome("ok", note=note), metrics, provider=provider, **key)
    if not any(row.provider == "floor" and row.configuration == workload.name for row in run.rows):
        run.record(Outcome("ok"), {"time_ms": found.floor_ms}, provider="floor", **key)
    run.say(f"{label} {LINE.format(**metrics)} {note}".rstrip())
    if NOT_DECODED in found.notes:
        for reason in found.reasons:
            command.say(f"         stock path: {reason}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    jobs = make_jobs(options)
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    modules = [*providers.modules_to_preload(job.arguments[0] for job in jobs), "benchmarks.generation.cell"]
    with command.Run(options, modules, {job.selection for job in jobs}) as run:
        run.scheduler.wave = options.wave
        for job, outcome in run.outcomes(jobs, "decoding"):
            workload, provider, _, is_profiled = job.arguments
            record(run, workload, provider, outcome)
            if is_profiled and outcome.status == "ok":
                with (options.profile / "decoding.txt").open("a", encoding="utf-8") as file:
                    file.write(f"== {workload.name}, {provider}\n{outcome.value.text()}\n\n")
    command.say("\n" + decoding_table(run.rows))
    return int(run.failed)


if __name__ == "__main__":
    command.run_main(main)
