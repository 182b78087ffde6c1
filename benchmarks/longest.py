"""The longest single sequence that llama-8b-lora trains on one GPU, with gradient checkpointing.

A step at that length takes a minute or more. So the limit is predicted from the peak memory at two shorter lengths, and
then a length just under it is run, and shorter ones if that one runs out of memory. By default these runs stop once
the memory has peaked: after the forward pass, the loss and the top two layers' backward. Every provider runs with
PyTorch's expandable segments.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmarks import command
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.training import providers
from benchmarks.training.workloads import WORKLOADS

ALLOCATOR = dict.fromkeys(("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:True")
CONFIRMATIONS = {"peak": "up to the memory's peak", "step": "a whole step", "none": "nothing"}
PEER_PROBES = (16384, 24576)
OUR_PROBES = (49152, 65536)  # long enough for `tiled_mlp`, which changes what a token costs


def probes_for(provider: str) -> tuple[int, int]:
    return OUR_PROBES if providers.selection_of(provider) else PEER_PROBES


def account(found: dict[str, Any], confirm: str) -> str:
    """What was run and what was extrapolated."""
    parts = [f"ran {length} tokens up to the memory's peak, {peak:.1f} GiB" for length, peak in found["probes"].items()]
    parts.append(f"extrapolated to a limit of {found['predicted']}" if found["predicted"] else "no GPU, so no limit")
    parts += [
        f"{length} ran out of memory" if peak is None else f"ran {length}, {CONFIRMATIONS[confirm]}, {peak:.1f} GiB"
        for length, peak in found["tried"].items()
    ]
    return "; ".join(parts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.longest", __doc__)
    providers.add_option(parser, ["eager", "liger", "ours"])
    lengths_help = f"default: {PEER_PROBES} for a peer, and {OUR_PROBES} for ours"
    parser.add_argument("--probes", nargs=2, type=command.count, metavar="TOKENS", help=lengths_help)
    parser.add_argument("--confirm", choices=CONFIRMATIONS, default="peak", help="how much to run near the limit")
    parser.add_argument("--memory", type=command.count, metavar="GIB", help="use only this much, as on a smaller GPU")
    command.add_run_options(parser, timeout=120)
    options = parser.parse_args(arguments)
    if options.probes and options.probes[0] == options.probes[1]:
        parser.error("--probes takes two different lengths")
    workload = replace(WORKLOADS["llama-8b-lora"], batch=1)
    workload, probes = (workload.tiny(), (4, 8)) if options.tiny else (workload, options.probes)
    jobs = [
        Job(
            "benchmarks.training.capacity:measure",
            (workload, provider, tuple(probes or probes_for(provider)), options.confirm, options.memory),
            providers.selection_of(provider),
            ALLOCATOR,
        )
        for provider in providers.runnable(options, workload)
    ]
    with command.Run(options, providers.modules_to_preload([workload]), {job.selection for job in jobs}) as run:
        run.scheduler.wave = 1  # a waiting job's CUDA context would shorten the limit
        size = f"batch 1 in {options.memory} GiB" if options.memory else "batch 1"
        key = {"kernel": "longest", "mode": "train", "size": size, "configuration": workload.name}
        for job, outcome in run.outcomes(jobs, "longest"):
            provider, found = job.arguments[1], outcome.value
            if outcome.status != "ok":
                run.record(outcome, {"tokens": None}, provider=provider, **key)
                run.say(f"{provider}: {outcome.status} {outcome.note}")
                continue
            note = account(found, options.confirm)
            if found["predicted"]:
                run.record(Outcome("ok"), {"predicted_tokens": found["predicted"]}, provider=provider, **key)
            if found["tried"]:
                fitted = max((length for length, peak in found["tried"].items() if peak is not None), default=None)
                run.record(Outcome("ok" if fitted else "oom", note=note), {"tokens": fitted}, provider=provider, **key)
            run.say(f"{provider}: {note}")
    lengths = {row.provider: row.value for row in run.rows if row.value}  # the confirmed length, where there is one
    for ours in (provider for provider in lengths if providers.selection_of(provider)):
        for peer in (provider for provider in lengths if provider in providers.PEERS):
            command.say(f"{ours} trains {lengths[ours] / lengths[peer]:.2f} x the length that {peer} does")
    return int(run.failed)


if __name__ == "__main__":
    command.run_main(main)
