import dataclasses

import pytest
import torch

from benchmarks import kernels, results
from benchmarks.operations import job
from benchmarks.operations.catalogue import BENCHMARKS
from liger_autopatch import kernels as our_kernels


def finish(generator):
    try:
        while True:
            next(generator)
    except StopIteration as finished:
        return finished.value


def test_every_public_kernel_has_a_benchmark():
    assert {name for name in our_kernels.__all__ if name.islower()} <= set(BENCHMARKS)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_agrees_with_eager_and_measures_everything(name):
    benchmark = BENCHMARKS[name]
    assert set(benchmark.providers) - {"floor", "compile"} == set(job.build_case(benchmark, benchmark.tiny).providers)
    providers = [provider for provider in benchmark.providers if provider not in ("liger", "compile")]
    outcomes = finish(job.run(benchmark, [benchmark.tiny], providers))
    assert [(outcome.status, outcome.note) for outcome in outcomes.values()] == [("ok", "")] * len(providers)
    measured = outcomes[benchmark.tiny, "ours"].value
    assert list(measured) == benchmark.measurements
    assert measured[benchmark.measurements[0]] > 0


def test_a_provider_that_computes_something_else_is_not_timed(monkeypatch):
    monkeypatch.setattr(our_kernels, "swiglu", lambda gate, up: gate * up)
    outcomes = finish(job.run(BENCHMARKS["swiglu"], [(4, 32)], ["eager", "ours"]))
    assert outcomes[(4, 32), "eager"].status == "ok"
    assert outcomes[(4, 32), "ours"].value is None
    assert "differs from eager's" in outcomes[(4, 32), "ours"].note


def test_a_forward_peer_is_checked_and_timed_without_its_backward_pass(monkeypatch):
    benchmark = dataclasses.replace(BENCHMARKS["swiglu"], forward_peers=("ours",))
    monkeypatch.setattr(our_kernels, "swiglu", lambda gate, up: (torch.nn.functional.silu(gate) * up).detach())
    [outcome] = finish(job.run(benchmark, [(4, 32)], ["ours"])).values()
    assert list(outcome.value) == benchmark.measurements_of("ours") == [("forward", "time_ms")]
    monkeypatch.setattr(our_kernels, "swiglu", lambda gate, up: gate * up)
    [outcome] = finish(job.run(benchmark, [(4, 32)], ["ours"])).values()
    assert "differs from eager's" in outcome.note


@pytest.mark.slow
def test_a_run_keeps_to_its_filters(tmp_path):
    options = ["--tiny", "--csv", str(tmp_path / "r.csv"), "--kernels", "swiglu"]
    assert kernels.main([*options, "--providers", "floor", "compile", "ours"]) == 0
    rows = results.read(tmp_path / "r.csv")
    assert {(row.kernel, row.status) for row in rows} == {("swiglu", "ok")}
    assert sorted(row.provider for row in rows) == ["compile"] * 6 + ["floor"] * 3 + ["ours"] * 6
