"""Two ranks over NCCL on one GPU. It refuses that unless they claim other hosts, and they then talk over loopback."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integrations.nccl_jobs import JOBS
from tests.integrations.runs import BODY
from tests.integrations.test_distributed import VARIABLES
from tests.support.compare import kernel_calls
from tests.support.processes import REPOSITORY, run

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "MASTER_ADDR": "127.0.0.1"}


def launch(folder, name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = VARIABLES | ON_LOOPBACK | {"MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2, "LOCAL_RANK": 0}

    def run_rank(rank):
        command = sys.executable, "-m", "tests.integrations.nccl_jobs", folder, name
        return run(*command, cwd=REPOSITORY, **shared, RANK=rank, NCCL_HOSTID=f"rank{rank}")

    with ThreadPoolExecutor() as threads:
        return list(threads.map(run_rank, range(2)))


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_with_their_own_padding_train_as_in_stock(tmp_path, name):
    for rank, process in enumerate(launch(tmp_path, name)):
        assert process.returncode == 0, process.stderr[-4000:]
        outcome = torch.load(tmp_path / f"{name}.{rank}.pt", weights_only=False)
        assert not isinstance(outcome, str), outcome
        outcome.assert_same()
        outcome.assert_ran(*BODY)
        outcome.assert_fused()
        outcome.assert_skipped_padding()
        assert bool(kernel_calls(outcome.report)["replay"]) == name.startswith("ddp"), outcome.reasons("replay")
