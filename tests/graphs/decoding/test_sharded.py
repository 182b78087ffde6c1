"""FSDP gathers and frees a layer's weights at every token, together with the other ranks."""

import pytest
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.graphs.decoding.harness import assert_like_stock, model_of
from tests.graphs.test_sharded import fsdp1
from tests.support.decoding import generate, prompts

pytestmark = [pytest.mark.usefixtures("one_rank"), pytest.mark.filterwarnings("ignore:.*NO_SHARD")]


def test_fsdp1s_wrappers_run_once_for_each_token():
    def script(model):
        model = fsdp1(model)
        model(**prompts())
        # A hook would count as the script's code, so the calls are counted in FSDP's own list.
        order = model._exec_order_data.handles_post_forward_order
        before = len(order)
        with FullyShardedDataParallel.summon_full_params(model, recurse=False):
            tokens = generate(model, prompts(), count=8)
        return tokens, len(order) - before

    assert_like_stock(script, model_of())
