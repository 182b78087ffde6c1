"""A planned layer runs from its steps. One that loses its plan runs its own forward, and the report says why."""

import pytest
import torch
from torch import nn

import liger_autopatch as la
from liger_autopatch.layer.plan import LayerPlans, NoPlan
from tests.support.blocks import GatedMLP, Layer, RMSNorm, applied, assert_like_stock, hidden, ran, row
from tests.support.configs import HIDDEN
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock, run_step


def counts():
    (layer,) = la.report().layers
    return layer.planned_calls, layer.unplanned_calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "fused"), [("llama", 2), ("gemma2", 2), ("gpt_neox", 1), ("olmo2", 0)])
def test_a_planned_layer_fuses_each_add_with_its_norm(patched, family, fused, dtype):
    assert_step_matches_stock(tiny_model(family, dtype=dtype, use_cache=False))
    planned, unplanned = counts()
    assert planned and not unplanned and ran()["residual_norm"] == fused * planned


def test_a_layers_steps_give_the_same_loss_as_its_own_forward(patched, monkeypatch):
    """Gradients differ in their last bits, since the fused kernel adds the residual stream's before it rounds."""
    model = tiny_model("llama", dtype=torch.bfloat16)
    batch = tiny_batch(model)
    planned = model(**batch).loss
    monkeypatch.setattr(LayerPlans, "find", lambda *_: NoPlan("the test says so"))
    torch.testing.assert_close(planned, model(**batch).loss, rtol=0, atol=0)
    assert counts() == (2, 2) and ran()["residual_norm"] == 4
    assert_step_matches_stock(model)


def test_the_report_says_which_layers_have_no_plan_and_why(patched):
    model = tiny_model("llama", use_cache=False)
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None):
        model(**tiny_batch(model))
    model(**tiny_batch(model))
    (layer,) = la.report().as_dict()["layers"]
    assert (layer["name"], layer["planned_calls"], layer["unplanned_calls"]) == ("LlamaDecoderLayer", 3, 1)
    assert "up_proj" in layer["reason"] and "hook" in layer["reason"]
    assert f"LlamaDecoderLayer had no layer plan in 1 of 4 calls:\n    1 x {layer['reason']}" in str(la.report())
    assert "hooked" in row("LlamaMLP", "shared_input").reason


class EditsItsSum(Layer):
    def forward(self, x):
        x = x + self.attention(self.first(x))
        x[..., :8] *= 2
        return x + self.mlp(self.second(x))


class AddsInPlace(Layer):
    def forward(self, x):
        x = x + self.attention(self.first(x))
        x += self.mlp(self.second(x))
        return x


@pytest.mark.parametrize("kind", [EditsItsSum, AddsInPlace])
def test_a_planned_layer_that_edits_its_stream_in_place(kind):
    layer = applied(kind(), dtype=torch.bfloat16)
    with torch.autograd.graph.allow_mutation_on_saved_tensors(), la.disabled():
        wide = kind().to(layer.first.weight.device)
        wide.load_state_dict(layer.state_dict())
        exact = torch.autograd.grad(wide(x := hidden(dtype=torch.bfloat16).float().requires_grad_()).sum(), x)[0]

    def error():
        return (
            torch.autograd.grad(layer(x := hidden(dtype=torch.bfloat16).requires_grad_()).sum(), x)[0] - exact
        ).norm()

    with la.disabled():
        stock_error = error()
    assert error() <= 2 * stock_error
    assert counts() == (1, 0) and ran()["residual_norm"]


def test_a_sum_that_is_edited_before_a_norm_that_saves_its_input():
    assert_like_stock(applied(EditsItsSum()))
    assert counts()[0] and ran()["residual_norm"]


@pytest.mark.parametrize("is_tied_at_once", [False, True])
def test_one_norm_for_queries_and_keys_in_a_later_layer(patched, is_tied_at_once):
    model = tiny_model("qwen3", use_cache=False)
    if not is_tied_at_once:
        run_step(model, tiny_batch(model))
    attention = model.model.layers[1].self_attn
    attention.k_norm = attention.q_norm
    assert_step_matches_stock(model)
    assert ran()["qk_norm_rope"] and not counts()[1]


class FlatBlock(nn.Module):
    """A pre-norm layer that is also the block whose projections share an input."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.mlp = RMSNorm(), RMSNorm(), GatedMLP()
        self.q, self.k = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x):
        normed = self.first(x)
        x = x + self.q(normed) * self.k(normed).tanh()
        return x + self.mlp(self.second(x))


def test_a_block_that_is_not_a_layer_still_shares_its_input():
    assert_like_stock(applied(FlatBlock()))
    assert row("FlatBlock", "shared_input").kernel_calls and ran()["rms_norm"] and not ran()["residual_norm"]
