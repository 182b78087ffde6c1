"""Under FSDP a graph reads copies of the gathered weights, so all layers share it. These tests have one rank.

FSDP 2 frees and gathers weights there as on many ranks. `tests/integrations/test_nccl.py` has two.
"""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from liger_autopatch.graphs import pattern, policy
from liger_autopatch.graphs.pool import pools
from tests.batch.harness import padded, skips, with_logits
from tests.graphs.harness import EVERYTHING, LIGHT, assert_like_eager, dense, graphs, model_of, reasons, replays
from tests.habits.harness import with_lora
from tests.integrations.loops import train
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE

pytestmark = [pytest.mark.usefixtures("one_rank"), pytest.mark.filterwarnings("ignore:.*NO_SHARD")]
LAYERS, STEPS = 3, 5
REPLAYS = LAYERS * (STEPS - 2)


def fsdp2(model, by_layer=True, **options):
    mesh = dist.init_device_mesh(DEVICE.type, (1,))
    for unit in (*(model.get_decoder().layers if by_layer else ()), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
    return model


def fsdp1(model, **options):
    units = ModuleWrapPolicy({type(model.get_decoder().layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=units, device_id=next(model.parameters()).device, **options)


def only_loss(model, batch):
    return model(**batch).loss, None


def training(shard, loss_of=only_loss, make_batch=lambda step: dense(7 + step % 2, step)):
    return lambda model: train(shard(model), loss_of, map(make_batch, range(STEPS)))


@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize(
    "shard", [fsdp2, partial(fsdp2, by_layer=False), fsdp1, partial(fsdp1, use_orig_params=True)],
    ids=["fsdp2", "one unit", "fsdp1", "original parameters"],
)  # fmt: skip
def test_all_layers_share_one_capture(shard, checkpointing):
    model = model_of(layers=LAYERS, checkpointing=checkpointing)
    model = assert_like_eager(training(shard), model, REPLAYS * (2 if checkpointing else 1))
    assert graphs() == (3 if checkpointing else 2)
    del model


@pytest.mark.parametrize("checkpointing", [None, False])
def test_lora_with_dropout_on_every_kernel(checkpointing):
    model = with_lora(model_of(layers=2, checkpointing=checkpointing), lora_dropout=0.2)
    assert_like_eager(training(fsdp2), model, 2 * (STEPS - 2), EVERYTHING)


def test_mixed_precision():
    """The weights are kept in fp64, so that the layers compute in fp32 and can be held to its tolerance."""
    shard = partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.float32, torch.float64))
    assert_like_eager(training(shard), model_of(layers=LAYERS, checkpointing=False).double(), REPLAYS)


@pytest.mark.parametrize("shard", [fsdp1, fsdp2])
def test_torchs_checkpoint_wrapper(shard):
    def wrapped(model):
        layers = model.model.layers
        for at, layer in enumerate(layers):
            layers[at] = checkpoint_wrapper(layer)
        return shard(model)

    assert_like_eager(training(wrapped), model_of(layers=LAYERS), REPLAYS)


def test_a_checkpoint_around_several_layers_keeps_its_memory_saving():
    def loss_of(model, batch):
        return torch.utils.checkpoint.checkpoint(lambda: model(**batch).loss, use_reentrant=False), None

    activate_afresh(LIGHT)
    training(lambda model: model, loss_of)(model_of(layers=2))
    assert not replays() and "checkpointed by other code" in reasons()


@pytest.mark.parametrize(
    "loss_of", [only_loss, lambda *args: (with_logits(*args)["loss"], None)], ids=["never", "backward"]
)
def test_skipped_padding(loss_of):
    script = training(fsdp2, loss_of, lambda step: padded(seed=step))
    assert_like_eager(script, model_of(layers=2, checkpointing=False), None, f"{LIGHT},attention,unpad")
    assert skips()


@pytest.mark.parametrize("shard", [fsdp1, fsdp2])
def test_a_replayed_layer_opens_no_checkpointed_region(shard, monkeypatch):
    activate_afresh(f"{LIGHT},attention,unpad")
    model, opened, original = shard(model_of(layers=2, checkpointing=False)), [], pattern.outside_region
    training(lambda model: model, make_batch=lambda step: padded(seed=step))(model)
    monkeypatch.setattr(pattern, "outside_region", lambda: opened.append(1) or original())
    before = replays()
    model(**padded()).loss.backward()
    assert (replays() - before, len(opened)) == (2, 0) and skips()


def test_a_hook_beside_fsdps():
    def hooked(model):
        fsdp2(model).model.layers[0].register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
        return model

    assert_like_eager(training(hooked), model_of(checkpointing=False), STEPS - 2)


def test_a_kv_cache_and_layers_of_two_kinds():
    kinds = ["sliding_attention", "full_attention"] * 2
    model = model_of("gemma2", layers=4, use_cache=True, layer_types=kinds, sliding_window=4)
    assert_like_eager(training(fsdp2), model, 4 * (STEPS - 2))


def test_a_frozen_layer_among_trained_ones():
    model = model_of(layers=LAYERS, checkpointing=False)
    model.model.layers[1].requires_grad_(False)
    assert_like_eager(training(fsdp2), model, REPLAYS)


@pytest.mark.parametrize("tied", [0, 1])
def test_a_layer_with_tied_weights_among_others(tied):
    model = model_of(layers=2)
    mlp = model.model.layers[tied].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    assert_like_eager(training(fsdp2), model, 2 * (STEPS - 2))


def test_a_buffer_with_less_memory_than_elements():
    model = model_of(layers=2)
    for at, layer in enumerate(model.model.layers):
        norm, scale = layer.input_layernorm, torch.tensor(1.0 + at, device=DEVICE)
        norm.register_buffer("weight", scale.expand_as(norm._parameters.pop("weight")))
    assert_like_eager(training(fsdp2), model, 2 * (STEPS - 2))


def test_a_checkpoint_function_that_transformers_does_not_call_is_not_called(monkeypatch):
    activate_afresh(LIGHT)
    model, calls = fsdp2(model_of(checkpointing=False)), []
    training(lambda model: model)(model)
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda *args, **kwargs: calls.append(args))
    before = replays()
    model(**dense()).loss.backward()
    assert replays() == before + 1 and not calls


@pytest.mark.parametrize("checkpointing", [None, False])
def test_two_passes_and_an_evaluation_before_one_backward(checkpointing):
    def loss_of(model, batch):
        first, second = model(**batch).loss, model(**dense(6, seed=9)).loss
        with torch.no_grad():
            return torch.enable_grad()(torch.mul)(first, second), model(**batch).loss

    assert_like_eager(training(fsdp2, loss_of), model_of(layers=2, checkpointing=checkpointing), None)


def test_layers_that_hold_their_activations_have_graphs_of_their_own(monkeypatch):
    monkeypatch.setattr(policy, "CHEAP_TO_PAD", 0)
    script = training(fsdp2, make_batch=lambda step: dense(seed=step))
    model = assert_like_eager(script, model_of(layers=LAYERS), REPLAYS)
    assert graphs() == 2 * LAYERS and any(pool.scratch.held_bytes for pool in pools.values())
    del model


def test_only_one_layers_weights_stay_whole():
    activate_afresh(LIGHT)
    gc.collect()
    model, gathered = fsdp2(model_of(layers=LAYERS, checkpointing=False)), []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: gathered.extend(layer.parameters()))
    training(lambda model: model)(model)
    assert replays() == REPLAYS and not any(x.untyped_storage().nbytes() for x in gathered)
    (pool,), one_layer = pools.values(), sum(x.nbytes for x in model.model.layers[0].parameters())
    assert one_layer < pool.buffer_bytes < 2 * one_layer


def test_a_backward_pass_that_fsdp_has_not_seen_raises():
    activate_afresh(LIGHT)
    model, results = fsdp2(model_of(checkpointing=False)), []
    training(lambda model: model)(model)
    model.model.layers[0].register_forward_hook(lambda _, args, y: results.append(y) or y + 0, prepend=True)
    model(**dense())
    with pytest.raises(RuntimeError, match="FSDP has not gathered its weights"):
        results[0].sum().backward()
