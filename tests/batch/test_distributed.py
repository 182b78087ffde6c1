"""Ranks whose padding differs decide differently, and neither hang nor differ from stock."""

import pytest
import torch

from tests.batch.harness import BACKWARD, KEPT, NEVER, WITH_LOSSES
from tests.batch.parallel_jobs import JOBS
from tests.integrations.test_distributed import ON_LOOPBACK, TORCHRUN, VARIABLES
from tests.support.processes import REPOSITORY, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="they run in the interpreter")]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = (*TORCHRUN, *ON_LOOPBACK, "-m", "tests.batch.parallel_jobs", folder)
    return folder, run(*command, cwd=REPOSITORY, **VARIABLES | {"LIGER_KERNELS": WITH_LOSSES})


@pytest.mark.parametrize("name", JOBS)
def test_different_padding_on_each_rank(launch, name):
    (folder, process), (_, modes) = launch, JOBS[name]
    for rank in range(2):
        path = folder / f"{name}.{rank}.pt"
        assert path.exists(), process.stderr[-4000:]
        outcome = torch.load(path, weights_only=False)
        assert not isinstance(outcome, str), outcome
        outcome.assert_same()
        uncomputed, skipped = (
            sum(row[f"{x}_tokens"] for row in outcome.rows("unpad")) for x in ("uncomputed", "skipped")
        )
        assert (KEPT if not skipped else NEVER if uncomputed == skipped else BACKWARD) == modes[rank]
