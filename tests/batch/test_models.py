"""Each kind of model gives stock's results, and skips its padding in the ways that its code allows."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from liger_autopatch.batch.padding import Padding
from tests.batch.harness import (
    BACKWARD,
    KEPT,
    KERNELS,
    LEFT,
    MODES,
    NEVER,
    RIGHT,
    check,
    check_both,
    inputs,
    masked_hidden,
    noise_like,
    small,
    trainers_loss,
)
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("quick_attention")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def classified(batch):
    return batch | {"labels": batch["input_ids"][:, -1] % 2}


@pytest.mark.parametrize("use_cache", [False, True])
def test_with_every_kernel(use_cache):
    check_both(small(use_cache=use_cache), kernels="all")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kernels", [KERNELS, slow("all")])
def test_checkpointing(reentrant, kernels):
    model = small(num_hidden_layers=2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_both(model, LEFT, kernels=kernels)


@pytest.mark.parametrize(("reentrant", "mode"), [(False, NEVER), (True, BACKWARD)])
def test_checkpointing_by_other_code(reentrant, mode):
    model = small(num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer._gradient_checkpointing_func = lambda run, x: checkpoint(lambda y: run(y), x, use_reentrant=reentrant)
    check(model, script=trainers_loss, mode=mode)


def test_bf16():
    check_both(small(dtype=torch.bfloat16))


@pytest.mark.parametrize("mode", MODES)
def test_autocast(mode):
    def script(model, batch):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
            return MODES[mode](model, batch)

    check(small(use_cache=True), script=script, mode=mode)


def test_padding_is_merged_in_the_dtype_of_the_real_tokens():
    """On a GPU under autocast, a KV cache widens the values that it returns."""
    real = torch.tensor([[True, False]])
    needed, skipped = torch.ones(1, 1, 8), torch.full((1, 1, 8), 2, dtype=torch.bfloat16)
    with torch.no_grad():
        assert Padding(real, real, real.device).merge(needed, skipped).tolist() == [[[1.0] * 8, [2.0] * 8]]


def test_tuples():
    check(small(), script=lambda model, batch: {"loss": model(**batch, return_dict=False)[0]})
    check(small(), script=trainers_loss, mode=NEVER, change=lambda batch: batch | {"return_dict": False})


@pytest.mark.parametrize("model_type", ["gpt2", "opt", slow("roberta"), slow("bart"), slow("marian")])
def test_absolute_positions(model_type):
    check_both(tiny_model(model_type, **{"is_decoder": True} if model_type == "roberta" else {}), LEFT)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "diffllama", "gpt_oss"])
def test_other_kinds_of_attention(model_type):
    check_both(tiny_model(model_type), LEFT)


@pytest.mark.parametrize("rows", [RIGHT, LEFT])
@pytest.mark.parametrize("model_type", ["bert", "modernbert", slow("roberta"), slow("distilbert")])
def test_an_encoder_classifies(model_type, rows):
    """It reads the first position, which may be padding. It returns nothing per token, so it needs no trainer."""
    check(tiny_model(model_type, AutoModelForSequenceClassification), rows, mode=NEVER, change=classified)


def test_an_encoder_classifies_by_a_masked_mean():
    model = tiny_model("modernbert", AutoModelForSequenceClassification, classifier_pooling="mean")
    check(model, mode=NEVER, change=classified)


def test_an_encoder_with_token_types_fills_masks():
    check_both(small("bert", AutoModelForMaskedLM), change=lambda x: x | {"token_type_ids": x["input_ids"] % 2})


def test_a_pooler_that_reads_padding():
    def script(body, batch):
        return masked_hidden(body, batch) | {"pooled": body(**inputs(batch)).pooler_output}

    check(small("bert", AutoModel), LEFT, script)


def test_tagging_with_labels_on_the_padding():
    def tagged(batch):
        has_label = batch["attention_mask"].bool() | (torch.arange(8, device=batch["labels"].device) == 6)
        return batch | {"labels": (batch["input_ids"] % 2).where(has_label, -100)}

    check_both(small("llama", AutoModelForTokenClassification, classifier_dropout=0.0), change=tagged)


@pytest.mark.slow
@pytest.mark.parametrize("script", MODES.values())
def test_an_encoder_decoder_skips_in_its_encoders_backward(script):
    check(tiny_model("bart", AutoModelForSeq2SeqLM, decoder_start_token_id=0), script=script)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("balanced", [False, True])
def test_experts(balanced, checkpointed):
    model = small("mixtral", num_hidden_layers=2, router_aux_loss_coef=1.0, output_router_logits=balanced)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    check(model, script=trainers_loss, mode=NEVER)
    check(model, mode=KEPT if balanced else BACKWARD)


def test_rope_that_depends_on_the_longest_position():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 6}
    model = small(head_dim=32, rope_scaling={"rope_type": "longrope", "factor": 2.0, "rope_theta": 1e4, **factors})
    check_both(model, ("11100000", "11111000"))


@pytest.mark.parametrize(("method", "mode"), [("lora", NEVER), slow("prompt", BACKWARD), slow("prefix", KEPT)])
def test_peft(method, mode):
    import peft

    model, task = small(), {"task_type": "CAUSAL_LM"}
    if method == "lora":
        model.gradient_checkpointing_enable({"use_reentrant": True})
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, **task)
    else:
        kind = peft.PromptTuningConfig if method == "prompt" else peft.PrefixTuningConfig
        config = kind(num_virtual_tokens=3, **task)
    check(peft.get_peft_model(model, config), script=trainers_loss, mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_sentence_transformers_pooling(pooling):
    layer = pytest.importorskip("sentence_transformers.sentence_transformer.modules").Pooling(64, pooling)

    def script(body, batch):
        features = inputs(batch) | {"token_embeddings": body(**inputs(batch))[0]}
        embedding = layer(features)["sentence_embedding"]
        return {"loss": (embedding * noise_like(embedding)).sum(), "embedding": embedding}

    check(small("bert", AutoModel), script=script)
