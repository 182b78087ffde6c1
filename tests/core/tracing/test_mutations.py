"""Small changes to each pattern. Whether or not a kernel accepts one, the result is stock's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import liger_autopatch as la
from tests.support.blocks import applied, hidden, ran, step
from tests.support.configs import HIDDEN

# Each marked value of a pattern may be changed in one of these ways.
CHANGES = [
    "{} * 1.001",
    "{} + 1e-3",
    "{} + 1",
    "-{}",
    "{} * 1",
    "{}.clone()",
    "{}.abs()",
    "{}.relu()",
    "{}.detach()",
    "{}.flip(-1)",
    "{}.roll(1, 0)",
    "{}.clamp(max=50)",
    "{}.clamp(-50, 50)",
    "{}.clamp(min=-50)",
    "torch.tanh({} / 1e3) * 1e3",
    "{}.bfloat16().float()",
    "{}.mean(-1, keepdim=True).expand_as({})",
    "{}[:1].expand({}.shape)",
    "torch.div({}, 1e-6, rounding_mode='floor') * 1e-6",
    "F.dropout({}, 0.5, self.training)",
]
PATTERNS = {
    "rms_norm": "<self.weight> * <<x> * <torch.rsqrt(<<x>.pow(2)>.mean(-1, keepdim=True) + 1e-6)>>",
    "layer_norm": "<<x - <x.mean(-1, keepdim=True)>> * torch.rsqrt(<x.var(-1, False, True)> + 1e-5)> * <self.weight>",
    "swiglu": "<self.down(<<F.silu(<self.gate(<x>)>)> * <self.up(<x>)>>)>",
    "geglu": "self.down(<F.gelu(<(both := <self.both(x)>).chunk(2, -1)[0]>)> * <both.chunk(2, -1)[1]>)",
    "activation": "<0.5 * <x>> * <1 + <torch.tanh(<0.7978845608028654 * (<x> + 0.044715 * <x**3>)>)>>",
    "rope": "<<x> * <cos>> + <torch.cat((<-x[..., 32:]>, <x[..., :32]>), -1)> * <sin>",
    "lora": "<<self.base(<x>)> + <<self.lora_B(<self.lora_A(<x>)>)> * 2.0>>",
}
PARTS = {
    "rms_norm": lambda: {"weight": nn.Parameter(torch.randn(HIDDEN))},
    "layer_norm": lambda: {"weight": nn.Parameter(torch.randn(HIDDEN))},
    "swiglu": lambda: {"gate": nn.Linear(HIDDEN, 96), "up": nn.Linear(HIDDEN, 96), "down": nn.Linear(96, HIDDEN)},
    "geglu": lambda: {"both": nn.Linear(HIDDEN, 192), "down": nn.Linear(96, HIDDEN)},
    "activation": dict,
    "rope": lambda: {"cos": hidden(1, shape=(1, 5, HIDDEN)), "sin": hidden(2, shape=(1, 5, HIDDEN))},
    "lora": lambda: {
        "in_features": HIDDEN,
        "base": nn.Linear(HIDDEN, HIDDEN),
        "lora_A": nn.Linear(HIDDEN, 8, bias=False),
        "lora_B": nn.Linear(8, HIDDEN, bias=False),
    },
}
FORWARD = "def forward(self, x):\n    return {}"
ROTATING_FORWARD = """
def rotate(x, cos, sin):
    return {}

def forward(self, x):
    return rotate(x, self.cos, self.sin)
"""


def spelled(pattern, changes):
    """The pattern's source, with `changes[n]` made to the n-th marked value."""
    stack, closed = [""], 0
    for character in pattern:
        if character == "<":
            stack.append("")
        elif character == ">":
            value = f"({stack.pop()})"
            stack[-1] += f"({changes.get(closed, '{}').replace('{}', value)})"
            closed += 1
        else:
            stack[-1] += character
    return stack[0]


def build(kernel, changes):
    source = spelled(PATTERNS[kernel], changes)
    if kernel == "rope":
        source = source.replace("self.training", "True")
    namespace = {"__name__": __name__, "torch": torch, "F": F}
    exec((ROTATING_FORWARD if kernel == "rope" else FORWARD).format(source), namespace)
    torch.manual_seed(0)
    module = type("Mutant", (nn.Module,), {"forward": namespace["forward"]})()
    for name, part in PARTS[kernel]().items():
        setattr(module, name, part)
    return applied(module)


def assert_results_are_stocks(module):
    for scale in (1e-3, 1.0, 300.0):
        x = hidden(scale=scale)
        with la.disabled():
            stock = step(module, x)
        for name, ours in step(module, x).items():
            if stock[name] is None:
                assert ours is None, name
            else:
                ours, expected = ours.nan_to_num(), stock[name].nan_to_num()
                # A twentieth of the smallest change that is tried.
                assert (ours - expected).norm() <= 5e-5 * expected.norm(), f"{name} at scale {scale}"


@pytest.mark.parametrize("kernel", PATTERNS)
def test_the_unchanged_pattern_gets_its_kernel(kernel):
    assert_results_are_stocks(build(kernel, {}))
    assert ran()[kernel] == 3


@pytest.mark.parametrize("kernel", PATTERNS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_mutation_changes_the_result(kernel, data):
    places = st.integers(0, PATTERNS[kernel].count("<") - 1)
    module = build(kernel, data.draw(st.dictionaries(places, st.sampled_from(CHANGES), min_size=1, max_size=2)))
    with la.disabled():
        if not module(hidden().requires_grad_()).requires_grad:
            return
    assert_results_are_stocks(module)
