"""Working memory of the packed job against its number of tokens.

Memory is in proportion if the last tokens added cost no more each than the first did. A dense mask makes them cost
more. Each provider runs one step at each size, and stops at the first that runs out of memory.
"""

import itertools
from collections.abc import Sequence

from benchmarks import command
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.training import providers
from benchmarks.training.workloads import WORKLOADS

TOKENS = (8192, 16384, 32768, 65536)
# One boolean mask for the whole step would add 7% at these sizes.
MOST_GROWTH = 1.05


def growth(memory: dict[int, float]) -> float | None:
    """What a token costs between the two largest sizes, over what it costs between the two smallest."""
    slopes = [
        (high - low) / (more - fewer) for (fewer, low), (more, high) in itertools.pairwise(sorted(memory.items()))
    ]
    return slopes[-1] / slopes[0] if len(slopes) > 1 and slopes[0] > 0 else None


def account(memory: dict[int, float | None]) -> tuple[str, bool]:
    """The measurements in words, and whether they show memory out of proportion."""
    parts = [f"{tokens}: {'out of memory' if gib is None else f'{gib:.2f} GiB'}" for tokens, gib in memory.items()]
    found = growth({tokens: gib for tokens, gib in memory.items() if gib is not None})
    if found is not None:
        parts.append(f"the last tokens cost {found:.3f} x the first")
    return "; ".join(parts), found is not None and found > MOST_GROWTH


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.packing", __doc__)
    providers.add_option(parser, ["eager", "liger", "ours"])
    parser.add_argument("--tokens", nargs="+", type=command.count, default=TOKENS, help="default: %(default)s")
    command.add_run_options(parser)
    options = parser.parse_args(arguments)
    workload = WORKLOADS["packed"].tiny() if options.tiny else WORKLOADS["packed"]
    sizes = [8, 16] if options.tiny else sorted(set(options.tokens))
    jobs = [
        Job(
            "benchmarks.training.capacity:working_memory", (workload, provider, sizes), providers.selection_of(provider)
        )
        for provider in providers.runnable(options, workload)
    ]
    out_of_proportion = False
    with command.Run(options, providers.modules_to_preload([workload]), {job.selection for job in jobs}) as run:
        for job, outcome in run.outcomes(jobs, "packing"):
            provider = job.arguments[1]
            key = {"kernel": "packing", "provider": provider, "size": "batch 1", "configuration": workload.name}
            if outcome.status != "ok":
                run.record(outcome, {"working_gib": None}, mode=f"{sizes[0]} tokens", **key)
                run.say(f"{provider}: {outcome.status} {outcome.note}")
                continue
            for tokens, gib in outcome.value.items():
                run.record(
                    Outcome("oom" if gib is None else "ok"), {"working_gib": gib}, mode=f"{tokens} tokens", **key
                )
            text, too_much = account(outcome.value)
            run.say(f"{provider}: {text}{', which is out of proportion' * too_much}")
            out_of_proportion |= too_much and provider == "ours"
    return int(run.failed or out_of_proportion)


if __name__ == "__main__":
    command.run_main(main)
