"""Ranks whose batches share different prefixes, or none, neither hang nor differ from stock."""

import pytest
import torch

from tests.batch.harness import WITH_LOSSES
from tests.batch.sharing.parallel_jobs import COPIES, JOBS
from tests.integrations.test_distributed import ON_LOOPBACK, TORCHRUN, VARIABLES
from tests.support.processes import REPOSITORY, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="they run in the interpreter")]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = (*TORCHRUN, *ON_LOOPBACK, "-m", "tests.batch.sharing.parallel_jobs", folder)
    return folder, run(*command, cwd=REPOSITORY, **VARIABLES | {"LIGER_KERNELS": f"{WITH_LOSSES},shared_prefix"})


@pytest.mark.parametrize("name", JOBS)
def test_different_prefixes_on_each_rank(launch, name):
    folder, process = launch
    for rank, copies in enumerate(COPIES):
        path = folder / f"{name}.{rank}.pt"
        assert path.exists(), process.stderr[-4000:]
        outcome = torch.load(path, weights_only=False)
        assert not isinstance(outcome, str), outcome
        outcome.assert_same()
        assert sum(row["shared_tokens"] for row in outcome.rows("shared_prefix")) == copies
        assert outcome.reasons("shared_prefix") == "its rows share too little to gain from it"
