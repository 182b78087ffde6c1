"""Padded batches with an image in each row, for any image-text type. Its input format is found by trying each."""

import functools
import inspect
import itertools
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

import liger_autopatch as la
from tests.support.configs import IMAGE, PATCH, tiny_config
from tests.support.layouts import IGNORED, left_padded_batch, right_padded_batch
from tests.support.media import GRID
from tests.support.models import tiny_model
from tests.support.steps import dense

ROWS = 3
MOST_TOKENS = 80  # for one image
PIXELS = ("pixel_values", "pixel_values_images", "image_patches")


def _formats(config):
    """The shape of the pixels, and the integer inputs that may go with them."""
    vision = getattr(config, "vision_config", None) or config
    frames, tiles = getattr(vision, "temporal_patch_size", None) or 1, getattr(vision, "max_num_tiles", 1)
    patches, values = GRID * GRID, 3 * PATCH * PATCH
    sizes = {"image_sizes": [[IMAGE, IMAGE]] * ROWS}
    grids = {name: [[1, GRID, GRID]] * ROWS for name in ("image_grid_thw", "grid_thw")}
    grids |= {"image_merge_sizes": [2] * ROWS}
    tiled = {"aspect_ratio_ids": [[1]] * ROWS, "aspect_ratio_mask": [[[1] * tiles]] * ROWS}
    in_patches = {
        "spatial_shapes": [[GRID, GRID]] * ROWS,
        "target_sizes": [[GRID, GRID]] * ROWS,
        "pixel_attention_mask": [[1] * patches] * ROWS,
        "image_position_ids": [list(itertools.product(range(GRID), repeat=2))] * ROWS,
    }
    for leading, integers in [((), {}), ((), sizes), ((1,), {}), ((2,), sizes), ((1, tiles), tiled)]:
        yield (ROWS, *leading, 3, IMAGE, IMAGE), integers
    for patch in dict.fromkeys([(frames * values,), (values,), (2 * values,), (3, PATCH, PATCH)]):
        yield (ROWS * patches, *patch), grids
    yield (1, ROWS * patches, 3, PATCH, PATCH), grids
    yield (ROWS, patches, values), in_patches
    yield (1, 3, PATCH, ROWS * patches * PATCH), in_patches


def _placeholder(config):
    found = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token for token in found if isinstance(token, int)), None)


def with_placeholders(text, token, count):
    """The batch with `count` placeholders after each row's first real token, and a tensor of ones where they are."""
    starts = (text["attention_mask"].argmax(1) + 1).tolist()

    def inserted(rows, value):
        pieces = [(row[:at], row.new_full((count,), value), row[at:]) for row, at in zip(rows, starts, strict=True)]
        return torch.stack([torch.cat(row) for row in pieces])

    values = {"input_ids": token, "attention_mask": 1, "labels": IGNORED}
    return {name: inserted(text[name], x) for name, x in values.items()}, inserted(0 * text["input_ids"], 1)


def _with_images(model, seed=0, *, layout, image_format, tokens, image_seed=0):
    (shape, integers), text, accepted = image_format, layout(model, seed), inspect.signature(model.forward).parameters
    text["input_ids"][range(ROWS), text["attention_mask"].argmax(1)] = getattr(model.config, "vision_start_token_id", 5)
    batch, is_image = with_placeholders(text, _placeholder(model.config) or 0, tokens)
    others = {name: torch.tensor(x, device=model.device) for name, x in integers.items()}
    # PaliGemma's types mark the text after its prompt, and those of the others mark the image.
    types = (batch["labels"] != IGNORED).long() if model.config.model_type == "paligemma" else is_image
    others |= {"token_type_ids": types, "mm_token_type_ids": is_image, "qformer_input_ids": text["input_ids"]}
    if "aspect_ratio_mask" in others:
        others["cross_attention_mask"] = batch["attention_mask"][..., None, None] * others["aspect_ratio_mask"][:, None]
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(seed + image_seed))
    batch[next((name for name in PIXELS if name in accepted), PIXELS[0])] = pixels.to(model.device, model.dtype)
    return batch | {name: x for name, x in others.items() if name in accepted}


def _counts_in(error):
    """A model that gets too few placeholders says how many features it has, in all."""
    numbers = map(int, re.findall(r"\d+", str(error)))
    return [x // ROWS for x in numbers if x % ROWS == 0 and 0 < x <= ROWS * MOST_TOKENS]


@torch.no_grad()
def _require_images_read(model, make):
    with la.disabled():
        batches = [make(model, layout=right_padded_batch, image_seed=seed) for seed in (0, 1)]
        if torch.equal(*(dense(model(**batch, use_cache=False).logits) for batch in batches)):
            raise ValueError("it ignores the images")


def tiny_image_model(model_type, dtype=torch.float32):
    """Some types have no tower unless they are given one."""
    config, towers = CONFIG_MAPPING[model_type](), {}
    kind = getattr(config, "sub_configs", {}).get("vision_config")
    if kind is not None and config.vision_config is None:
        towers["vision_config"] = tiny_config(kind.model_type, pooling_kernel_size=2).to_dict()
    return tiny_model(model_type, AutoModelForImageTextToText, dtype, **towers)


def image_layouts(model):
    """Makers of right- and left-padded batches, which take `(model, seed=)`. Raises ValueError if no format fits."""
    errors = []
    for image_format in _formats(model.config):
        counts = [0] if _placeholder(model.config) is None else [GRID * GRID // 4]
        for tokens in counts:
            make = functools.partial(_with_images, image_format=image_format, tokens=tokens)
            try:
                _require_images_read(model, make)
            except Exception as error:
                errors.append(error)
                if len(counts) == 1 and tokens:
                    counts += dict.fromkeys([*_counts_in(error), GRID * GRID])
                continue
            layouts = {"right-padded": right_padded_batch, "left-padded": left_padded_batch}
            return {name: functools.partial(make, layout=layout) for name, layout in layouts.items()}
    raise ValueError(f"no format of images fits: {'; '.join(dict.fromkeys(map(str, errors)))}")
