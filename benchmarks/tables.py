"""Prints the step, decoding and kernel tables of a results file as Markdown."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import command, markdown, results
from benchmarks.decoding_table import decoding_table
from benchmarks.kernel_table import MODE_NAMES, kernel_table
from benchmarks.step_table import step_table

LIBRARIES = ("torch", "triton", "transformers", "liger_kernel")


def machine_line(rows: Sequence[results.Row]) -> str:
    parts = [rows[0].gpu]
    for library in LIBRARIES:
        if versions := sorted({getattr(row, library) for row in rows} - {""}):
            parts.append(f"{library.replace('_', '-')} {' and '.join(versions)}")
    return ", ".join(parts)


def value_text(row: results.Row) -> str:
    return markdown.FAILURES.get(row.status) or f"{row.value:g}"


def single_values_table(rows: Sequence[results.Row]) -> str:
    """The longest sequences, packing, first steps, long runs and convergence."""
    cells = [
        [row.kernel, row.configuration, row.provider, row.mode, row.metric, value_text(row), row.note]
        for row in rows
        if row.kernel in ("longest", "packing", "first_step", "long_run", "convergence")
    ]
    return (
        markdown.table(["Benchmark", "Workload", "Provider", "Mode", "Metric", "Value", "Note"], cells) if cells else ""
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.tables", __doc__)
    parser.add_argument("--csv", type=Path, default=results.DEFAULT_PATH, metavar="FILE")
    parser.add_argument("--mode", choices=MODE_NAMES, default="both", help="of the kernel table")
    options = parser.parse_args(arguments)
    for rows in results.read_by_gpu(options.csv).values():
        tables = [step_table(rows), decoding_table(rows), single_values_table(rows), kernel_table(rows, options.mode)]
        print(f"### {markdown.escape(machine_line(rows))}", *filter(None, tables), sep="\n\n", end="\n\n")
    return 0


if __name__ == "__main__":
    command.run_main(main)
