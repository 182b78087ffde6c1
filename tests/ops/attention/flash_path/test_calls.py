"""Calls of transformers' flash attention function get the kernel, and flash's own values at padded positions."""

import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.core import runtime
from liger_autopatch.ops.attention import operation
from tests.ops.attention.pattern.harness import (
    assert_only_the_kernel_ran,
    assert_stock_because,
    attention_rows,
    build,
    calls,
    inside_a_model,
    own,
    padding,
)
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, pooled_differences
from tests.support.flash import HUB, with_flash
from tests.support.models import tiny_model

pytestmark = pytest.mark.usefixtures("_attention_alone")
TWO, THREE = "flash_attention_2", "flash_attention_3"


@pytest.fixture
def _attention_alone():
    activate_afresh("attention")


def module_of(implementation, is_causal, dtype):
    module = nn.Sequential(nn.Linear(1, 1, dtype=dtype))
    module.config, module.is_causal = SimpleNamespace(_attn_implementation=implementation), is_causal
    return module


def mask_function(is_causal, window):
    if window is None:
        return own("causal_mask_function" if is_causal else "bidirectional_mask_function")
    if is_causal:
        return own("sliding_window_causal_mask_function")(window)
    return own("sliding_window_bidirectional_mask_function")(window - 1)


def attend(
    seed=0, wide=False, implementation=TWO, padded=None, rows=2, queries=12, is_causal=True, has_sinks=False,
    dtype=torch.bfloat16, weights=None, value_size=16, built_for=None, **named,
):  # fmt: skip
    """The result and the gradients. With `wide`, the same values are given in a wider dtype, as the reference."""
    from transformers.integrations.flash_attention import flash_attention_forward

    generator = torch.Generator().manual_seed(seed)
    shapes = [(rows, 2, queries, 16), (rows, 1, 12, 16), (rows, 1, 12, value_size), *[(2,)] * has_sinks]
    grad, *inputs = (torch.randn(x, generator=generator).to(DEVICE) for x in [(rows, queries, 2, value_size), *shapes])
    inputs = [x.bfloat16().to(torch.float64 if wide else dtype).requires_grad_() for x in inputs]
    function = mask_function(*built_for or (is_causal, named.get("sliding_window")))
    real = None if padded is None else padding(padded)[:rows]
    with inside_a_model():
        mask = build(function, real, implementation, rows, queries, q_offset=12 - queries)
        named |= {"s_aux": inputs[3]} if has_sinks else {}
        module = module_of(implementation, is_causal, weights or dtype)
        output, _ = flash_attention_forward(module, *inputs[:3], mask, **named)
    grads = torch.autograd.grad(output, inputs, grad.bfloat16().to(output), allow_unused=True)
    return {"output": output.detach(), **dict(enumerate(grads))}


def assert_stocks(**options):
    __tracebackhide__ = True

    def trial(seed):
        with la.disabled():
            stock, reference = attend(seed, **options), attend(seed, True, **options)
        return attend(seed, **options), stock, reference

    assert not (differences := pooled_differences(map(trial, range(8)))), differences


def starts(*lengths):
    found = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    return {"cu_seq_lens_q": found, "cu_seq_lens_k": found.clone(), "max_length_q": 12, "max_length_k": 12}


def positions(*values):
    return {"rows": 1, "position_ids": torch.tensor([values], device=DEVICE)}


PACKED = positions(0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 5)
SERVED = {
    "no mask": {},
    "right": {"padded": "right", "scaling": 0.4},
    "both sides, in fp16": {"padded": "both sides", "dtype": torch.float16},
    "a whole row": {"padded": "a whole row"},
    "window": {"padded": "left", "sliding_window": 3},
    "window that its mask lacks": {"padded": "both sides", "sliding_window": 3, "built_for": (True, None)},
    "window and no mask": {"sliding_window": 3},
    "encoder": {"padded": "both sides", "is_causal": False},
    "encoder with a window": {"padded": "right", "is_causal": False, "sliding_window": 3},
    "soft-cap": {"padded": "right", "softcap": 0.5},
    "sinks": {"padded": "left", "has_sinks": True, "implementation": THREE},
    "sinks that version 2 ignores": {"padded": "left", "has_sinks": True},
    "dropout that version 3 ignores": {"padded": "right", "dropout": 0.5, "implementation": THREE},
    "a Hub kernel": {"padded": "right", "implementation": HUB},
    "fp32 that is cast": {"padded": "right", "dtype": torch.float32, "weights": torch.bfloat16},
    "narrower values": {"padded": "right", "value_size": 8},
    "cache": {"padded": "both sides", "queries": 5, "sliding_window": 4},
    "cache and no mask": {"queries": 5},
    "cross and no mask": {"queries": 5, "is_causal": False},
    "positions": PACKED | {"sliding_window": 3},
    "positions that start at 2": positions(2, 3, 4, 2, 3, 4, 5, 9, 10, 2, 3, 4),
    "positions of one document": positions(*range(5, 17)),
    "positions of several rows": {"position_ids": PACKED["position_ids"].expand(2, -1)},
    "positions under a mask": PACKED | {"padded": "left"},
    "starts": {"rows": 1, "is_causal": False, **starts(5, 0, 1, 6)},
    "starts of several rows": starts(5, 7, 12),
}


@pytest.mark.parametrize("case", SERVED)
def test_the_kernel_gives_stocks_results(case, launches):
    assert_stocks(**SERVED[case])
    assert_only_the_kernel_ran()
    assert launches or DEVICE.type == "cuda"  # Some GPUs get torch's flash kernel.


def test_padded_positions_are_zero():
    output = attend(padded="both sides")["output"]
    assert torch.equal(output.ne(0).any(3).any(2), padding("both sides").bool())
    assert_only_the_kernel_ran()


def test_a_padded_calls_tensors_may_be_changed_before_backward():
    from transformers.integrations.flash_attention import flash_attention_forward

    def gradient():
        x = torch.randn(2, 2, 12, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()
        with inside_a_model():
            q, mask = x / 2, build(None, padding("right"), TWO)
            output, _ = flash_attention_forward(module_of(TWO, True, x.dtype), q, q, q, mask)
        q.detach().zero_()
        return torch.autograd.grad(output.mul_(3).sum(), x)

    with la.disabled():
        stock = gradient()
    torch.testing.assert_close(gradient(), stock)
    assert_only_the_kernel_ran()


def test_cross_attention_follows_the_release_of_transformers():
    from transformers.modeling_flash_attention_utils import _upad_input

    assert_stocks(padded="right", queries=5, is_causal=False)
    if "is_causal" in _upad_input.__code__.co_varnames:
        assert_only_the_kernel_ran()
    else:
        assert_stock_because("padding to the queries")


def test_autocast_casts_only_fp32():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = [attend(padded="right", dtype=x)["output"].dtype for x in (torch.float32, torch.float16)]
    assert found == [torch.bfloat16, torch.float16]
    assert_only_the_kernel_ran()


STOCK = {
    "has holes": {"padded": "middle"},
    "must draw stock's random numbers": {"padded": "right", "dropout": 0.5},
    "decoding step": {"padded": "left", "queries": 1},
    "not the one that its mask was built for": {"padded": "right", "built_for": (True, 3)},
    "whole documents": starts(5, 10, 9),
    "only some of": {"rows": 1, **starts(5, 7), "max_length_k": None},
}


@pytest.mark.parametrize("reason", STOCK)
def test_other_calls_run_stock_code(reason):
    found = []
    for context in (la.disabled, torch.enable_grad):
        torch.manual_seed(0)
        with context():
            found.append(attend(**STOCK[reason]))
    assert torch.equal(found[0]["output"], found[1]["output"])
    assert_stock_because(reason)


def test_the_mask_has_stocks_shape_and_values():
    with inside_a_model():
        mask = build(None, padding("both sides"), TWO)
    assert type(mask) is not torch.Tensor and torch.equal(mask, padding("both sides").bool())


def test_edited_positions_are_read_again():
    given = positions(*range(12))
    attend(**given)
    given["position_ids"].data[0, 6:] -= 6
    assert_stocks(**given)
    assert_only_the_kernel_ran()


@pytest.mark.parametrize("name", ["_flash_varlen_fn", "_get_unpad_data", "_flash_attention_forward"])
def test_a_patch_in_transformers_flash_path_still_runs(name, monkeypatch):
    """Libraries for sequence parallelism and packing patch these, often after the first step."""
    from transformers import modeling_flash_attention_utils as utilities
    from transformers.integrations import flash_attention

    attend(padded="right")
    reporting.reset()
    owner, seen = flash_attention if name == "_flash_attention_forward" else utilities, []
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *a, **k: seen.append(name) or stock(*a, **k)))
    attend(padded="right")
    assert seen == [name] and calls() == (0, 1)


def test_a_kernel_with_another_formula_is_left_alone(monkeypatch):
    import flash_attn

    la.deactivate()
    activate_afresh("attention")
    stock = flash_attn._attend
    monkeypatch.setattr(flash_attn, "_attend", lambda *args: 1.1 * stock(*args))
    assert_stocks(padded="right")
    assert_stock_because("its numbers differ")


def test_verification_compares_with_flash(monkeypatch):
    monkeypatch.setenv("LIGER_VERIFY", "1")
    activate_afresh("attention")
    attend(padded="left", has_sinks=True, implementation=THREE)
    assert_only_the_kernel_ran()
    assert sum(entry.verified_calls for entry in attention_rows()) == 1


@pytest.mark.gpu
def test_version_3_keeps_the_calls_without_a_mask(monkeypatch):
    monkeypatch.setattr(runtime, "THRESHOLDS", True)
    attend(implementation=THREE)
    assert_stock_because("as fast where there is no mask")
    attend(implementation=THREE, padded="right")
    assert calls() == (1, 1)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_nan_in_the_padding_stays_there():
    model = with_flash(tiny_model("llama", dtype=torch.bfloat16, head_dim=128)).eval()
    is_real = torch.arange(24, device=DEVICE) < torch.tensor([[24], [17]], device=DEVICE)
    embedded = model.get_input_embeddings()(torch.randint(50, (2, 24), device=DEVICE)).detach()
    batch = {"inputs_embeds": embedded.masked_fill(~is_real[..., None], torch.nan), "attention_mask": is_real.long()}
    with mock.patch.object(operation, "run", wraps=operation.run) as run:
        assert model.model(**batch).last_hidden_state[is_real].isfinite().all()
    assert run.call_args.args[0].isolates_padding
    assert_only_the_kernel_ran()
