"""Each kind of model either is proven to run on one row, or keeps its padding and says why."""

import functools
import sys

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from tests.support import media
from tests.support.models import tiny_model
from tests.unpad.harness import (
    KERNELS,
    LEFT,
    RIGHT,
    assert_stocks,
    check,
    inputs,
    masked_hidden,
    noise_like,
    own_loss,
    padded,
    small,
    watch,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def classified(batch):
    return batch | {"labels": batch["input_ids"][:, -1] % 2}


def test_with_every_kernel():
    check(small(use_cache=False), kernels="all")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = small()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, LEFT)


def test_bf16():
    check(small(dtype=torch.bfloat16))


def test_tuples():
    check(small(), script=lambda model, batch: {"loss": model(**batch, return_dict=False)[0]})


@pytest.mark.parametrize("model_type", ["gpt2", "opt", slow("roberta"), slow("bart"), slow("marian")])
def test_absolute_positions(model_type):
    check(tiny_model(model_type, **{"is_decoder": True} if model_type == "roberta" else {}), LEFT)


@pytest.mark.parametrize("model_type", ["bert", "roberta", slow("distilbert"), slow("modernbert")])
def test_an_encoder_classifies(model_type):
    check(tiny_model(model_type, AutoModelForSequenceClassification), change=classified)


def test_an_encoder_with_token_types_fills_masks():
    def with_types(batch):
        return batch | {"token_type_ids": batch["input_ids"] % 2}

    check(small("bert", AutoModelForMaskedLM), change=with_types)


def test_a_pooler_that_reads_padding():
    check(small("bert", AutoModel), LEFT, masked_hidden, kept="pooler reads each row's first position")


def test_a_decoder_classifies():
    check(small("llama", AutoModelForSequenceClassification, pad_token_id=0), change=classified)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_an_encoder_decoder_skips_in_its_encoder(model_type):
    check(tiny_model(model_type, AutoModelForSeq2SeqLM, decoder_start_token_id=0))


@pytest.mark.parametrize("balanced", [False, True])
def test_experts(balanced):
    def script(model, batch):
        outputs = model(**batch, output_router_logits=balanced)
        return {"loss": outputs.loss} | ({"balancing loss": outputs.aux_loss} if balanced else {})

    check(small("mixtral", router_aux_loss_coef=1.0), script=script)


def test_a_balancing_loss_that_counts_padding_is_watched_when_it_first_comes():
    def script(model, batch):
        outputs = model(**batch, output_router_logits=True)
        return {"loss": outputs.loss + outputs.router_logits[0].square().mean()}

    model = small("mixtral")
    watch(model, padded())
    assert_stocks(model, script=script, kept="a gradient reaches its padded positions")


def hybrid(model_type="lfm2"):
    return tiny_model(model_type, **{"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {})


@pytest.mark.parametrize("model_type", ["lfm2", slow("qwen3_next"), slow("bamba"), slow("falcon_h1")])
def test_convolutions_and_scans_run_in_rows(model_type):
    check(hybrid(model_type), ("111111", "110000", "111100"))


@pytest.mark.parametrize(("reentrant", "kept"), [(False, None), (True, "reentrant")])
@pytest.mark.parametrize("kernels", [KERNELS, slow("all")])
def test_a_checkpointed_convolution(reentrant, kept, kernels):
    model = hybrid()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, kept=kept, kernels=kernels)


@pytest.mark.parametrize(("rows", "kept"), [(LEFT, None), (("00011111",), "a lone row")])
def test_a_convolution_that_begins_in_padding(rows, kept):
    check(hybrid(), rows, kept=kept)


def test_a_convolution_that_does_not_mask_its_padding(monkeypatch):
    model = hybrid()
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_mask_to_padding_states", lambda x, mask: x)
    check(model, LEFT, kept="documents mix")


@pytest.mark.parametrize(("rows", "kept"), [(RIGHT, None), (("11100000", "11111000"), "highest position")])
def test_rope_that_depends_on_the_longest_position(rows, kept):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 6}
    check(small(rope_scaling={"rope_type": "longrope", "factor": 2.0, "rope_theta": 1e4, **factors}), rows, kept=kept)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [RIGHT, LEFT])
def test_chunked_attention(rows):
    check(tiny_model("llama4_text", attention_chunk_size=3), rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "make_batch", "kept"),
    [
        ("llava", media.placeholder_batch, None),
        ("qwen2_vl", media.patch_grid_batch, None),
        ("gemma3", functools.partial(media.placeholder_batch, tokens=4), "pixel_values"),
        ("gemma3", lambda model, seed: padded(("1" * 8,) * 2, seed), None),
    ],
    ids=["llava", "qwen2_vl", "image blocks", "text only"],
)
def test_multimodal(model_type, make_batch, kept):
    model = tiny_model(model_type, AutoModelForImageTextToText)

    def with_padding(seed):
        batch = make_batch(model, seed=seed)
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][0, -4:], batch["labels"][0, -4:] = 0, -100
        return batch

    watch(model, with_padding(0), steps=3 if model_type == "gemma3" else 2)
    assert_stocks(model, with_padding, kept=kept)


@pytest.mark.parametrize(("method", "kept"), [("lora", None), slow("prompt", None), slow("prefix", "KV cache")])
def test_peft(method, kept):
    import peft

    model, task = small(), {"task_type": "CAUSAL_LM"}
    if method == "lora":
        model.gradient_checkpointing_enable({"use_reentrant": True})
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, **task)
    else:
        config = (peft.PromptTuningConfig if method == "prompt" else peft.PrefixTuningConfig)(
            num_virtual_tokens=3, **task
        )
    check(peft.get_peft_model(model, config), script=own_loss, kept=kept)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_sentence_transformers_pooling(pooling):
    layer = pytest.importorskip("sentence_transformers.sentence_transformer.modules").Pooling(64, pooling)

    def script(body, batch):
        features = inputs(batch) | {"token_embeddings": body(**inputs(batch))[0]}
        embedding = layer(features)["sentence_embedding"]
        return {"loss": (embedding * noise_like(embedding)).sum(), "embedding": embedding}

    check(small("bert", AutoModel), script=script)


def test_a_head_from_a_mixin_lends_its_labels():
    def tagged(batch, on_padding=False):
        return batch | {"labels": (batch["input_ids"] % 2).where(batch["attention_mask"].bool() | on_padding, -100)}

    model = small("llama", AutoModelForTokenClassification, classifier_dropout=0.0)
    check(model, change=tagged)
    assert_stocks(model, lambda seed: tagged(padded(seed=seed), True), kept="a padded position has a loss")
