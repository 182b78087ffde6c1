"""Length buckets, the sampling of the GPU's idleness, and the limits on captures and memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from liger_autopatch.graphs import policy
from liger_autopatch.graphs.policy import Demand, History, Kind, bucket


@pytest.fixture
def device():
    """Overrides the fixture that forces replay, so that the policy has its own thresholds."""


def test_there_are_four_length_buckets_for_each_doubling():
    assert sorted({bucket(length) for length in range(257, 1025)}) == [320, 384, 448, 512, 640, 768, 896, 1024]
    assert [bucket(length) for length in (1, 16, 17, 64, 65)] == [16, 16, 32, 64, 80]


@given(st.integers(1, 2**22))
def test_a_bucket_holds_its_length_with_little_padding(length):
    size = bucket(length)
    assert length <= size < length + max(length / 4, 16) and bucket(size) == size and size % 16 == 0


def demand_after(answers):
    demand = Demand(Kind.SAVES_ACTIVATIONS)
    for is_waiting in answers:
        demand.observe(is_waiting, 1.0)
    return demand.objection()


def test_only_a_gpu_that_mostly_waits_gets_graphs():
    assert demand_after([True] * 7) == policy.NEW
    assert demand_after([True] * 8) is None
    assert demand_after(([True] * 2 + [False] * 14) * 10) == policy.BUSY  # The first layers are idle in any job.


@pytest.mark.parametrize(
    ("kind", "cpu", "real_share", "pays"),
    [
        (Kind.NO_GRADIENTS, 1.2, 1, True),
        (Kind.NO_GRADIENTS, 1.0, 1, False),
        (Kind.SAVES_ACTIVATIONS, 1.2, 1, False),
        (Kind.SAVES_ACTIVATIONS, 1.4, 1, True),
        (Kind.SAVES_ACTIVATIONS, 1.4, 0.8, False),
        (Kind.CHECKPOINTED, 1.6, 0.8, True),
    ],
)
def test_a_replay_has_to_repay_its_bucket_padding_and_its_copies(kind, cpu, real_share, pays):
    demand = Demand(kind)
    for seconds in (cpu / 2, cpu, 100 * cpu) * policy.LEAST_CALLS:
        demand.observe(True, seconds)
    demand.replay_seconds, demand.real_share = 1.0, real_share
    assert demand.objection() == (None if pays else policy.BUSY)


@pytest.mark.parametrize(("cpu", "pays"), [(1.6, False), (2.0, True)])
def test_a_forward_that_keeps_the_gpu_busy_has_no_time_to_save(cpu, pays):
    demand = Demand(Kind.CHECKPOINTED)
    demand.observe(True, cpu)
    demand.replay_seconds, demand.real_share, demand.is_forward_busy = 1.0, 0.8, True
    assert demand.pays() == pays


@pytest.mark.parametrize(("cpu", "gib", "pays"), [(1.4, 2, True), (2.5, 3, False), (3.1, 3, True)])
def test_graphs_that_hold_more_memory_have_to_save_more_time(cpu, gib, pays):
    demand = Demand(Kind.SAVES_ACTIVATIONS)
    demand.observe(True, cpu)
    demand.replay_seconds, demand.graph_bytes = 1.0, gib * 2**30
    assert demand.pays() == pays


def test_an_evaluation_of_other_lengths_gives_the_training_no_bucket_padding():
    lengths, large = policy.Lengths(), policy.CHEAP_TO_PAD
    assert [lengths.want_padding(Kind.NO_GRADIENTS, length, large) for length in (7, 9, 7)] == [False, True, True]
    assert not lengths.want_padding(Kind.SAVES_ACTIVATIONS, 7, large)
    assert lengths.want_padding(Kind.SAVES_ACTIVATIONS, 7, large - 1)


def test_a_busy_gpu_is_sampled_now_and_then_until_it_waits():
    demand = Demand(Kind.SAVES_ACTIVATIONS)

    def call(is_waiting):
        if demand.skips_sampling():
            return "unseen"
        objection = demand.objection()
        demand.observe(is_waiting, 1.0)
        return objection

    busy, waiting = ([call(is_waiting) for _ in range(3000)] for is_waiting in (False, True))
    assert 0.85 < busy.count("unseen") / 3000 < 0.9 and None not in busy and set(waiting[-500:]) == {None}


def test_a_replay_that_was_too_slow_is_timed_again_ever_more_rarely():
    demand, retimings = Demand(Kind.SAVES_ACTIVATIONS), []
    demand.replay_seconds = 9.0
    for call in range(30_000):
        if not demand.skips_sampling():
            demand.observe(True, 1.0)
            if demand.objection() is None:
                retimings.append(call)
                demand.replay_seconds = 9.0
    assert [round(call / policy.FIRST_RETIMING) for call in retimings] == [1, 5, 21]


def test_a_job_that_stops_being_busy_is_noticed():
    assert demand_after([False] * 100_000 + [True] * 400) is None


def run(history, keys):
    captured = 0
    for key in keys:
        if history.find(key) is None and history.objection(key) is None:
            history.note_attempt()
            history.keep(key, object())
            captured += 1
    return captured


def test_a_size_is_captured_when_it_recurs():
    assert run(History(), range(1000)) == 0
    assert run(History(), [1, 2, 1, 1, 3, 2, 2]) == 2


def test_capturing_stops_when_graphs_are_not_replayed():
    history = History()
    assert run(history, [key for key in range(500) for _ in range(2)]) == policy.FREE_CAPTURES
    assert history.objection(499) == policy.NOT_RECURRING


def test_replays_earn_captures_and_the_least_recent_one_goes():
    history = History()
    assert run(history, [key for new in range(1, 200) for key in [0, *[new] * 10]]) == 200
    assert len(history.captures) == policy.MOST_CAPTURES and 0 in history.captures and 1 not in history.captures


def test_the_budget_leaves_the_job_its_room():
    assert policy.memory_budget(80, 16) == 5
    assert policy.memory_budget(80, 76) == 1
    assert policy.memory_budget(80, 80) == 0
