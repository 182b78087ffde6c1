"""TRL's trainers log the same figures with `trainer`, and compute them once backward has been launched."""

import functools

import pytest
import torch
from peft import LoraConfig

import liger_autopatch as la
from liger_autopatch.integrations.trainer_step import head
from tests.integrations.loops import llama
from tests.integrations.runs import compare
from tests.integrations.test_trainer_step import TIMES, assert_same_with_and_without, outcome
from tests.integrations.test_trl import dataset, tokenizer
from tests.integrations.trainers import results_of, settings
from tests.ops.launches import recorded_launches
from tests.support.activation import activate_afresh

trl = pytest.importorskip("trl", minversion="1.21")


def made(name, folder, kind=None, **more):
    columns = {"SFT": ("prompt", "completion"), "DPO": ("prompt", "chosen", "rejected"), "GRPO": ("prompt",)}[name]
    options = {"processing_class": tokenizer(), "train_dataset": dataset(*columns), "eval_dataset": dataset(*columns)}
    if name == "GRPO":
        options["reward_funcs"] = lambda completion_ids, **_: [float(sum(row) % 5) for row in completion_ids]
        more |= {"num_generations": 2, "max_completion_length": 3}
    arguments = getattr(trl, f"{name}Config")(**settings(folder, bf16=False, **more))
    adapter = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    return (kind or getattr(trl, f"{name}Trainer"))(llama(), args=arguments, peft_config=adapter, **options)


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_logs_through_accumulation_and_evaluation(tmp_path, monkeypatch, name):
    monkeypatch.setattr(head, "install", lambda is_on: None)  # The head's kernel rounds in other places.
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 3}
    logs, *_ = assert_same_with_and_without(lambda: outcome(made(name, tmp_path, **options)), 6)
    assert "'entropy'" in logs and "'eval_entropy'" in logs


def counts_around_backward(trainer):
    """How many entropies have been logged as backward starts, and as `training_step` returns."""
    counts, backward, step = [], trainer.accelerator.backward, trainer.training_step

    def count(result=None):
        counts.append(len(trainer._metrics["train"]["entropy"]))
        return result

    trainer.accelerator.backward = lambda *args, **kwargs: count() or backward(*args, **kwargs)
    trainer.training_step = lambda *args: count(step(*args))
    trainer.train()
    return counts


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_metrics_wait_for_backward(tmp_path, name):
    activate_afresh("trainer")
    assert counts_around_backward(made(name, tmp_path, max_steps=1)) == [0, 1]
    with la.disabled():
        assert counts_around_backward(made(name, tmp_path, max_steps=1)) == [1, 1]


def test_a_subclass_that_computes_the_loss_gets_the_metrics_at_once(tmp_path):
    class Reading(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * self._metrics["train"]["entropy"][-1]

    activate_afresh("trainer")
    assert counts_around_backward(made("SFT", tmp_path, Reading, max_steps=1)) == [1, 1]


def test_a_backward_that_fails_leaves_the_metrics_logged(tmp_path):
    def failing(loss):
        raise torch.OutOfMemoryError

    activate_afresh("trainer")
    trainer = made("SFT", tmp_path)
    trainer.accelerator.backward = failing
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert len(trainer._metrics["train"]["entropy"]) == 1


def head_entry():
    [entry] = [entry for entry in la.report().symbols if entry.name == "ChunkedLogProbFunction"]
    return entry


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_the_head_gives_stocks_logs_and_weights(tmp_path, name):
    def job():
        trainer = made(name, tmp_path, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2)
        results = results_of(trainer)
        logs = [log.items() for log in trainer.state.log_history]
        return results | {f"{k} {at}": v for at, log in enumerate(logs) for k, v in log if not k.endswith(TIMES)}

    with recorded_launches() as launches:
        run = compare(job, "trainer")
    run.assert_same()
    assert "_softmax_rows" in launches and head_entry().kernel_calls >= 4 and not head_entry().stock_calls


def test_a_trainer_whose_model_was_deleted_does_not_break_the_next(tmp_path):
    activate_afresh("trainer")
    first = made("SFT", tmp_path, max_steps=1)
    first.train()
    del first.model
    assert made("SFT", tmp_path).evaluate()["eval_loss"] > 0


def test_the_head_of_a_model_that_was_not_chosen_stays_trls(tmp_path):
    la.deactivate()
    chosen, other = made("SFT", tmp_path, max_steps=1), made("SFT", tmp_path, max_steps=1)
    la.apply(chosen.model, kernels="trainer")
    chosen.train()
    calls = head_entry().kernel_calls
    other.evaluate()
    other.train()
    assert head_entry().kernel_calls == calls > 0


def test_a_precomputed_reference_still_ties_with_the_untrained_model(tmp_path):
    activate_afresh("trainer")
    arguments = trl.DPOConfig(**settings(tmp_path, bf16=False, max_steps=1, precompute_ref_log_probs=True))
    rows = dataset("prompt", "chosen", "rejected")
    trainer = trl.DPOTrainer(llama(), args=arguments, processing_class=tokenizer(), train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/margins"] == 0
    assert "precomputed" in head_entry().reason and not head_entry().kernel_calls


def test_the_head_is_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "2")
    activate_afresh("trainer")
    made("DPO", tmp_path).train()
    assert head_entry().verified_calls >= 2 and head_entry().reason is None


def test_an_output_that_the_kernel_lacks_is_left_to_trl(tmp_path):
    compare(lambda: results_of(made("DPO", tmp_path, use_weighting=True)), "trainer").assert_same()
    assert "squared probabilities" in head_entry().reason and not head_entry().kernel_calls


def test_a_head_that_computes_something_else_is_left_alone(tmp_path, monkeypatch):
    function = trl.kernels.ChunkedLogProbFunction
    stock = function.forward

    @functools.wraps(stock)
    def without_temperature(ctx, *args):
        return stock(ctx, *args[:4], 1.0, *args[5:])

    monkeypatch.setattr(function, "forward", staticmethod(without_temperature))
    activate_afresh("trainer")
    made("SFT", tmp_path).train()
    assert "its numbers differ" in head_entry().reason and "apply" not in vars(function)


def test_a_weight_that_autocast_would_cast_is_left_to_trl(tmp_path):
    activate_afresh("trainer")
    trainer = made("SFT", tmp_path, max_steps=1)
    with torch.autocast(trainer.args.device.type, torch.bfloat16):
        trainer.train()
    assert "cast whole" in head_entry().reason and not head_entry().kernel_calls
