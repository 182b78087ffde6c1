"""A length that has no graphs yet is served by a longer bucket's, and its own are captured a few at a time."""

import pytest

from liger_autopatch.graphs import captures, policy
from tests.graphs.harness import assert_like_eager, dense, graphs, model_of, reasons, step


@pytest.fixture(autouse=True)
def _fresh_pace(monkeypatch):
    monkeypatch.setattr(captures, "_pace", policy.Pace())


def steps(*lengths):
    return lambda model: [step(model, dense(length, seed)) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize(("checkpointing", "replayed"), [(None, 3), (False, 3), (True, 7)])
def test_a_shorter_batch_is_replayed_at_first_sight(checkpointing, replayed):
    """A reentrant checkpoint's two passes are each replayed."""
    assert_like_eager(steps(40, 40, 40, 5, 20), model_of(checkpointing=checkpointing), replayed)


def test_dropout_draws_eagers_masks_in_a_longer_bucket():
    model = model_of("gpt2", keep_dropout=True, attn_pdrop=0.0)
    assert_like_eager(steps(40, 40, 40, 5, 20), model, replayed=3)


def test_a_shorter_batch_that_recurs_gets_its_own_graphs():
    _kept = assert_like_eager(steps(40, 40, 40, 5, 6), model_of(), replayed=3)
    assert graphs() == 4


def test_a_longer_bucket_that_is_slower_than_eager_is_not_used(device, monkeypatch):
    pays = policy.Demand.pays
    monkeypatch.setattr(policy.Demand, "pays", lambda self, share=None: pays(self) and (share or 1) > 0.25)
    assert_like_eager(steps(40, 40, 40, 5, 20), model_of(), replayed=2)


@pytest.mark.parametrize(("length", "replayed"), [(5, 4 + 6), (60, 4 + 2)])
def test_later_captures_wait_their_turn(monkeypatch, length, replayed):
    def script(model):
        found = steps(40, 40, 40, 40)(model)
        with monkeypatch.context() as patch:
            patch.setattr(policy, "UNPACED_REPLAYS", 1)
            patch.setattr(policy, "CAPTURING_SHARE", 1e-9)
            return found + steps(*[length] * 3)(model)

    model = model_of(layers=2)
    _kept = assert_like_eager(script, model, replayed=replayed)
    assert graphs() == 4 + 2 and (policy.PACED in reasons()) == (length == 60)


def test_captures_take_their_share_of_the_time(monkeypatch):
    monkeypatch.setattr(policy, "CAPTURING_SHARE", 0.1)
    pace, history = policy.Pace(), policy.History()
    pace.note_capture(5.0, 6.0)
    assert pace.objection(history, 7.0) is None
    history.replays = policy.UNPACED_REPLAYS
    assert [pace.objection(history, now) for now in (14.9, 15.1)] == [policy.PACED, None]
