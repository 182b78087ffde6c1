"""What another library has patched is left to it."""

import types

import pytest
import torch
from transformers.models.llama import modeling_llama

import liger_autopatch as la
from liger_autopatch import reporting
from tests.support.activation import activate_afresh
from tests.support.blocks import ran, row
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock

THEIRS = """
calls = []

def norm_forward(self, x):
    calls.append("norm")
    return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)

def rotate(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
    calls.append("rope")
    return q, k

class TheirRMSNorm(torch.nn.Module):
    forward = norm_forward

    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.variance_epsilon = torch.nn.Parameter(torch.ones(width)), eps
"""


def library(name):
    module = types.ModuleType(name)
    module.torch = torch
    exec(THEIRS, vars(module))
    return module


@pytest.mark.parametrize("theirs_first", [True, False])
def test_classes_and_functions_that_liger_kernel_replaced(monkeypatch, theirs_first):
    theirs = library("liger_kernel.transformers")
    if not theirs_first:
        activate_afresh()
    monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", theirs.TheirRMSNorm)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", theirs.rotate)
    if theirs_first:
        reporting.reset()
        la.activate()
    assert_step_matches_stock(tiny_model("llama"))
    assert {"norm", "rope"} == set(theirs.calls)
    assert ran()["swiglu"] and not ran()["rms_norm"] and not ran()["rope"]
    assert "liger-kernel" in row("apply_rotary_pos_emb", "rope").reason
    assert "liger-kernel" in row("LlamaRMSNorm", "rms_norm").reason


@pytest.mark.parametrize("package", ["liger_kernel.transformers", "hub_kernel_1a2b.layers"])
def test_a_forward_that_was_bound_to_an_instance(patched, package):
    theirs, model = library(package), tiny_model("qwen3")
    norms = [module for module in model.modules() if type(module).__name__ == "Qwen3RMSNorm"]
    for norm in norms:
        norm.forward = types.MethodType(theirs.norm_forward, norm)
    model(**tiny_batch(model))
    assert len(theirs.calls) == len(norms)
    assert ran()["rope"] and not ran()["rms_norm"]
    assert "has replaced it" in row("Qwen3RMSNorm", "rms_norm").reason


def test_a_head_that_trl_has_fused(patched, monkeypatch):
    theirs, model = types.ModuleType("trl.trainer.sft_trainer"), tiny_model("llama")
    exec("def forward(self, input_ids, labels):\n    return self.model(input_ids).last_hidden_state", vars(theirs))
    model.forward = types.MethodType(theirs.forward, model)
    la.apply(model)
    model(**tiny_batch(model))
    assert ran()["rms_norm"] and not ran()["fused_linear_cross_entropy"]
    assert "TRL" in row("LlamaForCausalLM", "fused_linear_cross_entropy").reason
