"""Jobs for two processes whose batches are padded differently: `python -m tests.unpad.parallel_jobs FOLDER`."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.integration import ranks
from tests.integration.loops import llama, train, weights_of
from tests.unpad.harness import LEFT, RIGHT, padded

FULL = ("11111111",) * 3
# The ranks watch, prove and skip at different steps: the first skips at steps 2, 3 and 5, and the second at 4 and 5.
ROWS = ((RIGHT, RIGHT, RIGHT, ("111", "100"), FULL, RIGHT), (FULL, LEFT, FULL, RIGHT, LEFT, ("11110", "11000")))


def batches(rank=None):
    rank = dist.get_rank() if rank is None else rank
    return [padded(rows, 10 * rank + step) for step, rows in enumerate(ROWS[rank])]


def ddp(**options):
    return train(DistributedDataParallel(llama(use_cache=True), **options), batches=batches())


def ddp_with_one_reader():
    def loss_of(model, inputs):
        outputs = model(**inputs)
        if dist.get_rank() == 1:
            outputs.logits.tolist()
        return outputs.loss, outputs

    return train(DistributedDataParallel(llama()), loss_of, batches())


def _gathered_weights(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return weights_of(model)


def fsdp1(**options):
    model = llama()
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
    return train(model, batches=batches(), weights=_gathered_weights)


def fsdp2():
    model, mesh = llama(), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for unit in (*model.model.layers, model.model.embed_tokens, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return train(model, batches=batches())


class _Averaged(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        scale = torch.ones(1)
        dist.all_reduce(scale)
        return self.inner(x) / scale


def communicating():
    model = llama()
    model.model.norm = _Averaged(model.model.norm)
    return train(DistributedDataParallel(model), batches=batches())


def tensor_parallel():
    plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    return train(parallelize_module(llama(), init_device_mesh("cpu", (2,)), plan), batches=batches(0))


# Each job, with how many steps each rank skips the padding of, and a reason that the second rank gives.
JOBS = {
    "ddp": (ddp, (3, 2), "under 5%"),
    "ddp-static-graph": (partial(ddp, static_graph=True), (3, 2), "under 5%"),
    "ddp-one-reader": (ddp_with_one_reader, (3, 0), "reads the full logits"),
    "fsdp1": (fsdp1, (3, 2), "under 5%"),
    "fsdp1-original-parameters": (partial(fsdp1, use_orig_params=True), (3, 2), "under 5%"),
    "fsdp2": (fsdp2, (3, 2), "under 5%"),
    "communicating": (communicating, (0, 0), "communicates with other ranks"),
    "tensor-parallel": (tensor_parallel, (0, 0), "a hook on its Linear"),
}

if __name__ == "__main__":
    ranks.JOBS.update({name: job for name, (job, _, _) in JOBS.items()})
    ranks.main(Path(sys.argv[1]), list(JOBS))
