"""Calls with images or audio never compute their padding, unless what the model makes of those could read it."""

import functools

import pytest
from transformers import AutoModelForImageTextToText
from transformers.models.llava import modeling_llava

from tests.batch.harness import BACKWARD, KEPT, KERNELS, NEVER, assert_stocks, padded, trainers_loss, with_logits
from tests.support.activation import activate_afresh
from tests.support.image_text import image_layouts
from tests.support.models import tiny_model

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


# Each reads the padding only in a call with images, which a dry run on text alone would not show.
READERS = {
    "by a branch": "if pixel_values is not None: outputs.loss = outputs.loss + outputs.logits.square().mean()",
    "by a mask": "if is_read is not None: outputs.loss = outputs.loss + outputs.logits[is_read].square().mean()",
    "by a count": "outputs.loss = outputs.loss + count * outputs.logits.square().mean()",
}
MODEL = """
class Reading(LlavaForConditionalGeneration):
    def forward(self, input_ids, attention_mask, labels, pixel_values=None):
        is_read, count = (None, 0) if pixel_values is None else (input_ids < 10, 2 * len(pixel_values) + 1)
        outputs = super().forward(input_ids, pixel_values, attention_mask, labels=labels)
        {}
        return outputs
"""


@pytest.mark.parametrize("reader", READERS)
def test_a_loss_that_reads_the_padding_only_with_images(reader):
    model, make_batch = with_images("llava")
    scope = dict(vars(modeling_llava))  # Only transformers' own code gets a dry run.
    exec(MODEL.format(READERS[reader]), scope)
    model.__class__ = scope["Reading"]

    def make_plain_batch(seed):
        return {name: x for name, x in make_batch(seed=seed).items() if name != "image_sizes"}

    assert_stocks(model, padded, trainers_loss, NEVER)
    assert_stocks(model, make_plain_batch, trainers_loss, KEPT)
