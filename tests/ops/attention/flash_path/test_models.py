"""Models with flash attention keep their plans, skipped padding, shared prefixes, replay and decoding graphs."""

import functools
from unittest import mock

import pytest
import torch
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    DataCollatorWithFlattening,
)

import liger_autopatch as la
from liger_autopatch.ops.attention import operation
from tests.batch import harness as unpad
from tests.batch.sharing import harness as sharing
from tests.batch.test_trainers import lora, sft_trainer, trained
from tests.graphs import harness as replay
from tests.graphs.decoding import harness as decoding
from tests.integrations.conftest import _fresh_accelerate, _offline  # noqa: F401
from tests.integrations.loops import llama
from tests.integrations.runs import compare
from tests.ops.attention.pattern.harness import assert_only_the_kernel_ran, assert_stock_because
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.decoding import forced_decoding, generate, prompts, whole_calls
from tests.support.flash import HUB, with_flash
from tests.support.graphs import forced_replay
from tests.support.image_text import image_layouts
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("quick_attention")
REPLAY = "attention,replay,residual_norm,shared_prefix"
WINDOW = {"sliding_window": 3}
FAMILIES = {
    "llama": lambda: with_flash(unpad.small(num_hidden_layers=2)),
    "bf16": lambda: with_flash(unpad.small(dtype=torch.bfloat16)),  # On a GPU, this one gets torch's flash kernel.
    "a window": lambda: with_flash(unpad.small("mistral", **WINDOW), HUB),
    "a soft-cap": lambda: with_flash(unpad.small("gemma2", attn_logit_softcapping=0.5, **WINDOW)),
    "sinks": lambda: with_flash(unpad.small("gpt_oss", **WINDOW), "flash_attention_3"),
    "an encoder": lambda: with_flash(unpad.small("bert", AutoModelForMaskedLM)),
    "an encoder with a window": lambda: with_flash(
        unpad.small("modernbert", AutoModelForMaskedLM, num_hidden_layers=2, local_attention=4)
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", unpad.MODES)
def test_padding_is_skipped(family, mode):
    unpad.check(FAMILIES[family](), unpad.BOTH, unpad.MODES[mode], mode)
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_padded_position_with_a_loss_is_computed_under_checkpointing(is_reentrant):
    model = with_flash(unpad.small(use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})

    def with_every_label(batch):
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    unpad.check_both(model, unpad.LEFT, change=with_every_label)
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("model_type", ["qwen3_vl", pytest.param("llava", marks=pytest.mark.slow)])
def test_images(model_type):
    model = with_flash(tiny_model(model_type, AutoModelForImageTextToText))
    activate_afresh(unpad.KERNELS)
    make_batch = functools.partial(image_layouts(model)["right-padded"], model)
    unpad.assert_stocks(model, make_batch, unpad.trainers_loss, unpad.NEVER)
    assert_only_the_kernel_ran()


def test_the_dry_run_calls_no_flash_kernel(monkeypatch):
    """The stand-in runs on a CPU, but the real package does not."""
    import flash_attn

    from liger_autopatch.batch.unpadding import dry_run

    def prove(*args, stock=dry_run.prove, **kwargs):
        with mock.patch.object(flash_attn, "_attend", None):
            return stock(*args, **kwargs)

    monkeypatch.setattr(dry_run, "prove", prove)
    unpad.check(FAMILIES["llama"](), unpad.BOTH, unpad.trainers_loss, unpad.NEVER)


def test_a_model_that_does_not_tell_flash_of_its_masks_window():
    model = with_flash(unpad.small("qwen3", use_sliding_window=True, layer_types=["sliding_attention"], **WINDOW))
    model.model.layers[0].self_attn.sliding_window = None
    unpad.check_both(model, unpad.BOTH)
    assert_stock_because("not the one that its mask was built for")


def test_dropout_gets_the_kernel_where_padding_is_skipped(monkeypatch):
    rates, run = [], operation.run
    monkeypatch.setattr(operation, "run", lambda options, *args: rates.append(options.dropout) or run(options, *args))
    activate_afresh(unpad.KERNELS)
    with unpad.expecting(unpad.NEVER):
        unpad.step(with_flash(unpad.small(attention_dropout=0.25)), unpad.padded(), unpad.trainers_loss)
    assert rates == [0.25]


def test_verification_passes(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    activate_afresh(unpad.KERNELS)
    with unpad.expecting(unpad.NEVER):
        unpad.step(FAMILIES["a window"](), unpad.padded(unpad.BOTH), unpad.trainers_loss)
    assert {entry.kernel for entry in la.report().symbols if entry.verified_calls} == {"attention", "unpad"}


def test_a_flat_rows_mask_never_reaches_stock_flash():
    model = with_flash(unpad.small(use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    activate_afresh(unpad.KERNELS)
    loss = unpad.trainers_loss(model, unpad.padded())["loss"]
    la.deactivate()
    with pytest.raises(RuntimeError, match="Switch them after backward"):
        loss.backward()


@pytest.mark.parametrize(
    ("rows", "copies", "script", "mode", "options"),
    [
        (sharing.PAIRS, 7, unpad.trainers_loss, unpad.NEVER, {}),
        (sharing.PAIRS, 7, unpad.with_logits, unpad.BACKWARD, WINDOW),
        (sharing.UNPADDED, 6, unpad.with_logits, unpad.KEPT, WINDOW),
    ],
)
def test_prefixes_are_shared(rows, copies, script, mode, options):
    sharing.check(with_flash(sharing.small("mistral", **options)), rows, copies, script, mode)
    assert_only_the_kernel_ran()


def test_nothing_is_shared_if_only_the_mask_is_causal():
    model = with_flash(sharing.small())
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    sharing.check(model, sharing.PAIRS, 0, unpad.trainers_loss, unpad.KEPT, "its flash attention is not")


def documents(seed):
    """The number of documents and of tokens changes with the seed."""
    lengths = [(3, 4, 2), (5, 5), (2, 2, 3, 4), (6, 1, 2), (4, 6)][seed % 5]
    return [
        {"input_ids": replay.dense(length, seed + at)["input_ids"][0].tolist()} for at, length in enumerate(lengths)
    ]


def flattened(seed, **options):
    batch = DataCollatorWithFlattening(**options)(documents(seed))
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}


def assert_replayed(model, make_batch, kernels):
    with la.disabled():
        stock = [replay.step(model, make_batch(seed)) for seed in range(7)]
    activate_afresh(kernels)
    with forced_replay():
        ours = [replay.step(model, make_batch(seed)) for seed in range(7)]
    replay.assert_close(ours, stock, 2e-5)
    assert replay.replays() >= 4, replay.reasons()
    assert not any(layer.unplanned_calls for layer in la.report().layers)
    assert_only_the_kernel_ran()


BATCHES = {
    "dense": lambda seed: replay.dense(9 + seed % 2, seed),
    "one row": lambda seed: replay.dense(9 + seed % 2, seed, rows=1),
    "padded": lambda seed: unpad.padded([row + "0" * (1 + seed % 2) for row in unpad.BOTH], seed),
    "position_ids": flattened,
    "cu_seq_lens": lambda seed: flattened(seed, return_flash_attn_kwargs=True),
    "shared prefixes": lambda seed: sharing.batch_of(sharing.UNPADDED, seed),
    "sometimes packed": lambda seed: flattened(seed) | ({} if seed % 3 else {"position_ids": None}),
}


@pytest.mark.parametrize(
    ("kind", "checkpointing", "kernels"),
    [(kind, None, REPLAY) for kind in BATCHES] + [("cu_seq_lens", False, REPLAY), ("padded", False, f"{REPLAY},unpad")],
)
def test_layers_are_replayed(kind, checkpointing, kernels):
    assert_replayed(with_flash(replay.model_of("mistral", 2, checkpointing, **WINDOW)), BATCHES[kind], kernels)


def test_layers_share_one_plan():
    from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
    from liger_autopatch.layer.pattern import LayerFinder

    activate_afresh("attention,residual_norm")
    replay.step(with_flash(replay.model_of(layers=3)), replay.dense())
    finders = [x for each in DISPATCHERS.values() for x in each.finders.values() if isinstance(x, LayerFinder)]
    assert sum(map(len, finders)) == 1


@pytest.mark.parametrize(
    ("kind", "kernels", "reason"),
    [
        ("padded", replay.LIGHT, "needs attention to be selected"),
        ("padded", REPLAY, "runs stock code, since it has dropout"),
        ("cu_seq_lens", REPLAY, "runs stock code, since it has dropout"),
    ],
)
def test_stock_flash_is_not_replayed_where_it_reads_a_mask_or_documents(kind, kernels, reason):
    def script(model):
        return [replay.step(model, BATCHES[kind](10 * turn)) for turn in range(4)]

    with forced_replay():
        replay.assert_like_eager(script, with_flash(replay.model_of(attention_dropout=0.25)), 0, kernels)
    assert reason in replay.reasons() and "failed" not in replay.reasons()


@pytest.mark.parametrize("family", ["llama", "a window", "a soft-cap", "sinks"])
def test_decoding_runs_from_graphs(family):
    def script(model):
        outputs = generate(model, prompts(), 7, output_logits=True, return_dict_in_generate=True)
        return outputs.sequences, outputs.logits

    with forced_decoding():
        decoding.assert_like_stock(script, FAMILIES[family]().eval(), kernels="decode,attention")
    assert whole_calls() or family != "llama"


def test_decoding_stays_stock_if_the_cache_outgrows_the_window():
    model = with_flash(decoding.model_of("qwen3", 1))
    model.model.layers[0].self_attn.sliding_window = 2
    with forced_decoding():
        decoding.assert_like_stock(lambda own: decoding.Loop(own).logits(), model, 0, "window shows")


@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}], ids=str)
def test_trls_sft(tmp_path, options):
    pytest.importorskip("trl", minversion="1.20")
    run = compare(
        lambda: trained(sft_trainer(tmp_path, with_flash(llama()), lora(), **options)), "attention,unpad,lora"
    )
    run.assert_same()
    run.assert_ran("attention", "lora")
    assert bool(options) != any(row["uncomputed_tokens"] for row in run.rows("unpad"))


def translation(seed, rows=unpad.RIGHT):
    batch = unpad.padded(rows, seed, pad=1)
    return batch | {"labels": replay.dense(4 + seed % 2, seed, len(rows))["labels"]}


def test_an_encoder_decoder_skips_its_encoders_padding():
    model = with_flash(tiny_model("bart", AutoModelForSeq2SeqLM))
    activate_afresh(unpad.KERNELS)
    unpad.assert_stocks(model, translation, unpad.trainers_loss, unpad.NEVER)


def test_an_encoder_decoder_is_replayed():
    pytest.importorskip("transformers", minversion="5.27")
    assert_replayed(with_flash(tiny_model("bart", AutoModelForSeq2SeqLM)), translation, REPLAY)
    assert {entry.name for entry in replay.entries() if entry.kernel_calls} == {"BartEncoderLayer", "BartDecoderLayer"}


@pytest.mark.slow
def test_a_tower_with_cu_seq_lens_is_replayed():
    model = with_flash(tiny_model("qwen3_vl", AutoModelForImageTextToText))
    assert_replayed(model, lambda seed: image_layouts(model)["right-padded"](model, seed=seed), REPLAY)
    assert "Qwen3VLVisionBlock" in {entry.name for entry in replay.entries() if entry.kernel_calls}


def test_a_flash_attention_class_of_the_models_own_reads_stocks_mask():
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
    from transformers.models.falcon import modeling_falcon

    if not hasattr(modeling_falcon, "FalconFlashAttention2"):
        pytest.skip("this transformers gives Falcon the shared function")
    model = with_flash(unpad.small("falcon"))
    model.transformer.h[0].self_attention = modeling_falcon.FalconFlashAttention2(model.config, 0).to(DEVICE)
    lazy_import_flash_attention("flash_attention_2")
    unpad.check(model, unpad.BOTH, unpad.trainers_loss, unpad.KEPT, "has no plan")
