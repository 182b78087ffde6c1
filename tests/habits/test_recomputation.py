"""A checkpointed region is recomputed with the decisions of its first run, whatever has changed."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from transformers import AutoModelForSpeechSeq2Seq

import liger_autopatch as la
from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch.patched import PATCHED
from liger_autopatch.ops.linear import matmuls
from tests.habits.harness import BODY, LOSS, Run, assert_like_stock, model_of, offloading, with_lora
from tests.support import blocks
from tests.support.activation import activate_afresh
from tests.support.configs import AUDIO_FRAMES, MEL_BINS
from tests.support.graphs import forced_replay
from tests.support.models import tiny_batch, tiny_model

recomputed = functools.partial(checkpoint, use_reentrant=False)


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def test_answers_come_back_in_order_and_a_revision_forgets_what_followed():
    answers, seen = iter(range(100)), []

    def region(x):
        here = recompute.current_region()
        if here.decide("trial", "go") == "go":
            mark = len(here.journal)
            recompute.decide("question", next(answers))
            here.revise(mark, "stop")
        seen.append([recompute.decide("question", next(answers)) for _ in range(2)])
        seen.append(recompute.decide_by("new", lambda: "asked") if len(seen) > 1 else "not asked")
        return x.sin()

    recomputed(region, torch.ones(1, requires_grad=True)).backward()
    assert seen == [[1, 2], "not asked", [1, 2], None]


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :-1], lambda x: x[:, :-1].transpose(0, 1).contiguous().transpose(0, 1)]
)
def test_an_offloaded_input_comes_back_with_other_strides(view):
    def code(run):
        embedded = view(run.model.model.embed_tokens(run.batch["input_ids"]))
        with offloading():
            loss = checkpointed(run.model)(inputs_embeds=embedded, labels=run.batch["labels"][:, :-1]).loss
        loss.backward()
        return run.gradients()

    assert_like_stock(code, model_of(layers=2), BODY | {LOSS})


def test_an_audio_encoder_with_offloaded_checkpoints():
    def code(run):
        audio = blocks.hidden(shape=(2, MEL_BINS, AUDIO_FRAMES), dtype=torch.bfloat16).to(run.model.dtype)
        with offloading():
            loss = checkpointed(run.model)(audio, labels=run.batch["input_ids"], use_cache=False).loss
        loss.backward()
        return {name: grad for name, grad in run.gradients().items() if "layers" in name}

    assert_like_stock(code, tiny_model("whisper", AutoModelForSpeechSeq2Seq), {"shared_input", "residual_norm", LOSS})


@pytest.mark.parametrize(("part", "loss"), [("model", LOSS), ("lm_head", "cross_entropy")])
def test_a_part_of_a_tied_model_is_checkpointed(part, loss):
    def code(run):
        setattr(run.model, part, checkpoint_wrapper(getattr(run.model, part)))
        return run.step()

    assert_like_stock(code, model_of("qwen3", tie_word_embeddings=True), BODY | {loss})


def test_an_early_exit_is_checkpointed_inside_a_hook():
    def code(run):
        model, extra = run.model, []

        def exit_loss(hidden):
            return F.cross_entropy(model.lm_head(model.model.norm(hidden)).flatten(0, 1), run.batch["labels"].flatten())

        def hook(_layer, _args, y):
            extra.append(recomputed(exit_loss, y[0] if isinstance(y, tuple) else y))

        model.model.layers[0].register_forward_hook(hook)
        (model(**run.batch).loss + extra[0]).backward()
        return run.gradients()

    assert_like_stock(code, model_of(layers=2), BODY | {LOSS})


@contextlib.contextmanager
def _selected(kernels):
    la.activate(kernels)
    yield
    la.activate("all")


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize("change", [la.disabled, lambda: _selected("none"), lambda: _selected("rope,swiglu")])
def test_the_selection_changes_between_forward_and_backward(change, around):
    model = checkpointed(model_of("qwen3", 2))
    batch = tiny_batch(model)
    expected = torch.autograd.grad(model(**batch).loss, list(model.parameters()))
    activate_afresh()
    with change() if around == "forward" else contextlib.nullcontext():
        loss = model(**batch).loss
    calls = blocks.ran()
    with change() if around == "backward" else contextlib.nullcontext():
        found = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(found, expected)
    assert blocks.ran()["rope"] == 2 * calls["rope"] and (around == "forward" or calls["rope"])


@pytest.mark.parametrize("is_activated_again", [False, True])
@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_deactivation_between_forward_and_backward(is_padded, is_replayed, is_activated_again):
    model = checkpointed(model_of("qwen3", 2))
    batch, weights = tiny_batch(model), list(model.parameters())
    if is_padded:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][0, 3:], batch["labels"] = 0, batch["labels"].clone()
        batch["labels"][0, 3:] = -100
    expected = torch.autograd.grad(model(**batch).loss, weights)
    activate_afresh()
    with forced_replay() if is_replayed else contextlib.nullcontext():
        for _ in range(3 * is_replayed):
            torch.autograd.grad(model(**batch).loss, weights)
        loss = model(**batch).loss
        la.deactivate()
        calls = blocks.ran()
        assert calls["rope"] and bool(calls["replay"]) == is_replayed and bool(calls["unpad"]) == is_padded
        torch.testing.assert_close(torch.autograd.grad(model(**batch).loss, weights), expected, rtol=0, atol=0)
        assert blocks.ran() == calls
        if is_activated_again:
            la.activate()
        torch.testing.assert_close(torch.autograd.grad(loss, weights), expected)
    la.deactivate()
    assert not PATCHED


@pytest.mark.parametrize("is_replayed", [False, True])
def test_deactivation_after_backward_leaves_no_patch(is_replayed):
    model = checkpointed(model_of("qwen3", 2))
    activate_afresh()
    with forced_replay() if is_replayed else contextlib.nullcontext():
        for _ in range(3):
            outputs = model(**tiny_batch(model))
            outputs.loss.backward()
        la.deactivate()
    assert bool(blocks.ran()["replay"]) == is_replayed and not PATCHED


def test_a_backward_that_never_comes_delays_restoring_only_once():
    model = checkpointed(model_of())
    activate_afresh()
    loss = model(**tiny_batch(model)).loss
    la.deactivate()
    assert PATCHED
    la.deactivate()
    assert loss.requires_grad and not PATCHED


def test_a_function_that_only_apply_reaches_is_checkpointed_apart_from_its_module():
    class Apart(blocks.Attention):
        def forward(self, x):
            q, k = (self.heads(projection(x)).transpose(1, 2) for projection in (self.q, self.k))
            return self.attend(*recomputed(blocks.apply_rotary_pos_emb, q, k, *self.tables(x)), self.v(x))

    blocks.assert_like_stock(blocks.applied(Apart()))
    assert blocks.ran()["rope"]


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("selection", ["all", "all,-shared_input"])
@pytest.mark.parametrize(("family", "has_lora"), [("llama", False), ("llama", True), ("gpt_neox", True)])
def test_the_last_matmul_is_not_repeated(family, has_lora, selection, stops_early):
    model = checkpointed(with_lora(model_of(family)) if has_lora else model_of(family))

    def code(run):
        with set_checkpoint_early_stop(stops_early):
            return run.step()

    with mock.patch.object(matmuls, "saved_without_outputs", wraps=matmuls.saved_without_outputs) as spared:
        calls = assert_like_stock(code, model, {"lora" if has_lora else "swiglu"}, selection)
    assert spared.call_count == calls[LOSS] * stops_early


def test_a_last_matmul_that_is_read_afterwards_is_repeated():
    with mock.patch.object(matmuls, "saved_without_outputs") as spared:
        assert_like_stock(Run.step, checkpointed(model_of("gemma2")), {"geglu"})
    assert not spared.called
