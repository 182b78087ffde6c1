"""Backward sees a weight or an activation as stock's does, whatever the script has done to it since forward."""

import pytest
import torch
from torch import nn

from tests.habits.harness import BODY, LOSS, assert_like_stock, model_of, noise_like, offloading, with_lora

BF16 = torch.bfloat16
MODELS = {
    "dense": (lambda: model_of(layers=2), BODY | {"shared_input", "residual_norm", LOSS}),
    "with a cache": (lambda: model_of(layers=2, use_cache=True), BODY | {"shared_input", "residual_norm"}),
    "biases": (lambda: model_of(attention_bias=True, mlp_bias=True), BODY),
    "one plus weight": (lambda: model_of("gemma2"), {"rms_norm", "geglu"}),
    "layer norm": (lambda: model_of("gpt_neox"), {"layer_norm", "shared_input"}),
    "lora": (lambda: with_lora(model_of(layers=2)), BODY | {"lora"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_parameters_that_get_other_data(name):
    def code(run):
        loss = run.model(**run.batch).loss
        for parameter in run.model.parameters():
            parameter.data = parameter.data + 8 * noise_like(parameter)
        loss.backward()
        return run.gradients()

    build, kernels = MODELS[name]
    assert_like_stock(code, build(), kernels)


@pytest.mark.parametrize("name", ["dense", "one plus weight", "lora"])
def test_parameters_that_are_changed_through_their_data(name):
    def code(run):
        loss = run.model(**run.batch).loss
        for parameter in run.model.model.layers.parameters():
            if parameter.requires_grad:
                parameter.data.add_(8 * noise_like(parameter))
        loss.backward()
        return run.gradients()

    build, kernels = MODELS[name]
    assert_like_stock(code, build(), kernels)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_that_get_other_data(family):
    def code(run):
        loss = run.model(**run.batch).loss
        for parameter in [parameter for parameter in run.model.parameters() if parameter.ndim == 3]:
            parameter.data = parameter.data + 8 * noise_like(parameter)
        loss.backward()
        return run.gradients()

    model = model_of(family)
    if not any(hasattr(module, "has_gate") for module in model.modules()):
        pytest.skip("this transformers has no experts implementations")
    assert_like_stock(code, model, {"moe"})


def test_frozen_weights_that_are_released_after_their_layer():
    def release(layer, _args, _output):
        for module in layer.modules():
            if isinstance(module, nn.Linear) and not module.weight.requires_grad:
                module.weight.data = module.weight.new_empty(0)

    def code(run):
        run.model.model.layers[1].register_forward_hook(release)
        return run.step()

    assert_like_stock(code, with_lora(model_of(layers=2)), BODY | {"lora"})


@pytest.mark.parametrize("how", ["hidden by an attribute", "no longer registered"])
@pytest.mark.parametrize("child", ["model.layers.0.self_attn.v_proj", "model.layers.0.mlp.down_proj", "model.norm"])
def test_a_weight_that_is_not_the_registered_parameter(child, how):
    def code(run):
        run.model(**run.batch)
        module = run.model.get_submodule(child)
        change = (8 * noise_like(module.weight)).requires_grad_()
        weight = module.weight + change
        if how == "no longer registered":
            module.register_parameter("original", module._parameters.pop("weight"))
        object.__setattr__(module, "weight", weight)
        return run.step() | {"change": change.grad}

    assert_like_stock(code, model_of())


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_hidden_states_edited_under_lora(family, use_cache):
    def code(run):
        states = []
        for layer in run.model.model.layers:
            layer.register_forward_hook(lambda _, __, y: states.append(y[0] if isinstance(y, tuple) else y))
        run.model.model.norm.register_forward_hook(lambda _, __, y: states.append(y))
        loss = run.model(**run.batch, use_cache=use_cache).loss
        for state in states:
            run.edit(state)
        loss.backward()
        return run.gradients()

    assert_like_stock(code, with_lora(model_of(family, 2, dtype=BF16)), BODY | {"lora", LOSS})


@pytest.mark.parametrize("selection", ["all", "rms_norm"])
def test_a_norms_input_edited_in_half_precision(selection):
    def code(run):
        outputs = run.model(**run.batch, output_hidden_states=True)
        for state in outputs.hidden_states[:-1]:
            run.edit(state)
        outputs.loss.backward()
        return run.gradients()

    assert_like_stock(code, model_of(layers=2, dtype=BF16), {"rms_norm"}, selection)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
def test_dense_logits_edited_after_their_loss(dtype):
    def code(run):
        outputs = run.model(**run.batch)
        run.edit(outputs.logits)
        (outputs.loss * 64).backward()
        return run.gradients()

    assert_like_stock(code, model_of(dtype=dtype), {"cross_entropy"}, "cross_entropy")


@pytest.mark.parametrize("name", ["lora", "one plus weight", "biases"])
def test_an_average_swapped_in_under_autocast(name):
    """Stock saves casts, so only a norm weight that it multiplies by directly must stay."""

    def code(run):
        with run.autocast():
            loss = run.model(**run.batch).loss
        for label, parameter in run.model.named_parameters():
            if parameter.requires_grad and (name == "one plus weight" or "norm" not in label):
                run.edit(parameter)
        loss.backward()
        return run.gradients()

    build, kernels = MODELS[name]
    assert_like_stock(code, build(), kernels, is_half=True)


def test_an_optimizer_step_between_two_backward_passes():
    def code(run):
        with run.autocast():
            losses = [run.model(**run.batch).loss for _ in range(2)]
        losses[0].backward()
        if not run.is_reference:
            torch.optim.SGD([p for p in run.model.parameters() if p.requires_grad], 0.1).step()
        losses[1].backward()
        return run.gradients()

    assert_like_stock(code, with_lora(model_of(layers=2)), BODY | {"lora"}, is_half=True)


@pytest.mark.parametrize("is_read_first", [False, True])
def test_an_optimizer_step_before_a_second_loss_on_offloaded_logits(is_read_first):
    def code(run):
        with offloading():
            outputs = run.model(**run.batch)
            second = outputs.logits.square().mean() if is_read_first else None
        with torch.no_grad():
            run.model.lm_head.weight.add_(8 * noise_like(run.model.lm_head.weight))
        (second if is_read_first else outputs.logits.square().mean()).backward()
        return run.gradients()

    assert_like_stock(code, model_of(), BODY | {LOSS})


@pytest.mark.filterwarnings("ignore:.*tie")
def test_logits_read_after_an_adapter_is_merged_into_the_tied_embedding():
    def code(run):
        outputs = run.model(**run.batch)
        outputs.loss.backward()
        run.model.get_input_embeddings().merge()
        return {"logits": outputs.logits}

    assert_like_stock(code, with_lora(model_of(tie_word_embeddings=True), ["embed_tokens"]), BODY | {LOSS})
