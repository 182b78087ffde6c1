"""Trainers never compute their padding, from the first step on, and train and log as stock does."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, Trainer, TrainingArguments

from liger_autopatch.batch.unpadding import dry_run
from tests.batch.harness import WITH_LOSSES, padded
from tests.integrations.loops import llama
from tests.integrations.runs import compare
from tests.integrations.test_trl import tokenizer
from tests.integrations.trainers import results_of, settings
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("quick_attention")
STEPS = 2


def texts(*columns):
    """No two of a column's texts have the same length, so every batch has padding."""
    from datasets import Dataset

    rows = 2 * (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)

    def text(length):
        return "".join(f" {token}" for token in torch.randint(4, 100, (length,)).tolist())

    return Dataset.from_list([{column: text(2 + 2 * row) for column in columns} for row in range(rows)])


def assert_never_computed(run, calls):
    run.assert_same()
    (row,) = [row for row in run.rows("unpad") if row["tokens"]]
    assert (row["kernel_calls"], row["stock_calls"], row["reason"]) == (calls, 0, None)
    assert row["uncomputed_tokens"] == row["skipped_tokens"] > 0


def logged(trainer):
    """Every logged value of every step, except for the timings."""
    logs = trainer.state.log_history[:-1]
    return {name: [float(log[name]) for log in logs] for name in logs[0] if "time" not in name and "second" not in name}


def plain_trainer(folder, **options):
    batch = {name: values.cpu() for name, values in padded().items()}
    rows = [{name: values[row] for name, values in batch.items()} for row in range(3)]
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    arguments = TrainingArguments(**settings(folder, max_steps=STEPS, **sizes, **options))
    return Trainer(llama(use_cache=True), arguments, train_dataset=rows, eval_dataset=rows)


def sft_trainer(folder, model=None, adapter=None, **options):
    import trl

    arguments = trl.SFTConfig(**settings(folder, bf16=False, max_steps=STEPS, **options))
    data = {"train_dataset": texts("text"), "processing_class": tokenizer()}
    return trl.SFTTrainer(model or llama(), arguments, peft_config=adapter, **data)


def dpo_trainer(folder, adapter=None, **options):
    import trl

    arguments = trl.DPOConfig(**settings(folder, bf16=False, max_steps=STEPS, **options))
    data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
    return trl.DPOTrainer(llama(), None if adapter else llama(seed=1), args=arguments, peft_config=adapter, **data)


def reward_trainer(folder, **options):
    import trl

    model = tiny_model("llama", AutoModelForSequenceClassification, num_labels=1)
    arguments = trl.RewardConfig(
        **settings(folder, bf16=False, max_steps=STEPS, center_rewards_coefficient=1, **options)
    )
    return trl.RewardTrainer(model, arguments, train_dataset=texts("chosen", "rejected"), processing_class=tokenizer())


def lora():
    from peft import LoraConfig

    return LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)


def trained(trainer):
    return results_of(trainer) | logged(trainer)


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "neftune_noise_alpha": 5.0}], ids=str)
def test_trainer_and_its_evaluation(tmp_path, options):
    def job():
        trainer = plain_trainer(tmp_path, **options)
        return trained(trainer) | {"evaluation": trainer.evaluate()["eval_loss"]}

    assert_never_computed(compare(job, WITH_LOSSES), STEPS + 1)


def test_predictions_after_an_evaluation_have_their_padding(tmp_path):
    def job():
        trainer = plain_trainer(tmp_path)
        results = results_of(trainer) | {"evaluation": trainer.evaluate()["eval_loss"]}
        return results | {"predictions": trainer.predict(trainer.eval_dataset).predictions}

    run = compare(job, WITH_LOSSES)
    run.assert_same()
    assert [(row["kernel_calls"], row["stock_calls"]) for row in run.rows("unpad")] == [(STEPS + 1, 1)]


@pytest.mark.parametrize("kind", ["full", "lora", "experts"])
def test_trls_sft(tmp_path, kind):
    pytest.importorskip("trl", minversion="1.20")

    def job():
        model = (
            tiny_model("mixtral", router_aux_loss_coef=1.0, output_router_logits=True) if kind == "experts" else None
        )
        return trained(sft_trainer(tmp_path, model, lora() if kind == "lora" else None))

    assert_never_computed(compare(job, WITH_LOSSES), STEPS)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_trls_dpo_and_its_reference_pass(tmp_path, has_adapter):
    pytest.importorskip("trl", minversion="1.20")
    run = compare(lambda: trained(dpo_trainer(tmp_path, lora() if has_adapter else None)), WITH_LOSSES)
    assert_never_computed(run, 2 * STEPS)


def test_switching_checkpointing_for_each_reference_pass_needs_no_new_dry_run(tmp_path, monkeypatch):
    pytest.importorskip("trl", minversion="1.20")
    dry_runs, prove, kept = [], dry_run.prove, []
    monkeypatch.setattr(dry_run, "prove", lambda *args: dry_runs.append(None) or prove(*args))
    activate_afresh(WITH_LOSSES)
    trainer = dpo_trainer(tmp_path, lora(), gradient_checkpointing=True)
    trainer.model.gradient_checkpointing_enable()
    (batch,), counts = trainer.get_train_dataloader(), []
    for _ in range(4):
        trainer.compute_loss(trainer.model.train(), batch)
        kept += [dict(vars(module)) for module in trainer.model.modules()]  # This keeps ids from being reused.
        counts.append(len(dry_runs))
    assert counts[1] == counts[-1] <= 3


def test_trls_reward_trainer(tmp_path):
    pytest.importorskip("trl", minversion="1.20")
    assert_never_computed(compare(lambda: trained(reward_trainer(tmp_path)), WITH_LOSSES), STEPS)


@pytest.mark.slow
def test_trls_kto(tmp_path):
    trl = pytest.importorskip("trl", minversion="1.20")

    def job():
        data = texts("prompt", "completion").add_column("label", [True, False])
        arguments = trl.KTOConfig(**settings(tmp_path, bf16=False, max_steps=STEPS))
        return trained(
            trl.KTOTrainer(llama(), llama(seed=1), args=arguments, train_dataset=data, processing_class=tokenizer())
        )

    run = compare(job, WITH_LOSSES)
    run.assert_same()
    # The rows for the KL term swap their completions, which here leaves them with no padding.
    assert [(row["kernel_calls"], row["uncomputed_tokens"] > 0) for row in run.rows("unpad")] == [(2 * STEPS, True)]


@pytest.mark.slow
def test_trls_grpo(tmp_path):
    trl = pytest.importorskip("trl", minversion="1.20")

    def job():
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3}
        arguments = trl.GRPOConfig(**settings(tmp_path, bf16=False, max_steps=STEPS, beta=0.1, **sizes))

        def reward(completion_ids, **_):
            return [float(sum(ids) % 7) for ids in completion_ids]

        data = {"train_dataset": texts("prompt"), "processing_class": tokenizer(), "peft_config": lora()}
        return results_of(trl.GRPOTrainer(llama(), reward, arguments, **data))

    run = compare(job, WITH_LOSSES)
    run.assert_same()
    assert sum(row["kernel_calls"] for row in run.rows("unpad") if row["uncomputed_tokens"]) == 2 * STEPS


@pytest.mark.slow
def test_sentence_transformers(tmp_path):
    st = pytest.importorskip("sentence_transformers", minversion="6")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    tiny_model("bert", AutoModel).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")

    def job():
        model = st.SentenceTransformer(str(tmp_path / "model"), local_files_only=True)
        arguments = st.SentenceTransformerTrainingArguments(**settings(tmp_path, max_steps=STEPS))
        loss = MultipleNegativesRankingLoss(model)
        results = results_of(st.SentenceTransformerTrainer(model, arguments, texts("anchor", "positive"), loss=loss))
        return {name: value for name, value in results.items() if "key.bias" not in name}  # It is only rounding noise.

    run = compare(job, WITH_LOSSES)
    run.assert_same()
    assert kernel_calls(run.report)["unpad"] == 2 * STEPS, run.reasons("unpad")
