"""What each process of a torchrun launch runs: `python -m tests.integrations.ranks FOLDER JOB...`.

Only `LIGER_KERNELS` turns the kernels on. Each job runs twice, first inside `disabled()`, and leaves its comparison, or
its traceback, in the folder.
"""

import datetime
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from liger_autopatch import reporting
from tests.integrations.parallel_jobs import JOBS
from tests.integrations.runs import compare_active


def main(folder, names, backend="gloo"):
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=3))
    os.chdir(folder)
    for name in names:
        reporting.reset()
        try:
            outcome = compare_active(JOBS[name])
        except Exception:
            outcome = traceback.format_exc()
        unfinished = folder / f"{name}.{dist.get_rank()}.part"  # A test may be waiting for the whole file.
        torch.save(outcome, unfinished)
        unfinished.rename(unfinished.with_suffix(".pt"))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
