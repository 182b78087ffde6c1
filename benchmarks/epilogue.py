"""Does a Triton matrix product with a fused epilogue beat cuBLAS and a separate kernel? Needs Hopper or later.

gated: the gate and up projections with SwiGLU, storing all three. softmax: the output head with each token's loss,
storing the logits. Forward only, in bf16. Each tiling's results are first checked against the separate form's.
"""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks import command, markdown
from benchmarks.epilogues.experiments import SHAPES, TILINGS, TINY_SHAPE
from benchmarks.harness.jobs import Job

VARIANTS = ("cublas", "separate", "fused")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.epilogue", __doc__)
    command.add_run_options(parser, timeout=20)
    options = parser.parse_args(arguments)
    experiments = [(name, SHAPES[name], tiling) for name in TILINGS for tiling in TILINGS[name]]
    if options.tiny:
        experiments = [
            (name, (TINY_SHAPE,), replace(tiling, rows=16, columns=32, depth=32)) for name, _, tiling in experiments
        ]
    lines = []
    with command.Run(options, ["benchmarks.epilogues.job"]) as run:
        jobs = [Job("benchmarks.epilogues.job:run", experiment) for experiment in dict.fromkeys(experiments)]
        for job, outcome in run.outcomes(jobs, "epilogue"):
            name, shapes, tiling = job.arguments
            run.say(f"{name}, {tiling}: {outcome.status} {outcome.note}")
            for shape in shapes:
                size = "x".join(map(str, shape))
                times = outcome.value[shape] if outcome.status == "ok" else {}
                key = {"kernel": f"{name}_epilogue", "mode": "forward", "size": size, "configuration": str(tiling)}
                for variant in VARIANTS:
                    run.record(outcome, {"time_ms": times.get(variant)}, provider=variant, **key)
                if times:
                    cells = [f"{times[variant]:.3f}" for variant in VARIANTS]
                    lines.append([f"{name} {size}", str(tiling), *cells, f"{times['separate'] / times['fused']:.3f}"])
    header = ["Tokens x hidden x width", "Tiling", "cuBLAS ms", "+ our kernel", "Fused", "Speed-up"]
    command.say("\n" + markdown.table(header, sorted(lines)))
    return int(run.failed)


if __name__ == "__main__":
    command.run_main(main)
