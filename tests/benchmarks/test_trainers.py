"""The jobs under trainers: their models, their batches and how they are timed."""

import itertools
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import liger_autopatch
from benchmarks import results, steps
from benchmarks.harness import device
from benchmarks.step_results import LOSSES, by_workload, verdict
from benchmarks.training import trainer_cell, trainers
from benchmarks.training.workloads import JOBS, Lengths, TrainerSteps
from tests.benchmarks.rows import step_rows
from tests.benchmarks.workloads import runnable
from tests.integrations.conftest import _fresh_accelerate, _offline  # noqa: F401

pytest.importorskip("accelerate")
NAMES = [name for name, workload in JOBS.items() if workload.under_trainer and workload.task != "grpo"]
UNDER_TRAINER = [name for name in NAMES if name != "fsdp"]


def tiny(name):
    if JOBS[name].trainer.startswith("trl_"):
        pytest.importorskip("trl", minversion="1.20")
    if JOBS[name].quantised:
        pytest.importorskip("bitsandbytes")
    if name == "trl-flash":
        pytest.importorskip("transformers", minversion="5.17")
    return runnable(JOBS[name].tiny())


def made(workload, folder):
    return getattr(trainers, workload.trainer)(workload, trainers.Budget(str(folder), steps=2, logging_steps=1))


@pytest.mark.parametrize("name", UNDER_TRAINER)
def test_every_step_has_a_new_batch_until_the_profiled_ones_repeat_the_timed_ones(name, monkeypatch):
    batches, training_step = [], trainers.Trainer.training_step

    def noted(self, model, inputs, *more):
        batches.append(str(inputs.get("input_ids", inputs.get("labels")).tolist()))
        return training_step(self, model, inputs, *more)

    monkeypatch.setattr(trainers.Trainer, "training_step", noted)
    cell = trainer_cell.measure(tiny(name), "eager", TrainerSteps(warm_up=1, timed=3, profiled=2))
    assert len(set(batches[:4])) == 4 and batches[4:] == batches[2:4]
    assert set(cell.metrics) == {*steps.METRICS, "median_ms", "gradient_norm", "idle_ms", "idle_share"}
    assert cell.metrics["gradient_norm"] > 0


def test_the_sharded_loop_is_timed_and_logged_as_a_trainer_is():
    cell = trainer_cell.measure(tiny("fsdp"), "eager", TrainerSteps(warm_up=1, timed=2, profiled=1))
    assert set(cell.metrics) == {*steps.METRICS, "median_ms", "gradient_norm", "idle_ms", "idle_share"}
    assert cell.metrics["gradient_norm"] > 0 and not torch.distributed.is_initialized()


def test_the_variants_of_sft_have_their_settings(tmp_path):
    assert made(tiny("trl-neftune"), tmp_path).args.neftune_noise_alpha == 5
    assert made(tiny("trl-flash"), tmp_path).model.config._attn_implementation == "flash_attention_2"


def test_neftune_skips_its_padding_and_keeps_its_plans(patched):
    trainer_cell.measure(tiny("trl-neftune"), "ours", TrainerSteps(warm_up=1, timed=1))
    report = liger_autopatch.report()
    assert sum(entry.uncomputed_tokens for entry in report.symbols)
    assert [(bool(entry.planned_calls), entry.unplanned_calls) for entry in report.layers] == [(True, 0)]


def test_the_time_is_the_mean_and_idle_time_comes_from_unprofiled_steps(monkeypatch):
    seconds = [900, 10, 20, 60, 500, 500]
    # The clock is read at a step's start, when it is enqueued and at its end.
    clock = itertools.chain.from_iterable((0, 1, each) for each in [*seconds, 0])
    monkeypatch.setattr(trainer_cell, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    cell = trainer_cell.measure(tiny("whisper"), "eager", TrainerSteps(warm_up=1, timed=3, profiled=2))
    assert (cell.metrics["time_ms"], cell.metrics["median_ms"]) == (30_000, 20_000)
    assert cell.metrics["idle_ms"] == pytest.approx(40_000 - cell.profile.busy_ms)


def test_a_cell_without_a_profile_stops_after_the_timed_steps_with_the_same_losses(monkeypatch):
    profiled = trainer_cell.measure(tiny("whisper"), "eager", TrainerSteps(2, 2, profiled=2)).metrics
    step_ends = []
    monkeypatch.setattr(device, "synchronize", lambda: step_ends.append(None))
    quick = trainer_cell.measure(tiny("whisper"), "eager", TrainerSteps(2, 2)).metrics
    assert len(step_ends) == 4 and "idle_ms" not in quick
    assert [quick[name] for name in LOSSES] == [profiled[name] for name in LOSSES]


def test_steps_23_to_32_are_timed():
    options = steps.parse(["--workloads", "whisper", "--quick"])
    assert [job.arguments[2] for job in steps.make_jobs(options)] == [TrainerSteps(22, 10, 0), TrainerSteps(22, 10, 10)]


def test_qlora_follows_the_usual_recipe(tmp_path):
    model = made(tiny("trl-qlora"), tmp_path).model
    layer = model.get_decoder().layers[0]
    assert type(layer.mlp.up_proj.base_layer).__name__ == "Linear4bit"
    assert layer.mlp.up_proj.lora_dropout["default"].p == 0.05
    assert layer.input_layernorm.weight.dtype == torch.float32 and model.is_gradient_checkpointing


def test_dpo_texts_have_the_lengths_that_were_drawn(tmp_path):
    workload = replace(tiny("trl-dpo"), documents=Lengths(9, 9, 9), answers=Lengths(4, 4, 4))
    row = made(workload, tmp_path).train_dataset[0]
    # TRL ends each answer with the end token.
    assert [len(row[f"{name}_ids"]) for name in ("prompt", "chosen", "rejected")] == [9, 5, 5]
    assert row["chosen_ids"] != row["rejected_ids"]


def test_grpo_decodes_one_prompt_from_a_cache_and_compares_no_loss(monkeypatch):
    inputs, lora_model = [], trainers.lora_model

    def noted(workload):
        model = lora_model(workload)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        return model

    monkeypatch.setattr(trainers, "lora_model", noted)
    metrics = trainer_cell.measure(tiny("trl-grpo"), "eager", TrainerSteps(warm_up=1, timed=2)).metrics
    prompts, *tokens = inputs[:6]
    assert torch.equal(*prompts) and [each.shape for each in tokens] == [(2, 1)] * 5
    assert set(metrics) == {*steps.METRICS, "median_ms", "completion_tokens"} - set(LOSSES)


def test_grpos_peer_takes_fewer_steps_on_comparable_prompts(tmp_path):
    workload = replace(tiny("trl-grpo"), documents=JOBS["trl-grpo"].documents)
    chosen = [job.arguments[2] for job in steps.make_jobs(steps.parse(["--workloads", "trl-grpo"]))]
    assert chosen == [TrainerSteps(4, 2, 0), TrainerSteps(22, 10, 1)]

    def timed_lengths(taken):
        trainer = trainers.trl_grpo(workload, trainers.Budget(str(tmp_path), taken.last_timed + taken.timed, 1))
        lengths = [len(rows[0]["prompt"].split()) for rows in trainer.get_train_dataloader()]
        return lengths[taken.warm_up : taken.last_timed]

    peers, ours = map(timed_lengths, chosen)
    assert max(peers) == max(ours) and statistics.fmean(peers) == pytest.approx(statistics.fmean(ours), rel=0.1)


@pytest.mark.parametrize(("peak_gib", "met"), [(2.5, "yes"), (2.7, "no: memory")])
def test_grpos_peak_is_judged_against_eagers(peak_gib, met):
    rows = step_rows("eager", "trl-grpo", time_ms=8000, peak_gib=2)
    rows += step_rows("ours", "trl-grpo", time_ms=700, peak_gib=peak_gib)
    assert verdict("trl-grpo", by_workload(rows)["trl-grpo"], "ours") == ("10.00 x eager, peak 1.30", met)


@pytest.mark.parametrize(("name", "millions"), [("whisper", 242), ("t5", 223)])
def test_encoder_decoders_are_built_at_their_full_size_in_fp32(name, millions, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "name", lambda: "meta")
    monkeypatch.setattr(trainers, "under_plain_trainer", lambda model, *_: model)
    model = made(JOBS[name], tmp_path)
    assert (round(model.num_parameters() / 1e6), model.dtype) == (millions, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_ours_agrees_with_eager(name, tmp_path, monkeypatch):
    tiny(name)
    # Where padding is skipped, dropout draws other masks.
    shape = JOBS[name].shape
    shape = replace(shape, settings=shape.settings | {"dropout_rate": 0.0}) if name == "t5" else shape
    monkeypatch.setitem(steps.WORKLOADS, name, replace(JOBS[name], shape=shape, lora_dropout=0.0))
    assert steps.main(["--tiny", "--workloads", name, "--csv", str(tmp_path / "r.csv")]) == 0
    cells = by_workload(results.read(tmp_path / "r.csv"))[name]
    assert set(cells["ours"]) == {*steps.METRICS, "median_ms", "gradient_norm", "idle_ms", "idle_share"}
    assert cells["ours"]["gradient_norm"].value == pytest.approx(cells["eager"]["gradient_norm"].value, rel=1e-2)
