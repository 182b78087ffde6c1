"""Tiny hybrids, with one mixer and one layer of attention."""

import pytest

import liger_autopatch as la
from tests.support.models import tiny_model

SCANS = "delta_rule,ssm_scan,causal_conv"
_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_MAMBA_2 = {"mamba_n_heads": 2, "mamba_d_head": 16, "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_expand": 1}
_MAMBA_1 = {"mamba_d_state": 4, "mamba_expand": 1}
_DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SETTINGS = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **_DELTA},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0, **_MAMBA_2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1, **_MAMBA_1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
USED = {
    "qwen3_5_text": {"delta_rule", "causal_conv"},
    "granitemoehybrid": {"ssm_scan", "causal_conv"},
    "jamba": {"ssm_scan", "causal_conv"},
    "lfm2": {"causal_conv"},
}
each_family = pytest.mark.parametrize("family", SETTINGS)


def hybrid(family, **options):
    return tiny_model(family, **{**_SIZES, "use_cache": False, **SETTINGS[family], **options})


def entries():
    return [entry for entry in la.report().symbols if entry.kernel in SCANS.split(",")]


def reasons():
    return " | ".join(entry.reason or "" for entry in entries())


def assert_all_on_kernels(family):
    __tracebackhide__ = True
    assert {entry.kernel for entry in entries() if entry.kernel_calls} == USED[family], la.report()
    assert not any(entry.stock_calls for entry in entries()), reasons()
