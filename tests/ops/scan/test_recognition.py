"""A function gets a scan's kernel for what it computes, whatever it is called and wherever it is defined."""

import logging
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.tracing.fallbacks import CHOOSER_MODULE
from tests.ops.scan.harness import SCANS, entries, hybrid, reasons
from tests.ops.tensors import normal
from tests.support.activation import activate_afresh
from tests.support.models import tiny_batch

HABITS = {"change": None}


def mix(queries, keys, values, beta, forget):
    """Its parameters have other names than in transformers, and another order."""
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
    if HABITS["change"]:
        q, k, values, forget = HABITS["change"](q, k, values, forget)
    return recur(q, k, values, beta, forget)


def recur(a, k, values, beta, forget):
    state, outs = a.new_zeros(len(a), *a.shape[2:], values.shape[3]), []
    for t in range(a.shape[1]):
        state = state * forget[:, t, :, None, None].exp()
        residual = values[:, t] - (k[:, t, :, :, None] * state).sum(-2)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * residual)[:, :, None]
        outs.append((a[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outs, 1)


def short_causal_filter(x, weight, bias, ahead=0):
    return F.conv1d(F.pad(x, (weight.shape[1] - 1 - ahead, ahead)), weight[:, None], bias, groups=len(weight))


class Mixer(nn.Module):
    def forward(self, x, beta, forget):
        return mix(x, x.flip(-1), x * 2, beta, forget)


class Filter(nn.Module):
    def forward(self, x, weight, ahead):
        return short_causal_filter(x.mT, weight, None, ahead).view(-1)


def assert_like_stock(module, *inputs):
    la.apply(module, kernels=SCANS)
    reporting.reset()
    found = []
    for is_stock in (False, True):
        leaves = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in inputs]
        with la.disabled() if is_stock else torch.enable_grad():
            y = module(*leaves)
        found.append([y, *torch.autograd.grad(y.sin().sum(), [x for x in leaves if torch.is_tensor(x)])])
    torch.testing.assert_close(*found)
    return sum(entry.kernel_calls for entry in entries())


def delta_inputs():
    return normal(1, 5, 1, 16), normal(1, 5, 1).sigmoid(), -normal(1, 5, 1).abs()


def test_a_delta_rule_in_the_users_own_file():
    assert assert_like_stock(Mixer(), *delta_inputs()) == 1


CHANGES = {
    "a limit on the decay": lambda q, k, v, forget: (q, k, v, forget.clamp(min=-5)),
    "a limit on the values": lambda q, k, v, forget: (q, k, v.clamp(-20, 20), forget),
    "a cut gradient": lambda q, k, v, forget: (q, k, v + 0 * k, forget + (forget.detach() - forget) / 2),
    "a reset after each chunk": lambda q, k, v, forget: (
        q,
        k,
        v,
        forget - 50 * (forget.new_ones(()).expand_as(forget).cumsum(1) == 65),
    ),
    "a gradient cut after 128 tokens": lambda q, k, v, forget: (
        q,
        k,
        torch.cat([v[:, :128], v[:, 128:].detach()], 1),
        forget,
    ),
    "a scale": lambda q, k, v, forget: (q * 1.001, k, v, forget),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_lookalike_stays_stock_even_after_the_kernel_has_run(name, monkeypatch):
    assert assert_like_stock(module := Mixer(), *delta_inputs()) == 1
    monkeypatch.setitem(HABITS, "change", CHANGES[name])
    assert assert_like_stock(module, *delta_inputs()) == 0


def unnormed_mix(queries, keys, values, beta, forget, limit):
    q, k = (x.clamp(-5, 5) if name == limit else x for name, x in (("queries", queries), ("keys", keys)))
    return recur(q, k, values, beta, forget)


class UnnormedMixer(nn.Module):
    def forward(self, x, beta, forget, limit):
        return unnormed_mix(x, x.flip(-1) / 4, x * 2, beta, forget, limit)


@pytest.mark.parametrize("limit", [None, "queries", "keys"])
def test_a_limit_that_only_long_queries_or_keys_reach_is_noticed(limit):
    assert assert_like_stock(UnnormedMixer(), *delta_inputs(), limit) == (limit is None)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_convolution_is_causal_for_some_options_and_keeps_stocks_layout(ahead):
    assert assert_like_stock(Filter(), normal(2, 6, 8), normal(8, 3), ahead) == 1 - ahead
    assert ("numbers differ" in reasons()) == bool(ahead)


def test_an_installed_package_is_left_in_place(monkeypatch):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

    model, calls = hybrid("lfm2"), []
    modeling, package = sys.modules[type(model).__module__], types.ModuleType("causal_conv1d")

    def fallback(x, weight, bias=None, activation=None, **kwargs):
        return F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))

    fallback.__name__, fallback.__module__ = "causal_conv1d_fn", modeling.__name__

    def causal_conv1d_fn(x, weight, bias=None, activation=None):
        return calls.append(x) or fallback(x, weight, bias, activation)

    causal_conv1d_fn.__module__, package.causal_conv1d_fn = package.__name__, causal_conv1d_fn
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr("transformers.integrations.hub_kernels._PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    chooser = use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", package.__name__)(fallback)
    monkeypatch.setattr(modeling, "causal_conv1d_fn", chooser)
    activate_afresh(SCANS)
    model(**tiny_batch(model))
    assert len(calls) == 1 and reasons() == "left alone: causal_conv1d is installed"


def test_a_hub_kernel_is_left_in_place_and_reported():
    """The mixer is set up as `kernels.kernelize` leaves it."""
    model, layer = hybrid("lfm2"), nn.Identity()
    layer.forward = types.FunctionType((lambda: None).__code__, {"__name__": "causal_conv1d_3f2a.layers"})
    model.model.layers[0].conv._kernel_funcs = {"causal_conv1d_fn": layer}
    la.apply(model, kernels=SCANS)
    assert "left alone: causal_conv1d_3f2a has replaced it" in reasons()


def test_a_proof_does_not_make_transformers_say_that_training_falls_back(caplog):
    activate_afresh(SCANS)
    logger = logging.getLogger(CHOOSER_MODULE)
    logger.addHandler(caplog.handler)
    try:
        with checking.against_stock():
            logger.warning("`scan` is falling back to its reference")
        assert not caplog.records
        logger.warning("`scan` is falling back to its reference")
        assert caplog.records
    finally:
        logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("rows", "name", "message"), [(2, "cu_seq_lens_q", "pack one row"), (1, "seq_idx", "has shape")]
)
def test_boundaries_that_do_not_fit_the_batch_are_an_error(rows, name, message):
    model = hybrid("qwen3_5_text")
    activate_afresh(SCANS)
    with pytest.raises(ValueError, match=message):
        model(**tiny_batch(model, rows), **{name: torch.tensor([0, 5, 12], device=model.device)})
