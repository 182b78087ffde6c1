"""Code that reads eager attention's weights gets them."""

import copy
import weakref

import pytest
import torch
from transformers import AutoModelForMaskedLM

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.ops.attention import operation as attention
from tests.ops.attention.pattern.harness import (
    EAGER,
    assert_only_the_kernel_ran,
    assert_same_bits,
    assert_stock_because,
    batches,
    calls,
    reasons,
    small,
)
from tests.support.compare import pooled_differences
from tests.support.models import tiny_model
from tests.support.reference import precise_copy
from tests.support.steps import assert_step_matches_stock, run_step


@pytest.mark.parametrize("by_config", [False, True])
def test_output_attentions_are_stocks_and_have_gradients(by_config):
    model = small(**EAGER)
    model.config.output_attentions = by_config

    def step():
        outputs = model(**batches("left")(model), **({} if by_config else {"output_attentions": True}))
        return outputs.attentions[0], *torch.autograd.grad(outputs.loss, outputs.attentions)

    with la.disabled():
        stock = step()
    torch.testing.assert_close(step(), stock, rtol=0, atol=0)
    assert_stock_because("asked for")

    model.config.output_attentions = False
    reporting.reset()
    run_step(model, batches("left")(model))
    assert_only_the_kernel_ran()  # although transformers has left its hooks in place


def test_a_hook_gets_the_real_weights():
    model, seen = small(**EAGER), []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    assert_same_bits(model, batches("left")(model))
    assert type(seen[1]) is torch.Tensor and torch.equal(*seen)
    assert_stock_because("hook")


def keeping_weights(model):
    """As a subclass would that keeps them for a loss of its own, where nothing shows it beforehand."""
    module = model.model.layers[0].self_attn

    class Keeping(type(module)):
        def forward(self, *args, **kwargs):
            output, self.kept = super().forward(*args, **kwargs)
            return output, None

    module.__class__ = Keeping
    return model


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_weights_that_are_read_unannounced_are_computed_with_their_gradient(model_type):
    def step(model, seed):
        model.zero_grad()
        loss = model(**batches("left")(model, seed)).loss
        weights = vars(model.model.layers[0].self_attn).pop("kept")
        (loss + weights.square().sum()).backward()
        return {"weights": weights.detach() + 0} | {name: p.grad for name, p in model.named_parameters()}

    def trial(seed):
        models.append(model := keeping_weights(small(model_type, **EAGER)))
        with la.disabled():
            exact, stock = step(precise_copy(model), seed), step(model, seed)
        return step(model, seed), stock, exact

    models = []
    assert not pooled_differences(map(trial, range(8)))
    assert_only_the_kernel_ran()
    step(models[0], 0)
    assert calls()[1] == 1 and "have been read" in reasons()


class Wrapping(torch.nn.Module):
    """It hands the weights to `use`, and does not keep them itself."""

    def __init__(self, inner, use):
        super().__init__()
        self.inner, self.use = inner, use

    def forward(self, *args, **kwargs):
        output, weights = self.inner(*args, **kwargs)
        self.use(weights)
        return output, None


def _retaining(seen):
    return lambda weights: weights.retain_grad() or seen.append(weights), lambda loss: loss.backward() or seen[0].grad


def _hooking(seen):
    def hook(grad):
        seen.append(grad)
        return grad.clamp(min=0)

    return lambda weights: weights.register_hook(hook), lambda loss: loss.backward() or seen[0]


def _asking(seen):
    return seen.append, lambda loss: torch.autograd.grad(loss, seen[0])[0]


def _summing(seen):
    return lambda weights: seen.append(weights[..., 0].sum()), lambda loss: (loss + seen[0]).backward() or seen[0]


@pytest.mark.parametrize("habit", [_retaining, _hooking, _asking, _summing])
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_weights_that_were_skipped_get_their_gradient(model_type, habit):
    def step(model, seed):
        use, backward = habit([])
        layer = (model := copy.deepcopy(model)).model.layers[0]
        layer.self_attn = Wrapping(layer.self_attn, use)
        seen = backward(model(**batches("left")(model, seed)).loss)
        return {"seen": seen.detach()} | {name: p.grad for name, p in model.named_parameters()}

    def trial(seed):
        with la.disabled():
            exact, stock = step(precise_copy(model), seed), step(model, seed)
        return step(model, seed), stock, exact

    model = small(model_type, **EAGER)
    assert not pooled_differences(map(trial, range(8)))
    assert_only_the_kernel_ran()


def test_weights_that_no_one_keeps_cost_no_memory_and_no_time(monkeypatch):
    model, recipes = small(**EAGER), []
    layer = model.model.layers[0]
    layer.self_attn = Wrapping(layer.self_attn, lambda weights: recipes.append(weakref.ref(weights.state.recipe)))
    loss = model(**batches("left")(model)).loss
    monkeypatch.setattr(attention, "weights", lambda *_: pytest.fail("the weights were computed"))
    assert recipes[0]() is None
    loss.backward()
    assert_only_the_kernel_ran()


def test_the_result_may_be_edited_in_place():
    model = small(**EAGER)
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda module, args: args[0].mul_(2))
    assert_step_matches_stock(model, batches("right"))
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("taken_by", ["a hook on the block", "a wrapped forward"])
def test_the_gradient_of_weights_that_the_script_takes(taken_by):
    model, seen = tiny_model("bert", AutoModelForMaskedLM, num_hidden_layers=1, **EAGER), []
    block = model.bert.encoder.layer[0].attention
    if taken_by == "a hook on the block":
        block.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    else:
        inner = block.self.forward
        block.self.forward = lambda *args, **kwargs: seen.append((output := inner(*args, **kwargs))[1]) or output

    def gradient():
        loss = model(**batches("right")(model)).loss
        return torch.autograd.grad(loss + seen[-1].square().sum() / 1000, seen[-1])

    with la.disabled():
        stock = gradient()
    torch.testing.assert_close(gradient(), stock, rtol=0, atol=0)
    assert_stock_because("weights")
