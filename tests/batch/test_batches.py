"""Which batches skip their padding, and that each gives stock's results either way."""

import pytest
import torch

from liger_autopatch.batch.unpadding import pattern
from liger_autopatch.core import runtime
from liger_autopatch.ops.attention import operation as attention
from liger_autopatch.ops.attention import pattern as attention_pattern
from tests.batch.harness import (
    BACKWARD,
    BOTH,
    KEPT,
    KERNELS,
    LEFT,
    MODES,
    NEVER,
    RIGHT,
    check,
    check_both,
    expecting,
    padded,
    reasons,
    small,
    step,
    trainers_loss,
    unpad_entries,
)
from tests.habits.harness import with_lora
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE

quick = pytest.mark.usefixtures("quick_attention")


def labelled_at(position):
    def change(batch):
        batch["labels"][1, position] = 9
        return batch

    return change


@pytest.mark.parametrize("rows", [RIGHT, LEFT, BOTH, ("11110000",), ("111110", "000000", "110000"), ("111", "110")])
def test_padding_is_skipped(rows):
    check_both(small(), rows)


def test_eager_attention_with_left_padding():
    """In eager attention, a padded position attends to its whole row."""
    check_both(small(attn_implementation="eager"), LEFT)


@quick
def test_only_the_real_tokens_reach_attention_under_trainer(monkeypatch):
    shapes, run = [], attention.run
    monkeypatch.setattr(attention, "run", lambda options, q, *rest: shapes.append(q.shape) or run(options, q, *rest))
    activate_afresh(KERNELS)
    step(small(num_hidden_layers=2), padded(), trainers_loss)
    assert [(rows, tokens) for rows, _, tokens, _ in shapes] == [(1, 16)] * 2


@quick
@pytest.mark.parametrize("script", MODES.values())
@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (("11011100", "11110000"), "holes"),
        (("11122200", "11220000"), "other values than 0 and 1"),
        (("1111", "1111"), "too little padding"),
        (("1" * 12, "1" * 11 + "0"), "too little padding"),
    ],
)
def test_other_masks_run_in_full(rows, reason, script):
    check(small(), rows, script, KEPT, reason)


@pytest.mark.parametrize(("rows", "position"), [(RIGHT, 3), (RIGHT, 6)], ids=["on the first pad", "on a later pad"])
def test_a_padded_position_with_a_loss_is_computed(rows, position):
    check_both(small(), rows, change=labelled_at(position))


def test_the_last_pad_on_the_left_predicts_the_first_token():
    check_both(small(), LEFT, change=labelled_at(5))


@quick
@pytest.mark.parametrize("script", MODES.values())
def test_a_pad_with_a_loss_that_attends_to_the_other_pads_keeps_them(script):
    check(small(attn_implementation="eager"), LEFT, script, KEPT, "sees no key", change=labelled_at(5))


@quick
def test_with_labels_on_all_the_padding_only_the_last_column_is_skipped():
    check(small(), script=trainers_loss, mode=NEVER, change=lambda batch: batch | {"labels": batch["input_ids"]})
    assert {12 * entry.uncomputed_tokens // entry.tokens for entry in unpad_entries()} == {1}


@quick
def test_shifted_labels():
    check_both(small(), change=lambda batch: batch | {"shift_labels": labelled_at(6)(batch)["labels"].roll(-1, 1)})


@quick
def test_a_dense_mask_is_left_alone():
    def dense_mask(batch):
        return batch | {"attention_mask": batch["attention_mask"].bool()[:, None, None].expand(-1, 1, 8, -1).tril()}

    check(small(), script=trainers_loss, mode=KEPT, change=dense_mask)


@quick
@pytest.mark.parametrize("positions", [[[0, 1, 0, 1, 2, 9, 10, 11]], [[3, 4, 5, 6, 7, 8, 9, 10], [1] * 8, [8, 7] * 4]])
def test_the_scripts_own_positions(positions):
    """With a padding mask, stock does not take positions that start again for a new document."""
    check_both(small(), change=lambda batch: batch | {"position_ids": torch.tensor(positions, device=DEVICE)})


@pytest.mark.parametrize("window", [2, 8, 11])
def test_a_window(window):
    check_both(small("mistral", sliding_window=window), BOTH)


@quick
@pytest.mark.parametrize("mode", MODES)
def test_embeddings_get_their_gradient(mode):
    def script(model, batch):
        embedded = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
        loss = MODES[mode](model, batch | {"inputs_embeds": embedded})["loss"]
        return {"loss": loss, "embeddings": torch.autograd.grad(loss, embedded, retain_graph=True)[0]}

    check(small(), script=script, mode=mode)


@quick
def test_the_share_counts_every_batch():
    model = small()
    activate_afresh(KERNELS)
    step(model, padded(), trainers_loss)
    step(model, padded())
    step(model, padded(("1" * 8,) * 3))
    step(model, {name: x for name, x in padded().items() if name != "attention_mask"})
    assert [(entry.uncomputed_tokens, entry.skipped_tokens, entry.tokens) for entry in unpad_entries()] == [(8, 16, 96)]


@quick
def test_a_small_batch_is_not_even_read(monkeypatch):
    activate_afresh(KERNELS)
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    monkeypatch.setattr(pattern, "has_holes", lambda _: pytest.fail("read"))
    with expecting(KEPT):
        step(small(), padded(), trainers_loss)
    assert "too little padding" in reasons()


@quick
@pytest.mark.parametrize(("least_work", "mode"), [((0, 0), BACKWARD), (pattern.LEAST_WORK_IN_BACKWARD, KEPT)])
def test_backward_alone_skips_only_where_the_gpu_has_much_to_do(monkeypatch, least_work, mode):
    model, batch = small(), padded(("1" * 160, "1" * 16 + "0" * 144))
    activate_afresh(KERNELS)
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    monkeypatch.setattr(pattern, "LEAST_WORK_IN_BACKWARD", least_work)
    with expecting(mode):
        step(model, batch)
    with expecting(NEVER):
        step(model, batch, trainers_loss)


@quick
def test_a_model_with_adapters_needs_more_padding_to_gain(monkeypatch):
    model = with_lora(small())
    activate_afresh(KERNELS)
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    for short_rows, mode in ((1, KEPT), (4, NEVER)):
        with expecting(mode):
            step(model, padded(("1" * 160, *["1" * 16 + "0" * 144] * short_rows)), trainers_loss)
    assert pattern._has_adapters(model.model) and not pattern._has_adapters(small().model)


def test_it_needs_attention():
    check(small(), mode=KEPT, reason="needs attention", kernels="unpad")


def test_stock_attention_gets_the_batchs_rows(monkeypatch):
    """On one long row, its scores would grow with the square of all the tokens."""

    def refuse(*args):
        raise runtime.Unsupported("no kernel")

    monkeypatch.setattr(attention, "run", refuse)
    shapes, plain = set(), attention_pattern.plain
    monkeypatch.setattr(attention_pattern, "plain", lambda mask: shapes.add(mask.shape[2:]) or plain(mask))
    model = small(attn_implementation="eager")
    check_both(model, LEFT)
    assert (8, 8) in shapes and (16, 16) not in shapes
