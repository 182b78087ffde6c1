"""Trainers skip their padding after the watched steps, and train as stock does."""

import pytest
import torch
from transformers import AutoModel, Trainer, TrainingArguments

from tests.integration.loops import llama
from tests.integration.runs import compare
from tests.integration.test_trl import tokenizer
from tests.integration.trainers import results_of, settings
from tests.support.compare import kernel_calls
from tests.support.models import tiny_model
from tests.unpad.harness import WITH_LOSSES, padded

pytestmark = pytest.mark.slow
STEPS = 4


def texts(*columns):
    """No two of a column's texts have the same length, so every batch has padding."""
    from datasets import Dataset

    def text(length):
        return "".join(f" {token}" for token in torch.randint(4, 100, (length,)).tolist())

    return Dataset.from_list([{column: text(2 + 2 * row) for column in columns} for row in range(2)])


def assert_skipped(run, calls=STEPS - 2):
    run.assert_same()
    assert kernel_calls(run.report)["unpad"] == calls, run.reasons("unpad")


def test_trainer_with_evaluation(tmp_path):
    def job():
        batch = {name: values.cpu() for name, values in padded().items()}
        rows = [{name: values[row] for name, values in batch.items()} for row in range(3)]
        sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
        arguments = TrainingArguments(**settings(tmp_path, max_steps=STEPS, **sizes))
        trainer = Trainer(llama(use_cache=True), arguments, train_dataset=rows, eval_dataset=3 * rows)
        return results_of(trainer) | {"evaluation": trainer.evaluate()["eval_loss"]}

    assert_skipped(compare(job, WITH_LOSSES), STEPS - 2 + 1)


@pytest.mark.parametrize("kind", ["full", "lora", "experts"])
def test_trls_sft(tmp_path, kind):
    trl = pytest.importorskip("trl", minversion="1.20")

    def job():
        from peft import LoraConfig

        arguments = trl.SFTConfig(**settings(tmp_path, bf16=False, max_steps=STEPS))
        adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False) if kind == "lora" else None
        model = tiny_model("mixtral", router_aux_loss_coef=1.0) if kind == "experts" else llama()
        data = {"train_dataset": texts("text"), "processing_class": tokenizer()}
        trainer = trl.SFTTrainer(model, arguments, peft_config=adapter, **data)
        return results_of(trainer) | {"entropy": trainer.state.log_history[-2]["entropy"]}

    assert_skipped(compare(job, "all" if kind == "lora" else WITH_LOSSES))


def test_trls_dpo(tmp_path):
    trl = pytest.importorskip("trl", minversion="1.20")

    def job():
        arguments = trl.DPOConfig(**settings(tmp_path, bf16=False, max_steps=STEPS))
        data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
        return results_of(trl.DPOTrainer(llama(), ref_model=llama(seed=1), args=arguments, **data))

    run = compare(job, WITH_LOSSES)
    assert_skipped(run)
    assert "without gradients" in run.reasons("unpad")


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
        return {name: value for name, value in results.items() if "key.bias" not in name}  # that gradient is rounding

    assert_skipped(compare(job, WITH_LOSSES), 2 * (STEPS - 2))
