"""Training jobs for two processes on the CPU."""

import contextlib
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from liger_autopatch.core.selection import selection
from liger_autopatch.integrations.zero import optimizers
from tests.integrations.loops import (
    LEARNING_RATE,
    PADDED_STEPS,
    STEPS,
    batch,
    changes,
    llama,
    only_loss,
    own_loss,
    padded,
    preference_loss,
    train,
    weights_of,
    written_loss,
)
from tests.integrations.trainers import make_trainer, results_of
from tests.support.graphs import forced_replay
from tests.support.models import tiny_model


def padded_batches(sides):
    """Each rank pads on its own side, or not at all, and by other amounts at every step."""
    rank = dist.get_rank()
    batches = [batch(10 * rank + step) for step in range(PADDED_STEPS)]
    lengths = [(8, 8 if sides[rank] is None else 2 + (step + 2 * rank) % 5) for step in range(PADDED_STEPS)]
    return [padded(*rows, on_left=sides[rank] == "left") for rows in zip(batches, lengths, strict=True)]


def same_batches(side):
    """Every step has the same lengths, on every rank."""
    return [padded(batch(step), (8, 3), on_left=side == "left") for step in range(PADDED_STEPS)]


def own_batches(unlabelled=False, sides=None):
    """With `unlabelled`, the second rank keeps no label in the second step."""
    if sides:
        return padded_batches(sides)
    batches = [batch(10 * dist.get_rank() + step) for step in range(STEPS)]
    if unlabelled and dist.get_rank() == 1:
        batches[1]["labels"].fill_(-100)
    return batches


def _model(tied=False, checkpointing=False, lora=False, family="llama", unused=False):
    """`lora` may be a dict of further settings for the adapters."""
    model = tiny_model(family, use_cache=False, tie_word_embeddings=tied).train()
    if unused:
        model.unused = torch.nn.Linear(4, 4)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    if lora:
        import peft

        options = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False}
        peft.get_peft_model(model, peft.LoraConfig(**options | (lora if isinstance(lora, dict) else {})))
    return model


def ddp(loss_of=own_loss, unlabelled=False, model=None, sides=None, **options):
    model = _model(**model or {})
    if options.get("find_unused_parameters"):
        model.unused = torch.nn.Parameter(torch.ones(3))
    return train(DistributedDataParallel(model, **options), loss_of, own_batches(unlabelled, sides))


def trainer():
    return results_of(make_trainer(llama(), "trainer", gradient_accumulation_steps=2, ddp_backend="gloo"))


def _gathered_weights(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return weights_of(model)


def fsdp1(loss_of=own_loss, unlabelled=False, read_logits=False, model=None, sides=None, **options):
    model = _model(**model or {})
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
    return train(model, loss_of, own_batches(unlabelled, sides), read_logits, _gathered_weights)


def fsdp2(loss_of=own_loss, unlabelled=False, read_logits=False, model=None, sides=None, head_apart=False):
    model, mesh = _model(**model or {}), init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, *[model.model.embed_tokens, model.lm_head] * head_apart, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return train(model, loss_of, own_batches(unlabelled, sides), read_logits)


def tensor_parallel(loss_of=own_loss, split_head=False, sides=None):
    model = llama()
    plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    if split_head:
        plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    model, batches = parallelize_module(model, init_device_mesh("cpu", (2,)), plan), sides and same_batches(sides[0])
    return train(model, loss_of, batches, read_logits=not sides)


def _checkpoint():
    model = llama()
    if dist.get_rank() == 0:
        model.save_pretrained("whole")
    dist.barrier()
    return "whole"


def transformers_tensor_parallel():
    return train(AutoModelForCausalLM.from_pretrained(_checkpoint(), tp_plan="auto").train(), read_logits=True)


def _zero_config(stage, prefetches=False):
    sharding = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    if stage == 3:  # by default it leaves weights as small as these whole, and keeps them between their uses
        limits = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
        sharding |= {f"stage3_{limit}": 0 for limit in limits}
        sharding |= {"stage3_max_live_parameters": 10**5, "stage3_prefetch_bucket_size": 10**4} if prefetches else {}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": sharding,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,  # clipping would hide a gradient of the wrong scale
    }


def _loaded_in_parts(config):
    """Under `zero.Init`, as for Trainer, which transformers uses for as long as an HfDeepSpeedConfig lives."""
    checkpoint, _partitioning = _checkpoint(), HfDeepSpeedConfig(config)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    unset_hf_deepspeed_config()
    assert not model.lm_head.weight.numel()
    return model.train()


class _Watching(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def watched_on_one_rank(model, inputs, loss_of=own_loss):
    """No kernel runs under a mode."""
    with _Watching() if dist.get_rank() else contextlib.nullcontext():
        return loss_of(model, inputs)


def disabled_on_one_rank(model, inputs, loss_of=own_loss):
    with selection.suspended() if dist.get_rank() else contextlib.nullcontext():
        return loss_of(model, inputs)


def _engine(model, optimizer, config):
    """The reference run, which is under `disabled()`, gets DeepSpeed as it is."""
    import deepspeed

    with mock.patch.object(optimizers, "adopt") if selection.disabled else contextlib.nullcontext():
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _log_collectives(engine):
    """Lists each weight as ZeRO 3 puts it in a bucket, and each module as its weights are gathered."""
    log, coordinator = [], engine.optimizer.parameter_offload.get_param_coordinator()
    names = {id(part): name for name, part in (*engine.named_modules(), *engine.named_parameters())}

    def logging(method):
        return lambda part, *args, **kwargs: (log.append(names[id(part)]), method(part, *args, **kwargs))[1]

    coordinator.fetch_sub_module = logging(coordinator.fetch_sub_module)
    engine.optimizer._add_grad_to_ipg_bucket = logging(engine.optimizer._add_grad_to_ipg_bucket)
    return log


def zero(
    stage,
    loss_of=own_loss,
    unlabelled=False,
    read_logits=False,
    model=None,
    loaded_in_parts=False,
    prefetches=False,
    sides=None,
    accumulation=1,
    **sharding,
):
    import deepspeed

    def whole_weights():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return weights_of(model)

    config = _zero_config(stage, prefetches) | {"gradient_accumulation_steps": accumulation}
    config["zero_optimization"] |= sharding
    model = _loaded_in_parts(config) if loaded_in_parts else _model(**model or {})
    before, losses = whole_weights(), []
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    engine = _engine(model, optimizer, config)
    log, logs = _log_collectives(engine) if stage == 3 else [], [None, None]
    for inputs in own_batches(unlabelled, sides):
        loss, outputs = loss_of(engine, inputs)
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    results = {"losses": torch.stack(losses)} | ({"logits": outputs.logits.detach() + 0} if read_logits else {})
    results |= changes(before, whole_weights())
    dist.all_gather_object(logs, log)
    assert logs[0] == logs[1], next(pair for pair in zip(*logs, strict=True) if pair[0] != pair[1])
    if stage == 3:  # It prefetches by the order in which it has seen modules, forward and backward.
        places = {id(module): at for at, module in enumerate(model.modules())}
        seen = (
            engine.optimizer.parameter_offload.get_param_coordinator()._PartitionedParameterCoordinator__submodule_order
        )
        results |= {f"module {at} in ZeRO's trace": 1 + places[id(module)] for at, module in enumerate(seen)}
        # A weight that is read outside its own module's call is gathered on the spot, and noted there.
        results["weights read from outside"] = [len(module._external_params) for module in model.modules()]
    engine.destroy()
    return results


def replayed(job, sides=("right", "right"), **options):
    """The job on padded batches, with the emulated graphs that a CPU needs."""
    with forced_replay():
        return job(loss_of=only_loss, sides=sides, **options)


TIED = {"tied": True, "checkpointing": True}
ADAPTERS = {"lora_dropout": 0.2, "lora_alpha": 24}
ADAPTED_HEAD = {"target_modules": ["up_proj", "lm_head"]}
_VARIANTS = {
    "": {},
    "-tied-checkpointed": {"model": TIED},
    "-unlabelled-rank": {"unlabelled": True},
    "-written-loss": {"loss_of": written_loss},
    "-preference-loss": {"loss_of": preference_loss},
}
_SHARDED = {"fsdp1": fsdp1, "fsdp2": fsdp2, "zero2": partial(zero, 2), "zero3": partial(zero, 3)}
_PADDINGS = {
    "-padded": {"sides": ("right", "left"), "model": TIED},
    "-padded-one-rank": {"sides": ("right", None)},
    "-padded-written-loss": {"sides": ("right", "right"), "loss_of": written_loss},
}
# One rank runs stock code, and a bucket holds only a few weights.
_apart = partial(zero, loss_of=watched_on_one_rank, reduce_bucket_size=3000)
_APART = {
    "zero1": partial(_apart, 1),
    "zero1-overlapped": partial(_apart, 1, overlap_comm=True, accumulation=2, sides=("right", None)),
    "zero2": partial(_apart, 2),
    "zero2-unused-weights": partial(_apart, 2, model={"unused": True}, contiguous_gradients=False),
    "zero2-one-bucket": partial(zero, 2, watched_on_one_rank),
    "zero2-lora": partial(_apart, 2, model={"lora": True}, accumulation=2, sides=("right", None)),
    "zero2-reentrant": partial(_apart, 2, model={"tied": True, "checkpointing": "reentrant"}, overlap_comm=True),
    "zero3": partial(_apart, 3),
    "zero3-biases": partial(_apart, 3, model={"family": "starcoder2"}, reduce_bucket_size=1),
    "zero3-experts": partial(_apart, 3, model={"family": "mixtral"}, reduce_bucket_size=1),
    "zero3-reentrant": partial(_apart, 3, model={"tied": True, "checkpointing": "reentrant"}, accumulation=3),
    "zero3-disabled": partial(_apart, 3, loss_of=disabled_on_one_rank, model={"lora": True}, prefetches=True),
    "zero3-adapted-head": partial(
        _apart, 3, loss_of=partial(disabled_on_one_rank, loss_of=written_loss), model={"lora": ADAPTED_HEAD}
    ),
    "zero3-written-loss": partial(_apart, 3, loss_of=partial(watched_on_one_rank, loss_of=written_loss)),
    "zero3-tied-lora": partial(_apart, 3, model={"lora": True, **TIED}, prefetches=True),
}
JOBS = {
    **{f"{name}-ranks-differ": job for name, job in _APART.items()},
    **{
        job.__name__ + variant: partial(job, **options)
        for job in (ddp, fsdp1, fsdp2)
        for variant, options in _PADDINGS.items()
    },
    "ddp-padded-static-graph": partial(ddp, sides=("right", "left"), static_graph=True),
    **{
        stack + variant: partial(job, **options)
        for stack, job in {"ddp": ddp, **_SHARDED}.items()
        for variant, options in _VARIANTS.items()
    },
    **{f"{stack}-late-logits": partial(job, read_logits=True) for stack, job in _SHARDED.items()},
    **{
        f"{stack}-features": partial(replayed, job, model={"lora": True})
        for stack, job in {"ddp": ddp, **_SHARDED, "fsdp1": partial(fsdp1, use_orig_params=True)}.items()
    },
    # Only the rank without padding replays, so the ranks' gradients arrive in different orders.
    "zero2-features": partial(replayed, partial(zero, 2), ("right", None), model={"lora": True}),
    "ddp-find-unused": partial(ddp, find_unused_parameters=True),
    "ddp-find-unused-written-loss": partial(ddp, written_loss, find_unused_parameters=True),
    "ddp-static-graph": partial(ddp, static_graph=True, model=TIED),
    "ddp-static-graph-written-loss": partial(ddp, written_loss, static_graph=True),
    "ddp-static-graph-unlabelled-rank": partial(ddp, unlabelled=True, static_graph=True),
    "ddp-lora": partial(ddp, model={"lora": True}),
    "ddp-trainer": trainer,
    "fsdp1-original-parameters": partial(fsdp1, use_orig_params=True, model=TIED),
    "fsdp1-gradients-only": partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-lora": partial(fsdp1, use_orig_params=True, model={"lora": True}),
    "fsdp2-lora": partial(fsdp2, model={"lora": True}),
    "fsdp2-head-apart": partial(fsdp2, head_apart=True),
    "fsdp2-head-apart-written-loss": partial(fsdp2, written_loss, head_apart=True),
    "zero3-lora": partial(zero, 3, model={"lora": True}),
    "zero3-dropout-checkpointed-lora": partial(zero, 3, model={"lora": ADAPTERS, **TIED}, prefetches=True),
    "zero3-packed-mlp": partial(zero, 3, model={"family": "phi3"}, prefetches=True),
    "zero3-stock-rank": partial(zero, 3, watched_on_one_rank, model={"lora": ADAPTERS}, prefetches=True),
    "zero3-init": partial(zero, 3, loaded_in_parts=True),  # the last of its launch: it replaces F.linear for good
    "tp": tensor_parallel,
    "tp-features": partial(replayed, tensor_parallel),
    "tp-split-head": partial(tensor_parallel, split_head=True),
    "tp-transformers": transformers_tensor_parallel,
}
