"""The loss that a model takes of its own labels."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import liger_autopatch as la
from tests.ops.loss.logits.harness import (
    FUSED,
    LOSSES,
    PLAIN,
    UNLABELLED,
    compare,
    counting_builds,
    reasons,
    results,
    shifted_loss,
    small,
)
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.models import tiny_batch

ONLY_FUSED = ({FUSED: 1}, 0)


def own_loss(model, batch):
    return model(**batch).loss


def relabelled(change):
    return lambda model, batch: model(batch["input_ids"], labels=change(batch["labels"])).loss


def without_gradients(mode):
    return lambda model, batch: mode()(own_loss)(model.eval(), batch)


def backward_twice(model, batch):
    loss = own_loss(model, batch)
    (3 * loss).backward(retain_graph=True)
    return loss


def gradient_penalty(model, batch):
    (grad,) = torch.autograd.grad(own_loss(model, batch), model.lm_head.weight, create_graph=True)
    return grad.square().sum()


CALLS = {
    "plain": own_loss,
    "every label ignored": relabelled(lambda y: torch.full_like(y, -100)),
    "one label kept": relabelled(lambda y: y.where(torch.arange(y.numel(), device=DEVICE).view_as(y) == 5, -100)),
    "none kept, others counted": lambda m, b: (
        m(b["input_ids"], labels=b["labels"] * 0 - 100, num_items_in_batch=7).loss
    ),
    "labels on the host": relabelled(lambda y: y.cpu()),
    "num_items_in_batch": lambda m, b: m(**b, num_items_in_batch=torch.tensor(50)).loss,
    "shift_labels": lambda m, b: m(**b, shift_labels=b["labels"]).loss,
    "ignore_index": lambda m, b: m(b["input_ids"], labels=b["labels"].clamp(min=3), ignore_index=3).loss,
    "logits_to_keep": lambda m, b: m(b["input_ids"], labels=b["labels"][:, -5:], logits_to_keep=5).loss,
    "unknown keywords": lambda m, b: m(**b, max_length_q=12).loss,
    "changed in place": lambda m, b: own_loss(m, b).mul_(0.25).add_(m.lm_head.weight.square().mean()),
    "tuple": lambda m, b: m(**b, return_dict=False)[0],
    "no_grad": without_gradients(torch.no_grad),
    "inference_mode": without_gradients(torch.inference_mode),
    "backward twice": backward_twice,
}


@pytest.mark.parametrize("name", CALLS)
def test_loss_is_fused(name):
    assert compare(CALLS[name]) == ONLY_FUSED


def test_whole_forward_under_a_checkpoint():
    assert compare(lambda m, b: checkpoint(own_loss, m, b, use_reentrant=False)) == ONLY_FUSED


def test_create_graph_takes_the_dense_route():
    assert compare(gradient_penalty, small(attn_implementation="eager")) == ({FUSED: 1}, 1)


def test_int32_labels_give_the_loss_of_int64_ones(patched):
    model = small()
    batch = tiny_batch(model)
    assert torch.equal(relabelled(lambda y: y.int())(model, batch), own_loss(model, batch))
    assert kernel_calls(la.report())[FUSED] == 2


@pytest.mark.parametrize("label", [160, -1])
@pytest.mark.parametrize("kernels", [FUSED, PLAIN])
def test_label_outside_the_vocabulary_is_an_error(kernels, label):
    model = small()
    activate_afresh(kernels)
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds: a label must"):
        relabelled(lambda y: torch.full_like(y, label))(model, tiny_batch(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(dtype, autocast):
    def scaled(model, batch):
        with torch.autocast(DEVICE.type, dtype, enabled=autocast):
            return own_loss(model, batch) * 1024

    assert compare(scaled, small(dtype=torch.float32 if autocast else dtype)) == ONLY_FUSED


HEADS = {
    "bias": lambda: small("phi"),
    "soft cap": lambda: small("gemma2", final_logit_softcapping=2.0),
    "divided": lambda: small("granite", logits_scaling=4.0),
    "multiplied": lambda: small("cohere", logit_scale=0.5),
    "masked": lambda: small("bert", auto_class=AutoModelForMaskedLM),
    "sequence to sequence": lambda: small("bart", auto_class=AutoModelForSeq2SeqLM),
}


@pytest.mark.parametrize("name", HEADS)
def test_kinds_of_head(name):
    assert compare(own_loss, HEADS[name]()) == ONLY_FUSED


def test_frozen_head():
    model = small()
    model.lm_head.requires_grad_(False)
    assert compare(own_loss, model) == ONLY_FUSED


def test_resized_head():
    model = small()
    model.resize_token_embeddings(163, mean_resizing=False)
    assert compare(own_loss, model) == ONLY_FUSED


def test_head_of_another_dtype_fails_as_stock_does(patched):
    model = small()
    model.lm_head.bfloat16()
    with pytest.raises(RuntimeError, match="dtype"):
        own_loss(model, tiny_batch(model))
    assert "dtype is not that of the hidden states" in reasons()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("read", [False, True])
def test_tied_embedding_gets_one_gradient(read, checkpointing):
    def code(model, batch):
        if checkpointing:
            model.gradient_checkpointing_enable()
        outputs = model(**batch, use_cache=False)
        return outputs.loss + outputs.logits.sin().mean() if read else outputs.loss

    path = compare(code, small(tie_word_embeddings=True), f"{LOSSES},tied_embedding")
    assert path == ({FUSED: 1, "tied_embedding": 1}, read)


def adapted(**options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, lora_alpha=8, target_modules=["lm_head"], init_lora_weights=False, **options)
    model = peft.inject_adapter_in_model(config, small())
    model.model.norm.requires_grad_()
    return model


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}], ids=str)
def test_adapter_on_the_head(options):
    assert compare(own_loss, adapted(**options), f"{LOSSES},lora") == ({FUSED: 1, "lora": 1}, 0)


@pytest.mark.parametrize("read", [False, True])
def test_adapter_with_dropout_draws_stocks_mask(read):
    def code(model, batch):
        outputs = model(**batch)
        return outputs.loss + (outputs.logits.sin().mean() if read else 0), torch.rand(4, device=DEVICE)

    model = adapted(lora_dropout=0.5)
    stock = results(code, model, seed=0)
    activate_afresh(f"{LOSSES},lora")
    with counting_builds() as builds:
        ours = results(code, model, seed=0)
    torch.testing.assert_close(ours, stock)  # an fp64 reference would draw another mask
    assert (kernel_calls(la.report()), builds.call_count) == ({FUSED: 1, "lora": 1}, read)


@pytest.mark.parametrize(
    ("hook", "path"),
    [
        (lambda m, x, y: y * 2, ONLY_FUSED),
        (lambda m, x, y: y.clamp(max=0.5), ONLY_FUSED),
        (lambda m, x, y: y.sin(), ({PLAIN: 1}, 1)),
    ],
)
def test_hook_on_the_head_changes_the_loss(hook, path):
    model = small()
    model.lm_head.register_forward_hook(hook)
    assert compare(own_loss, model) == path


def test_backward_hook_on_the_head_changes_the_gradient():
    model = small()
    model.lm_head.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))
    assert compare(own_loss, model).built == 1


class RoundedHead(nn.Linear):
    def forward(self, x):
        return x @ ((self.weight * 64).round().detach() / 64).t()


def test_cross_entropy_serves_a_head_that_cannot_be_fused():
    model = small()
    model.lm_head.__class__ = RoundedHead
    assert compare(own_loss, model) == ({PLAIN: 1}, 0)
    assert "RoundedHead" in reasons()


@pytest.mark.parametrize("name", ["plain", "every label ignored", "num_items_in_batch", "inference_mode"])
def test_cross_entropy_alone_serves_transformers_loss_functions(name):
    assert compare(CALLS[name], small(dtype=torch.bfloat16), PLAIN) == ({PLAIN: 1}, 0)


def test_cross_entropy_alone_serves_a_modeling_files_loss_module():
    assert compare(own_loss, HEADS["masked"](), PLAIN) == ({PLAIN: 1}, 0)


def test_torch_nn_is_unchanged_for_other_code():
    def code(model, batch):
        logits = model(batch["input_ids"]).logits
        assert type(logits) is torch.Tensor
        return nn.CrossEntropyLoss()(logits[0], batch["labels"][0]) + shifted_loss(logits, batch["labels"])

    assert compare(code, kernels=PLAIN) == ({}, 0)


@pytest.mark.parametrize(("how", "kernel"), [("own loss", FUSED), ("own loss", PLAIN), ("sliced off", UNLABELLED)])
def test_a_nan_in_a_row_without_a_loss_reaches_what_it_does_in_stock(how, kernel):
    def code(model, batch):
        poison = torch.zeros(*batch["labels"].shape, model.config.hidden_size).to(model.lm_head.weight)
        poison[1, -1, 3] = torch.nan
        model.model.norm.register_forward_hook(lambda _, __, y: y + poison)
        outputs = model(**batch) if how == "own loss" else model(batch["input_ids"])
        return outputs.loss if how == "own loss" else outputs.logits[:, :-1].logsumexp(-1).mean()

    assert compare(code, kernels=kernel) == ({kernel: 1}, 0)
