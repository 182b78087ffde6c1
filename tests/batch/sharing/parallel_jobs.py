"""Jobs for two processes with different prefixes: `python -m tests.batch.sharing.parallel_jobs FOLDER`."""

import sys
from functools import partial
from pathlib import Path

import torch.distributed as dist

from liger_autopatch.ops.attention import operation as attention
from tests.batch import parallel_jobs as padded_jobs
from tests.batch.sharing.harness import GROUPS, PAIRS, UNPADDED, batch_of
from tests.integrations import ranks
from tests.integrations.loops import own_loss

DISTINCT = ("abcde", "fgh..")
ROWS = ((PAIRS, DISTINCT, UNPADDED), (DISTINCT, UNPADDED, GROUPS))
COPIES = (7 + 6, 6 + 11)  # for each rank
JOBS = {
    f"{name}-{loss_of.__name__}": partial(job, lambda model, x, f=loss_of: f(model, x | {"use_cache": False}))
    for name, job in padded_jobs.WRAPPERS.items()
    for loss_of in (own_loss, padded_jobs.under_trainer)
}

if __name__ == "__main__":
    attention.run = attention.reference  # Triton's interpreter would take most of the time.
    padded_jobs.batches = lambda: [batch_of(rows, seed) for seed, rows in enumerate(ROWS[dist.get_rank()])]
    ranks.JOBS.update(JOBS)
    ranks.main(Path(sys.argv[1]), list(JOBS))
