"""When a kernel cannot run, training goes on with stock code and one warning."""

import json
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import liger_autopatch as la
from liger_autopatch import patcher
from liger_autopatch.core import runtime
from tests.support.activation import activate_afresh
from tests.support.blocks import RMSNorm, applied, hidden, ran, row
from tests.support.models import tiny_batch, tiny_model
from tests.support.processes import run
from tests.support.steps import assert_step_matches_stock


def _fail_launches(monkeypatch, error, is_due=lambda kernel: True):
    for name in ("_interpret", "_launch"):

        def launch(kernel, *args, original=getattr(runtime.Kernel, name)):  # noqa: B008
            if is_due(kernel):
                raise error
            original(kernel, *args)

        monkeypatch.setattr(runtime.Kernel, name, launch)


def _warnings(capsys, recwarn):
    printed = [line for line in capsys.readouterr().err.splitlines() if "liger-autopatch: warning" in line]
    return printed + list({str(each.message) for each in recwarn if "liger-autopatch" in str(each.message)})


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("failing", ["", "norm_forward", "norm_backward"])
def test_kernels_that_do_not_compile(patched, monkeypatch, capsys, recwarn, failing, checkpointing):
    _fail_launches(monkeypatch, OSError("ptxas is missing"), lambda kernel: kernel.name.startswith(failing))
    model = tiny_model("qwen3", use_cache=False)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(2):
        assert_step_matches_stock(model)
    (warning,) = _warnings(capsys, recwarn)
    assert "ptxas is missing" in warning
    assert bool(ran()["swiglu"]) == bool(failing)


def test_running_out_of_memory_passes_through_and_retires_nothing(patched, monkeypatch):
    model, error = tiny_model("qwen3", use_cache=False), torch.OutOfMemoryError("CUDA out of memory")
    with monkeypatch.context() as patch:
        _fail_launches(patch, error, lambda kernel: not kernel.name.startswith("norm_forward"))
        with pytest.raises(torch.OutOfMemoryError) as raised:
            model(**tiny_batch(model))
    assert raised.value is error
    assert_step_matches_stock(model)
    assert ran()["qk_norm_rope"]


def test_a_module_that_cannot_be_read_is_left_with_one_warning(patched, capsys, recwarn):
    class Unreadable(type):
        @property
        def __module__(cls):
            raise LookupError("a new layout")

    module = types.ModuleType("transformers.models.new.modeling_new")
    module.Block = Unreadable("Block", (nn.Module,), {})
    patcher.patch_module(module)
    patcher.patch_module(module)
    (warning,) = _warnings(capsys, recwarn)
    assert "modeling_new is left as it is" in warning


def test_a_layer_norm_checkpointed_by_itself_is_repeated_on_the_kernel(patched):
    class Repeated(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    model = tiny_model("gpt2")
    model.transformer.ln_f = Repeated(model.transformer.ln_f)
    assert_step_matches_stock(model)
    assert ran()["layer_norm"]


def test_strict_mode_refuses_a_fallback_and_names_the_cause(monkeypatch):
    monkeypatch.setenv("LIGER_STRICT", "1")
    norm = applied(RMSNorm(), dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"RMSNorm cannot run its rms_norm kernel: torch\.float64 has no kernel"):
        norm(hidden(dtype=torch.float64))


def test_strict_mode_lets_lookalikes_thresholds_and_hooks_pass(monkeypatch):
    monkeypatch.setenv("LIGER_STRICT", "1")
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    activate_afresh()
    runtime.THRESHOLDS = True
    for model in (tiny_model("gpt2"), tiny_model("llama", hidden_act="linear")):
        for layer in model.modules():
            layer.register_forward_hook(lambda *_: None)
        model(**tiny_batch(model)).loss.backward()
    assert "no match" in row("LlamaMLP", "swiglu").reason
    assert row("LayerNorm", "layer_norm").stock_calls


WITHOUT_TRITON = """
import sys, torch, liger_autopatch as la
from tests.support.models import tiny_batch, tiny_model
model = tiny_model("qwen3")
stock = model(**tiny_batch(model)).loss
sys.modules["triton"] = sys.modules["triton.language"] = None
la.activate()
for _ in range(2):
    loss = model(**tiny_batch(model)).loss
    loss.backward()
    torch.testing.assert_close(loss, stock)
"""


@pytest.mark.slow
def test_without_triton(tmp_path):
    result = run(sys.executable, "-c", WITHOUT_TRITON, LIGER_REPORT=tmp_path / "report.json")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("liger-autopatch: warning") == 1 and "triton cannot be imported" in result.stderr
    rows = json.loads((tmp_path / "report.json").read_text())["symbols"]
    assert [row["stock_calls"] for row in rows if row["kernel"] == "rms_norm"][0] > 0  # noqa: RUF015


def test_tensors_that_are_not_on_a_gpu(patched, monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    model = tiny_model("qwen3", device="cpu")
    with la.disabled():
        stock = model(**tiny_batch(model)).loss
    assert torch.equal(model(**tiny_batch(model)).loss, stock)
    assert not ran()
    assert row("Qwen3MLP", "swiglu").reason == runtime.NOT_ON_GPU
