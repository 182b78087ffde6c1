"""Attention functions are known by what they compute. Whether or not one is taken, the result is stock's."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import liger_autopatch as la
from liger_autopatch import reporting
from tests.core.tracing.test_mutations import CHANGES, spelled
from tests.ops.attention.pattern.harness import (
    LENGTH,
    assert_only_the_kernel_ran,
    assert_stock_because,
    attention_rows,
    build,
    calls,
    padding,
)
from tests.support.blocks import applied, assert_like_stock, hidden, step

SHAPE = (2, LENGTH, 32)
SOURCE = """
def attention_forward(module, q, k, v, mask, scale, **kwargs):
    self = module
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    scores = {scores}
    weights = {weights}
    return ({output}).transpose(1, 2).contiguous(), weights

def forward(self, x):
    q, k, v = self.project(x).view(*x.shape[:2], 8, 8).transpose(1, 2).split((4, 2, 2), 1)
    mask = build(None, padding("left"), "eager", dtype=x.dtype)
    return attention_forward(self, q, k, v, mask, self.scale, step=self.step)[0].flatten(2)
"""
PLAIN = {"scores": "q @ k.transpose(2, 3) * scale", "weights": "F.softmax(scores + mask, -1)", "output": "weights @ v"}
SINKS = "module.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)"
VARIANTS = {
    "attention(scale 0.3)": {},
    "attention(scale 0.3536)": {"scores": "torch.einsum('bhqd,bhkd->bhqk', q, k) / math.sqrt(q.shape[-1])"},
    "attention(scale 0.09)": {"scores": "(q * scale) @ (k * scale).transpose(-1, -2)"},
    "attention(scale 0.3, cap 2)": {"scores": "2 * torch.tanh(q @ k.transpose(2, 3) * (scale / 2))"},
    "attention(scale 0.3, sinks)": {"weights": f"torch.cat([scores + mask, {SINKS}], -1).softmax(-1)[..., :-1]"},
}
LOOKALIKES = {
    "no mask": {"weights": "F.softmax(scores, -1)"},
    "another axis": {"weights": "F.softmax(scores + mask, -2)"},
    "a cap after the mask": {"weights": "F.softmax(torch.tanh((scores + mask) / 50) * 50, -1)"},
    "a clamp": {"weights": "F.softmax(scores.clamp(max=1e4) + mask, -1)"},
    "a floor": {"weights": "F.softmax(torch.max(scores, scores * 0 - 1e4) + mask, -1)"},
    "a scale by length": {"scores": "q @ k.transpose(2, 3) * math.log(k.shape[2])"},
    "a branch on length": {"scores": "q @ k.transpose(2, 3) * (2 if k.shape[2] > 10 else 1)"},
    "a scale for each head": {"scores": "q @ k.transpose(2, 3) * module.sinks.view(-1, 1, 1)"},
    "heads shared in turn": {"output": "weights @ torch.cat([v[:, ::2]] * 2, 1)"},
    "dropout of the result": {"output": "F.dropout(weights @ v, 0.5)"},
    "rounded weights": {"output": "weights.bfloat16().float() @ v"},
    "detached keys": {"scores": "q @ k.detach().transpose(2, 3) * scale"},
    "other weights returned": {"weights": "scores", "output": "F.softmax(scores + mask, -1) @ v"},
    "a side effect": {"output": "setattr(module, 'last', 1) or weights @ v"},
}


def make(**parts):
    namespace = {"__name__": __name__, "torch": torch, "F": F, "math": math, "build": build, "padding": padding}
    exec(SOURCE.format(**PLAIN | parts), namespace)
    torch.manual_seed(0)
    module = type("Attending", (nn.Module,), {"forward": namespace["forward"]})()
    module.project, module.sinks, module.scale, module.step = nn.Linear(32, 64), nn.Parameter(torch.randn(4)), 0.3, 1
    return applied(module, "attention")


def assert_results_are_stocks(module, scales=(1.0,)):
    for scale in scales:
        x = hidden(scale=scale, shape=SHAPE)
        with la.disabled():
            stock = step(module, x)
        for name, ours in step(module, x).items():
            assert (ours is None) == (stock[name] is None), name
            if ours is not None:
                ours, expected = ours.nan_to_num(), stock[name].nan_to_num()
                assert (ours - expected).norm() <= 5e-5 * expected.norm(), f"{name} at scale {scale}"


@pytest.mark.parametrize("formula", VARIANTS)
def test_spellings(formula):
    assert_like_stock(make(**VARIANTS[formula]), shape=SHAPE)
    assert_only_the_kernel_ran()
    assert attention_rows()[0].formula == formula


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_stock(name):
    assert_results_are_stocks(make(**LOOKALIKES[name]))
    assert_stock_because("no match")


def test_what_the_function_read_is_guarded():
    module = make(scores="q @ k.transpose(2, 3) * scale * module.factor * kwargs['step']")
    for module.factor, module.step, module.scale in ((1, 1, 0.3), (2, 1, 0.3), (2, 0.25, 0.3), (2, 0.25, 0.1)):
        reporting.reset()
        assert_results_are_stocks(module)
        assert calls() == (1, 0)


MARKED = "<<F.softmax(<<<<q> @ <k>.transpose(2, 3)> * scale> + <mask>>, -1)> @ <v>>"


@settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.integers(0, MARKED.count("<") - 1), st.sampled_from(CHANGES), min_size=1, max_size=2))
def test_no_mutation_changes_the_result(changes):
    module = make(scores="None", weights="None", output=spelled(MARKED, changes))
    with la.disabled():
        if not module(hidden(shape=SHAPE)).requires_grad:
            return
    assert_results_are_stocks(module, (1e-3, 3.0))
