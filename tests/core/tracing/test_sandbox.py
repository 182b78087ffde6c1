"""Whatever a layer's Python reads is guarded, and whatever else it does takes its plan away, with the reason."""

import textwrap

import pytest
import torch

from liger_autopatch.layer.plan import LayerPlan, LayerPlans
from tests.layer.test_plan import run_steps
from tests.support.blocks import HIDDEN, Layer, hidden
from tests.support.compare import DEVICE

SOURCE = """
import contextvars, logging, math, os, random, threading, time, warnings
from types import SimpleNamespace
import torch.nn.functional as F

ARGS, TABLE, KEPT, COUNT = SimpleNamespace(scale=1.0), {"scale": 1.0}, [], 0
LOCAL, VARIABLE, logger = threading.local(), contextvars.ContextVar("scale", default=1.0), logging.getLogger("test")
LOCAL.scale = 1.0

class Settings:
    scale = 1.0

def counter():
    count = 0
    def increment():
        nonlocal count
        count += 1
    return increment

def count_globally():
    global COUNT
    COUNT += 1

def default_scale(table=TABLE): return table["scale"]
increment = counter()

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)

class Own(Layer):
    scale = property(lambda self: ARGS.scale)
    def forward(self, x):
{body}
        return super().forward(x)
"""
FOLLOWED = [
    ("x = x * ARGS.scale", "ARGS.scale = 2.0"),
    ("x = x * self.scale", "ARGS.scale = 2.0"),
    ("x = x * TABLE.get('other', 1.0)", "TABLE['other'] = 2.0"),
    ("x = x * default_scale()", "TABLE['scale'] = 2.0"),
    ("x = x * Settings.scale", "Settings.scale = 2.0"),
    ("x = x * VARIABLE.get()", "VARIABLE.set(2.0)"),
    ("x = x * (1 + len(KEPT))", "KEPT.append(1)"),
    ("x = x * getattr(self, 'boost', 1)", "layer.boost = 2"),
    ("x = x * getattr(self, 'boost', 1)", "Own.boost = 2"),
    ("x = x * getattr(self.first.weight, 'boost', 1)", "layer.first.weight.boost = 2"),
    ("x = x * (1 + self.first.weight.requires_grad)", "layer.first.requires_grad_(False)"),
    ("x = x * (1 + (self.first == self.second))", "layer.second = layer.first"),
    ("x = x * (1 + (x.dtype is torch.half or ARGS.scale is None))", "ARGS.scale = None"),
    ("if ARGS.scale < 0:\n    x = x * (x is self)\nx = x * ARGS.scale", "ARGS.scale = 2.0"),
    ("x = x * abs(-1)", "abs = lambda value: 2"),
    ("if ARGS.scale < 0: print(x)\nx = x * ARGS.scale", "ARGS.scale = 2.0"),
]
REFUSED = [
    ("self.last = x", "writes to self.last"),
    ("self.first.eps *= 2", "writes to self.first.eps"),
    ("Settings.scale += 1", "writes to Settings.scale"),
    ("KEPT.append(x)", "writes to KEPT"),
    ("TABLE['scale'] = 2.0", "writes to TABLE"),
    ("count_globally()", "writes to the global COUNT"),
    ("increment()", "writes to count"),
    ("VARIABLE.set(2.0)", "writes to VARIABLE"),
    ("try: self.last = x\nexcept: pass", "writes to self.last"),
    ("x += 1", "edits its argument x in place"),
    ("x.reshape(-1).data[0] = 1", "edits its argument x in place"),
    ("torch.add(x, 1, out=x)", "edits its argument x in place"),
    ("self.attention.cos.mul_(2)", "edits self.attention.cos in place"),
    ("(x * 2).register_hook(KEPT.append)", "register_hook"),
    ("print('here')", "prints"),
    ("logger.warning('here')", "logs"),
    ("warnings.warn('here')", "warning"),
    ("x = x * x.max().item()", "on the CPU"),
    ("if x.isnan().any(): x = x * 0", "on the CPU"),
    ("y = x[x > 0]", "on the CPU"),
    ("y = x[:, : x.argmax()]", "on the CPU"),
    ("x = x * random.random()", "random"),
    ("x = x * time.time()", "time.time"),
    ("x = x * LOCAL.scale", "LOCAL.scale"),
    ("x = x * (id(self) == 1)", "id with a number"),
    ("y = x.contiguous()\nif y is x: x = x * 2", "whether two values are one object"),
    ("if self.first is self.second: x = x * 2", "whether two values are one object"),
    ("if x is (None if x.ndim else x): x = x * 2", "whether two values are one object"),
    ("x = x * (id(x) == id(self.first.weight))", "id of a tensor"),
    ("(y := x * 2).tag = 1\nx = y", "attribute tag"),
    ("torch.manual_seed(0)", "cannot be watched"),
    ("torch.set_grad_enabled(False)", "leaves gradients"),
    ("x = Doubled.apply(x)", "backward pass in Python"),
    ("x = x * math.log(x.shape[1])", "batch's size or length"),
    ("x = x * (1.0 * len(x))", "batch's size or length"),
    ("for _ in range(x.shape[1]): x = x * 2", "batch's size or length"),
    ("x = torch.cat(x.split(64, 1), 1)", "batch's shape"),
]
BRANCHES = [  # each holds for a length of 12, and not for 3 or 4
    "x.shape[1] > 8",
    "x.numel() > 16 * x.shape[-1]",
    "x.flatten(0, 1).shape[0] > 16",
    "x[:, 1:].shape[1] > 7",
    "x[:, :10].shape[1] == 10",
    "torch.cat((x, x[:, :1]), 1).shape[1] > 9",
    "F.pad(x, (0, 0, 0, -x.shape[1] % 8)).shape[1] > 8",
]


def build(body):
    scope = {"__name__": __name__, "torch": torch, "Layer": Layer}
    exec(SOURCE.replace("{body}", textwrap.indent(body, " " * 8)), scope)
    scope["layer"] = layer = scope["Own"]().to(DEVICE)
    return LayerPlans(type(layer).forward), layer, scope


def exact_plan(plans, layer, x):
    plan = plans.find((layer, x), {})
    assert isinstance(plan, LayerPlan), plan
    assert torch.equal(run_steps(plan, (layer, x), {}), layer(x))
    return plan


@pytest.mark.parametrize(("body", "change"), FOLLOWED)
def test_what_is_read_is_guarded(body, change):
    plans, layer, scope = build(body)
    before = exact_plan(plans, layer, hidden())
    exec(change, scope)
    assert exact_plan(plans, layer, hidden()) is not before


@pytest.mark.parametrize(("body", "reason"), REFUSED)
def test_an_effect_is_refused_by_name_and_never_happens(body, reason, capsys):
    plans, layer, scope = build(body)
    x = hidden()
    assert reason in plans.find((layer, x), {}).reason
    assert reason in plans.find((layer, hidden(shape=(3, 9, HIDDEN))), {}).reason and plans.recordings == 1
    assert torch.equal(x, hidden()) and not hasattr(layer, "last") and not capsys.readouterr().out
    assert eval("KEPT, COUNT, TABLE, Settings.scale, VARIABLE.get()", scope) == ([], 0, {"scale": 1.0}, 1.0, 1.0)


@pytest.mark.parametrize("condition", BRANCHES)
def test_a_branch_on_a_size_is_guarded_on_the_real_sizes(condition):
    plans, layer, _ = build(f"if {condition}: x = x * 2")
    short, long, shorter = (exact_plan(plans, layer, hidden(shape=(2, n, HIDDEN))) for n in (4, 12, 3))
    assert short is shorter and short is not long


@pytest.mark.parametrize(
    "body", ["x = x.view(x.shape[0] * x.shape[1], -1).view(x.shape) * x.size(1) ** -0.5", "x = x[:, : x.shape[1] - 1]"]
)
def test_steps_compute_sizes_from_the_real_tensors(body):
    plans, layer, _ = build(body)
    assert len({exact_plan(plans, layer, hidden(shape=(n, 2 * n, HIDDEN))) for n in (2, 3)}) == 1


@pytest.mark.parametrize("body", ["with torch.no_grad(): s = x.abs().mean()\nx = x / s", "logger.warning_once('here')"])
def test_what_steps_cannot_do_leaves_the_plan_without_them(body):
    plans, layer, _ = build(body)
    plan = plans.find((layer, hidden()), {})
    assert isinstance(plan, LayerPlan) and plan.steps is None


def test_a_size_of_one_is_not_mistaken_for_the_batch_size():
    class Scaled(Layer):
        def forward(self, x, scale):
            return x * scale if scale.shape[0] == x.shape[0] else x + scale

    plans, layer, scale = LayerPlans(Scaled.forward), Scaled(), hidden(shape=(1, 1, HIDDEN))
    for batch_size in (1, 2):
        args = layer, hidden(shape=(batch_size, 5, HIDDEN)), scale
        assert torch.equal(run_steps(plans.find(args, {}), args, {}), layer(*args[1:]))


def test_a_weight_that_becomes_sparse_takes_the_plan_away():
    plans, layer, _ = build("pass")
    exact_plan(plans, layer, hidden())
    linear = next(module for module in layer.modules() if isinstance(module, torch.nn.Linear))
    linear.weight = torch.nn.Parameter(linear.weight.detach().to_sparse(), requires_grad=False)
    assert "not a dense tensor" in plans.find((layer, hidden()), {}).reason
