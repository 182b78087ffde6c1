"""LoRA on stacked experts, by PEFT's `target_parameters`."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.cache import MOST_PLANS
from liger_autopatch.core.dispatch.children import patched_forward
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from tests.habits.harness import assert_like_stock, model_of, offloading, with_lora
from tests.ops.loss.logits.harness import reasons
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls
from tests.support.models import stacked_only, tiny_batch

pytestmark = stacked_only
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
KERNELS = {"moe", "lora"}
SELECTION = "moe,lora"


def adapted(family="qwen3_moe", parameters=BOTH, **options):
    model = with_lora(model_of(family, **options), [], target_parameters=parameters, lora_alpha=6)
    for name, parameter in model.named_parameters():
        if "layernorm" in name:  # so that the tokens and their routing need gradients too
            parameter.requires_grad_()
    return model


def step(run):
    return run.step()


@pytest.mark.parametrize(
    ("family", "parameters"),
    [("gpt_oss", BOTH), ("qwen3_moe", BOTH[:1]), ("qwen3_moe", BOTH[1:])],
    ids=["transposed", "gate and up", "down"],
)
def test_stocks_loss_and_gradients(family, parameters):
    assert_like_stock(step, adapted(family, parameters), KERNELS, SELECTION)


def test_all_linear():
    assert_like_stock(step, with_lora(model_of("qwen3_moe")), KERNELS, SELECTION)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_bfloat16(checkpointing):
    """On the experts alone, since a near-tie in the router would choose others in another dtype."""

    def code(run):
        experts = run.model.model.layers[0].mlp.experts
        x = run.model.model.embed_tokens(run.batch["input_ids"]).flatten(0, 1).requires_grad_()
        index = torch.arange(2 * len(x), device=DEVICE).view(-1, 2) % 3
        args = x, index, x[:, :2].sigmoid()
        y = torch.utils.checkpoint.checkpoint(experts, *args, use_reentrant=False) if checkpointing else experts(*args)
        y.float().square().sum().backward()
        return {"result": y, "input's gradient": x.grad} | run.gradients()

    assert_like_stock(code, adapted(dtype=torch.bfloat16), KERNELS, SELECTION)


def test_second_derivative():
    def code(run):
        leaves = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
        slopes = torch.autograd.grad(run.model(**run.batch).loss, leaves, create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        return run.gradients()

    assert_like_stock(code, adapted(attn_implementation="eager"), KERNELS, SELECTION)


def test_no_merged_copy_is_made(monkeypatch):
    model = adapted()
    activate_afresh(SELECTION)
    model(**tiny_batch(model))  # recognition merges a small copy
    with mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError):
        model(**tiny_batch(model)).loss.backward()
        monkeypatch.setattr(runtime, "THRESHOLDS", True)
        with torch.no_grad():
            model(tiny_batch(model)["input_ids"][:1, :1])
    assert kernel_calls(la.report())["moe"] == 3


def test_verification(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    assert_like_stock(step, adapted(), KERNELS, SELECTION)
    [row] = [row for row in la.report().symbols if row.kernel == "lora"]
    assert 0 < row.max_error < 1e-5, row.reason


def wrappers(model):
    return [module for module in model.modules() if hasattr(module, "parameter_name")]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("how", ["in place", "safely", "offloaded", "second derivative"])
def test_a_merge_before_backward(family, how):
    def code(run):
        with offloading() if how == "offloaded" else contextlib.nullcontext():
            loss = run.model(**run.batch).loss
        for wrapper in wrappers(run.model):
            wrapper.merge(safe_merge=how == "safely")
        if how == "second derivative":
            leaves = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
            loss = sum(slope.square().sum() for slope in torch.autograd.grad(loss, leaves, create_graph=True))
        loss.backward()
        return run.gradients()

    assert_like_stock(code, adapted(family, attn_implementation="eager"), KERNELS, SELECTION)


CHANGES = {
    "disabled": lambda model: [wrapper.enable_adapters(False) for wrapper in wrappers(model)],
    "one merged": lambda model: wrappers(model)[1].merge(),
    "rescaled": lambda model: wrappers(model)[0].set_scale("default", 3),
    "hooked": lambda model: wrappers(model)[1].base_layer.register_forward_hook(lambda module, args, y: 2 * y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_step(change):
    def code(run):
        run.model(**run.batch)
        CHANGES[change](run.model)
        return run.step()

    assert_like_stock(code, adapted(), KERNELS, SELECTION)
    assert "recognition cannot follow" not in reasons()


def test_merged_copies_are_reported_and_leave_nothing_behind():
    model = adapted(parameters=BOTH[1:])
    wrapper = wrappers(model)[0]
    activate_afresh("moe")
    x, index = (
        torch.ones(1, model.config.hidden_size, device=DEVICE),
        torch.zeros(1, 1, dtype=torch.int64, device=DEVICE),
    )
    for _ in range(MOST_PLANS + 9):  # torch makes a new class for the experts at every call
        wrapper(x, index, x[:, :1])
    assert "its weights are parametrised" in reasons()
    assert len(DISPATCHERS[patched_forward(wrapper.base_layer)]._claims) <= MOST_PLANS
