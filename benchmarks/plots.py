"""Draws headline.png, steps.png, and kernels/NAME.png for each kernel, from a results file."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import command, results
from benchmarks.charts.bars import draw_kernels, draw_steps
from benchmarks.charts.headline import draw_headline
from benchmarks.operations.catalogue import BENCHMARKS

DEFAULT_FOLDER = Path(__file__).resolve().parents[1] / "docs" / "images"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.plots", __doc__)
    parser.add_argument("--csv", type=Path, default=results.DEFAULT_PATH, metavar="FILE")
    parser.add_argument("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: docs/images")
    parser.add_argument(
        "--gpu", default="", metavar="TEXT", help="part of its name (default: the one with most results of a kind)"
    )
    options = parser.parse_args(arguments)
    by_gpu = results.read_by_gpu(options.csv)
    matching = [rows for gpu, rows in by_gpu.items() if options.gpu.lower() in gpu.lower()]
    if not matching:
        raise ValueError(f"{options.csv} has no results for {options.gpu!r}, only for {', '.join(by_gpu)}")
    steps = max(matching, key=lambda rows: sum(row.kernel == "step" for row in rows))
    kernels = max(matching, key=lambda rows: sum(row.kernel in BENCHMARKS for row in rows))
    paths = [*draw_headline(steps, options.out), *draw_steps(steps, options.out), *draw_kernels(kernels, options.out)]
    if not paths:
        raise ValueError(f"{options.csv} has no step or kernel results to draw for {steps[0].gpu}")
    print(*paths, sep="\n")
    return 0


if __name__ == "__main__":
    command.run_main(main)
