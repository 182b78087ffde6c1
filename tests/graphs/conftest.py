import pytest
import torch.distributed as dist

from tests.support.compare import DEVICE
from tests.support.graphs import forced_replay


@pytest.fixture(autouse=True)
def device():
    with forced_replay() as device:
        yield device


@pytest.fixture
def one_rank():
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
