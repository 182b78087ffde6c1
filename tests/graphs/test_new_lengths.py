"""A length that has no graphs yet is served by a longer bucket's, and its own are captured a few at a time."""

import pytest

from liger_autopatch.graphs import captures, policy, runs
from tests.graphs.harness import assert_like_eager, dense, graphs, model_of, step


@pytest.fixture(autouse=True)
def _fresh_pace(monkeypatch):
    monkeypatch.setattr(captures, "_pace", policy.Pace())


def steps(*lengths):
    return lambda model: [step(model, dense(length, seed)) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize(("checkpointing", "replayed"), [(None, 3), (False, 3), (True, 6)])
def test_a_shorter_batch_is_replayed_at_first_sight(checkpointing, replayed):
    """A reentrant checkpoint's two passes are each replayed."""
    assert_like_eager(steps(40, 40, 40, 5, 20), model_of(checkpointing=checkpointing), replayed)


def test_dropout_draws_eagers_masks_in_a_longer_bucket():
    model = model_of("gpt2", keep_dropout=True, attn_pdrop=0.0)
    assert_like_eager(steps(40, 40, 40, 5, 20), model, replayed=3)


def test_a_shorter_batch_that_recurs_gets_its_own_graphs():
    _kept = assert_like_eager(steps(40, 40, 40, 5, 6), model_of(), replayed=3)
    assert graphs() == 4


def test_the_first_graphs_serve_a_longer_batch_too(monkeypatch):
    monkeypatch.setattr(policy, "HEADROOM", 0.25)
    assert_like_eager(steps(40, 38, 39, 60), model_of(layers=2, checkpointing=False), replayed=4)


def test_later_captures_wait_their_turn(monkeypatch):
    def script(model):
        found = steps(40, 40, 40, 40)(model)
        with monkeypatch.context() as patch:
            patch.setattr(policy, "SETTLING_CALLS", 1)
            patch.setattr(policy, "CAPTURING_SHARE", 1e-9)
            return found + steps(5, 5, 5)(model)

    monkeypatch.setattr(runs, "MOST_LAYERS", 1)
    _kept = assert_like_eager(script, model_of(layers=2), replayed=4 + 6)
    assert graphs() == 4 + 2
