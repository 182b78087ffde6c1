"""Calls with images or audio never compute their padding, unless what the model makes of those could read it."""

import functools
import inspect

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText
from transformers.models.llava import modeling_llava

from liger_autopatch.batch.unpadding import dry_run
from tests.batch.harness import (
    BACKWARD,
    KEPT,
    KERNELS,
    NEVER,
    assert_stocks,
    noise_like,
    padded,
    skips,
    step,
    trainers_loss,
    unpad_entries,
    with_logits,
)
from tests.graphs import harness as graphs
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.configs import AUDIO_FRAMES, FIRST_SPECIAL_TOKEN, MEL_BINS, tiny_config
from tests.support.graphs import forced_replay
from tests.support.image_text import ROWS, image_layouts, with_placeholders
from tests.support.layouts import right_padded_batch
from tests.support.models import tiny_model

pytest.importorskip("transformers", minversion="5.17")  # Older releases take and return images in other forms.
pytestmark = pytest.mark.usefixtures("quick_attention")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def with_images(model_type, side="right-padded"):
    model = tiny_model(model_type, AutoModelForImageTextToText)
    make_batch = functools.partial(image_layouts(model)[side], model)
    activate_afresh(KERNELS)
    return model, make_batch


@pytest.mark.parametrize("side", ["right-padded", slow("left-padded")])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3", slow("paligemma"), slow("llava"), slow("qwen2_vl")])
def test_images(model_type, side):
    model, make_batch = with_images(model_type, side)
    for _ in range(2):  # The first call completes the proof, and the second finds it.
        assert_stocks(model, make_batch, trainers_loss, NEVER)
    assert_stocks(model, make_batch, with_logits, BACKWARD)


@pytest.mark.parametrize("reentrant", [False, slow(True)])
def test_features_that_are_added_between_checkpointed_layers(reentrant):
    model, make_batch = with_images("qwen3_vl")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_stocks(model, make_batch, trainers_loss, NEVER)
    assert_stocks(model, padded, trainers_loss, NEVER)


# Each has the model's class, its settings, and the frames and tokens of one clip.
AUDIO = {
    "qwen2_audio": ("Qwen2AudioForConditionalGeneration", {}, AUDIO_FRAMES, 8),
    "voxtral": ("VoxtralForConditionalGeneration", {"intermediate_size": 256}, AUDIO_FRAMES, 4),
    "qwen3_asr": ("Qwen3ASRForConditionalGeneration", {"output_dim": 64, "downsample_hidden_size": 8}, 100, 13),
}


@pytest.mark.parametrize("model_type", ["qwen2_audio", slow("voxtral"), slow("qwen3_asr")])
def test_audio(model_type):
    name, settings, frames, tokens = AUDIO[model_type]
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    config = tiny_config(model_type, audio_config=settings, audio_token_id=FIRST_SPECIAL_TOKEN)
    model = getattr(transformers, name)(config).to(DEVICE).train()
    masks = {"feature_attention_mask", "input_features_mask"} & set(inspect.signature(model.forward).parameters)

    def make_batch(seed):
        batch = with_placeholders(right_padded_batch(model, seed), FIRST_SPECIAL_TOKEN, tokens)[0]
        batch["input_features"] = noise_like(torch.empty(ROWS, MEL_BINS, frames, device=DEVICE))
        return batch | {name: torch.ones(ROWS, frames, dtype=torch.long, device=DEVICE) for name in masks}

    activate_afresh(KERNELS)
    assert_stocks(model, make_batch, trainers_loss, NEVER)
    assert_stocks(model, make_batch, with_logits, BACKWARD)


def test_layers_and_tower_are_replayed_under_lora():
    model, make_batch = with_images("qwen3_vl")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))

    def script(own):
        return [step(own, make_batch(seed=seed), trainers_loss) for seed in range(5)]

    with forced_replay():
        graphs.assert_like_eager(script, model, None, f"{KERNELS},replay")
    assert {entry.name for entry in graphs.entries() if entry.kernel_calls} == {
        "Qwen3VLTextDecoderLayer",
        "Qwen3VLVisionBlock",
    }
    assert all(entry.uncomputed_tokens == entry.skipped_tokens for entry in unpad_entries()) and skips() == 5


# Each reads the padding only in a call with images, which a dry run on text alone would not show.
READERS = {
    "by a branch": "if pixel_values is not None: outputs.loss = outputs.loss + outputs.logits.square().mean()",
    "by a mask": "if is_read is not None: outputs.loss = outputs.loss + outputs.logits[is_read].square().mean()",
    "by a count": "outputs.loss = outputs.loss + count * outputs.logits.square().mean()",
    "by a mask that is empty without images": "outputs.loss = outputs.loss + outputs.logits[is_marked].square().sum()",
}
MODEL = """
class Reading(LlavaForConditionalGeneration):
    def forward(self, input_ids, attention_mask, labels, pixel_values=None):
        is_read, count = (None, 0) if pixel_values is None else (input_ids < 10, len(pixel_values))
        is_marked = (input_ids < 10) & (count > 0)
        is_bright = pixel_values is not None and bool(pixel_values.mean() > 1)
        outputs = super().forward(input_ids, pixel_values, attention_mask, labels=labels)
        {}
        return outputs
"""


def reading(line):
    """A model with this line at the end of its `forward`, and a maker of its batches with an image in each row."""
    model, make_batch = with_images("llava")
    scope = dict(vars(modeling_llava))  # Only transformers' own code gets a dry run.
    exec(MODEL.format(line), scope)
    model.__class__ = scope["Reading"]

    def make_plain_batch(seed):
        return {name: x for name, x in make_batch(seed=seed).items() if name != "image_sizes"}

    return model, make_plain_batch


@pytest.mark.parametrize("reader", READERS)
def test_a_loss_that_reads_the_padding_only_with_images(reader):
    model, make_batch = reading(READERS[reader])
    assert_stocks(model, padded, trainers_loss, NEVER)
    assert_stocks(model, make_batch, trainers_loss, KEPT)


def test_a_proof_does_not_cover_images_that_take_another_branch():
    model, make_batch = reading("if is_bright: outputs.loss = outputs.loss + outputs.logits.square().mean()")

    def make_bright_batch(seed):
        batch = make_batch(seed)
        return batch | {"pixel_values": batch["pixel_values"] + 2}

    for _ in range(2):
        assert_stocks(model, make_batch, trainers_loss, NEVER)
    assert_stocks(model, make_bright_batch, trainers_loss, KEPT)


def test_images_videos_and_text_in_turn_repeat_no_dry_run(monkeypatch):
    model, make_batch = with_images("qwen3_vl", "left-padded")

    def make_video_batch(seed):
        batch = make_batch(seed=seed)
        batch["input_ids"][batch["mm_token_type_ids"] == 1] = model.config.video_token_id
        batch["mm_token_type_ids"] *= 2
        batch["pixel_values_videos"], batch["video_grid_thw"] = batch.pop("pixel_values"), batch.pop("image_grid_thw")
        return batch

    makers = make_batch, make_video_batch, padded
    for make in 2 * makers:
        step(model, make(seed=0), trainers_loss)
    monkeypatch.delattr(dry_run, "prove")
    for make in makers:
        assert_stocks(model, make, trainers_loss, NEVER)


def test_features_that_the_script_computed_after_a_call_without_any():
    model, make_batch = with_images("qwen3_vl")
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        pytest.skip("this transformers takes no precomputed features")

    def with_features(model, batch):
        pixels = batch.pop("pixel_values")
        has_images = bool(batch["mm_token_type_ids"].any())
        found = {"image": model.model.get_image_features(pixels, batch["image_grid_thw"])} if has_images else {}
        return trainers_loss(model, batch | {"mm_encoder_outputs": found})

    def make_text_batch(seed):
        batch = make_batch(seed=seed)
        batch["input_ids"][batch["mm_token_type_ids"] == 1] = 7
        return batch | {"mm_token_type_ids": 0 * batch["mm_token_type_ids"]}

    for _ in range(2):
        assert_stocks(model, make_text_batch, with_features, NEVER)
    assert_stocks(model, make_batch, with_features, NEVER)
