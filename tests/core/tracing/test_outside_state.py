"""State outside a module that its forward reads or changes is followed, or the forward is left as it is."""

import textwrap

import pytest
import torch

import liger_autopatch as la
from tests.support.blocks import RMSNorm, applied, hidden, normalised, ran, row

PRELUDE = """
import contextvars, functools, logging, math, os, random, threading, warnings
from random import random as draw, uniform
from types import SimpleNamespace

ARGS = SimpleNamespace(model=SimpleNamespace(scale=1.0), table={"scale": 1.0})
LOCAL, VARIABLE, KEPT = threading.local(), contextvars.ContextVar("scale", default=1.0), []
LOCAL.scale, logger = 1.0, logging.getLogger("test")

class Settings:
    calls = 0
    class inner:
        scale = 1.0

class Schedule:
    step, seen = 1.0, ()
    current = property(lambda self: self.step)
    def value(self): return self.step
    def log(self, x): self.seen += (x,)

SCHEDULE, LAYER = Schedule(), torch.nn.Identity()

def scale_of(settings): return settings.inner.scale
def default_scale(table=ARGS.table): return table["scale"]
def keep(store, x): store.append(x)
def counted(): counted.calls += 1
counted.calls = 0

def scaled(function):
    @functools.wraps(function)
    def wrapper(): return function() * ARGS.model.scale
    return wrapper

@scaled
def decorated(): return 1.0

class OwnRMSNorm(RMSNorm):
    calls, table = 0, ARGS.table
    nested = property(lambda self: ARGS.model.scale)
    def forward(self, x):
        scale = 1.0
{body}
        return self.weight * normalised(x, 1e-6 * scale**20)
"""
NESTED, TABLE, CLASS = "ARGS.model.scale = 2.0", "ARGS.table['scale'] = 2.0", "Settings.inner.scale = 2.0"
FOLLOWED = [
    ("scale = ARGS.model.scale", NESTED),
    ("scale = self.nested", NESTED),
    ("args = ARGS\nscale = args.model.scale", NESTED),
    ("scale = SCHEDULE.value()", "SCHEDULE.step = 2.0"),
    ("scale = SCHEDULE.current", "SCHEDULE.step = 2.0"),
    ("scale = VARIABLE.get()", "VARIABLE.set(2.0)"),
    ("scale = decorated()", NESTED),
    ("scale = ARGS.table['scale']", TABLE),
    ("scale = self.table.get('scale')", TABLE),
    ("scale = default_scale()", TABLE),
    ("scale = Settings.inner.scale", CLASS),
    ("scale = scale_of(Settings)", CLASS),
    ("scale = getattr(Settings, 'inner').scale", CLASS),
    ("if x is None: logger.warning('none'); warnings.warn('none')\nscale = math.e ** ARGS.model.scale", NESTED),
]
REFUSED = [
    ("import time\nscale = min(1, time.time())", "time"),
    ("scale = LOCAL.scale", "LOCAL"),
    ("scale = getattr(LOCAL, 'scale', 2.0)", "LOCAL"),
    ("scale = 1 + draw() * 0", "draw"),
    ("scale = uniform(1, 1)", "uniform"),
    ("scale = random.choice([1])", "random"),
    ("scale = 1 + torch.is_inference_mode_enabled()", "is_inference_mode_enabled"),
    ("scale = 1 + torch.distributed.is_initialized()", "is_initialized"),
    ("scale = 1 + 0 * torch.cuda.device_count()", "device_count"),
]
EFFECTS = [
    ("SCHEDULE.log(x)", "len(SCHEDULE.seen)"),
    ("store = KEPT\nstore.append(x)", "len(KEPT)"),
    ("keep(KEPT, 1)", "len(KEPT)"),
    ("Settings.calls += 1", "Settings.calls"),
    ("type(self).calls += 1", "OwnRMSNorm.calls"),
    ("self.__class__.calls += 1", "OwnRMSNorm.calls"),
    ("counted()", "counted.calls"),
]


def build(body):
    scope = {"__name__": __name__, "torch": torch, "RMSNorm": RMSNorm, "normalised": normalised}
    exec(PRELUDE.replace("{body}", textwrap.indent(body, " " * 8)), scope)
    return applied(scope["OwnRMSNorm"]()), scope


def assert_result_is_stocks(norm):
    with la.disabled():
        stock = norm(hidden())
    torch.testing.assert_close(norm(hidden()), stock)


@pytest.mark.parametrize(("body", "change"), FOLLOWED)
def test_a_setting_is_followed_by_the_kernel(body, change):
    norm, scope = build(body)
    before = norm(hidden())
    exec(change, scope)
    assert_result_is_stocks(norm)
    assert not torch.allclose(norm(hidden()), before)
    assert ran()["rms_norm"] == 3


def test_an_environment_variable_is_followed_by_the_kernel(monkeypatch):
    norm, _ = build("scale = float(os.environ.get('NORM_SCALE', 1))")
    before = norm(hidden())
    monkeypatch.setenv("NORM_SCALE", "2")
    assert_result_is_stocks(norm)
    assert not torch.allclose(norm(hidden()), before)
    assert ran()["rms_norm"] == 3


def test_a_function_of_torch_that_is_replaced_later_is_followed(monkeypatch):
    norm, _ = build("pass")
    before, rsqrt = norm(hidden()), torch.rsqrt
    assert ran()["rms_norm"] == 1
    monkeypatch.setattr(torch, "rsqrt", lambda x: 2 * rsqrt(x))
    torch.testing.assert_close(norm(hidden()), 2 * before)


@pytest.mark.parametrize(("body", "cause"), REFUSED)
def test_state_that_cannot_be_watched_is_refused_by_name(body, cause):
    norm, _ = build(body)
    assert_result_is_stocks(norm)
    assert not ran()["rms_norm"]
    assert cause in row("OwnRMSNorm", "rms_norm").reason


@pytest.mark.parametrize(("body", "count"), EFFECTS)
def test_an_effect_happens_once_a_call_and_never_in_a_probe(body, count):
    norm, scope = build(body)
    for _ in range(3):
        norm(hidden())
    assert eval(count, scope) == 3


def test_a_helper_that_is_named_but_does_not_run_is_no_obstacle():
    norm, _ = build("if x is None: counted()")
    assert_result_is_stocks(norm)
    assert ran()["rms_norm"] == 1


def test_a_random_function_kept_on_the_module_is_refused():
    norm, scope = build("scale = 1 + self.draw() * 0")
    norm.draw = scope["draw"]
    assert_result_is_stocks(norm)
    assert "draw" in row("OwnRMSNorm", "rms_norm").reason


def test_a_global_activation_layer_is_followed_until_it_is_hooked():
    norm, scope = build("scale = LAYER(scale)")
    assert_result_is_stocks(norm)
    scope["LAYER"].register_forward_hook(lambda layer, args, result: 2.0)
    assert_result_is_stocks(norm)
    assert ran()["rms_norm"] == 1
