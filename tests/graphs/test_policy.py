"""Length buckets, the estimates from timed eager calls, and the limits on captures and memory."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from liger_autopatch.graphs import policy
from liger_autopatch.graphs.policy import Demand, History, Kind, Request, Timing, bucket

LAYERS = range(8)


@pytest.fixture
def device():
    """Overrides the fixture that forces replay, so that the policy has its own thresholds."""


def test_there_are_eight_length_buckets_for_each_doubling():
    assert sorted({bucket(length) for length in range(513, 1025)}) == list(range(576, 1025, 64))
    assert [bucket(length) for length in (1, 16, 17, 64, 65)] == [16, 16, 32, 64, 80]


@given(st.integers(1, 2**22))
def test_a_bucket_holds_its_length_with_little_padding(length):
    size = bucket(length)
    assert length <= size < length + max(length / 8, 16) and bucket(size) == size and size % 16 == 0


def one_pass(demand, timing, tokens=1000):
    """Returns how many of its calls were timed."""
    timed = 0
    for layer in LAYERS:
        demand.note_call(layer, tokens)
        if demand.wants_timing(tokens):
            demand.note_timing(tokens, timing)
            timed += 1
    return timed


def timed_demand(cpu, kind=Kind.CHECKPOINTED, is_forward_busy=False):
    """The GPU takes one second for 1,000 tokens."""
    demand = Demand(kind, int, is_forward_busy)
    for _ in range(3):
        one_pass(demand, Timing(cpu / (1 + policy.CHECKPOINTING * (kind is Kind.CHECKPOINTED)), 1.0))
    return demand


def test_a_few_calls_of_the_second_pass_are_timed_and_count_from_the_third():
    demand, found = Demand(Kind.CHECKPOINTED, int), []
    for tokens in (1000, 1000, 900, 3000, 3000):
        found.append((one_pass(demand, Timing(1.0, 1.0), tokens), demand.is_known))
    assert found == [(0, False), (policy.TIMINGS, False), (0, True), (policy.TIMINGS, True), (0, True)]


def test_calls_that_allocate_give_no_estimate_and_stall_the_gpu_only_a_few_times_a_pass():
    demand = Demand(Kind.CHECKPOINTED, int)
    assert [one_pass(demand, None) for _ in range(3)] == [0, policy.TIMINGS, policy.TIMINGS] and not demand.is_known


@pytest.mark.parametrize(
    ("kind", "cpu", "holds", "is_busy"),
    [
        (Kind.NO_GRADIENTS, 1.1, False, False),
        (Kind.NO_GRADIENTS, 1.0, False, True),
        (Kind.SAVES_ACTIVATIONS, 1.2, True, False),
        (Kind.SAVES_ACTIVATIONS, 1.2, False, True),
        (Kind.SAVES_ACTIVATIONS, 1.7, False, False),
        (Kind.CHECKPOINTED, 1.3, False, False),
        (Kind.CHECKPOINTED, 0.5, False, True),
    ],
)
def test_a_replay_has_to_repay_its_copies(kind, cpu, holds, is_busy):
    assert timed_demand(cpu, kind).is_busy(1000, holds) == is_busy


@pytest.mark.parametrize(("cpu", "is_busy"), [(1.5, True), (2.0, False)])
def test_a_forward_that_keeps_the_gpu_busy_has_no_time_to_save(cpu, is_busy):
    assert timed_demand(cpu, is_forward_busy=True).is_busy(1000, False) == is_busy


def test_a_job_with_no_graphs_is_timed_again_ever_more_rarely():
    demand = Demand(Kind.CHECKPOINTED, int)
    timed = [count for count in range(1100) if one_pass(demand, Timing(0.5 if count < 1000 else 3.0, 1.0))]
    assert timed == [1, 64, 256, 1024] and not demand.is_busy(1000, False)


def test_only_a_large_job_of_one_length_is_steady():
    demand, large = timed_demand(2.0), policy.CHEAP_TO_PAD
    assert demand.is_steady(1000, large) and not demand.is_steady(1000, large - 1) and not demand.is_steady(9, large)
    demand.note_call(0, 9)
    assert not demand.is_steady(1000, large)


def serve(history, demand, lengths, key=lambda length: None, is_padded=True, is_paced=False):
    """For each call, the size that served it and the size that it captured. A capture is just its size."""
    found = []
    for length in lengths:
        request = Request(key(length), 1, length, is_padded, False)
        choice = history.choose(request, demand, is_paced)
        history.note_call(request, choice)
        if choice.due:
            history.note_attempt()
            history.keep(request.key, choice.due, choice.due)
        found.append((choice.capture, choice.due))
    return found


def captured(found):
    return [due for _, due in found if due]


@pytest.mark.parametrize("seed", range(5))
def test_a_job_of_changing_lengths_is_settled_within_20_steps(seed):
    """Each length is that of eight documents, and the CPU needs four times as long as the GPU."""
    draw = random.Random(seed).lognormvariate
    lengths = [sum(min(round(draw(4.6, 0.8)), 256) for _ in range(8)) for _ in range(220)]
    found = serve(History(), timed_demand(4.0), lengths)
    late = list(zip(found, lengths, strict=True))[20:]
    assert sum(size is None for (size, _), _ in late) <= 2 and len(captured(found[20:])) <= 2
    assert sum(size or length for (size, _), length in late) < 1.15 * sum(lengths[20:])


def test_the_first_capture_leaves_room_for_longer_batches_unless_the_longest_recurs():
    assert captured(serve(History(), timed_demand(4.0), [1000, 900])) == [1280]
    assert captured(serve(History(), timed_demand(4.0), [1000, 1000, 1000])) == [1024]


def test_a_second_form_of_batch_is_captured_at_first_sight_while_the_job_settles():
    demand, history = timed_demand(4.0), History()
    serve(history, demand, [1000] * 6)
    assert captured(serve(history, demand, [300], key=int)) == [1024]
    assert not captured(serve(settled(demand), demand, [300], key=int))


def test_saved_activations_get_no_longer_bucket_than_their_own():
    assert captured(serve(History(), timed_demand(4.0, Kind.SAVES_ACTIVATIONS), [1000, 900])) == [960]


def test_a_longer_bucket_that_is_slower_than_eager_is_not_used():
    history, demand = History(), timed_demand(1.35)
    assert serve(history, demand, [1000, 1000, 1010, 100])[2:] == [(1024, None), (None, 112)]


def settled(demand):
    history = History()
    serve(history, demand, [1000] * policy.SETTLING_CALLS)
    return history


def test_a_late_size_is_captured_once_its_lack_has_cost_as_much_as_the_capture():
    demand = timed_demand(4.0)
    found = serve(settled(demand), demand, [512] * 30)
    loss = demand.replay_seconds(1024, False) - demand.replay_seconds(512, False)
    assert found.index((1024, 512)) == demand.capture_seconds // loss and found[-1] == (512, None)


def test_layers_that_share_a_history_settle_in_as_many_steps_as_one():
    demand, history = timed_demand(4.0), History(runs=28)
    serve(history, demand, [1000] * 28 * (policy.SETTLING_CALLS - 1))
    assert serve(history, demand, [900] * 28)[:2] == [(1024, 960), (960, None)]
    assert not captured(serve(history, demand, [800] * 28))


def test_a_replay_has_to_repay_the_copies_of_staged_weights():
    demand = timed_demand(1.35)
    assert not demand.is_busy(1000, False)
    demand.staged_bytes = int(policy.STAGING_RATE / 4)
    assert demand.is_busy(1000, False)


def test_a_late_capture_waits_its_turn_only_if_other_graphs_serve_meanwhile():
    demand = timed_demand(4.0)
    history = settled(demand)
    assert not captured(serve(history, demand, [512] * 30, is_paced=True))
    assert captured(serve(history, demand, [512])) == [512]
    assert captured(serve(history, demand, [2000] * 30, is_paced=True)) == [2048]


def test_a_late_form_of_batch_gets_one_graph_for_all_its_lengths():
    demand = timed_demand(4.0)
    found = serve(settled(demand), demand, [300, 500, 400, 700, 600, 200], key=bool)
    assert captured(found) == [1024] and found[-1] == (1024, None)


def test_captures_take_their_share_of_the_time():
    pace = policy.Pace()
    pace.note_capture(5.0, 6.0)
    assert pace.next_capture == 15.0


def serve_exactly(history, lengths):
    return captured(serve(history, timed_demand(1.35), lengths, key=int, is_padded=False))


def test_an_exact_size_is_captured_when_it_recurs():
    assert serve_exactly(History(), range(1, 1000)) == []
    assert serve_exactly(History(), [1, 2, 1, 1, 3, 2, 2]) == [1, 2]


def test_capturing_stops_when_graphs_are_not_replayed(monkeypatch):
    monkeypatch.setattr(policy, "CAPTURE_COST", 0)
    history = History()
    assert len(serve_exactly(history, [key for key in range(1, 500) for _ in range(2)])) == policy.FREE_CAPTURES
    assert history.choose(Request(499, 1, 499, False, False), timed_demand(1.35), False).reason == policy.NOT_RECURRING


def test_replays_earn_captures_and_the_least_recent_one_goes():
    history = History()
    assert len(serve_exactly(history, [key for new in range(2, 200) for key in [1, *[new] * 15]])) == 199
    assert len(history.captures()) == policy.MOST_CAPTURES and 1 in history.captures() and 2 not in history.captures()


def test_the_budget_leaves_the_job_its_room():
    assert [policy.memory_budget(80, peak) for peak in (16, 76, 80)] == [5, 1, 0]
    assert policy.holding_budget(80, 16) == 16


def test_layers_that_share_a_history_share_an_answer_until_its_graphs_go():
    history, demand, request = History(runs=len(LAYERS)), timed_demand(cpu=4.0), Request("key", 1, 1000, False, False)
    history.note_call(request, history.choose(request, demand, False))
    history.keep("key", 1000, "graphs")
    answers = []
    for _ in range(len(LAYERS) + 1):
        answers.append(history.choose(request, demand, False))
        history.note_call(request, answers[-1])
    assert [x is answers[0] for x in answers] == [True] * len(LAYERS) + [False]
    assert answers[-1].capture == "graphs" and history.replays == len(answers)
    assert history.choose(request._replace(key="other"), demand, False).capture is None
    history.clear()
    assert history.choose(request, demand, False).capture is None
