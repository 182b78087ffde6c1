"""The decoding benchmark: what it generates, what it times, and its floor."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from benchmarks import decoding, results, tables
from benchmarks.decoding_table import KERNEL, decoding_table
from benchmarks.generation import cell, floor, script
from benchmarks.generation.measurement import NOT_DECODED
from benchmarks.generation.workloads import DECODING, FULL, NO_CUDNN, TINY, Request
from benchmarks.harness.schedule import Scheduler
from benchmarks.step_results import by_workload
from benchmarks.training import providers
from tests.benchmarks.rows import step_rows, table_cells
from tests.benchmarks.test_jobs import finish
from tests.benchmarks.workloads import runnable

needs_transformers_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its caches differ")


@pytest.fixture(autouse=True)
def _restore_cudnn():
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def tiny(name):
    return runnable(DECODING[name].tiny())


def noted_requests(monkeypatch):
    requests, generate = [], script.Script.generate

    def noting(self, request, observer=None):
        requests.extend([request] * (observer is None))  # The observed call comes after the timed one.
        return generate(self, request, observer)

    monkeypatch.setattr(script.Script, "generate", noting)
    return requests


@needs_transformers_5
@pytest.mark.parametrize("name", DECODING)
def test_every_workload_decodes_the_logits_of_one_pass(name):
    found = finish(cell.measure(tiny(name), NO_CUDNN, TINY, profile=False))
    assert found.metrics["logit_error"] < 0.02
    assert found.metrics["tokens"] == 4 and found.floor_ms > 0


@needs_transformers_5
def test_a_cache_with_wrong_values_shows_in_the_logit_error():
    sampler = script.Script(tiny("llama-1b-1"))

    def spoil(module, args, outputs):
        outputs.past_key_values.layers[0].values.zero_()

    sampler.model.register_forward_hook(spoil)
    assert cell.check_and_floor(sampler, sampler.generate(TINY.long, script.Observer()), is_ours=False)[0] > 0.1


def test_prompts_are_padded_on_the_left():
    mask = script.draw_prompts(DECODING["qwen3-1.7b-64"], 384)["attention_mask"]
    assert mask.shape == (64, 384) and mask[0].all() and not mask[1:, 0].any()
    assert (mask.diff() >= 0).all() and mask[:, 128:].all()


def test_rows_go_on_after_the_models_own_end_token():
    sampler = script.Script(tiny("llama-1b-1"))
    sampler.model.generation_config.eos_token_id = list(range(97))
    assert sampler.generate(Request(6, 5)).sequences.shape == (1, 11)


def test_the_prefill_is_not_in_a_tokens_time(monkeypatch):
    sampler, elapsed = script.Script(tiny("fp32-5")), []
    sampler.model.register_forward_pre_hook(lambda *_: elapsed.append(3 if elapsed else 100))
    monkeypatch.setattr(script, "time", SimpleNamespace(monotonic=lambda: sum(elapsed)))
    generation = sampler.generate(Request(6, 5))
    assert (generation.prefilled - generation.start, generation.token_seconds) == (100, 3)


@needs_transformers_5
def test_eager_is_timed_on_new_lengths_at_the_same_mean_context(monkeypatch):
    requests = noted_requests(monkeypatch)
    finish(cell.measure(tiny("llama-1b-1"), "eager", FULL, profile=False))
    *before, timed = [set(range(each.prompt + 1, each.prompt + each.tokens)) for each in requests]
    assert len(timed) == 24 and timed.isdisjoint(set.union(*before))
    assert requests[-1].mean_context == FULL.long.mean_context == 512


@needs_transformers_5
@pytest.mark.parametrize(("step", "timed"), [(1, TINY.long), (0, TINY.short)])
def test_ours_takes_the_long_call_only_where_decode_runs(step, timed, monkeypatch):
    requests, calls = noted_requests(monkeypatch), itertools.count(step, step)
    monkeypatch.setattr(providers, "kernel_use", lambda *_, **__: ({"decode": next(calls)}, []))
    found = finish(cell.measure(tiny("llama-1b-1"), "ours", TINY, profile=False))
    assert (requests[0].tokens, requests[-1]) == (TINY.first_tokens, timed)
    assert (NOT_DECODED in found.notes) == (timed == TINY.short)


def test_the_floor_has_bf16_weights_and_no_untied_embedding():
    workload = tiny("fp32-5")
    model = script.Script(workload).model
    assert floor.weight_bytes(model, workload) == 2 * model.num_parameters()
    untied = replace(workload, shape=replace(workload.shape, tied=False))
    assert floor.weight_bytes(script.Script(untied).model, untied) == 2 * model.num_parameters()


def test_the_floor_has_only_the_experts_that_are_chosen():
    workload = tiny("moe-8")
    model, many_rows = script.Script(workload).model, replace(workload, batch=1000)
    unread = floor.weight_bytes(model, many_rows) - floor.weight_bytes(model, replace(workload, batch=1))
    assert unread == 2 * (3 * 64 * 64) * 2  # Two of the four experts are left, each with three matrices in bf16.


@needs_transformers_5
def test_the_floor_has_the_keys_in_each_window_and_the_recurrent_states():
    def cache_of(name):
        sampler = script.Script(tiny(name))
        return sampler.recompute(sampler.generate(TINY.long), rows=1).past_key_values

    position = 2 * 32 * 2  # A position has a key and a value of 32 numbers in bf16.
    assert floor.cache_bytes(cache_of("window-8"), [2, 10]) == position * ((2 + 3) + (2 + 10))
    states = floor.cache_bytes(cache_of("delta-8"), [10]) - 10 * position
    assert states >= 2 * 128 * 128 * 2


def test_a_first_call_does_not_count_the_time_that_it_was_paused():
    scheduler = Scheduler(pool=None, timeout=1)
    scheduler.pauses += [(0, 12), (20, 25), (40, 50)]
    assert scheduler.unpaused_seconds(10, 30) == 13


@pytest.mark.parametrize(("time_ms", "line"), [(3, ["20.0", "6.0", "yes"]), (4, ["15.0", "8.0", "no: speed"])])
def test_the_table_judges_ours_against_eager_without_cudnn(time_ms, line):
    times = {"floor": 0.5, "ours": time_ms, "eager": 140, NO_CUDNN: 60}
    rows = [row for name, time in times.items() for row in step_rows(name, "qwen3-0.6b-8", time_ms=time)]
    rows += step_rows("compile", "qwen3-0.6b-8", status="timeout", time_ms=None)
    assert not decoding_table(rows)
    lines = table_cells(decoding_table([replace(row, kernel=KERNEL) for row in rows]), "qwen3-0.6b-8")
    assert [cells[0] for cells in lines] == ["eager", NO_CUDNN, "compile", "ours", "floor"]
    assert lines[2][1] == "out of time" and [*lines[3][2:4], lines[3][-1]] == line


@needs_transformers_5
@pytest.mark.slow
def test_a_run_records_every_provider_and_profiles_ours(tmp_path, capsys):
    csv = ["--csv", str(tmp_path / "r.csv")]
    options = ["--tiny", "--workloads", "llama-1b-1", "--profile", str(tmp_path), *csv]
    assert decoding.main([*options, "--providers", "eager", "compile", "ours:rms_norm"]) == 0
    assert NOT_DECODED in capsys.readouterr().out
    cells = by_workload(results.read(tmp_path / "r.csv"), KERNEL)["llama-1b-1"]
    assert set(cells) == {"eager", "compile", "ours:rms_norm", "floor"}
    assert set(cells["compile"]) == set(decoding.METRICS)
    assert set(cells["ours:rms_norm"]) == {*decoding.METRICS, "idle_ms", "idle_share"}
    assert cells["compile"]["start_up_s"].value > cells["eager"]["start_up_s"].value
    assert " us     1 x  aten::multinomial" in (tmp_path / "decoding.txt").read_text()
    tables.main(csv)
    assert len(table_cells(capsys.readouterr().out, "llama-1b-1")) == 4
