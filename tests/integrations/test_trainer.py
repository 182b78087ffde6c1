"""transformers' Trainer ends where it does on stock code, with the loss fused."""

import sys

import pytest
import torch
import torch.nn.functional as F
from transformers.utils import is_liger_kernel_available

import liger_autopatch as la
from tests.integrations.loops import llama
from tests.integrations.runs import BODY, LOGPROBS, LOSS, compare, compare_in_half_precision
from tests.integrations.trainers import make_trainer, results_of
from tests.support.models import tiny_model

pytest.importorskip("accelerate")
slow = pytest.mark.slow


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_accumulation_with_checkpointing(tmp_path, reentrant):
    options = {
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    run = compare(lambda: results_of(make_trainer(llama(tie_word_embeddings=True), tmp_path, **options)))
    run.assert_same()
    run.assert_ran(*BODY, "residual_norm", "shared_input", "tied_embedding")
    run.assert_fused()


@slow
@pytest.mark.parametrize(
    ("model_type", "kernel"), [("qwen3", "qk_norm_rope"), ("gemma2", "geglu"), ("gpt2", "activation")]
)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_other_architectures(tmp_path, model_type, kernel, reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    run = compare(lambda: results_of(make_trainer(tiny_model(model_type, keep_dropout=True), tmp_path, **options)))
    run.assert_same()
    run.assert_ran(kernel)
    run.assert_fused()


@slow
def test_mixed_precision_keeps_the_loss_fused(tmp_path):
    """accelerate casts every output to fp32, the logits too."""

    def job(dtype, seed):
        options = {"bf16": dtype == torch.bfloat16, "gradient_checkpointing": True}
        return results_of(make_trainer(llama(), tmp_path, seed, **options))

    run = compare_in_half_precision(job, torch.bfloat16)
    run.assert_ran(*BODY)
    run.assert_fused()


def test_compute_metrics_is_given_the_logits(tmp_path):
    def job():
        seen = {}

        def metrics(prediction):
            seen["logits"] = prediction.predictions
            return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}

        trainer = make_trainer(llama(), tmp_path, extras={"compute_metrics": metrics}, max_steps=1)
        return results_of(trainer) | {"evaluation loss": trainer.evaluate()["eval_loss"]} | seen

    run = compare(job)
    run.assert_same()
    assert run.ours["logits"].ndim == 3
    run.assert_ran(*BODY, LOSS)


@slow
@pytest.mark.parametrize("with_predictions", [False, True])
def test_evaluation_builds_no_logits_for_a_loss_or_an_argmax(tmp_path, with_predictions):
    def job():
        seen = {}
        extras = {
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
            "compute_metrics": lambda prediction: seen.update(tokens=prediction.predictions) or {},
        }
        trainer = make_trainer(llama(), tmp_path, extras=extras if with_predictions else {}, max_steps=1)
        return results_of(trainer) | {"evaluation loss": trainer.evaluate()["eval_loss"]} | seen

    run = compare(job)
    run.assert_same()
    run.assert_fused()


def test_compute_loss_func(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        per_token = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        return (per_token * torch.linspace(1, 2, per_token.shape[1], device=labels.device)).sum() / num_items_in_batch

    options = {"extras": {"compute_loss_func": loss}, "gradient_accumulation_steps": 2, "max_steps": 1}
    run = compare(lambda: results_of(make_trainer(llama(), tmp_path, **options)))
    run.assert_same()
    run.assert_ran(*BODY)
    run.assert_fused(LOGPROBS)


def test_label_smoothing(tmp_path):
    run = compare(lambda: results_of(make_trainer(llama(), tmp_path, label_smoothing_factor=0.1)))
    run.assert_same()
    run.assert_ran(*BODY)
    run.assert_fused(LOGPROBS)


@slow
def test_resuming_from_a_checkpoint_of_either_kind(tmp_path):
    """The stock run resumes from stock's checkpoint, and ours from both."""
    folders = []

    def job():
        folders.append(tmp_path / str(len(folders)))
        whole = results_of(make_trainer(llama(), folders[-1], save_strategy="steps", save_steps=1))
        for kind, folder in (("stock's", folders[0]), ("its own", folders[-1])):
            resumed = results_of(make_trainer(llama(), tmp_path), resume_from_checkpoint=str(folder / "checkpoint-1"))
            whole |= {f"{name}, from {kind}": value for name, value in resumed.items()}
        return whole

    run = compare(job)
    run.assert_same()
    name = "change of lm_head.weight"
    torch.testing.assert_close(run.ours[f"{name}, from its own"], run.ours[name])
    run.assert_ran(*BODY)
    run.assert_fused()


@pytest.mark.skipif(is_liger_kernel_available(), reason="liger-kernel is installed")
def test_use_liger_kernel_trains_on_ours_while_they_are_active(tmp_path, capsys):
    wanted = iter([False, True])

    def job():
        trainer = make_trainer(llama(), tmp_path, use_liger_kernel=next(wanted))
        return results_of(trainer) | {"evaluation": trainer.evaluate()["eval_loss"]}

    run = compare(job)
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
    assert "liger-kernel is not installed" in capsys.readouterr().err and "liger_kernel" not in sys.modules
    la.deactivate()
    with pytest.raises(ImportError, match="use_liger_kernel"):
        make_trainer(llama(), tmp_path, use_liger_kernel=True).train()
