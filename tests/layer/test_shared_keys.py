"""Layers that share keys and values through a dict argument have plans, and the script sees stock's tensors in it."""

import collections
import copy
import operator

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import liger_autopatch as la
from liger_autopatch.core.runtime import Declined
from liger_autopatch.graphs.call import GraphSpec
from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from tests.support.activation import activate_afresh
from tests.support.blocks import Attention, Layer, hidden, ran
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock

needs_gemma = pytest.mark.skipif("gemma4_text" not in CONFIG_MAPPING_NAMES, reason="this transformers has no Gemma 4")


def sharing_model(**options):
    """Its first two layers store their keys and values, and its last two read them."""
    types = ["sliding_attention", "full_attention"] * 2
    return tiny_model("gemma4_text", num_hidden_layers=4, layer_types=types, num_kv_shared_layers=2, **options)


def assert_every_layer_was_fused():
    (layer,) = la.report().layers
    assert layer.planned_calls and not layer.unplanned_calls, layer.reason
    assert ran()["residual_norm"] == 2 * layer.planned_calls
    assert ran()["qk_norm_rope"] == 1.5 * layer.planned_calls  # A reading layer rotates only its queries.


@needs_gemma
@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"use_cache": True}, {"attn_implementation": "eager"}], ids=str
)
def test_layers_that_write_and_read_are_fused(patched, options):
    assert_step_matches_stock(sharing_model(**options))
    assert_every_layer_was_fused()


@needs_gemma
@pytest.mark.parametrize("length", [7, 32])
def test_a_length_that_equals_the_head_size_and_checkpointing(patched, length):
    model = sharing_model(use_cache=False, head_dim=32, global_head_dim=32)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_step_matches_stock(model, lambda model, seed: tiny_batch(model, length=length, seed=seed))
    assert not la.report().layers[0].unplanned_calls and ran()["residual_norm"] and ran()["qk_norm_rope"]


@needs_gemma
@pytest.mark.parametrize("habit", ["adds them to its loss", "uses only them", "edits them before backward"])
def test_a_script_that_uses_the_stored_tensors(habit):
    # Eager attention saves only repeated copies of the keys and values, so stock allows the edit.
    model = sharing_model(use_cache=False, attn_implementation="eager", num_attention_heads=4, num_key_value_heads=2)
    activate_afresh("all,-attention")

    def step(model):
        output = model.model(tiny_batch(model)["input_ids"], return_shared_kv_states=True)
        stored = [x for pair in output.shared_kv_states.values() for x in pair]
        values, loss = [x.detach().clone() for x in stored], output.last_hidden_state.sin().mean()
        if habit == "edits them before backward":
            for x in stored:
                x.detach().zero_()
        else:
            loss = sum(x.sin().mean() for x in stored) + (0 if habit == "uses only them" else loss)
        loss.backward()
        return values, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}

    with la.disabled():
        stock = step(copy.deepcopy(model))
    torch.testing.assert_close(step(model), stock, rtol=1e-4, atol=1e-5)
    assert_every_layer_was_fused()


def store_nothing(shared, x):
    pass


class StoringAttention(Attention):
    def forward(self, x, shared):
        self.store(shared, x)
        return super().forward(x)


class StoringLayer(Layer):
    def __init__(self, in_child=store_nothing, in_layer=store_nothing):
        super().__init__()
        self.attention = StoringAttention()
        self.store, self.attention.store = in_layer, in_child

    def forward(self, x, shared):
        self.store(shared, x)
        x = x + self.attention(self.first(x), shared)
        return x + self.mlp(self.second(x))


def plan_of(layer, shared):
    plan = LayerPlans(StoringLayer.forward).find((layer.to(DEVICE), hidden(), shared), {})
    assert list(shared) == ["old"]
    return plan


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
@pytest.mark.parametrize("place", ["in_child", "in_layer"])
def test_a_write_rules_out_replay_and_is_never_skipped(kind, place):
    layer = StoringLayer(**{place: lambda shared, x: operator.setitem(shared, "keys", (x * 2, x * 3))})
    plan = plan_of(layer, kind(old=1))
    assert isinstance(plan, LayerPlan), plan
    assert (plan.steps is None) == (place == "in_layer")
    with pytest.raises(Declined, match="it writes to its argument shared"):
        GraphSpec(plan.recording, layer, lends_keys=False)


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
@pytest.mark.parametrize(
    "store",
    [
        pytest.param(lambda shared, x: operator.setitem(shared, "normed", x.flatten(0, 1)), id="what a matmul reads"),
        pytest.param(lambda shared, x: operator.setitem(shared, "calls", 1), id="a number"),
        pytest.param(lambda shared, x: operator.delitem(shared, "old"), id="a deletion"),
    ],
)
def test_any_other_write_means_no_plan(kind, store):
    assert "it writes to its argument shared" in plan_of(StoringLayer(in_child=store), kind(old=1)).reason
