"""The jobs as people run them: their models, their batches and how they are timed."""

import itertools
import math
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import packing, results, steps
from benchmarks.harness import device
from benchmarks.step_results import by_workload
from benchmarks.training import cell, providers
from benchmarks.training.batches import IGNORED, document_lengths, draw_batches
from benchmarks.training.models import make_config
from benchmarks.training.step import Step
from benchmarks.training.workloads import JOBS, STOCK_ATTENTION, Lengths


def finish(job):
    while True:
        try:
            next(job)
        except StopIteration as finished:
            return finished.value


def padding_shares(name):
    return [1 - batch["attention_mask"].float().mean().item() for batch in draw_batches(JOBS[name])]


@pytest.mark.parametrize(
    ("name", "billions"), [("padded", 1.72), ("window", 1.0), ("sinks", 4.45), ("delta", 1.88), ("mamba", 0.48)]
)
def test_the_models_are_built_at_their_full_sizes(name, billions):
    workload = JOBS[name]
    if not providers.has_model(workload):
        pytest.skip("this transformers lacks the model")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(make_config(workload.shape, workload.length))
    assert round(model.num_parameters() / 1e9, 2) == billions


def test_document_lengths_are_log_normal_within_their_bounds():
    lengths = list(itertools.islice(document_lengths(Lengths(400, 2048)), 4000))
    lower, median, upper = statistics.quantiles(lengths)
    assert median == pytest.approx(400, rel=0.05)
    assert math.log(upper / lower) / 1.349 == pytest.approx(0.8, rel=0.05)  # a normal's quartiles are 1.349 sigma apart
    assert min(lengths) >= 16 and max(lengths) == 2048


def test_padded_batches_are_as_long_as_their_longest_row_and_label_only_the_answers():
    batches = draw_batches(JOBS["padded-lora"])
    assert len({tuple(batch["attention_mask"].sum(1).tolist()) for batch in batches}) == len(batches) == 5
    for batch in batches:
        lengths, places = batch["attention_mask"].sum(1, keepdim=True), torch.arange(batch["input_ids"].shape[1])
        assert batch["input_ids"].shape == (8, lengths.max())
        assert torch.equal(batch["attention_mask"].bool(), places < lengths)
        answers = (places >= lengths * 2 // 5) & (places < lengths)
        assert torch.equal(batch["labels"], batch["input_ids"].where(answers, IGNORED))


def test_every_barely_padded_batch_has_some_padding_but_under_a_twentieth():
    assert all(0 < share < 0.05 for share in padding_shares("barely-padded"))
    assert min(padding_shares("padded")) > 0.4


def test_packed_batches_are_full_and_told_apart_by_positions_alone():
    batches = draw_batches(JOBS["packed"])
    assert not torch.equal(batches[0]["position_ids"], batches[1]["position_ids"])
    for batch in batches:
        assert {name: tuple(value.shape) for name, value in batch.items()} == dict.fromkeys(
            ("input_ids", "position_ids", "labels"), (1, 16384)
        )
        positions = batch["position_ids"][0]
        assert ((positions.diff() == 1) | (positions[1:] == 0)).all() and positions.max() < 4096
        assert (batch["labels"][0, positions == 0] == IGNORED).all()


def test_checkpointing_is_on_where_the_job_says_so():
    assert [Step(JOBS[name].tiny()).model.is_gradient_checkpointing for name in ("padded", "packed")] == [True, False]


def test_varied_batches_are_timed_on_their_second_pass_and_averaged(monkeypatch):
    def timed(step):
        result = step()
        return result, step.taken**2, 0.0

    peaks = iter([9.0])
    monkeypatch.setattr(device, "timed", timed)
    monkeypatch.setattr(device, "peak_gib", lambda: next(peaks, 4.0))
    metrics = finish(cell.measure(JOBS["padded"].tiny(), "eager", steps=1, profile=True)).metrics
    assert metrics["time_ms"] == 1000 * statistics.fmean(number**2 for number in range(6, 11))
    assert (metrics["peak_gib"], metrics["run_peak_gib"]) == (4, 9)
    # The profiled step repeats the batch of the sixth.
    assert metrics["idle_ms"] / metrics["idle_share"] == pytest.approx(36_000)


def test_peer_stands_for_the_provider_that_the_target_names():
    options = steps.parse(["--workloads", "packed", "barely-padded", "--providers", "peer", "compile"])
    assert [job.arguments[1] for job in steps.make_jobs(options)] == ["eager", STOCK_ATTENTION]


def test_a_dense_mask_shows_as_memory_out_of_proportion():
    linear = {tokens: 2 + tokens * 14 / 16384 for tokens in packing.TOKENS}
    text, too_much = packing.account(linear)
    assert text.endswith("65536: 58.00 GiB; the last tokens cost 1.000 x the first") and not too_much
    assert packing.account({tokens: gib + tokens**2 / 2**30 for tokens, gib in linear.items()})[1]
    assert packing.account({8192: 9.0, 16384: None}) == ("8192: 9.00 GiB; 16384: out of memory", False)


@pytest.mark.slow
def test_packing_records_each_size(tmp_path):
    assert packing.main(["--tiny", "--providers", "ours", "--csv", str(tmp_path / "r.csv")]) == 0
    assert [row.mode for row in results.read(tmp_path / "r.csv")] == ["8 tokens", "16 tokens"]


@pytest.mark.slow
def test_a_padded_job_agrees_with_eager(tmp_path):
    options = ["--tiny", "--workloads", "padded", "--providers", "eager", "ours"]
    assert steps.main([*options, "--csv", str(tmp_path / "r.csv")]) == 0
    cells = by_workload(results.read(tmp_path / "r.csv"))["padded"]
    assert set(cells["ours"]) == {*steps.METRICS, "gradient_norm", "idle_ms", "idle_share"}
    assert cells["ours"]["gradient_norm"].value == pytest.approx(cells["eager"]["gradient_norm"].value, rel=1e-2)
