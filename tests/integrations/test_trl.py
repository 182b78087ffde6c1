"""TRL's trainers get the body's kernels, and keep their own fused head."""

import os
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import is_liger_kernel_available

import liger_autopatch as la
from tests.integrations.loops import PADDED_STEPS, llama
from tests.integrations.runs import BODY, LOSS, compare
from tests.integrations.trainers import results_of, settings
from tests.ops.launches import recorded_launches
from tests.ops.loss.logits.harness import counting_builds
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.configs import FIRST_SPECIAL_TOKEN, VOCABULARY

pytestmark = pytest.mark.slow


@pytest.fixture
def trl():
    return pytest.importorskip("trl", minversion="1.20")


def tokenizer():
    """Each token is its own number."""
    vocabulary = {"<pad>": 0, "<start>": 1, "<end>": 2} | {str(token): token for token in range(3, VOCABULARY)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def dataset(*columns):
    from datasets import Dataset

    def text():
        tokens = torch.randint(4, FIRST_SPECIAL_TOKEN, (int(torch.randint(2, 6, ())),))
        return "".join(f" {token}" for token in tokens.tolist())

    return Dataset.from_list([{column: text() for column in columns} for _ in range(8)])


def assert_body_ran_under_trls_head(run, *more):
    run.assert_same()
    run.assert_ran(*BODY, *more)
    assert "TRL" in run.reasons(LOSS)


@pytest.mark.parametrize("lora", [False, True])
def test_sft(trl, tmp_path, lora):
    def job():
        from peft import LoraConfig

        arguments = trl.SFTConfig(**settings(tmp_path, bf16=False, gradient_accumulation_steps=2, max_steps=3))
        adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False) if lora else None
        data = {"train_dataset": dataset("prompt", "completion"), "processing_class": tokenizer()}
        return results_of(trl.SFTTrainer(llama(), arguments, peft_config=adapter, **data))

    run = compare(job)
    assert_body_ran_under_trls_head(run, *["lora"] * lora)
    run.assert_skipped_padding()


def test_its_head_is_reported_under_autocast(trl, tmp_path):
    """accelerate then wraps TRL's `forward` in one of its own."""
    arguments = trl.SFTConfig(**settings(tmp_path, bf16=True, max_steps=1))
    activate_afresh()
    trl.SFTTrainer(llama(), arguments, train_dataset=dataset("text"), processing_class=tokenizer()).train()
    assert [entry.reason for entry in la.report().symbols if entry.kernel == LOSS] == [
        "left alone: TRL has replaced it"
    ]


def test_torch_compile_gets_a_warning(trl, tmp_path, capsys):
    options = settings(tmp_path, bf16=False, tf32=False, max_steps=1, torch_compile_backend="eager")
    activate_afresh()
    with mock.patch.dict(os.environ):
        arguments = trl.SFTConfig(**options)
        trl.SFTTrainer(llama(), arguments, train_dataset=dataset("text"), processing_class=tokenizer()).train()
    assert "turn torch_compile off" in capsys.readouterr().err and "TRL has replaced it" in str(la.report())


def test_use_liger_kernel(trl, tmp_path):
    if is_liger_kernel_available():
        pytest.skip("liger-kernel is installed")
    arguments = trl.SFTConfig(**settings(tmp_path, bf16=False, use_liger_kernel=True))
    activate_afresh()
    trl.SFTTrainer(llama(), arguments, train_dataset=dataset("text"), processing_class=tokenizer()).train()
    assert set(kernel_calls(la.report())) >= BODY


def test_dpo(trl, tmp_path):
    def job():
        arguments = trl.DPOConfig(**settings(tmp_path, bf16=False, max_steps=PADDED_STEPS))
        data = {"train_dataset": dataset("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
        return results_of(trl.DPOTrainer(llama(), ref_model=llama(seed=1), args=arguments, **data))

    run = compare(job)
    assert_body_ran_under_trls_head(run)
    run.assert_skipped_padding()


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_gkd(trl, tmp_path, beta):
    def job():
        from datasets import Dataset
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        words = tokenizer()
        words.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        turns = [
            [{"role": role, "content": text} for role, text in row.items()] for row in dataset("user", "assistant")
        ]
        options = settings(tmp_path, bf16=False, max_steps=PADDED_STEPS)
        arguments = GKDConfig(**options, beta=beta, lmbda=0.5, max_new_tokens=3)
        data = {"train_dataset": Dataset.from_dict({"messages": turns}), "processing_class": words}
        return results_of(GKDTrainer(llama(), teacher_model=llama(seed=1), args=arguments, **data))

    with counting_builds() as builds, recorded_launches() as launches:
        run = compare(job, "all")
    run.assert_same()
    run.assert_ran(*BODY, "distillation")
    assert launches.count("_divergence") == PADDED_STEPS and not builds.called


def test_grpo(trl, tmp_path):
    def job():
        sampled = []

        def reward(completion_ids, **_):
            sampled.extend(token for tokens in completion_ids for token in tokens)
            return [sum(tokens) / 100 for tokens in completion_ids]

        arguments = trl.GRPOConfig(**settings(tmp_path, bf16=False), num_generations=2, max_completion_length=4)
        data = {"train_dataset": dataset("prompt"), "processing_class": tokenizer()}
        results = results_of(trl.GRPOTrainer(llama(), reward_funcs=reward, args=arguments, **data))
        del results["loss"]  # Advantages sum to zero, so this is rounding noise.
        return results | {"sampled tokens": sampled}

    assert_body_ran_under_trls_head(compare(job))
