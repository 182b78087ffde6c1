"""Jobs for two processes whose batches are padded differently: `python -m tests.batch.parallel_jobs FOLDER`."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from liger_autopatch.ops.attention import operation as attention
from tests.batch.harness import BACKWARD, KEPT, LEFT, NEVER, RIGHT, padded, trainers_loss
from tests.batch.test_trainers import dpo_trainer, plain_trainer, reward_trainer, sft_trainer
from tests.integrations import ranks
from tests.integrations.loops import llama, own_loss, train, weights_of
from tests.integrations.trainers import results_of

FULL = ("11111111",) * 3
# At the first step only the first rank has padding, and at the second only the other.
ROWS = ((RIGHT, FULL, RIGHT, ("111", "100")), (FULL, LEFT, RIGHT, ("11110", "11000")))


def batches(rank=None):
    rank = dist.get_rank() if rank is None else rank
    return [padded(rows, 10 * rank + step) for step, rows in enumerate(ROWS[rank])]


def only_loss(model, inputs):
    return model(**inputs).loss, None


def under_trainer(model, inputs):
    return trainers_loss(model, inputs)["loss"], None


def one_reader(model, inputs):
    """The second rank's loss depends on the values of its padded positions, and the first rank never computes any."""
    if dist.get_rank() == 0:
        return under_trainer(model, inputs)
    outputs = model(**inputs)
    return outputs.loss * outputs.logits.detach().std(), outputs


def one_gradient(model, inputs):
    outputs = model(**inputs)
    return outputs.loss + dist.get_rank() * outputs.logits.square().mean(), outputs


def _llama(is_checkpointed):
    model = llama(use_cache=not is_checkpointed)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def ddp(loss_of, is_checkpointed=False, **options):
    return train(DistributedDataParallel(_llama(is_checkpointed), **options), loss_of, batches())


def gathered_weights(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return weights_of(model)


def _fsdp1(model, **options):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def fsdp1(loss_of, is_checkpointed=False, **options):
    return train(_fsdp1(_llama(is_checkpointed), **options), loss_of, batches(), weights=gathered_weights)


def _fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, model.model.embed_tokens, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def fsdp2(loss_of, is_checkpointed=True):
    return train(_fsdp2(_llama(is_checkpointed)), loss_of, batches())


def trainer_under_ddp(make):
    with tempfile.TemporaryDirectory() as folder:
        return results_of(make(folder, ddp_backend="gloo"))


def trainer_under_fsdp(make):
    """accelerate shards only on GPUs, so this shards the trainer's models and makes its steps itself."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = make(folder, ddp_backend="gloo")
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        _fsdp2(model)
    (batch,) = trainer.get_train_dataloader()
    return train(trainer.model, lambda model, inputs: (trainer.compute_loss(model, dict(inputs)), None), [batch] * 2)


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
    return train(DistributedDataParallel(model), under_trainer, batches())


def tensor_parallel():
    plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    return train(parallelize_module(llama(), init_device_mesh("cpu", (2,)), plan), batches=batches(0))


WRAPPERS = {
    "ddp": ddp,
    "ddp-checkpointed": partial(ddp, is_checkpointed=True, find_unused_parameters=True),
    "ddp-static-graph": partial(ddp, static_graph=True),
    "fsdp1": fsdp1,
    "fsdp1-original-parameters": partial(fsdp1, is_checkpointed=True, use_orig_params=True),
    "fsdp2": fsdp2,
    "fsdp2-with-cache": partial(fsdp2, is_checkpointed=False),
}
LOSSES = {
    own_loss: (BACKWARD, BACKWARD),
    only_loss: (NEVER, NEVER),
    under_trainer: (NEVER, NEVER),
    one_reader: (NEVER, BACKWARD),
    one_gradient: (BACKWARD, KEPT),
}
TRAINERS = {"trainer": plain_trainer, "sft": sft_trainer, "dpo": dpo_trainer, "reward": reward_trainer}
# This gives each job, and how each rank treats its padding.
JOBS = {
    **{
        f"{name}-{loss_of.__name__}": (partial(job, loss_of), modes)
        for name, job in WRAPPERS.items()
        for loss_of, modes in LOSSES.items()
    },
    "communicating": (communicating, (BACKWARD, BACKWARD)),
    "tensor-parallel": (tensor_parallel, (KEPT, KEPT)),
    **{
        f"{name}-{job.__name__}": (partial(job, make), (NEVER, NEVER))
        for name, make in TRAINERS.items()
        for job in (trainer_under_ddp, trainer_under_fsdp)
    },
}

if __name__ == "__main__":
    attention.run = attention.reference  # Triton's interpreter would take most of the time.
    ranks.JOBS.update({name: job for name, (job, _) in JOBS.items()})
    ranks.main(Path(sys.argv[1]), list(JOBS))
