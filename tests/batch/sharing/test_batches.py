"""Rows that share a prefix get stock's values and gradients, however the batch is laid out and the model is called."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from liger_autopatch.batch.sharing import pattern
from liger_autopatch.core import runtime
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.ops.attention import operation
from liger_autopatch.ops.attention import pattern as attention
from tests.batch.harness import BACKWARD, KEPT, MODES, NEVER, step, trainers_loss, with_logits
from tests.batch.sharing.harness import (
    GROUPS,
    KERNELS,
    PAIRS,
    TREE,
    UNPADDED,
    assert_shared,
    batch_of,
    check,
    entries,
    loss_on_everything,
    shared_tokens,
    small,
    with_positions,
    without_gradients,
    without_mask,
)
from tests.support.activation import activate_afresh, deterministic

pytestmark = pytest.mark.usefixtures("quick_attention")
CHECKPOINTING = pytest.mark.parametrize("reentrant", [None, False, True])


def checkpointed(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("rows", "copies"), [(PAIRS, 7), (GROUPS, 11), (TREE, 15)], ids=["pairs", "groups", "tree"])
def test_both_ways_of_skipping_padding(rows, copies, mode):
    check(small(), rows, copies, MODES[mode], mode)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_checkpointing(model_type, mode, reentrant):
    check(checkpointed(small(model_type), reentrant), GROUPS, 11, MODES[mode], mode)


@CHECKPOINTING
@pytest.mark.parametrize("change", [dict, without_mask])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_no_padding(model_type, change, reentrant):
    check(checkpointed(small(model_type), reentrant), UNPADDED, 6, with_logits, KEPT, change=change)


@CHECKPOINTING
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_with_unpad_excluded_the_padding_has_its_values_and_gradients(backend, reentrant):
    model = checkpointed(small(), reentrant)
    model.set_attn_implementation(backend)
    check(model, GROUPS, 11, loss_on_everything, KEPT, kernels="attention,shared_prefix")


@CHECKPOINTING
@pytest.mark.parametrize(
    ("kernels", "mode", "obstacle"),
    [(KERNELS, BACKWARD, None), *[("attention,shared_prefix", KEPT, x) for x in (None, "formula", "call")]],
)
def test_offloaded_activations_with_a_mask_that_the_checkpoint_saves(kernels, mode, obstacle, reentrant, monkeypatch):
    """With an obstacle, stock attention runs on the batch's rows."""
    if obstacle == "formula":
        monkeypatch.setattr(attention, "find_formula", mock.Mock(side_effect=Mismatch("it is another formula")))
    if obstacle == "call":
        monkeypatch.setattr(attention.AttentionPlan, "_compute", mock.Mock(side_effect=Declined("it is too wide")))

    def offloading(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x), lambda x: x.to(model.device)
        ):
            return with_logits(model, batch)

    model = checkpointed(small("gpt2"), reentrant)
    model.set_attn_implementation("eager")
    check(model, GROUPS, 11, offloading, mode, kernels=kernels)


def test_the_kernel_gives_the_same_bits_in_every_run(monkeypatch):
    monkeypatch.undo()  # This brings back attention's kernels.
    model = small(dtype=torch.bfloat16, num_hidden_layers=1)
    check(model, TREE, 15, trainers_loss, NEVER, kernels="all,-replay")
    with deterministic():
        first, second = (step(model, batch_of(TREE), trainers_loss) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_gradient_that_reaches_skipped_padding():
    check(small(), GROUPS, 11, loss_on_everything, KEPT)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize(("rows", "copies"), [(GROUPS, 11), (TREE, 19)], ids=["groups", "tree"])
def test_a_pass_without_gradients(rows, copies, backend):
    """Equal rows share their padding too."""
    model = small()
    model.set_attn_implementation(backend)
    check(model, rows, copies, without_gradients, KEPT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_hidden_states_that_are_collected_inside_a_checkpoint(monkeypatch, reentrant):
    """Releases such as transformers 5.17 checkpoint a layer's `__call__`, hooks included, even without gradients."""

    def call(layer, *args, **kwargs):
        return checkpoint(functools.partial(super(kind, layer).__call__, **kwargs), *args, use_reentrant=reentrant)

    @torch.no_grad()
    def script(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        return {"loss": outputs.loss} | {f"hidden states {at}": x for at, x in enumerate(outputs.hidden_states)}

    model = small()
    kind = type(model.model.layers[0])
    monkeypatch.setattr(kind, "__call__", call)
    check(model, GROUPS, 11, script, KEPT)


def test_inference_mode():
    check(small(), PAIRS, 7, torch.inference_mode()(with_logits), KEPT)
    check(small(), PAIRS, 7, torch.inference_mode()(trainers_loss), NEVER)


@pytest.mark.parametrize("mode", MODES)
def test_left_padding_shifts_a_prefix_unless_positions_are_given(mode):
    rows = ("...abcdx", "abcdyzuv", "..abcdyw")
    check(small(), rows, 9, MODES[mode], mode, change=with_positions)
    check(small(), rows, 0, MODES[mode], mode, "share too little")


@pytest.mark.parametrize("window", [2, 4, 30])
@pytest.mark.parametrize("mode", MODES)
def test_sliding_windows(mode, window):
    check(small("mistral", sliding_window=window), TREE, 15, MODES[mode], mode)


def test_a_padded_position_with_a_loss():
    def with_first_labels(batch):
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    check(small(), GROUPS, 11, trainers_loss, NEVER, change=with_first_labels)
    check(small(), GROUPS, 11, with_logits, BACKWARD, change=with_first_labels)


def test_documents_that_are_packed_in_each_row():
    def packed(batch):
        return without_mask(batch) | {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]).to(batch["labels"])}

    check(small(), UNPADDED, 6, with_logits, KEPT, change=packed)


@pytest.mark.parametrize("mode", MODES)
def test_bf16(mode):
    check(small(dtype=torch.bfloat16), TREE, 15, MODES[mode], mode)


@pytest.mark.parametrize("mode", MODES)
def test_autocast(mode):
    def script(model, batch):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
            return MODES[mode](model, batch)

    check(small(), TREE, 15, script, mode)


@pytest.mark.parametrize(("rows", "copies"), [(PAIRS, 7), (UNPADDED, 6)])
def test_a_second_derivative(rows, copies):
    def penalty(model, batch):
        outputs = model(**batch)
        (grad,) = torch.autograd.grad(outputs.loss, model.model.layers[0].mlp.up_proj.weight, create_graph=True)
        return {"loss": grad.square().sum()}

    model = small()
    model.set_attn_implementation("eager")
    check(model, rows, copies, penalty, KEPT)


def test_a_routers_balancing_loss_counts_every_copy():
    model = small("mixtral", router_aux_loss_coef=1.0, output_router_logits=True)
    check(model, TREE, 15, trainers_loss, NEVER)
    check(model, UNPADDED, 6, trainers_loss, KEPT)


@pytest.mark.parametrize("mode", MODES)
def test_the_layers_get_each_shared_token_once(mode, monkeypatch):
    shapes, run = [], operation.run
    monkeypatch.setattr(operation, "run", lambda options, q, *rest: shapes.append(q.shape) or run(options, q, *rest))
    activate_afresh(KERNELS)
    step(small(), batch_of(TREE), MODES[mode])
    assert [shape[2] for shape in shapes if shape[0] == 1] == [29 - 15] * 2


def test_it_stands_aside_below_a_tenth_of_the_tokens():
    check(small(), ("abcdefghij", "abklmnopqr"), 2, with_logits, KEPT)
    check(small(), ("abcdefghijs", "abklmnopqrt"), 0, with_logits, KEPT, "share too little")


def test_it_stands_aside_where_the_cpu_would_lose_more_than_the_gpu_gains(monkeypatch):
    activate_afresh(KERNELS)
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    step(small(), batch_of(["a" * 100 + "b", "a" * 101]), with_logits)
    assert_shared(0, "share too little")
    step(small(), batch_of(["a" * 130 + "b", "a" * 131]), with_logits)
    assert shared_tokens() == 130


def test_short_padded_rows_whose_mask_stays_stocks_are_no_fallback(monkeypatch):
    activate_afresh(KERNELS)
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    step(small(), batch_of(["abcdefghijklx.", "abcdefghijklyz"] * 8), with_logits)
    assert_shared(0, "too short")
    assert not entries()[0].has_fallen_back


def test_the_count_of_labels_that_trainer_gives_each_replica():
    """Under DataParallel it is no scalar."""

    def with_count(batch):
        return batch | {"num_items_in_batch": batch["labels"].new_tensor([[18]])}

    check(small(), UNPADDED, 6, with_logits, KEPT, change=with_count)


def test_a_batch_that_shares_little_is_not_searched(monkeypatch):
    monkeypatch.setattr(pattern.prefixes, "find_sources", None)
    activate_afresh(KERNELS)
    step(small(), batch_of(("abcdefghijklmnopqrst", "auvwxyzbcdefghijk...")), trainers_loss)
    assert_shared(0, "share too little")
    assert not entries()[0].has_fallen_back


def test_it_can_be_excluded():
    activate_afresh(f"{KERNELS},-shared_prefix")
    step(small(), batch_of(TREE), trainers_loss)
    assert not entries()
