"""Layers on shared prefixes are replayed, and one graph serves batches with other prefixes."""

import pytest

from tests.batch.harness import step, trainers_loss, with_logits
from tests.batch.sharing.harness import batch_of, shared_tokens
from tests.batch.sharing.test_generation import first_pass
from tests.graphs.harness import LIGHT, assert_like_eager, model_of

KERNELS = f"{LIGHT},attention,unpad,shared_prefix"
PADDED = [
    ("abcdefgh", "abcx...."),
    ("abcdefg.", "abcdxy.."),
    ("abcdex..", "abcdefgh"),
    ("abcdefgh", "abcdef.."),
    ("abcdefg.", "abcz...."),
]
UNPADDED = [("abcdefg", "abcdxyz"), ("abcdefg", "abcdexy"), ("abcdefg", "abcdxyz"), ("abcdefg", "abcdefx")]


def steps(batches, script):
    return lambda model: [step(model, batch_of(rows, seed), script) for seed, rows in enumerate(batches)]


@pytest.mark.parametrize(
    ("script", "checkpointing"),
    [(trainers_loss, None), (trainers_loss, False), (trainers_loss, True), (with_logits, False)],
)
def test_padded_batches(script, checkpointing):
    assert_like_eager(steps(PADDED, script), model_of(layers=2, checkpointing=checkpointing), None, KERNELS)
    assert shared_tokens() == 3 + 4 + 5 + 6 + 3


@pytest.mark.parametrize("checkpointing", [None, False])
def test_batches_without_padding(checkpointing):
    assert_like_eager(steps(UNPADDED, with_logits), model_of(layers=2, checkpointing=checkpointing), 4, KERNELS)
    assert shared_tokens() == 4 + 5 + 4 + 6


def test_a_cache_that_the_trainer_drops():
    assert_like_eager(steps(UNPADDED, trainers_loss), model_of(layers=2, use_cache=True), 4, KERNELS)
    assert shared_tokens() == 4 + 5 + 4 + 6


def test_a_first_pass_fills_each_layers_cache():
    assert_like_eager(steps(UNPADDED, first_pass), model_of(layers=3), 6, KERNELS)
    assert shared_tokens() == 4 + 5 + 4 + 6
