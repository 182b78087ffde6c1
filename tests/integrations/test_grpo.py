"""GRPO learns a toy reward with replayed decoding and shared prompts, as it does with stock code."""

import statistics

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.graphs.decoding.member import Member
from tests.batch.harness import small
from tests.batch.test_trainers import texts
from tests.integrations.test_trl import tokenizer
from tests.integrations.trainers import settings
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.decoding import forced_decoding

pytestmark = pytest.mark.slow
trl = pytest.importorskip("trl", minversion="1.20")
# In the interpreter the other kernels would take an hour.
KERNELS = "all" if DEVICE.type == "cuda" else "decode,shared_prefix,attention"
STEPS, SAME_STEPS, LAST_STEPS = 30, 3, 8


def rewards_in_training(folder):
    """The reward is the share of a completion's tokens that are even."""
    from peft import LoraConfig

    means = []

    def reward(completion_ids, **_):
        found = [statistics.mean(token % 2 == 0 for token in tokens) for tokens in completion_ids]
        means.append(statistics.mean(found))
        return found

    torch.manual_seed(0)
    sizes = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 8}
    options = settings(folder, bf16=False, max_steps=STEPS, optim="adamw_torch", learning_rate=0.02, **sizes)
    adapter = LoraConfig(r=8, target_modules="all-linear")
    data = {"train_dataset": texts("prompt"), "processing_class": tokenizer(), "peft_config": adapter}
    trl.GRPOTrainer(small(use_cache=True), reward, trl.GRPOConfig(**options), **data).train()
    return means


def test_the_reward_rises_as_stocks_does(tmp_path, monkeypatch):
    holds, checks = Member.holds, []
    monkeypatch.setattr(Member, "holds", lambda *args: checks.append(None) or holds(*args))
    stock = rewards_in_training(tmp_path)
    activate_afresh(KERNELS)
    with forced_decoding():
        ours = rewards_in_training(tmp_path)
    assert {"decode", "shared_prefix"} <= set(kernel_calls(la.report())), la.report()
    assert len(checks) <= STEPS  # The guards are checked once for each call of `generate`.
    assert ours[:SAME_STEPS] == stock[:SAME_STEPS]  # Later on, rounding may change a sampled token.
    start, (ours, stock) = (
        statistics.mean(stock[:SAME_STEPS]),
        (statistics.mean(x[-LAST_STEPS:]) for x in (ours, stock)),
    )
    assert stock > start + 0.2 and ours == pytest.approx(stock, abs=0.1)
