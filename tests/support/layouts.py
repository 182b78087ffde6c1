"""Padded and packed batches for the tiny models. Each maker takes `(model, seed=)`, like `tiny_batch`."""

import random

import torch

from tests.support.models import tiny_batch

WIDTH = 12
IGNORED = -100


def _lengths(seed):
    """A full row and two short ones, in any order."""
    generator = random.Random(seed)
    return generator.sample([WIDTH, generator.randint(6, 9), generator.randint(2, 4)], k=3)


def _padded(model, seed, on_left):
    batch = tiny_batch(model, batch_size=3, length=WIDTH, seed=seed)
    lengths = torch.tensor(_lengths(seed), device=model.device)[:, None]
    places = torch.arange(WIDTH, device=model.device) - (WIDTH - lengths if on_left else 0)
    real = (places >= 0) & (places < lengths)
    return _with_padding(model, batch["input_ids"], real, places)


def _with_padding(model, tokens, real, places):
    pad_token = getattr(model.config.get_text_config(), "pad_token_id", None)
    tokens = tokens.where(real, pad_token if isinstance(pad_token, int) and pad_token >= 0 else 0)
    # A row's first token has no label, or the pad before it would have a loss.
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real & (places > 0), IGNORED)}


def right_padded_batch(model, seed=0):
    return _padded(model, seed, on_left=False)


def left_padded_batch(model, seed=0):
    return _padded(model, seed, on_left=True)


def packed_batch(model, seed=0):
    """Three documents in a row. transformers tells them apart by their positions only when there is no cache."""
    positions = torch.cat([torch.arange(length) for length in _lengths(seed)])[None].to(model.device)
    tokens = tiny_batch(model, batch_size=1, length=positions.numel(), seed=seed)["input_ids"]
    labels = tokens.where(positions > 0, IGNORED)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels, "use_cache": False}


def shared_batch(model, seed=0):
    """Three rows with nested prefixes of 5 and 8 tokens, and no padding."""
    tokens = tiny_batch(model, batch_size=3, length=WIDTH, seed=seed)["input_ids"]
    tokens[1:, :5] = tokens[0, :5]
    tokens[2, :8] = tokens[0, :8]
    return {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}


def padded_shared_batch(model, seed=0):
    """The same prefixes, with padding before them and after them."""
    tokens = shared_batch(model, seed)["input_ids"].roll(1, 1)
    places = torch.arange(WIDTH, device=model.device) - 1
    real = (places >= 0) & (places < torch.tensor([[WIDTH], [7], [10]], device=model.device))
    return _with_padding(model, tokens, real, places) | {"use_cache": False}
