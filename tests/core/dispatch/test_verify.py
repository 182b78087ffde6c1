"""LIGER_VERIFY, on kernels that are right and on kernels made wrong."""

import contextlib
import itertools

import pytest
import torch

import liger_autopatch as la
from liger_autopatch.ops.activation import kernels as activations
from liger_autopatch.ops.embedding import operation as embedding
from liger_autopatch.ops.norm import launchers as norms
from liger_autopatch.ops.rope import operation as rotary
from tests.support.activation import activate_afresh
from tests.support.blocks import ran, row
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import run_step

BODY = "all,-fused_linear_cross_entropy,-fused_logprobs,-cross_entropy,-tied_embedding"
CHECKPOINTING = pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])


@pytest.fixture
def verifying(monkeypatch):
    def start(calls, kernels=BODY):
        monkeypatch.setenv("LIGER_VERIFY", str(calls))
        activate_afresh(kernels)

    return start


def _model(family="qwen3", reentrant=None, **options):
    model = tiny_model(family, use_cache=False, **options)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def _spoil(monkeypatch, module, name, is_due=lambda: True):
    """The launcher's first result becomes a tenth too large."""
    launch = getattr(module, name)

    def wrong(*args, **kwargs):
        results = launch(*args, **kwargs)
        if is_due():
            (results if torch.is_tensor(results) else results[0]).mul_(1.1)
        return results

    monkeypatch.setattr(module, name, wrong)


def _assert_step_is_stocks(model):
    with la.disabled():
        stock = run_step(model, tiny_batch(model))
    torch.testing.assert_close(run_step(model, tiny_batch(model)), stock, rtol=1e-3, atol=1e-5)


@CHECKPOINTING
@pytest.mark.parametrize(
    ("module", "launcher", "symbol", "kernel"),
    [
        (norms, "forward", "Qwen3RMSNorm", "rms_norm"),
        (norms, "backward", "Qwen3RMSNorm", "rms_norm"),
        (activations, "forward", "Qwen3MLP", "swiglu"),
        (activations, "backward", "Qwen3MLP", "swiglu"),
    ],
    ids=["norm", "norm's gradient", "mlp", "mlp's gradient"],
)
def test_a_wrong_kernel_is_named_and_replaced(
    verifying, monkeypatch, capsys, module, launcher, symbol, kernel, reentrant
):
    verifying(1)
    _spoil(monkeypatch, module, launcher)
    model = _model(reentrant=reentrant)
    for _ in range(2):
        _assert_step_is_stocks(model)
    entry = row(symbol, kernel)
    assert "verification failed" in entry.reason and entry.max_error > 0.05 and entry.stock_calls
    assert capsys.readouterr().err.count(f"{symbol} goes on with stock code: verification failed") == 1


@pytest.mark.parametrize("passing", [1, 2, 3, 5])
def test_a_failure_in_the_middle_of_a_checkpointed_layer(verifying, monkeypatch, passing):
    verifying(100, "rms_norm")
    calls = itertools.count()
    _spoil(monkeypatch, norms, "forward", lambda: next(calls) == 2 * passing)  # each call is launched twice
    model = _model(reentrant=False)
    for _ in range(2):
        _assert_step_is_stocks(model)
    assert row("Qwen3RMSNorm", "rms_norm").kernel_calls >= passing
    assert "verification failed" in row("Qwen3RMSNorm", "rms_norm").reason


def test_strict_mode_stops_at_a_wrong_kernel(verifying, monkeypatch):
    monkeypatch.setenv("LIGER_STRICT", "1")
    verifying(1, "rope")
    _spoil(monkeypatch, rotary, "run")
    model = _model()
    with pytest.raises(RuntimeError, match=r"apply_rotary_pos_emb cannot run its rope kernel: verification failed"):
        model(**tiny_batch(model))


def _with_adapters(model, dropout=0.0):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize(
    "family", ["qwen3", "lora", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "gpt2", "mixtral"))]
)
def test_right_kernels_raise_no_alarm_and_each_gets_its_error(verifying, family, precision):
    verifying(2)
    model = _model(
        "llama" if family == "lora" else family, dtype=getattr(torch, precision.replace("autocast", "float"))
    )
    model = _with_adapters(model) if family == "lora" else model
    with torch.autocast(DEVICE.type, torch.bfloat16) if precision == "autocast" else contextlib.nullcontext():
        model(**tiny_batch(model))
    assert ran()
    for entry in la.report().symbols:
        assert "verif" not in (entry.reason or ""), la.report()
        assert not entry.kernel_calls or entry.max_error < (1e-5 if precision == "float32" else 2e-2), la.report()


@CHECKPOINTING
def test_verifying_changes_no_result_draw_or_hook_call(verifying, reentrant):
    def outcome(calls):
        verifying(calls)
        torch.manual_seed(0)
        model, events = _with_adapters(_model(reentrant=reentrant, attention_dropout=0.3), 0.3), []
        model.enable_input_require_grads()
        layer = model.base_model.model.model.layers[0]
        layer.mlp.up_proj.register_forward_hook(lambda *_: events.append("forward"))
        layer.mlp.down_proj.lora_A.default.weight.register_hook(lambda _: events.append("gradient"))
        return run_step(model, tiny_batch(model)), torch.rand(3, device=DEVICE), events

    *plain, plain_events = outcome(0)
    *verified, events = outcome(2)
    torch.testing.assert_close(verified, plain, rtol=0, atol=0)
    assert events == plain_events
    assert row("Linear", "lora").verified_calls >= 2


def test_evaluation_first_leaves_the_gradients_to_be_checked(verifying, monkeypatch):
    verifying(1, "rms_norm")
    _spoil(monkeypatch, norms, "backward")
    model = _model()
    with torch.inference_mode():
        model(**tiny_batch(model))
    assert row("Qwen3RMSNorm", "rms_norm").verified_calls == 1
    _assert_step_is_stocks(model)


def test_the_tied_embedding_is_verified(verifying, monkeypatch):
    verifying(1, "fused_linear_cross_entropy,tied_embedding")
    model = _model(tie_word_embeddings=True)
    _assert_step_is_stocks(model)
    entry = row("Qwen3ForCausalLM", "tied_embedding")
    assert (entry.kernel_calls, entry.verified_calls) == (1, 1) and entry.max_error < 1e-6

    verifying(1, "fused_linear_cross_entropy,tied_embedding")
    monkeypatch.setattr(embedding, "add_lookups", lambda *_: None)
    _assert_step_is_stocks(model)
    assert "verification failed" in entry.reason and not entry.kernel_calls
