"""Whole steps against stock, padded positions included, for each kind of mask and of attention."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, DynamicCache

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.ops.attention import mask_pattern
from liger_autopatch.ops.attention import operation as attention
from tests.ops.attention.pattern.harness import (
    EAGER,
    LENGTH,
    SMALL,
    assert_only_the_kernel_ran,
    assert_same_bits,
    assert_stock_because,
    batches,
    calls,
    masks_given_to,
    ours_and_stock,
    own,
    padding,
    reasons,
    small,
)
from tests.ops.launches import recorded_launches
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.media import merged_batch
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock, run_step

slow = pytest.mark.slow


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("layout", ["right", "left", "a whole row", "packed"])
def test_padding_and_packing(layout, backend):
    model = small(attn_implementation=backend)
    masks = masks_given_to(model.model.layers[0])
    run_step(model, batches(layout)(model))
    assert masks[0].state.value is None, "the dense mask was built"
    with recorded_launches() as launched:
        assert_step_matches_stock(model, batches(layout))
    assert_only_the_kernel_ran()
    assert "attention_forward" in launched


@pytest.mark.parametrize("window", [5, LENGTH, LENGTH + 1])
def test_windows(window):
    assert_step_matches_stock(small("mistral", sliding_window=window), batches("dense"))
    assert_only_the_kernel_ran() if window <= LENGTH else assert_stock_because("no mask")


@pytest.mark.parametrize("layout", ["left", pytest.param("packed", marks=slow), pytest.param("dense", marks=slow)])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
@pytest.mark.parametrize(("model_type", "config"), [("gemma2", {"attn_logit_softcapping": 1.5}), ("gpt_oss", {})])
def test_caps_and_sinks(model_type, config, dtype, layout):
    model = small(model_type, dtype=dtype, num_hidden_layers=2, sliding_window=4, **EAGER, **config)
    assert_step_matches_stock(model, batches(layout))
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("backend", ["sdpa", pytest.param("eager", marks=slow)])
def test_image_blocks(backend):
    text = SMALL | {"num_hidden_layers": 2, "sliding_window": 3}
    config = {"text_config": text, "vision_config": {"num_hidden_layers": 1}, "mm_tokens_per_image": 4}
    model = tiny_model("gemma3", AutoModelForImageTextToText, attn_implementation=backend, **config)
    assert_step_matches_stock(model, lambda m, seed: merged_batch(m, seed) | {"attention_mask": padding("right")})
    assert calls()[0] >= 2 and reasons() in ("", "SDPA is faster where there is no mask")


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize(("model_type", "config"), [("bert", {}), ("modernbert", {"local_attention": 4})])
def test_encoders(model_type, config, backend):
    own("create_bidirectional_mask")
    model = tiny_model(model_type, AutoModelForMaskedLM, num_attention_heads=1, attn_implementation=backend, **config)
    assert_step_matches_stock(model, batches("right"))
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_cross_attention(backend):
    own("create_bidirectional_mask")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1, "decoder_attention_heads": 1}
    model = tiny_model("bart", AutoModelForSeq2SeqLM, attn_implementation=backend, **sizes)

    def batch(model, seed):
        return batches("right")(model, seed) | {"labels": tiny_batch(model, length=7, seed=seed)["labels"]}

    run_step(model, batch(model, 0))
    assert calls() == ((2, 1) if backend == "sdpa" else (3, 0))  # the decoder's own needs no mask
    assert_step_matches_stock(model, batch)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_queries_that_follow_a_cache(model_type):
    model = small(model_type, **({"sliding_window": 4} if model_type == "mistral" else {}))

    def batch(model, seed):
        whole, cache = batches("left")(model, seed), DynamicCache(config=model.config)
        with torch.no_grad(), la.disabled():
            model.double()(whole["input_ids"][:, :7], whole["attention_mask"][:, :7], past_key_values=cache)
        model.float()
        return whole | {name: whole[name][:, 7:] for name in ("input_ids", "labels")} | {"past_key_values": cache}

    def cast_cache(model, args, kwargs):
        for layer in kwargs["past_key_values"].layers if model.training and torch.is_grad_enabled() else ():
            layer.keys, layer.values = layer.keys.to(model.dtype), layer.values.to(model.dtype)

    model.register_forward_pre_hook(cast_cache, with_kwargs=True)
    assert_step_matches_stock(model, batch)
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_leaves_its_steps_to_stock(cache):
    model = small("mistral", sliding_window=16).eval()
    inputs = {"input_ids": tiny_batch(model)["input_ids"], "attention_mask": padding("left")}
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache, "disable_compile": True}
    ours = model.generate(**inputs, **options)
    assert sum(calls()) == 6 and "decoding" in reasons() and (cache or calls()[0] == 1)
    with la.disabled():
        assert torch.equal(ours, model.generate(**inputs, **options))


def test_one_model_is_patched_alone():
    la.deactivate()
    model, other = small(), small()
    la.apply(model, "attention")
    run_step(other, batches("right")(other))
    assert calls() == (0, 0)
    run_step(model, batches("right")(model))
    assert calls() == (1, 0)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_layers_keep_their_plans_and_fusions(backend):
    activate_afresh("all,-unpad")
    model = small("qwen3", use_cache=False, attn_implementation=backend)
    for layout in ("right", "middle", "packed"):
        run_step(model, batches(layout)(model))
    (layer,), ran = la.report().layers, kernel_calls(la.report())
    assert (layer.planned_calls, layer.unplanned_calls) == (3, 0)
    assert (ran["attention"], ran["qk_norm_rope"], ran["residual_norm"]) == (2, 3, 6)


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", torch.float32), ("gpt_oss", torch.bfloat16)])
def test_verification_covers_the_mask_and_the_kernel(model_type, dtype, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "2")
    monkeypatch.setenv("LIGER_STRICT", "1")
    activate_afresh("attention")
    model = small(model_type, dtype=dtype)
    run_step(model, batches("left")(model))
    (row,) = la.report().symbols
    assert (row.kernel_calls, row.verified_calls, row.reason) == (1, 1, None) and row.max_error > 0


@pytest.mark.parametrize("faulty", ["operation.run", "mask_pattern.learn"])
def test_verification_catches_a_fault(faulty, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    activate_afresh("attention")
    model = small()
    ours_and_stock()  # the builder is recognised before the fault comes
    reporting.reset()
    run, learn = attention.run, mask_pattern.learn
    faults = {
        "operation.run": lambda *args: 1.01 * run(*args),
        "mask_pattern.learn": lambda request, _=None: learn(request._replace(padding=None)),
    }
    monkeypatch.setattr(f"liger_autopatch.ops.attention.{faulty}", faults[faulty])
    assert_same_bits(model, batches("left")(model))
    assert_stock_because("verification failed")
