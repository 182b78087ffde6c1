"""The first step of a new process, with an empty Triton cache and then with the cache that it left."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import command
from benchmarks.harness.jobs import Job
from benchmarks.training import providers
from benchmarks.training.workloads import WORKLOADS


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.first_step", __doc__)
    choices = [name for name, workload in WORKLOADS.items() if not workload.under_trainer]
    parser.add_argument("--workload", choices=choices, default="llama-1b", metavar="NAME", help=", ".join(choices))
    providers.add_option(parser, ["eager", "liger", "ours"])
    command.add_run_options(parser)
    options = parser.parse_args(arguments)
    workload = WORKLOADS[options.workload].tiny() if options.tiny else WORKLOADS[options.workload]
    names = providers.runnable(options, workload)
    run = command.Run(options, providers.modules_to_preload([workload]), map(providers.selection_of, names))
    with tempfile.TemporaryDirectory() as caches, run:
        key = {"kernel": "first_step", "size": workload.size, "configuration": workload.name}
        for index, provider in enumerate(names):
            environment = {"TRITON_CACHE_DIR": str(Path(caches, str(index)))}
            selection = providers.selection_of(provider)
            job = Job("benchmarks.training.cell:time_first_step", (workload, provider), selection, environment)
            for cache in ("cold", "warm"):
                [(_, outcome)] = run.outcomes([job], "first step")
                run.record(outcome, {"time_s": outcome.value}, provider=provider, mode=cache, **key)
                result = f"{outcome.value:.2f} s" if outcome.status == "ok" else f"{outcome.status} {outcome.note}"
                run.say(f"{workload.name}, {provider}, {cache} cache: {result}")
    return int(run.failed)


if __name__ == "__main__":
    command.run_main(main)
