"""Well-known families, other task heads, and one model for each variant of each pattern."""

import re

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import liger_autopatch as la
from tests.support import media
from tests.support.compare import DEVICE, kernel_calls
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock

LOSS = "fused_linear_cross_entropy"
DECODER = f"rms_norm rope swiglu {LOSS}"
GEMMA = f"rms_norm rope geglu {LOSS}"
# transformers 4 keeps experts as a list of gated MLPs.
EXPERTS = "swiglu" if transformers.__version__.startswith("4.") else "moe"
# A kernel's work may be done by a fusion that contains it.
CONTAINS = {"qk_norm_rope": {"rms_norm", "rope"}}
# Formulas that differ in where they round are alike in fp32, but the interpreter is slow: bf16 is left to the GPU.
DTYPES = [pytest.param(torch.float32, id="fp32"), pytest.param(torch.bfloat16, id="bf16", marks=pytest.mark.gpu)]

CAUSAL_FAMILIES = {
    "codegen": f"rope activation {LOSS}",
    "falcon": f"rope {LOSS}",
    "gemma": GEMMA,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gpt2": f"activation {LOSS}",
    "gpt_bigcode": LOSS,
    "gptj": f"rope activation {LOSS}",
    "granite": DECODER,
    "llama": DECODER,
    "mistral": DECODER,
    "mixtral": f"rms_norm rope {EXPERTS} {LOSS}",
    "mpt": LOSS,
    "olmo2": DECODER,
    "phi": f"rope activation {LOSS}",
    "phi3": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER,
    "starcoder2": f"rope {LOSS}",
}
OTHER_FAMILIES = {
    "gemma3": (AutoModelForImageTextToText, media.merged_batch, GEMMA),
    "internvl": (AutoModelForImageTextToText, media.merged_batch, DECODER),
    "llava": (AutoModelForImageTextToText, media.placeholder_batch, DECODER),
    "mistral3": (AutoModelForImageTextToText, media.merged_sized_batch, DECODER),
    "mllama": (AutoModelForImageTextToText, media.tiled_batch, DECODER),
    "pixtral": (AutoModel, media.sized_image_batch, "rms_norm rope geglu"),
    "qwen2_vl": (AutoModelForImageTextToText, media.patch_grid_batch, DECODER),
    "t5": (transformers.AutoModelForSeq2SeqLM, tiny_batch, f"rms_norm {LOSS}"),
    "whisper": (transformers.AutoModelForSpeechSeq2Seq, media.audio_batch, LOSS),
    "bert": (transformers.AutoModelForMaskedLM, tiny_batch, LOSS),
    "bart": (transformers.AutoModelForSeq2SeqLM, tiny_batch, LOSS),
}
# Variants that no family above has: the model, a pattern for the symbol that spells the variant, and its kernel.
VARIANTS = {
    "norm without weight": ("llama4_text", "Llama4Text(L2|WeightlessRMS)Norm", "rms_norm"),
    "gated norm": ("qwen3_next", "Qwen3NextRMSNormGated", "rms_norm"),
    "hand-written layer norm": ("cohere", "CohereLayerNorm", "layer_norm"),
    "interleaved rope in fp32": ("cohere", "apply_rotary_pos_emb", "rope"),
    "partial interleaved rope": ("glm", "apply_rotary_pos_emb", "rope"),
    "rope cast back": ("olmo", "apply_rotary_pos_emb", "rope"),
    "rope of one tensor": ("gemma3n_text", "apply_rotary_pos_emb", "rope"),
    "rope that de-interleaves": ("deepseek_v3", "apply_rotary_pos_emb_interleave", "rope"),
    "squared relu": ("nemotron", "ReLUSquaredActivation", "activation"),
    "experts with clamp and biases": ("gpt_oss", "GptOssExperts", "moe"),
}


def assert_kernels_ran(expected):
    ran = set(kernel_calls(la.report()))
    ran = ran.union(*(parts for fusion, parts in CONTAINS.items() if fusion in ran))
    assert set(expected.split()) <= ran, la.report()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
def test_causal_family_matches_stock(patched, family, dtype):
    assert_step_matches_stock(tiny_model(family, dtype=dtype))
    assert_kernels_ran(CAUSAL_FAMILIES[family])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_multimodal_masked_or_seq2seq_family_matches_stock(patched, family, dtype):
    auto_class, make_batch, expected = OTHER_FAMILIES[family]
    assert_step_matches_stock(tiny_model(family, auto_class, dtype), make_batch)
    assert_kernels_ran(expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gets_its_kernel(patched, variant, dtype):
    model_type, symbol, kernel = VARIANTS[variant]
    la.activate(kernel)
    assert_step_matches_stock(tiny_model(model_type, AutoModelForCausalLM, dtype))
    rows = [row for row in la.report().as_dict()["symbols"] if re.fullmatch(symbol, row["name"])]
    assert any(row["kernel"] == kernel and row["kernel_calls"] for row in rows), la.report()


def _integers(seed, below, *shape):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


TASKS = {
    "AutoModel": lambda seed: {},
    "AutoModelForSequenceClassification": lambda seed: {"labels": _integers(seed, 2, 2)},
    "AutoModelForTokenClassification": lambda seed: {"labels": _integers(seed, 2, 2, 12)},
    "AutoModelForQuestionAnswering": lambda seed: {
        "start_positions": _integers(seed, 6, 2),
        "end_positions": 6 + _integers(seed, 6, 2),
    },
}


@pytest.mark.parametrize("task", TASKS)
def test_other_task_heads_get_the_kernels_of_the_body(patched, task):
    def make_batch(model, seed):
        return {"input_ids": tiny_batch(model, seed=seed)["input_ids"]} | TASKS[task](seed)

    model = tiny_model("llama", getattr(transformers, task), pad_token_id=0, classifier_dropout=0.0)
    assert_step_matches_stock(model, make_batch)
    assert_kernels_ran("rms_norm rope swiglu")
