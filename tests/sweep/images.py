"""Trains one image-text type on padded batches with images, and notes how its padding and its tower are treated."""

from transformers import AutoModelForImageTextToText

from tests.support.image_text import image_layouts, tiny_image_model
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import (
    PLANS_WITH_IMAGES,
    SKIPPED_WITH_IMAGES,
    UNCOMPUTED_WITH_IMAGES,
)
from tests.sweep.padded import sweep_padded


def sweep_images(model_type, dtype):
    def build():
        require_tiny(model_type, AutoModelForImageTextToText)
        model = tiny_image_model(model_type, dtype)
        return model, image_layouts(model)

    kinds = SKIPPED_WITH_IMAGES, UNCOMPUTED_WITH_IMAGES, PLANS_WITH_IMAGES
    return sweep_padded(model_type, build, kinds, lacks_plan=lambda layer: not layer.planned_calls)
