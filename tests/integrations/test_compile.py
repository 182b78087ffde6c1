"""torch.compile sees stock code: the same graphs, as few of them, and the same values."""

import os
import re
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import liger_autopatch as la
from liger_autopatch.reporting import announcing
from tests.integrations.compiling import compiled_training
from tests.integrations.loops import batch, llama, own_loss, train, written_loss
from tests.integrations.runs import BODY, LOSS, compare
from tests.integrations.trainers import make_trainer, results_of
from tests.ops.loss.logits.harness import counting_builds
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.models import tiny_model

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def test_a_full_graph_is_stocks_and_is_compiled_once():
    run = compare(lambda: compiled_training("aot_eager", num_hidden_layers=1))
    run.assert_same()
    assert run.ours["graphs"] == 1
    assert not kernel_calls(run.report)
    for kernel in (*BODY, LOSS):
        assert "torch.compile" in run.reasons(kernel)


@slow
@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "phi3", "starcoder2"])
def test_other_architectures(model_type):
    run = compare(lambda: compiled_training("eager", model_type))
    run.assert_same()
    assert run.ours["graphs"] == 1


@slow
def test_inductor():
    run = compare(lambda: compiled_training("inductor", num_hidden_layers=1))
    run.assert_same()
    assert run.ours["graphs"] == 1


@slow
def test_changing_lengths_recompile_no_more_than_stock():
    batches = [batch(length, length=length) for length in (8, 9, 10, 11)]
    run = compare(lambda: compiled_training("eager", batches=batches, num_hidden_layers=1))
    run.assert_same()
    assert run.ours["graphs"] == 2


def test_regional_compilation_keeps_the_loss_fused():
    run = compare(lambda: compiled_training("eager", regional=True))
    run.assert_same()
    assert run.ours["graphs"] == 1
    run.assert_fused()
    assert "torch.compile" in run.reasons("swiglu")


@slow
def test_a_compiled_body_keeps_the_loss_fused():
    def job():
        torch.compiler.reset()
        model = llama(tie_word_embeddings=True)
        model.model.compile(backend="aot_eager", fullgraph=True)
        return train(model)

    run = compare(job)
    run.assert_same()
    run.assert_fused()


@slow
def test_graph_breaks_are_stocks_own():
    def job():
        torch.compiler.reset()
        model, counter = llama(), CompileCounterWithBackend("eager")
        model.model.layers[0].mlp.up_proj.register_forward_hook(torch.compiler.disable(lambda *_: None))
        results = train(torch.compile(model, backend=counter))
        return results | {"graphs": counter.frame_count, "operations": counter.op_count}

    run = compare(job)
    assert run.stock["graphs"] > 1
    run.assert_same()


@slow
@pytest.mark.parametrize(("kernels", "most_graphs"), [("all", 2), ("all,-fused_logprobs", 1)])
def test_a_compiled_loss_over_an_eager_model(kernels, most_graphs):
    """It is handed deferred logits until the model learns that they are only read, and then plain ones."""
    graphs = []

    def job():
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")

        @torch.compile(backend=counter, fullgraph=True)
        def criterion(logits, labels):
            return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())

        def loss_of(model, inputs):
            outputs = model(input_ids=inputs["input_ids"])
            return criterion(outputs.logits, inputs["labels"]), outputs

        results = train(llama(num_hidden_layers=1), loss_of, [batch(step) for step in range(6)])
        graphs.append(counter.frame_count)
        return results

    run = compare(job, kernels)
    run.assert_same()
    run.assert_ran(*BODY)
    assert 1 <= graphs[-1] <= most_graphs


@slow
@pytest.mark.parametrize("loss_of", [own_loss, written_loss])
def test_eager_calls_between_compiled_ones_cause_no_recompile(loss_of):
    def job():
        torch.compiler.reset()
        model, counter = llama(num_hidden_layers=1), CompileCounterWithBackend("eager")
        compiled = torch.compile(loss_of, backend=counter, fullgraph=True)
        turns = iter([compiled, loss_of, compiled])
        return train(model, lambda *args: next(turns)(*args)) | {"graphs": counter.frame_count}

    run = compare(job)
    run.assert_same()
    assert run.ours["graphs"] == 1
    run.assert_ran(*BODY)


@slow
def test_trainer_with_lora_and_checkpointing(tmp_path):
    peft = pytest.importorskip("peft")

    def job():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(llama(num_hidden_layers=1), config)
        options = {"torch_compile_backend": "aot_eager", "gradient_checkpointing": True, "tf32": False}
        results = results_of(make_trainer(model, tmp_path, **options))
        return results | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}

    run = compare(job)
    assert 1 <= run.ours.pop("graphs") <= run.stock.pop("graphs")
    run.assert_same()
    run.assert_fused()


def test_a_model_that_is_compiled_whole_is_told_what_to_change(capsys):
    compare(lambda: compiled_training("eager", num_hidden_layers=1))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("liger-autopatch")]
    assert "LlamaForCausalLM is compiled whole" in warning and "model.get_decoder().compile()" in warning


@pytest.mark.parametrize("has_adapter", [pytest.param(False, marks=slow), True])
def test_that_advice_keeps_the_fused_loss(has_adapter, capsys):
    peft, model = pytest.importorskip("peft"), llama(num_hidden_layers=1)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if has_adapter else model
    model.get_decoder().compile(backend="eager")
    activate_afresh()
    model(**batch(0)).loss.backward()
    announcing.finish()
    said = capsys.readouterr().err
    assert kernel_calls(la.report()) == {LOSS: 1} and "compiled whole" not in said
    assert re.search("misses attention, .*rms_norm.*torch.compile", said)


@pytest.mark.parametrize(
    "setting", ["bf16", pytest.param("fullgraph", marks=slow), pytest.param("no loss", marks=slow)]
)
def test_trainer_compiles_the_body_alone_where_it_may(setting, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", str(setting == "fullgraph"))
    model, is_fused = llama(num_hidden_layers=1), setting == "bf16"
    activate_afresh("rms_norm" if setting == "no loss" else "all")
    with mock.patch.dict(os.environ), counting_builds() as builds:
        trainer = make_trainer(model, tmp_path, torch_compile_backend="eager", bf16=is_fused, tf32=False)
        trainer.train()
    calls = kernel_calls(la.report())
    assert calls.pop("trainer", 0) == (0 if setting == "no loss" else 2)
    assert calls == ({LOSS: 2} if is_fused else {}) and not builds.called
    assert "torch.compile" in str(la.report())
    assert ("is compiled whole" in capsys.readouterr().err) == (setting == "fullgraph")
    assert model.model._compiled_call_impl is None and trainer.accelerator.state.dynamo_plugin.backend == "EAGER"


@slow
@pytest.mark.parametrize("family", ["llama", "opt", "bart"])
def test_trainer_compiles_for_training_alone_whatever_comes_first(family, tmp_path):
    """The last two call the decoder inside their body directly."""
    model, graphs = tiny_model(family, use_cache=False), torch._dynamo.utils.counters["stats"]
    activate_afresh()
    graphs.clear()
    with mock.patch.dict(os.environ):
        trainer = make_trainer(model, tmp_path, torch_compile_backend="eager", tf32=False, prediction_loss_only=True)
        trainer.evaluate()
        assert not graphs["unique_graphs"]
        trainer.train()
    assert graphs["unique_graphs"] and kernel_calls(la.report())[LOSS] == 4
