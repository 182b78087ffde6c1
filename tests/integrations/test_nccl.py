"""Two ranks that replay their layers: over NCCL on one GPU, or without a GPU over gloo, with emulated graphs.

NCCL refuses two ranks on one GPU unless they claim other hosts, and they then talk over loopback.
"""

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

pytestmark = pytest.mark.slow
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "MASTER_ADDR": "127.0.0.1"}


def launch(folder, names):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = VARIABLES | ON_LOOPBACK | {"MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2, "LOCAL_RANK": 0}

    def run_rank(rank):
        command = sys.executable, "-m", "tests.integrations.nccl_jobs", folder, *names
        return run(*command, cwd=REPOSITORY, **shared, RANK=rank, NCCL_HOSTID=f"rank{rank}")

    with ThreadPoolExecutor() as threads:
        return list(threads.map(run_rank, range(2)))


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    """The folder and the processes of one launch, which runs all the selected jobs."""
    folder = tmp_path_factory.mktemp("ranks")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    return folder, launch(folder, names)


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_with_their_own_padding_train_as_in_stock(launched, name):
    folder, processes = launched
    for rank, process in enumerate(processes):
        path = folder / f"{name}.{rank}.pt"
        assert path.exists(), process.stderr[-4000:]
        outcome = torch.load(path, weights_only=False)
        assert not isinstance(outcome, str), outcome
        outcome.assert_same()
        assert "collectives" not in outcome.ours or outcome.ours["collectives"].all()
        outcome.assert_ran(*BODY, *["lora"] * ("lora" in name))
        outcome.assert_fused()
        outcome.assert_skipped_padding()
        stays_eager = name.endswith("-one-rank") and rank == 1
        assert bool(kernel_calls(outcome.report)["replay"]) != stays_eager, outcome.reasons("replay")
    assert [process.returncode for process in processes] == [0, 0], processes[0].stderr[-4000:]
