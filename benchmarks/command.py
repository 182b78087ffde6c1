"""What the commands share: options, error reporting, and a run that saves each result as it comes."""

import argparse
import io
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from benchmarks import results
from benchmarks.harness.jobs import Job, Outcome
from benchmarks.harness.pool import Pool
from benchmarks.harness.schedule import Scheduler


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text}")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text}")
    return int(text)


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_run_options(parser: argparse.ArgumentParser, timeout: float = 60) -> None:
    add = parser.add_argument
    add("--csv", type=Path, metavar="FILE", help="results file (default: benchmarks/results.csv; none with --tiny)")
    add("--replace", action="store_true", help="replace results that the file already has")
    add("--timeout", type=seconds, default=timeout, metavar="SECONDS", help="a cell's limit (default: %(default)s)")
    add("--deadline", type=seconds, default=math.inf, metavar="SECONDS", help="skip what has not finished by then")
    add(
        "--lock", type=Path, metavar="FILE", help="flock this while a cell has the GPU, to share it with other programs"
    )
    add("--tiny", action="store_true", help="exercise the benchmark on the CPU; the figures mean nothing")


def run_main(main: Callable[[], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


class Run:
    """The processes, clock and results of one command."""

    def __init__(self, options: argparse.Namespace, modules: Sequence[str], selections: Iterable[str | None] = ()):
        self.options = options
        self.started = time.monotonic()
        self.rows: list[results.Row] = []
        self.saved = self.left_out = 0
        self.path: Path | None = options.csv or (None if options.tiny else results.DEFAULT_PATH)
        if self.path:
            results.save(self.path, [])  # a malformed or unwritable file is refused before any work
        self.pool = Pool(modules, selections, options.tiny)
        self.scheduler = Scheduler(self.pool, options.timeout, self.started + options.deadline, lock=options.lock)

    def __enter__(self) -> "Run":
        worker = self.pool.start(Job("benchmarks.harness.device:describe", (self.options.tiny,)))
        worker.wait(600)
        if worker.outcome is None or worker.outcome.status != "ok":
            self.pool.__exit__()
            raise ValueError((worker.outcome and worker.outcome.note) or "the libraries could not be imported")
        self.machine: dict[str, Any] = worker.outcome.value
        self.say(", ".join(f"{name} {value}" for name, value in self.machine.items() if value))
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.__exit__()
        self.save()
        if self.left_out:
            say(f"{self.path} keeps its older values for {self.left_out} results; --replace replaces them.")

    def outcomes(self, jobs: Sequence[Job], title: str) -> Iterator[tuple[Job, Outcome]]:
        for finished in tqdm(self.scheduler.run(jobs), desc=title, total=len(jobs), disable=None, leave=False):
            yield finished
            self.save()

    def save(self) -> None:
        unsaved, self.saved = self.rows[self.saved :], len(self.rows)
        if self.path and unsaved:
            self.left_out += results.save(self.path, unsaved, self.options.replace)

    def record(self, outcome: Outcome, metrics: Mapping[str, float | None], **key: str) -> None:
        if outcome.status == "skipped":
            return
        self.rows += [
            results.Row(metric=metric, value=value, status=outcome.status, note=outcome.note, **key, **self.machine)
            for metric, value in metrics.items()
        ]

    def say(self, text: str) -> None:
        say(f"[{time.monotonic() - self.started:4.0f} s] {text}")

    @property
    def failed(self) -> bool:
        return any(row.status == "error" for row in self.rows)
