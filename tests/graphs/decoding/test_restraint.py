"""When a graph is captured, and what happens if it fails."""

from unittest import mock

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.graphs.decoding import cache as caching
from liger_autopatch.graphs.decoding import check, runs
from liger_autopatch.ops.attention import decoding
from tests.graphs.decoding.harness import Loop, assert_like_stock, contents, model_of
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
        raise la.core.runtime.Declined("the script is capturing a CUDA graph of its own")

    monkeypatch.setattr(device, "stream", refuse)
    assert_like_stock(script, model_of(), served=0)
    assert "capturing a CUDA graph" in reasons()
