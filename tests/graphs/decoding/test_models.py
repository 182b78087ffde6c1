"""Kinds of layers, dtypes and adapters."""

import copy

import pytest
import torch
from transformers import AutoModelForImageTextToText

import liger_autopatch as la
from liger_autopatch.graphs.decoding.runs import NEW
from tests.graphs.decoding.harness import Loop, assert_like_stock, contents, model_of, require, with_lora
from tests.support import media
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls, pooled_differences
from tests.support.decoding import decoded, entries, forced_logits, generate, graphs, prompts, reasons
from tests.support.models import tiny_model
from tests.support.quantised import dequantised, in_4_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"attn_implementation": "eager", "sliding_window": 4, "attn_logit_softcapping": 2.0}),
        ("gemma3_text", {"sliding_window": 4}),
        ("gpt_oss", {"sliding_window": 4}),
        ("mixtral", {}),
        ("gpt2", {}),
        ("qwen3_5_text", {}),
        ("granitemoehybrid", {}),
        ("falcon_h1", {}),
        ("mamba2", {}),
    ],
)
def test_windows_caps_sinks_experts_and_recurrent_states(family, options):
    require(family, is_hybrid=family not in ("gemma2", "gemma3_text", "gpt2"))

    def script(model):
        outputs = generate(model, prompts(), return_dict_in_generate=True, output_logits=True)
        cache = outputs.get("cache") or outputs.get("past_key_values")
        return outputs.logits, cache and contents(cache)

    model = tiny_model(family, **options).eval()
    assert_like_stock(script, model, served=3 * model.config.num_hidden_layers)


@pytest.mark.parametrize(
    ("family", "make_batch"), [("qwen2_vl", media.patch_grid_batch), ("gemma3", media.merged_batch)]
)
def test_the_text_decoder_of_a_model_with_images(family, make_batch):
    model = tiny_model(family, AutoModelForImageTextToText).eval()
    batch = {name: value for name, value in make_batch(model).items() if name != "labels"}
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    layers = model.config.get_text_config().num_hidden_layers
    assert_like_stock(lambda model: forced_logits(model, batch), model, served=3 * layers)


def test_a_rope_that_depends_on_the_length():
    model = model_of(max_position_embeddings=7, rope_scaling={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    assert_like_stock(lambda model: Loop(model).logits(5), model, served=2 * 4)


def test_a_layer_that_cannot_be_served_leaves_the_others_their_graphs():
    def script(model):
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: 2 * y)
        return Loop(model).logits(4)

    own = assert_like_stock(script, model_of(layers=4), served=3 * 3, reason="self.mlp has a hook")
    assert graphs() == 2 and own is not None


def test_arguments_other_than_those_foreseen():
    """The second layer's mask is None like the first's, until the text is as long as its window."""
    model = model_of(
        "qwen3", layer_types=["full_attention", "sliding_attention"], use_sliding_window=True, sliding_window=6
    )

    def script(model):
        loop = Loop(model, prompts((2,)))
        return loop.logits(8), contents(loop.cache)

    assert_like_stock(script, model)
    assert decoded() >= 12


@pytest.mark.parametrize("kernels", ["decode", "all"])
def test_dropout_draws_stocks_masks(kernels):
    model = with_lora(model_of(), lora_dropout=0.3).train()
    assert_like_stock(
        lambda model: generate(model, prompts((5, 5)), do_sample=True), model, served=2 * 3, kernels=kernels
    )


def test_attention_dropout_runs_stock_code():
    model = model_of(attention_dropout=0.3).train()
    assert_like_stock(lambda model: Loop(model).logits(), model, served=0, reason="its attention has dropout")


def assert_accurate_logits(model, reference, autocast=None):
    def trials():
        for seed in range(4):
            with torch.autocast(DEVICE.type, autocast, autocast is not None):
                ours = forced_logits(model, prompts(seed=seed), 4)
                with la.disabled():
                    stock = forced_logits(model, prompts(seed=seed), 4)
            with la.disabled():
                exact = forced_logits(reference, prompts(seed=seed), 4)
            yield [{"logits": logits[2:]} for logits in (ours, stock, exact)]

    activate_afresh()
    assert not pooled_differences(trials())
    assert decoded() and {entry.reason for entry in entries()} == {NEW}, reasons()


@pytest.mark.parametrize(
    ("weights", "autocast", "has_lora"),
    [
        (BF16, None, False),
        (BF16, None, True),
        (BF16, BF16, True),
        (FP32, BF16, True),
        (FP32, BF16, False),
        (FP16, FP16, True),
    ],
)
def test_dtypes_and_unmerged_adapters_use_the_fused_kernels(weights, autocast, has_lora, launches):
    model = model_of("qwen3", layers=1, dtype=weights)
    model = (with_lora(model) if has_lora else model).train()
    model.enable_input_require_grads()  # TRL does, so the hidden states require gradients even without grad mode.
    assert_accurate_logits(model, copy.deepcopy(model).float(), autocast)
    assert {"_few_rows", "_decoding_attention"} <= set(launches)
    assert {"residual_norm", "qk_norm_rope", "shared_input"} <= set(kernel_calls(la.report()))


def test_qlora(launches):
    model = model_of(layers=1, dtype=BF16)
    model = with_lora(in_4_bits(model, model.model.layers, BF16)).train()
    assert_accurate_logits(model, dequantised(model).float(), BF16)
    assert {"_few_rows", "_unpack"} <= set(launches)


def test_experts_use_their_kernel():
    require("mixtral", is_hybrid=True)
    model = model_of("mixtral", layers=1)
    assert_like_stock(lambda model: forced_logits(model, prompts()), model, served=3, kernels="decode,moe")
    assert kernel_calls(la.report())["moe"] >= 3
