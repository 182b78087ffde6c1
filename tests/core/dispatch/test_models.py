"""A patched model is still the model: its files, its other outputs, its generation and its random streams."""

import copy
import inspect
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import run_step

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def test_names_signatures_source_and_state_are_unchanged():
    def outside(model):
        functions = [type(module).forward for module in model.modules()]
        described = [(f, f.__qualname__, f.__doc__, inspect.signature(f), inspect.getsource(f)) for f in functions]
        return described, [set(vars(module)) for module in model.modules()], list(model.state_dict())

    model = tiny_model("llama")
    run_step(model, tiny_batch(model))
    stock, code = outside(model), modeling_llama.LlamaMLP.forward.__code__
    activate_afresh()
    run_step(model, tiny_batch(model))
    assert ran() and outside(model) == stock
    la.deactivate()
    assert modeling_llama.LlamaMLP.forward.__code__ is code


@pytest.mark.parametrize("route", ["pickle", "deepcopy", "save_pretrained"])
def test_a_model_moves_between_patched_and_stock_programs(patched, route, tmp_path):
    def moved(model):
        if route == "save_pretrained":
            model.save_pretrained(tmp_path)
            return AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
        return copy.deepcopy(model) if route == "deepcopy" else pickle.loads(pickle.dumps(model))

    model = tiny_model("qwen3")
    batch = tiny_batch(model)
    la.apply(model)
    loss = run_step(model, batch)["loss"]
    assert b"liger" not in pickle.dumps(model)
    other = moved(model)
    la.deactivate()
    torch.testing.assert_close(run_step(other, batch)["loss"], loss)
    back = moved(other)
    activate_afresh()
    assert torch.equal(run_step(back, batch)["loss"], loss) and ran()["swiglu"]


@pytest.mark.parametrize("mode", ["greedy", "sampled", "beam", "static cache", "assisted"])
def test_generation(patched, mode):
    model = tiny_model("qwen3").eval()
    options = {
        "sampled": {"do_sample": True},
        "beam": {"num_beams": 2},
        "static cache": {"cache_implementation": "static", "disable_compile": True},
        "assisted": {"assistant_model": tiny_model("qwen3", seed=1).eval()},
    }.get(mode, {})
    ids = tiny_batch(model, 1 if mode == "assisted" else 2, 5)["input_ids"]
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0  # left padding

    def generate():
        torch.manual_seed(0)
        settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
        output = model.generate(ids, attention_mask=mask, **settings, **options)
        return output.sequences, output.logits

    with la.disabled():
        stock = generate()
    torch.testing.assert_close(generate(), stock, **CLOSE)
    assert {"rms_norm", "rope", "swiglu"} <= set(ran())


def test_hidden_states_and_attentions_are_plain_tensors_that_take_gradients(patched):
    model = tiny_model("qwen3")
    model.set_attn_implementation("eager")

    def results():
        output = model(**tiny_batch(model), output_hidden_states=True, output_attentions=True)
        kept = (*output.hidden_states, *output.attentions)
        assert {type(tensor) for tensor in kept} == {torch.Tensor}
        return kept, torch.autograd.grad(output.loss + output.hidden_states[1].square().mean(), kept)

    with la.disabled():
        stock = results()
    torch.testing.assert_close(results(), stock, **CLOSE)
    assert ran()["rms_norm"] and ran()["rope"]
    assert not ran()["residual_norm"] and not ran()["qk_norm_rope"]  # The hooks leave the layers no plan.


def test_a_tuple_is_returned_when_asked_for(patched):
    model = tiny_model("llama", use_cache=False)
    with la.disabled():
        stock = model(**tiny_batch(model), return_dict=False)
    ours = model(**tiny_batch(model), return_dict=False)
    assert type(ours) is tuple and ran()["fused_linear_cross_entropy"]
    torch.testing.assert_close([value + 0 for value in ours], list(stock), **CLOSE)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral"])
def test_seeded_runs_draw_stocks_numbers_and_give_the_same_bits(patched, family):
    dropout = {"resid_pdrop": 0.2} if family == "gpt2" else {"attention_dropout": 0.2}
    model = tiny_model(family, **dropout)
    model.set_attn_implementation("eager")

    def outcome():
        return run_step(model, tiny_batch(model)), torch.rand(3), torch.rand(3, device=DEVICE)

    first, again = outcome(), outcome()  # the first includes recognition
    with la.disabled():
        stock = outcome()
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    torch.testing.assert_close(first, stock, **CLOSE)
    assert ran()
