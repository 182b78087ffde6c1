"""When a graph is captured, and what happens if it fails."""

import contextlib
from unittest import mock

import pytest
import torch

from liger_autopatch.core.runtime import Declined
from liger_autopatch.graphs.decoding import cache as caching
from liger_autopatch.graphs.decoding import check, pattern, runs
from liger_autopatch.ops.attention import decoding
from tests.graphs.decoding.harness import Loop, assert_like_stock, contents, model_of, require
from tests.support.activation import activate_afresh, deterministic
from tests.support.decoding import decoded, entries, generate, graphs, prompts, reasons


@pytest.fixture
def earning(monkeypatch):
    monkeypatch.setattr(runs, "FIRST_CALLS", 2)
    monkeypatch.setattr(runs, "EARNING", 8)
    activate_afresh("decode")


def test_a_short_generation_captures_nothing_until_enough_of_them_have_run(earning):
    model = model_of(layers=1)
    for _ in range(2):
        generate(model, prompts(), 5)
    assert (graphs(), decoded()) == (0, 0)
    generate(model, prompts(), 5)
    assert (graphs(), decoded()) == (1, 4)


def test_a_generation_that_may_be_long_captures_early(earning):
    generate(model := model_of(layers=1), prompts(), 10)
    assert (graphs(), decoded()) == (1, 7) and model is not None


def test_a_loop_of_unknown_length_waits(earning):
    loop = Loop(model_of(layers=1))
    loop.logits(8)
    assert not graphs()
    loop.logits(2)
    assert decoded() == 2


@pytest.fixture
def captures(monkeypatch):
    found, capture = [], pattern.RunGraph
    monkeypatch.setattr(pattern, "RunGraph", lambda *args: found.append(None) or capture(*args))
    return found


def stopping_early(model, rows=1):
    """It may go on for 20 tokens, but ends after the first pass and four more calls."""

    def is_done(ids, *_, **__):
        return torch.full((rows,), ids.shape[1] > 7, device=ids.device)

    generate(model, prompts((3,) * rows), 20, stopping_criteria=[is_done])


def move_weights(model, old):
    for weight in model.parameters():
        old.append(weight.data)  # No address is used twice.
        weight.data = weight.data.clone()


def test_weights_that_move_between_short_generations_are_captured_ever_more_rarely(earning, captures):
    model, old = model_of(), []
    for _ in range(12):
        move_weights(model, old)
        stopping_early(model)
    assert len(captures) == 2 and runs.UNPAID in reasons()


def test_short_generations_with_ever_other_rows_stop_capturing(earning, captures):
    model = model_of(layers=1)
    for rows in range(1, 6):
        stopping_early(model, rows)
    assert len(captures) == 2


def test_a_graph_that_repays_its_capture_ends_the_waiting(earning, captures):
    model, old = model_of(layers=1), []
    for _ in range(2):
        move_weights(model, old)
        stopping_early(model)
    for count, served in (34, 17), (12, 9), (12, 9):
        move_weights(model, old)
        before = decoded()
        generate(model, prompts((3,)), count)
        assert decoded() - before == served


def script(model):
    loop = Loop(model)
    return loop.logits(8), contents(loop.cache)


def failing_after(function, calls, error):
    seen = []

    def fail(*args):
        seen.append(None)
        if len(seen) > calls:
            raise error
        return function(*args)

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "calls", "served"), [(decoding, "run", 2, 0), (caching.Slab, "_with_room", 7, 2 * 3)]
)
def test_running_out_of_memory_costs_one_warning(owner, name, calls, served, monkeypatch, capsys):
    monkeypatch.setattr(caching, "LEAST_ROOM", 3)
    monkeypatch.setattr(owner, name, failing_after(getattr(owner, name), calls, torch.OutOfMemoryError()))
    assert_like_stock(script, model_of(), served=served, reason="it ran out of memory")
    assert capsys.readouterr().err.count("warning") == 1


def test_a_capture_that_fails_leaves_stock_code(monkeypatch):
    monkeypatch.setattr(decoding, "run", failing_after(decoding.run, 2, ValueError("no")))
    assert_like_stock(script, model_of(), served=0, reason="its capture failed")


def test_a_capture_that_is_declined_is_not_tried_again(monkeypatch):
    run = mock.Mock(side_effect=failing_after(decoding.run, 1, Declined("it returns a Result")))
    monkeypatch.setattr(decoding, "run", run)
    assert_like_stock(script, model_of(layers=1), served=0, reason="it returns a Result")
    assert run.call_count == 2


def test_a_warm_up_that_is_refused_gives_back_its_random_numbers(device, monkeypatch):
    @contextlib.contextmanager
    def having_waited(_):
        with contextlib.suppress(Declined):
            yield
        raise Declined("it waits for the GPU")

    require("mixtral", is_hybrid=True)
    monkeypatch.setattr(type(device), "refusing_syncs", having_waited)  # A pool may still have an earlier device.
    model = model_of("mixtral", router_jitter_noise=0.1).train()
    assert_like_stock(script, model, served=0, reason="it waits for the GPU")


def test_a_layer_that_draws_random_numbers_leaves_the_others_their_graphs():
    require("mixtral", is_hybrid=True)
    model = model_of("mixtral").train()
    model.model.layers[1].mlp.jitter_noise = 0.1
    assert_like_stock(script, model, reason="it draws random numbers", kernels="decode,moe")


def scaled_attention(factor):
    run = decoding.run
    return mock.patch.object(decoding, "run", lambda *args: run(*args) * factor)


def test_a_wrong_graph_is_never_used():
    with scaled_attention(2):
        assert_like_stock(script, model_of(), served=0, reason="verification failed")


def test_one_difference_from_stock_is_not_yet_a_failure(monkeypatch):
    compare, outcomes = check.compare, iter([check.WrongResult("a router chose another expert")])

    def differing_once(*args):
        if error := next(outcomes, None):
            raise error
        compare(*args)

    monkeypatch.setattr(check, "compare", differing_once)
    assert_like_stock(script, model_of(), served=2 * 6)


def test_verification_covers_it(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "5")
    assert_like_stock(script, model_of(), served=2 * 7)
    (entry,) = entries()
    assert entry.verified_calls == 5 and 0 < entry.max_error < 1e-5


def test_verification_finds_an_error_that_the_first_replay_lets_through(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "100")
    with scaled_attention(1.0005):
        assert_like_stock(script, model_of(), served=0, reason="verification failed")


def test_deterministic_algorithms_keep_stock_code():
    with deterministic():
        assert_like_stock(script, model_of(), served=0, reason="deterministic algorithms")


def test_without_cuda_graphs_the_report_says_why(device, monkeypatch):
    def refuse():
        raise Declined("the script is capturing a CUDA graph of its own")

    monkeypatch.setattr(device, "stream", refuse)
    assert_like_stock(script, model_of(), served=0)
    assert "capturing a CUDA graph" in reasons()
