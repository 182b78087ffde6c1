"""Adds the results of other files, as from another machine, to a results file."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import command, results


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command.make_parser("benchmarks.merge", __doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--csv", type=Path, default=results.DEFAULT_PATH, metavar="FILE", help="the file to add to")
    parser.add_argument("--replace", action="store_true", help="replace results that the file already has")
    options = parser.parse_args(arguments)
    rows = [row for path in options.files for row in results.read(path)]
    left_out = results.save(options.csv, rows, options.replace)
    print(f"Wrote {len(rows) - left_out} results to {options.csv}.")
    if left_out:
        print(f"It keeps its older values for {left_out} more; --replace replaces them.")
    return 0


if __name__ == "__main__":
    command.run_main(main)
