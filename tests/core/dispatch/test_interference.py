"""A program that reaches into torch or into a layer's tensors still gets stock's result."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock, run_step


def reasons():
    return " | ".join(entry.reason for entry in la.report().symbols if entry.reason)


def assert_is_stock(model):
    ours = run_step(copy.deepcopy(model), tiny_batch(model))
    with la.disabled():
        torch.testing.assert_close(ours, run_step(copy.deepcopy(model), tiny_batch(model)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["linear", "silu", "cross_entropy"])
def test_a_replaced_torch_function_is_called(patched, monkeypatch, name):
    model, original = tiny_model("llama"), getattr(F, name)
    model(**tiny_batch(model))
    monkeypatch.setattr(F, name, lambda *args, **kwargs: original(*args, **kwargs) * 0.5)
    assert_is_stock(model)
    assert f"torch.nn.functional.{name} has been replaced" in reasons()


def test_a_function_mode_sees_every_linear_layer(patched):
    class Halving(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 0.5 if func is F.linear else result

    model = tiny_model("llama")
    with Halving():
        assert_is_stock(model)
    assert "a TorchFunctionMode is active" in reasons()


def test_a_default_device_is_no_obstacle(patched):
    model = tiny_model("llama")
    batch = tiny_batch(model)
    with torch.device(DEVICE):
        model(**batch)
    assert kernel_calls(la.report())["swiglu"]


def test_a_hook_that_edits_a_norms_output_through_its_data(patched):
    def clamp(_module, args):
        args[0].data.clamp_(-0.5, 0.5)

    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_pre_hook(clamp)
    assert_step_matches_stock(model)
    assert kernel_calls(la.report())["residual_norm"]


def test_a_norms_output_gets_its_gradient_under_autocast(patched):
    seen = []
    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, __: args[0].register_hook(seen.append) and None)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(**tiny_batch(model)).loss
    loss.backward()
    assert len(seen) == 1 and seen[0].abs().sum() > 0
    assert kernel_calls(la.report())["residual_norm"]


def test_a_parametrised_head_is_computed_once(patched):
    calls = []

    class Counting(torch.nn.Module):
        def forward(self, weight):
            calls.append(None)
            return weight

    model = tiny_model("llama", tie_word_embeddings=False)
    torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", Counting())
    calls.clear()
    batch = tiny_batch(model)
    model(**batch)
    model(batch["input_ids"])
    assert len(calls) == 2
    assert "parametrised" in reasons() and kernel_calls(la.report())["cross_entropy"]


def test_a_layer_is_given_a_tensor_with_attributes_itself(patched):
    model = tiny_model("llama")
    seen = []
    model.model.layers[1].register_forward_pre_hook(lambda _, args: setattr(args[0], "tag", 1))
    model.model.layers[1].input_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0].tag))
    model(**tiny_batch(model))
    assert seen == [1]
    assert kernel_calls(la.report())["residual_norm"] == 2


def _passing_mode(model):
    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    return Passing()


def _hook_on(name):
    return lambda model: model.model.layers[1].get_submodule(name).register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize(
    ("family", "interfere"),
    [
        pytest.param("qwen3", _passing_mode, id="function mode"),
        pytest.param("qwen3", lambda _: FlopCounterMode(display=False), id="dispatch mode"),
        pytest.param("qwen3", _hook_on("self_attn"), id="block hook"),
        pytest.param("qwen3", _hook_on("mlp.up_proj"), id="projection hook"),
    ],
)
def test_checkpointing_repeats_what_it_first_did(patched, family, interfere, around):
    model = tiny_model(family).train()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    batch = tiny_batch(model)
    with la.disabled():
        expected = torch.autograd.grad(model(**batch).loss, list(model.parameters()))
    with interfere(model) if around == "forward" else contextlib.nullcontext():
        loss = model(**batch).loss
    with interfere(model) if around == "backward" else contextlib.nullcontext():
        loss.backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    assert kernel_calls(la.report())["rms_norm"] or (around == "forward" and reasons())


def test_a_backward_pass_in_stages_with_a_tied_embedding(patched):
    model = tiny_model("llama", tie_word_embeddings=True)
    batch, ends = tiny_batch(model), []
    with la.disabled():
        expected = torch.autograd.grad(model(**batch).loss, model.lm_head.weight)[0]

    def cut(_module, _args, y):
        ends.extend([y, y.detach().requires_grad_()])
        return ends[1]

    model.model.embed_tokens.register_forward_hook(cut)
    model(**batch).loss.backward()
    ends[0].backward(ends[1].grad)
    torch.testing.assert_close(model.lm_head.weight.grad, expected)
    assert kernel_calls(la.report())["tied_embedding"]


def test_verifying_leaves_a_childs_state_alone(monkeypatch):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    monkeypatch.setenv("LIGER_VERIFY", "2")
    activate_afresh()
    model = tiny_model("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.__class__ = Counting
    layer.register_buffer("calls", torch.zeros((), device=DEVICE))
    model(**tiny_batch(model)).loss.backward()
    assert layer.calls == 1
    assert any(entry.kernel == "swiglu" and entry.max_error for entry in la.report().symbols)


@pytest.mark.parametrize("kernel", ["cross_entropy", "fused_logprobs"])
def test_apply_finds_a_head_for_each_loss(kernel):
    assert [entry.kernel for entry in la.apply(tiny_model("llama"), kernel).symbols] == [kernel]
