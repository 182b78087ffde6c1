"""The expert's set-up trains on the same tokens as the job that it is compared with. Its kernels need a GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import steps
from benchmarks.training import providers, torch_flash, trainer_cell, trainers
from benchmarks.training.step import Step
from benchmarks.training.workloads import WORKLOADS, TrainerSteps
from tests.benchmarks.workloads import runnable
from tests.integrations.conftest import _fresh_accelerate, _offline  # noqa: F401

pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("trl", minversion="1.20")
NAMES = [name for name, workload in WORKLOADS.items() if "expert" in workload.peers]


@pytest.fixture
def flash_calls(monkeypatch):
    monkeypatch.setattr(torch_flash, "_attend", attend := mock.Mock(wraps=torch_flash._attend))
    return attend


def with_and_without(name):
    workload = runnable(WORKLOADS[name].tiny())
    return replace(workload.as_an_expert_runs_it(), uses_liger=False), workload


@pytest.mark.parametrize("name", [name for name in NAMES if not WORKLOADS[name].under_trainer])
def test_a_plain_loop_gets_eagers_loss_from_flash_attention_with_no_padding(name, flash_calls):
    expert, eager = map(Step, with_and_without(name))
    for batch in expert.batches:
        assert "attention_mask" not in batch
        torch.testing.assert_close(expert.loss(), eager.loss(), rtol=1e-3, atol=0)
    assert flash_calls.called


@pytest.mark.parametrize("name", ["trl-sft", "trl-dpo", "vlm"])
def test_a_trainer_logs_eagers_losses(name, flash_calls):
    expert, eager = (trainer_cell.measure(x, "eager", TrainerSteps(2, 2)).metrics for x in with_and_without(name))
    assert expert["mean_loss"] == pytest.approx(eager["mean_loss"], rel=1e-3) and flash_calls.called


def test_trl_flattens_its_batches(tmp_path):
    trainer = trainers.trl_sft(with_and_without("trl-sft")[0], trainers.Budget(str(tmp_path), 1, 1))
    batch = next(iter(trainer.get_train_dataloader()))
    assert len(batch["input_ids"]) == 1 and (batch["position_ids"] == 0).sum() == 2


def test_liger_kernel_is_applied_once_by_the_trainer_or_by_the_benchmark(monkeypatch):
    monkeypatch.setattr(providers, "importlib", importing := mock.MagicMock())
    options = steps.parse([])
    for name, is_by_trainer in (("trl-sft", True), ("fsdp", False), ("padded", False)):
        importing.reset_mock()
        workload = steps.make_job(WORKLOADS[name], "expert", options).arguments[0]
        providers.set_up("expert", workload)
        assert importing.import_module.called != is_by_trainer
        assert trainers.arguments(workload, trainers.Budget("", 1, 1))["use_liger_kernel"]
