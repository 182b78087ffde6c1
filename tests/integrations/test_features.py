"""Each row of the table in docs/stacks.md says what runs in a tiny job of that set-up.

A job has adapters and padded batches wherever its set-up allows them, and the same lengths at every step.
"""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForMaskedLM, Trainer, TrainingArguments

import liger_autopatch as la
from tests.batch.conftest import quick_attention  # noqa: F401
from tests.habits.harness import with_lora
from tests.integrations import test_replicas, test_trl
from tests.integrations.features import ON_TWO_RANKS, RECIPES, TABLE, assert_as_in_the_table
from tests.integrations.loops import PADDED_STEPS, batch, llama, only_loss, padded, train
from tests.integrations.offloading import load_offloaded
from tests.integrations.test_replicas import _copies_on_one_device  # noqa: F401
from tests.integrations.trainers import settings
from tests.support.activation import activate_afresh
from tests.support.flash import (
    flash_attn,  # noqa: F401
    with_flash,
)
from tests.support.graphs import forced_replay
from tests.support.image_text import image_layouts, tiny_image_model
from tests.support.media import audio_batch
from tests.support.models import tiny_model
from tests.support.quantised import in_4_bits
from tests.support.seq2seq import needs_t5_interface, seq2seq_batch, tiny_seq2seq
from tests.support.wrappers import dispatched

pytestmark = pytest.mark.usefixtures("quick_attention")
PROJECTIONS = ["q_proj", "v_proj"]
JOBS = []


def row(setup, *marks):
    def register(job):
        JOBS.append(pytest.param(setup, job, id=job.__name__, marks=marks))
        return job

    return register


def slow_row(setup, *marks):
    return row(setup, pytest.mark.slow, *marks)


def text(seed=0):
    return padded(batch(seed), (8, 3))


def adapted(model=None, targets="all-linear"):
    return with_lora(llama() if model is None else model, targets)


def in_a_loop(model, inputs=None):
    train(model, only_loss, [inputs or text()] * PADDED_STEPS)


def in_trainer(model, folder, inputs=None, **options):
    arguments = TrainingArguments(**settings(folder, max_steps=PADDED_STEPS, remove_unused_columns=False, **options))
    Trainer(model, arguments, lambda _: dict(inputs or text()), [{}] * 2 * PADDED_STEPS).train()


def with_peft(model):
    """Trainer takes a model with adapters only inside PEFT's own wrapper."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@row("Trainer, full fine-tuning")
def full(folder):
    in_trainer(llama(), folder)


@row("LoRA")
def lora(folder):
    in_trainer(with_peft(llama()), folder)


@row("QLoRA")
def qlora(folder):
    model = llama()
    in_a_loop(adapted(in_4_bits(model, model.model)))


@slow_row("Gradient checkpointing")
def checkpointing(folder):
    in_trainer(with_peft(llama()), folder, gradient_checkpointing=True)


@row("Flash attention")
def flash(folder):
    in_a_loop(adapted(with_flash(llama())))


@row("Padding-free batches")
def padding_free(folder):
    from transformers import DataCollatorWithFlattening

    documents = [{"input_ids": list(range(5, 5 + length))} for length in (8, 3)]
    inputs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    in_trainer(with_peft(with_flash(llama())), folder, inputs)


@row("NEFTune")
def neftune(folder):
    in_trainer(with_peft(llama()), folder, neftune_noise_alpha=5)


@slow_row("Mixtures of experts")
def experts(folder):
    in_a_loop(adapted(tiny_model("qwen3_moe", use_cache=False), PROJECTIONS))


@slow_row("Images")
def images(folder):
    model = tiny_image_model("qwen2_5_vl")
    inputs = image_layouts(model)["right-padded"](model)
    in_a_loop(adapted(model, PROJECTIONS), inputs | {"use_cache": False})


@slow_row("Audio (Whisper)")
def audio(folder):
    from transformers import AutoModelForSpeechSeq2Seq

    model = tiny_model("whisper", AutoModelForSpeechSeq2Seq, use_cache=False)
    inputs = audio_batch(model)
    inputs["labels"][1, 4:] = -100
    in_a_loop(adapted(model, PROJECTIONS), inputs)


@slow_row("Encoder-decoders", needs_t5_interface)
def seq2seq(folder):
    in_a_loop(adapted(tiny_seq2seq("t5", use_cache=False)), seq2seq_batch())


@row("Encoders")
def encoder(folder):
    in_a_loop(adapted(tiny_model("bert", AutoModelForMaskedLM), ["query", "value"]))


def in_trl(kind, folder, columns, *arguments, **options):
    from datasets import Dataset

    trl = pytest.importorskip("trl", minversion="1.20")
    texts = [{name: f" {9 + at}" * length for at, name in enumerate(columns)} for length in (6, 1)]
    options = settings(folder, bf16=False, max_steps=PADDED_STEPS) | options
    data = {"train_dataset": Dataset.from_list(texts), "processing_class": test_trl.tokenizer()}
    config = getattr(trl, f"{kind}Config")(**options)
    getattr(trl, f"{kind}Trainer")(with_peft(llama()), *arguments, args=config, **data).train()


@slow_row("TRL's SFT")
def sft(folder):
    in_trl("SFT", folder, ("prompt", "completion"))


@slow_row("TRL's DPO")
def dpo(folder):
    in_trl("DPO", folder, ("prompt", "chosen", "rejected"))


@slow_row("TRL's GRPO")
def grpo(folder):
    def reward(completion_ids, **_):
        return [sum(tokens) / 100 for tokens in completion_ids]

    in_trl(
        "GRPO", folder, ("prompt",), reward, num_generations=2, max_completion_length=3, per_device_train_batch_size=4
    )


@row("device_map")
def device_map(folder):
    in_a_loop(adapted(dispatched(llama())))


@slow_row("device_map with offloading")
def offloading(folder):
    """Offloaded weights cannot be trained, so only the other layer has adapters."""
    model = with_lora(load_offloaded(folder, "disk", use_cache=False).train(), PROJECTIONS, layers_to_transform=[0])
    in_a_loop(model)
    in_a_loop(model, batch(0))  # A batch whose padding is skipped in backward alone is not replayed.


@slow_row("DataParallel")
def data_parallel(folder):
    train(
        adapted(),
        partial(test_replicas.replicated_loss, penalty=0),
        [padded(batch(0, rows=4), (8, 3, 8, 3)), *[batch(0, rows=4)] * PADDED_STEPS],
    )


@slow_row("torch.compile of the model")
def compiled(folder):
    torch.compiler.reset()
    model = adapted()
    model.compile(backend="eager", fullgraph=True)
    in_a_loop(model)


@slow_row("torch.compile of each layer")
def compiled_layers(folder):
    torch.compiler.reset()
    model = adapted()
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    in_a_loop(model)


@slow_row("Trainer with torch_compile")
def compiled_by_trainer(folder):
    torch.compiler.reset()
    in_trainer(with_peft(llama()), folder, torch_compile_backend="eager", tf32=False)


@pytest.mark.parametrize(("setup", "job"), JOBS)
def test_a_row_says_what_runs(setup, job, tmp_path, request):
    if job in (flash, padding_free):
        request.getfixturevalue("flash_attn")
    activate_afresh()
    with mock.patch.dict(os.environ), forced_replay():
        job(tmp_path)
    assert_as_in_the_table(setup, la.report().as_dict())
    assert bool(la.report().full_logits) == (job is data_parallel)


def test_every_row_has_a_job():
    assert sorted(TABLE) == sorted([*(job.values[0] for job in JOBS), *ON_TWO_RANKS.values(), *RECIPES.values()])
