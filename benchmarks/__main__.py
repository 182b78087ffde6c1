"""Runs the step benchmark, then the kernel benchmarks.

The commands, each run as `python -m benchmarks.NAME` and each with its own --help:

  steps        time and memory of whole steps, against eager, torch.compile and liger-kernel
  kernels      time and memory of each kernel
  decoding     time of a token in `generate`, against eager and the static cache under torch.compile
  longest      the longest sequence that trains on one GPU
  packing      working memory against the number of packed tokens
  long_run     a job's start, captures included, and whether its graphs and memory level off
  first_step   the first step, with a cold and a warm Triton cache
  convergence  loss curves on real text, stock and patched
  tables       Markdown tables from the results file
  plots        charts from the results file
  merge        add another results file to it
"""

import sys
import time
from collections.abc import Sequence

from benchmarks import command, kernels, steps


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = command.make_parser("benchmarks", __doc__)
    command.add_run_options(parser)
    end = time.monotonic() + parser.parse_args(arguments).deadline
    status = steps.main(arguments)
    if (left := end - time.monotonic()) <= 0:
        command.say("kernels: not run, because the deadline has passed")
        return status
    return kernels.main([*arguments, "--deadline", str(left)]) or status


if __name__ == "__main__":
    command.run_main(main)
