"""TRL's DPO and GRPO compute each prompt once, and train and log as stock does."""

import os
from unittest import mock

import pytest

from tests.batch.harness import WITH_LOSSES
from tests.batch.sharing.harness import assert_shared
from tests.batch.test_trainers import STEPS, dpo_trainer, lora, texts, trained
from tests.integrations.loops import llama
from tests.integrations.runs import compare
from tests.integrations.test_trl import tokenizer
from tests.integrations.trainers import results_of, settings
from tests.support.activation import activate_afresh

KERNELS = f"{WITH_LOSSES},shared_prefix"
trl = pytest.importorskip("trl", minversion="1.20")


def assert_always_shared(run, calls):
    run.assert_same()
    run.assert_ran("shared_prefix")
    assert sum(row["kernel_calls"] for row in run.rows("shared_prefix")) == calls
    assert not run.reasons("shared_prefix")


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_dpo_and_its_reference_pass(tmp_path, has_adapter, checkpointing):
    def job():
        return trained(dpo_trainer(tmp_path, lora() if has_adapter else None, gradient_checkpointing=checkpointing))

    run = compare(job, KERNELS)
    assert_always_shared(run, 2 * STEPS)
    assert sum(row["shared_tokens"] for row in run.rows("shared_prefix")) == 2 * STEPS * (2 + 4)
    assert sum(row["uncomputed_tokens"] for row in run.rows("unpad"))


def test_mixed_precision_wraps_the_model_and_still_shares(tmp_path):
    activate_afresh(KERNELS)
    arguments = trl.DPOConfig(**settings(tmp_path, bf16=True, max_steps=STEPS))
    data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
    with mock.patch.dict(os.environ):  # Trainer hands the precision to accelerate there.
        trl.DPOTrainer(llama(), args=arguments, peft_config=lora(), **data).train()
    assert_shared(2 + 4)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_grpo_in_generation_training_and_its_reference_pass(tmp_path, checkpointing):
    def job():
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3}
        options = settings(
            tmp_path, bf16=False, max_steps=STEPS, beta=0.1, gradient_checkpointing=checkpointing, **sizes
        )

        def reward(completion_ids, **_):
            return [float(sum(ids) % 7) for ids in completion_ids]

        data = {"train_dataset": texts("prompt"), "processing_class": tokenizer(), "peft_config": lora()}
        return results_of(trl.GRPOTrainer(llama(use_cache=True), reward, trl.GRPOConfig(**options), **data))

    assert_always_shared(compare(job, KERNELS), 3 * STEPS)
