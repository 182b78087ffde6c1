"""Every tensor that the script can reach has stock's value and stock's gradient, and its hooks get what stock gives."""

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

import liger_autopatch as la
from tests.habits.harness import BODY, LOSS, Run, assert_like_stock, model_of, with_lora
from tests.support import blocks

PLACES = ["self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj", "mlp", "post_attention_layernorm"]


@pytest.mark.parametrize("place", PLACES)
def test_a_hooked_modules_input_under_lora_and_autocast(place):
    def code(run):
        seen = []
        run.model.model.layers[1].get_submodule(place).register_forward_hook(lambda _, args, __: seen.append(args[0]))
        with run.autocast():
            loss = run.model(**run.batch).loss
        seen[0].register_hook(lambda grad: grad * 0.25)
        (wanted,) = torch.autograd.grad(loss, seen, retain_graph=True)
        loss.backward()
        return {"input": wanted} | run.gradients()

    assert_like_stock(code, with_lora(model_of(layers=3)), BODY | {"lora", "residual_norm"}, is_half=True)


class KeepingLayer(blocks.Layer):
    def forward(self, x):
        normed = self.first(x)
        middle = x + self.attention(normed)
        y = middle + self.mlp(self.second(middle))
        self.kept = x, normed, middle
        return y


class ReturningLayer(blocks.Layer):
    def forward(self, x):
        normed = self.first(x)
        middle = x + self.attention(normed)
        return middle + self.mlp(self.second(middle)), x, normed, middle


@pytest.mark.parametrize("kind", [KeepingLayer, ReturningLayer])
def test_tensors_that_a_layer_hands_out(kind):
    layer = blocks.applied(kind())

    def gradients():
        result = layer(blocks.hidden().requires_grad_() * 1)
        y, *inner = result if kind is ReturningLayer else (result, *layer.kept)
        return torch.autograd.grad(y.square().sum(), inner)

    with la.disabled():
        stock = gradients()
    torch.testing.assert_close(gradients(), stock, rtol=1e-4, atol=1e-4)
    assert blocks.ran()["rms_norm"] == 4 and not blocks.ran()["residual_norm"]


def test_keys_before_the_rotation(monkeypatch):
    def code(run):
        run.model(**run.batch)
        seen, rotate = [], modeling_qwen3.apply_rotary_pos_emb
        with monkeypatch.context() as patch:
            patch.setattr(modeling_qwen3, "apply_rotary_pos_emb", lambda q, k, *a: seen.append(k) or rotate(q, k, *a))
            loss = run.model(**run.batch).loss
        return {"keys": seen[0], "gradient": torch.autograd.grad(loss, seen)[0]}

    assert_like_stock(code, model_of("qwen3"))


def _rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor):
    cos, sin, half = cos[:, None], sin[:, None], q.shape[-1] // 2
    turned_q, turned_k = torch.cat((-q[..., half:], q[..., :half]), -1), torch.cat((-k[..., half:], k[..., :half]), -1)
    return q * cos + turned_q * sin, k * cos + turned_k * sin


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_rotation_in_native_code(monkeypatch):
    scripted = torch.jit.script(_rotate)

    def code(run):
        run.model(**run.batch)
        with monkeypatch.context() as patch, torch.jit.optimized_execution(False):
            patch.setattr(modeling_qwen3, "apply_rotary_pos_emb", scripted)
            return run.step()

    assert_like_stock(code, model_of("qwen3"))


@pytest.mark.parametrize("registered", ["before forward", "after forward"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_parameters_that_the_loss_does_not_reach_keep_their_hooks_silent(has_lora, registered):
    def clip(run: Run):
        for parameter in run.model.parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda grad: grad.clamp(-1, 1))

    def code(run):
        run.model.set_attn_implementation("eager")
        if registered == "before forward":
            clip(run)
        attentions = run.model(run.batch["input_ids"], output_attentions=True).attentions
        if registered == "after forward":
            clip(run)
        attentions[-1].square().sum().backward()
        return run.gradients()

    assert_like_stock(code, with_lora(model_of()) if has_lora else model_of(), {"shared_input", "rope"})


@pytest.mark.parametrize("has_lora", [False, True])
def test_hooks_after_accumulation_and_on_several_gradients_when_values_are_unused(has_lora):
    def halve(parameter):
        parameter.grad.mul_(0.5)

    def code(run):
        run.model.set_attn_implementation("eager")
        parameters, seen = [p for p in run.model.model.layers.parameters() if p.requires_grad], []
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(halve)
        torch.autograd.graph.register_multi_grad_hook(parameters, lambda gs: seen.append(sum(g is None for g in gs)))
        for uses_values in (False, True, False):
            outputs = run.model(**run.batch, output_attentions=True)
            (outputs.loss if uses_values else outputs.attentions[0].square().sum()).backward()
        return run.gradients() | {"absent": torch.tensor(seen, dtype=outputs.attentions[0].dtype)}

    assert_like_stock(code, with_lora(model_of()) if has_lora else model_of(), {"shared_input", "rope"})


@pytest.mark.parametrize("place", ["q_proj", "q_norm"])
def test_hooks_on_the_queries_side_of_a_loss_on_the_cached_keys(place):
    def code(run):
        module, called = run.model.model.layers[0].self_attn.get_submodule(place), []
        module.register_forward_hook(lambda _, __, y: y.register_hook(called.append) and None)
        module.register_full_backward_hook(lambda *grads: called.append(grads))
        run.model(**run.batch, use_cache=True).past_key_values.layers[0].keys.sin().sum().backward()
        assert not called
        return run.gradients()

    assert_like_stock(code, model_of("qwen3"), {"rope"})


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("place", ["lm_head", "model.norm", "model.embed_tokens", "model.layers.0.mlp"])
def test_a_backward_hook_of_the_old_kind(place):
    def code(run):
        seen = {}

        def hook(_module, _inputs, outputs):
            seen.update({f"output {index}": grad.clone() for index, grad in enumerate(outputs)})

        run.model.get_submodule(place).register_backward_hook(hook)
        return run.step() | seen

    kernels = {"rope", "cross_entropy" if place == "lm_head" else LOSS}
    assert_like_stock(code, model_of(tie_word_embeddings=True), kernels)
