"""Tiny models that run transformers' own flash path, over a stand-in for the flash-attn package."""

import sys

import pytest

from benchmarks.training import torch_flash

HUB = "kernels-community/flash-attn3"


@pytest.fixture
def flash_attn(monkeypatch):
    """Versions 2 and 3 can be chosen, and so can `HUB`, whose module has a name as the `kernels` package gives it."""
    pytest.importorskip("transformers", minversion="5.17")
    from transformers import masking_utils, modeling_utils
    from transformers.integrations import hub_kernels

    kernel = torch_flash.package("_flash_attn3_cuda_1a2b3c", 3)
    monkeypatch.setitem(sys.modules, kernel.__name__, kernel)
    monkeypatch.setattr(hub_kernels, "load_and_register_attn_kernel", lambda *_, **__: kernel)
    for table in (modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS):
        monkeypatch.setitem(table._global_mapping, HUB, table["flash_attention_2"])
    with torch_flash.installed():
        yield


def with_flash(model, implementation="flash_attention_2"):
    """`set_attn_implementation` would refuse a model on the CPU."""
    model.config._attn_implementation = implementation
    return model
