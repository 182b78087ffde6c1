"""What each of two ranks runs, on one GPU or the CPU: `python -m tests.integrations.nccl_jobs FOLDER JOB...`.

Every rank has its own lengths and padding, and trains for long enough to be replayed.
"""

import faulthandler
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from tests.batch.parallel_jobs import gathered_weights, only_loss
from tests.habits.harness import with_lora
from tests.integrations import ranks
from tests.integrations.loops import batch, llama, own_loss, padded, train
from tests.integrations.trainers import results_of, settings
from tests.support.activation import ignore_speed_thresholds
from tests.support.compare import DEVICE
from tests.support.graphs import forced_replay

STEPS, ROWS, LENGTH = 6, 3, 12


def examples(seed):
    """Each batch has one full row, and two of other lengths."""
    lengths = torch.randint(3, LENGTH - 3, (STEPS * ROWS,), generator=torch.Generator().manual_seed(seed))
    lengths[::ROWS] = LENGTH
    rows = padded(batch(seed, STEPS * ROWS, LENGTH, "cpu"), lengths.tolist())
    return [{name: values[at] for name, values in rows.items()} for at in range(STEPS * ROWS)]


def batches():
    """The loader's thread pins memory while the main one captures graphs."""
    for inputs in DataLoader(examples(dist.get_rank()), ROWS, pin_memory=DEVICE.type == "cuda", num_workers=1):
        yield {name: value.to(DEVICE, non_blocking=True) for name, value in inputs.items()}


def _llama(is_checkpointed, adapt, is_mixed=False):
    """Under mixed precision the weights are fp64, so that the layers compute in fp32 and keep to its tolerance."""
    model = llama().train()
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return adapt(model).to(torch.float64 if is_mixed else torch.float32)


def _as_it_is(model):
    return model


def _counting_collectives(model, loss_of, **options):
    """The results include how many collectives had been made as each forward pass began and ended."""
    count, counts = dist.group.WORLD._get_sequence_number_for_group, []

    def counted(model, inputs):
        counts.append(count())
        result = loss_of(model, inputs)
        counts.append(count())
        return result

    results = train(model, counted, batches(), **options)
    return results | {"collectives": torch.tensor(counts).diff()}


def ddp(loss_of, is_checkpointed=False, adapt=_as_it_is):
    return train(DistributedDataParallel(_llama(is_checkpointed, adapt)), loss_of, batches())


def fsdp1(loss_of, is_checkpointed=False, adapt=_as_it_is, is_mixed=False, **options):
    model = _llama(is_checkpointed, adapt, is_mixed)
    options["auto_wrap_policy"] = ModuleWrapPolicy({type(model.model.layers[0])})
    options["mixed_precision"] = MixedPrecision(torch.float32, torch.float64) if is_mixed else None
    model = FullyShardedDataParallel(model, device_id=next(model.parameters()).device, **options)
    return _counting_collectives(model, loss_of, weights=gathered_weights)


def fsdp2(loss_of, is_checkpointed=False, adapt=_as_it_is, is_mixed=False):
    model = _llama(is_checkpointed, adapt, is_mixed)
    precision = MixedPrecisionPolicy(torch.float32, torch.float64) if is_mixed else MixedPrecisionPolicy()
    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=precision)
    return _counting_collectives(model, loss_of)


def replayed_on_one_rank(model, inputs):
    """Nothing is replayed under anomaly detection."""
    with torch.autograd.set_detect_anomaly(dist.get_rank() == 1, check_nan=False):
        return only_loss(model, inputs)


def under_trainer(**options):
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "dataloader_num_workers": 1}
        arguments = settings(folder, **sizes, dataloader_pin_memory=True, ddp_backend=dist.get_backend(), **options)
        trainer = Trainer(llama(), TrainingArguments(**arguments), train_dataset=examples(0) + examples(1))
        assert trainer.is_fsdp_enabled == ("fsdp" in options)
        return results_of(trainer)


JOBS = {
    "ddp-plain": partial(ddp, only_loss),
    "ddp-lora-checkpointed": partial(ddp, own_loss, True, with_lora),
    "fsdp1-plain": partial(fsdp1, only_loss),
    "fsdp1-checkpointed": partial(fsdp1, own_loss, True, use_orig_params=True),
    "fsdp1-gradients-only": partial(fsdp1, only_loss, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-mixed-lora": partial(fsdp1, only_loss, True, with_lora, True, use_orig_params=True),
    "fsdp1-one-rank": partial(fsdp1, replayed_on_one_rank, True),
    "fsdp2-plain": partial(fsdp2, only_loss),
    "fsdp2-checkpointed": partial(fsdp2, own_loss, True),
    "fsdp2-mixed-lora": partial(fsdp2, only_loss, True, with_lora, True),
    "fsdp2-one-rank": partial(fsdp2, replayed_on_one_rank, True),
    "ddp-trainer": partial(under_trainer, gradient_checkpointing=True),
}
if DEVICE.type == "cuda":  # On a CPU, Trainer ignores the flag and uses DDP.
    JOBS["fsdp2-trainer"] = partial(under_trainer, fsdp=True)

if __name__ == "__main__":
    faulthandler.register(signal.SIGTERM, chain=True)
    ignore_speed_thresholds()
    ranks.JOBS.update(JOBS)
    with forced_replay():
        ranks.main(Path(sys.argv[1]), sys.argv[2:], "nccl" if DEVICE.type == "cuda" else "gloo")
