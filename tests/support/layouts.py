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
    pad_token = getattr(model.config.get_text_config(), "pad_token_id", None)
    tokens = batch["input_ids"].where(real, pad_token if isinstance(pad_token, int) and pad_token >= 0 else 0)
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
