"""Batches with images or audio for the tiny multimodal models. Each maker takes `(model, seed=)`, like `tiny_batch`."""

import inspect

import torch

from tests.support.configs import AUDIO_FRAMES, IMAGE, MEL_BINS, PATCH
from tests.support.models import tiny_batch

GRID = IMAGE // PATCH


def _noise(model, seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(model.device, model.dtype)


def _text_with_placeholders(model, seed, count):
    """Each row has `count` image tokens from its third position on, and no labels for them."""
    batch = tiny_batch(model, length=count + 8, seed=seed)
    batch["input_ids"][:, 2 : 2 + count] = model.config.image_token_id
    batch["labels"][:, 2 : 2 + count] = -100
    return batch


def _if_accepted(model, **inputs):
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def image_batch(model, seed=0):
    return {"pixel_values": _noise(model, seed, 2, 3, IMAGE, IMAGE)}


def sized_image_batch(model, seed=0):
    return image_batch(model, seed) | {"image_sizes": torch.tensor([[IMAGE, IMAGE]] * 2, device=model.device)}


def caption_batch(model, seed=0):
    """The image comes before the text and has no placeholder."""
    return tiny_batch(model, seed=seed) | image_batch(model, seed)


def placeholder_batch(model, seed=0, tokens=GRID * GRID, images=image_batch):
    batch = _text_with_placeholders(model, seed, tokens)
    is_image = (batch["input_ids"] == model.config.image_token_id).long()
    return batch | images(model, seed) | _if_accepted(model, token_type_ids=is_image, mm_token_type_ids=is_image)


def merged_batch(model, seed=0, images=image_batch):
    """Two by two patches make one token."""
    return placeholder_batch(model, seed, GRID * GRID // 4, images)


def merged_sized_batch(model, seed=0):
    return merged_batch(model, seed, sized_image_batch)


def patch_grid_batch(model, seed=0):
    """Images as one flat list of patches, with their grids."""

    def images(model, seed):
        values = 3 * model.config.vision_config.temporal_patch_size * PATCH * PATCH
        return {
            "pixel_values": _noise(model, seed, 2 * GRID * GRID, values),
            "image_grid_thw": torch.tensor([[1, GRID, GRID]] * 2, device=model.device),
        }

    batch = merged_batch(model, seed, images)
    batch["input_ids"][:, 1] = model.config.vision_start_token_id
    return batch


def tiled_batch(model, seed=0):
    """Images in tiles, which the text reads through cross-attention."""
    batch, tiles = tiny_batch(model, seed=seed), model.config.vision_config.max_num_tiles
    ones = {"dtype": torch.long, "device": model.device}
    return batch | {
        "pixel_values": _noise(model, seed, 2, 1, tiles, 3, IMAGE, IMAGE),
        "aspect_ratio_ids": torch.ones(2, 1, **ones),
        "aspect_ratio_mask": torch.ones(2, 1, tiles, **ones),
        "cross_attention_mask": torch.ones(*batch["input_ids"].shape, 1, tiles, **ones),
    }


def audio_batch(model, seed=0):
    features = _noise(model, seed, 2, MEL_BINS, AUDIO_FRAMES)
    return {"input_features": features, "labels": tiny_batch(model, seed=seed)["labels"]}
