"""Which batches are run on one row, and that each gives stock's results either way."""

import pytest
import torch

from liger_autopatch import _torch
from liger_autopatch.kernels import runtime
from tests.support.compare import DEVICE
from tests.unpad.harness import (
    BOTH,
    LEFT,
    RIGHT,
    assert_stocks,
    check,
    inputs,
    masked_hidden,
    padded,
    reasons,
    skips,
    small,
    step,
    unpad_entries,
    watch,
)


@pytest.mark.parametrize("rows", [RIGHT, LEFT, BOTH, ("11110000",), ("111110", "000000", "110000")])
def test_padding_is_skipped(rows):
    check(small(), rows)


def test_eager_attention_with_left_padding():
    check(small(attn_implementation="eager"), LEFT)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [(("11011100", "11110000"), "holes"), (("1111", "1111"), "under 5%"), (("1" * 12, "1" * 11 + "0"), "under 5%")],
)
def test_other_masks_run_in_full(rows, reason):
    check(small(), rows, kept=reason)


def test_an_empty_row_runs_in_full_unless_labels_show_that_it_is_unused():
    check(small().model, ("111110", "000000"), masked_hidden, kept="a row is all padding")


@pytest.mark.parametrize(("rows", "position"), [(RIGHT, 6), (LEFT, 5)], ids=["on a pad", "after the last pad"])
def test_a_position_with_a_loss_is_never_skipped(rows, position):
    def labelled(seed):
        batch = padded(rows, seed)
        batch["labels"][1, position] = 9
        return batch

    model = small()
    watch(model, padded(rows))
    assert_stocks(model, labelled, kept="a padded position has a loss")
    assert_stocks(model, lambda seed: padded(rows, seed))


def test_shifted_labels():
    check(small(), change=lambda batch: batch | {"shift_labels": batch["labels"].roll(-1, 1)})


def test_a_mask_that_numbers_its_documents_runs_in_full():
    check(small(), ("11122200", "11220000"), kept="other values than 0 and 1")


def test_a_square_mask_is_left_alone():
    model, batch = small(), padded()
    batch["attention_mask"] = batch["attention_mask"].bool()[:, None, None].expand(-1, 1, 8, -1).tril()
    watch(model, batch, steps=3)
    assert not unpad_entries()


@pytest.mark.parametrize("positions", [[[0, 1, 0, 1, 2, 9, 10, 11]], [[3, 4, 5, 6, 7, 8, 9, 10], [1] * 8, [8, 7] * 4]])
def test_the_scripts_own_positions(positions):
    """With a padding mask, stock does not take positions that start again for a new document."""
    check(small(), change=lambda batch: batch | {"position_ids": torch.tensor(positions, device=DEVICE)})


@pytest.mark.parametrize("window", [2, 8, 11])
def test_a_window(window):
    check(small("mistral", sliding_window=window), BOTH)


def test_embeddings_get_their_gradient():
    def script(model, batch):
        embedded = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
        loss = model(inputs_embeds=embedded, **batch).loss
        return {"loss": loss, "embeddings": torch.autograd.grad(loss, embedded, retain_graph=True)[0]}

    check(small(), script=script)


def test_skipped_positions_hold_zeros_and_are_counted():
    body, batch = small().model, padded()
    watch(body, batch, masked_hidden)
    hidden = body(**inputs(batch)).last_hidden_state
    assert torch.equal(hidden.any(-1), batch["attention_mask"].bool())
    assert [(entry.skipped_tokens, entry.tokens) for entry in unpad_entries()] == [(8, 24)]


def test_a_small_batch_is_not_even_read(monkeypatch):
    model = small()
    watch(model, padded())
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    monkeypatch.setattr("liger_autopatch.unpadding.watch.Watch.fetch", lambda _, read: read and pytest.fail("read"))
    step(model, padded())
    assert not skips() and "too small" in reasons()


def test_it_needs_attention():
    check(small(), kernels="unpad", kept="needs attention")


def test_a_missing_torch_name_keeps_the_padding(monkeypatch):
    monkeypatch.setitem(_torch.missing, _torch.Feature.UNPAD, "torch._gone")
    check(small(), kept="has no torch._gone")
