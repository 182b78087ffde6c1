"""Code that resembles a pattern gets stock's result: on the stock path if it differs, on the kernel if it does not."""

import contextlib
import math
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_autopatch as la
from tests.support.blocks import (
    GatedMLP,
    Layer,
    RMSNorm,
    applied,
    assert_like_stock,
    assert_same_draws,
    hidden,
    normalised,
    ran,
    row,
    silu_product,
)
from tests.support.compare import DEVICE

SETTINGS = types.SimpleNamespace(scale=1.0)
SEEN = {"calls": 0}


class HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def _hooked(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def _without_gradient(function, x):
    with torch.no_grad():
        return function(x)


def subclass(base, forward):
    return type(f"Odd{base.__name__}", (base,), {"forward": forward})()


NORMS = {
    "another formula": lambda m, x: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "a sum for the mean": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "another axis": lambda m, x: m.weight * x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6),
    "a clamp that few values reach": lambda m, x: m.weight * normalised(x.clamp(-3e4, 3e4)),
    "a soft cap that few values reach": lambda m, x: m.weight * normalised(3e4 * torch.tanh(x / 3e4)),
    "a rounding": lambda m, x: m.weight * normalised(x).half().to(x.dtype),
    "a branch on the data": lambda m, x: m.weight * normalised(x / 2 if x.abs().max() > 1e9 else x),
    "a branch on the length": lambda m, x: m.weight * normalised(x) * (2 if x.shape[1] > 4 else 1),
    "a detached scale": lambda m, x: m.weight * x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6),
    "a backward of its own": lambda m, x: m.weight * normalised(HalveGradient.apply(x)),
    "a gradient hook": lambda m, x: m.weight * _hooked(normalised(x)),
    "a step after its parent's": lambda m, x: (m.weight * normalised(x)).relu(),
}
MLPS = {
    "a sum for the product": lambda m, x: m.down(F.silu(m.gate(x)) + m.up(x)),
    "another activation": lambda m, x: m.down(F.tanhshrink(m.gate(x)) * m.up(x)),
    "a child without gradient": lambda m, x: m.down(F.silu(m.gate(x)) * _without_gradient(m.up, x)),
    "a backward of its own": lambda m, x: m.down(HalveGradient.apply(silu_product(m, x))),
    "a scale by the length": lambda m, x: m.down(silu_product(m, x)) * math.log(x.shape[1]),
    "a scale by the tokens": lambda m, x: m.down(silu_product(m, x)) / x.shape[:-1].numel(),
}
REPLAYED = {
    "a scale": lambda m, x: m.down(silu_product(m, x) * 0.5) * 3,
    "a residual": lambda m, x: x + m.down(silu_product(m, x)),
    "the other order": lambda m, x: m.down(m.up(x) * F.silu(m.gate(x))),
    "a clamp before the gate": lambda m, x: m.down(F.silu(m.gate(x).clamp(-0.1, 0.2)) * m.up(x)),
    "a product used twice": lambda m, x: m.down(p := silu_product(m, x)) * p.mean(-1, keepdim=True),
    "a gate used twice": lambda m, x: m.down(F.silu(g := m.gate(x)) * m.up(x) + g),
    "one projection twice": lambda m, x: m.down(F.silu(m.gate(x)) * m.gate(x)),
}


@pytest.mark.parametrize("case", NORMS)
def test_a_norm_that_differs_is_left_alone_and_reported(case):
    assert_like_stock(applied(subclass(RMSNorm, NORMS[case])))
    assert not ran()
    assert row("OddRMSNorm", "rms_norm").reason.startswith("no match")


@pytest.mark.parametrize("case", MLPS)
def test_an_mlp_that_differs_is_left_alone_and_reported(case):
    assert_like_stock(applied(subclass(GatedMLP, MLPS[case])))
    assert not ran()
    assert row("OddGatedMLP", "swiglu").reason.startswith("no match")


@pytest.mark.parametrize("case", REPLAYED)
def test_steps_around_the_gated_product_are_kept(case):
    assert_like_stock(applied(subclass(GatedMLP, REPLAYED[case])))
    assert ran()["swiglu"]


def test_a_context_manager_around_a_child_is_still_entered():
    class ScopedMLP(GatedMLP):
        def forward(self, x):
            with contextlib.nullcontext(), torch.autocast(x.device.type, enabled=False):
                return self.down(silu_product(self, x))

    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert applied(ScopedMLP())(hidden()).dtype == torch.float32
    assert "`with`" in row("ScopedMLP", "swiglu").reason


def test_dropout_only_in_training_is_seen_when_training_starts():
    norm = applied(subclass(RMSNorm, lambda m, x: F.dropout(m.weight * normalised(x), 0.5, m.training)).eval())
    assert_like_stock(norm)
    before = ran()["rms_norm"]
    assert_same_draws(norm.train())
    assert ran()["rms_norm"] == before > 0


def test_dropout_in_an_mlp_draws_stocks_numbers():
    assert_same_draws(applied(subclass(GatedMLP, lambda m, x: F.dropout(m.down(F.dropout(silu_product(m, x)))))))
    assert ran()["swiglu"] == 1


def test_instances_of_one_class_are_judged_one_by_one():
    class ScaledRMSNorm(RMSNorm):
        scale = None

        def forward(self, x):
            y = self.weight * normalised(x, self.eps)
            return y if self.scale is None else y * self.scale

    model = applied(nn.Sequential(ScaledRMSNorm(), ScaledRMSNorm(), ScaledRMSNorm()))
    model[1].scale, model[2].eps = 2.0, 0.5
    model(hidden())
    assert (ran()["rms_norm"], row("ScaledRMSNorm", "rms_norm").stock_calls) == (2, 1)
    assert_like_stock(model)


def test_mlps_of_two_widths_both_get_the_kernel():
    applied(nn.Sequential(GatedMLP(96), GatedMLP(32)))(hidden())
    assert ran()["swiglu"] == 2


def test_an_instance_that_lacks_its_layers_still_runs():
    mlp, bare = GatedMLP(), GatedMLP()
    bare.gate, bare.up, bare.down = nn.Identity(), nn.Identity(), nn.Softplus()
    assert_like_stock(applied(nn.Sequential(mlp, bare)))
    assert ran()["swiglu"]


def test_a_subclass_that_overrides_a_helper_is_judged_by_itself():
    class HelpedRMSNorm(RMSNorm):
        def scaled(self, x):
            return normalised(x)

        def forward(self, x):
            return self.weight * self.scaled(x)

    class Child(HelpedRMSNorm):
        def scaled(self, x):
            return normalised(x).tanh()

    model = applied(nn.Sequential(HelpedRMSNorm(), Child()))
    model(hidden())
    assert ran()["rms_norm"] == 1
    assert_like_stock(model)


def test_a_subclass_that_adds_a_step_keeps_its_parents_kernel():
    assert_like_stock(applied(subclass(RMSNorm, lambda m, x: RMSNorm.forward(m, x).relu())))
    assert row("RMSNorm", "rms_norm").kernel_calls


def test_a_global_setting_changed_after_the_first_step_is_followed(monkeypatch):
    mlp = applied(subclass(GatedMLP, lambda m, x: m.down(silu_product(m, x)) * SETTINGS.scale))
    mlp(hidden())
    monkeypatch.setattr(SETTINGS, "scale", 3.0)
    assert_like_stock(mlp)
    assert ran()["swiglu"] > 1


def test_a_helper_replaced_after_the_first_step_is_followed(monkeypatch):
    norm = applied(RMSNorm())
    norm(hidden())
    monkeypatch.setattr("tests.support.blocks.normalised", lambda x, eps: x.tanh())
    assert_like_stock(norm)
    assert ran()["rms_norm"] == 1


def test_effects_happen_once_a_call():
    class CountingRMSNorm(RMSNorm):
        def forward(self, x):
            SEEN["calls"] += 1
            return self.weight * normalised(x)

    class KeepingRMSNorm(RMSNorm):
        def forward(self, x):
            self.last = self.weight * normalised(x)
            return self.last

    SEEN["calls"] = 0
    model = applied(nn.Sequential(CountingRMSNorm(), KeepingRMSNorm()))
    for _ in range(3):
        assert model(hidden()) is model[1].last
    assert SEEN["calls"] == 3
    assert not ran()


def test_recognising_a_layer_draws_nothing_from_pythons_generator():
    layer = applied(subclass(Layer, lambda m, x: x if random.random() < 0 else Layer.forward(m, x)))
    random.seed(0)
    layer(hidden().requires_grad_())
    assert random.random() == [generator.random() for generator in [random.Random(0)] * 2][1]
    assert ran()["rms_norm"]


def test_surveying_a_model_calls_none_of_its_other_functions():
    class Logged(RMSNorm):
        def save(self):
            write_scaled(1, 2, 3)

    WRITTEN.clear()
    assert la.apply(Logged())
    assert not WRITTEN


WRITTEN = []


def write_scaled(value, scale, step, write=WRITTEN.append):
    write(value * scale)
