"""PEFT's adapters train as they do on stock code."""

import pytest
import torch

from tests.integrations.loops import batch, llama, train
from tests.integrations.runs import BODY, LOSS, compare
from tests.integrations.trainers import make_trainer, results_of
from tests.support.compare import kernel_calls

peft = pytest.importorskip("peft")
slow = pytest.mark.slow


def lora_config(**options):
    """Adapters start at random: with PEFT's zeros, the first step would not depend on them."""
    return peft.LoraConfig(**{"r": 16, "target_modules": "all-linear", "init_lora_weights": False, **options})


def adapted(**options):
    return peft.get_peft_model(llama(), lora_config(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_lora_with_dropout_under_trainer_with_checkpointing(tmp_path, reentrant):
    def job():
        model = adapted(lora_dropout=0.1)
        model.enable_input_require_grads()
        options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        return results_of(make_trainer(model, tmp_path, **options))

    run = compare(job)
    run.assert_same()
    run.assert_ran(*BODY, "lora")
    run.assert_fused()


@slow
def test_dora_runs_stock_adapters_and_says_so():
    run = compare(lambda: train(adapted(use_dora=True)))
    run.assert_same()
    run.assert_ran(*BODY)
    run.assert_fused()
    assert not kernel_calls(run.report)["lora"]
    assert run.reasons("lora")


@pytest.mark.parametrize(
    "saved", [["lm_head"], pytest.param(["lm_head", "embed_tokens", "norm", "input_layernorm"], marks=slow)], ids=len
)
def test_modules_to_save(saved):
    run = compare(lambda: train(adapted(modules_to_save=saved)))
    run.assert_same()
    assert any("lm_head.modules_to_save" in name and change.any() for name, change in run.ours.items())
    run.assert_ran(*BODY, "lora")
    run.assert_fused()


@slow
def test_an_adapter_on_the_head():
    run = compare(lambda: train(adapted(target_modules=["q_proj", "v_proj", "lm_head"])))
    run.assert_same()
    run.assert_ran(*BODY, "lora")
    run.assert_fused()


@slow
def test_adapters_switched_combined_disabled_and_merged():
    def job():
        model, results = adapted(), {}
        model.add_adapter("other", lora_config(target_modules=["q_proj", "up_proj"]))
        for seed, active in enumerate((["default"], ["other"], ["default", "other"])):
            model.base_model.set_adapter(active)
            results |= {f"{name} with {active}": value for name, value in train(model, batches=[batch(seed)]).items()}
        model.set_adapter("default")
        with torch.no_grad():
            with model.disable_adapter():
                results["disabled"] = model(**batch(9)).loss
            model.merge_adapter()
            results["merged"] = model(**batch(9)).loss
            results["unloaded"] = model.merge_and_unload()(**batch(9)).loss
        return results

    run = compare(job)
    run.assert_same()
    run.assert_ran(*BODY, LOSS)
    assert kernel_calls(run.report)["lora"]


@slow
def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    run = compare(lambda: train(peft.get_peft_model(llama(), config)))
    run.assert_same()
    run.assert_ran(*BODY)
    run.assert_fused()
