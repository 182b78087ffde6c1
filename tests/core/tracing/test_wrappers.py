"""A wrapper is skipped only if it does nothing but pass the call on."""

import contextvars
import gc
import logging
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from liger_autopatch.core.module_copy import snapshot_of, with_tensors_replaced
from liger_autopatch.core.tracing import wrappers
from liger_autopatch.core.tracing.passing import CallStructure, Slot, record_wrapper
from liger_autopatch.core.tracing.wrappers import check_for, is_only_wrapped
from tests.support.compare import DEVICE
from tests.support.wrappers import _scaled_on_demand, as_closure, as_method, as_switch

LOG, SEEN, VARIABLE = logging.getLogger(__name__), [], contextvars.ContextVar("variable")


def linear(wrap=as_method, *args):
    module = nn.Linear(4, 4, device=DEVICE)
    wrap(module, *args)
    return module


def passes(module):
    return is_only_wrapped(module, (torch.zeros(2, 4, device=DEVICE),))


def _counts(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.before_wrapping(x)


def _notes_for_the_call(self, x):
    SEEN.append(1)
    y = self.before_wrapping(x)
    SEEN.pop()
    return y


def _sets_a_variable_for_the_call(self, x):
    token = VARIABLE.set(1)
    y = self.before_wrapping(x)
    VARIABLE.reset(token)
    return y


def _retries(self, x):
    try:
        return self.before_wrapping(x)
    except torch.OutOfMemoryError:
        return self.before_wrapping(x)


def _scales_what_it_can(self, x):
    try:
        x = 2 * x
    except TypeError:
        x = x
    return self.before_wrapping(x)


def _without_gradients(self, x):
    with torch.no_grad():
        return self.before_wrapping(x)


OTHERS = {
    "counter": _counts,
    "list": _notes_for_the_call,
    "context variable": _sets_a_variable_for_the_call,
    "retry": _retries,
    "caught error": _scales_what_it_can,
    "no_grad": _without_gradients,
    "cast": lambda self, x: self.before_wrapping(x.to(self.weight.dtype)),
    "move": lambda self, x: self.before_wrapping(x.to("meta")),
    "copy": lambda self, x: self.before_wrapping(x.to(x.device, copy=True)),
    "result": lambda self, x: self.before_wrapping(x).float(),
    "tuple": lambda self, x: (self.before_wrapping(x),),
    "print": lambda self, x: print("called") or self.before_wrapping(x),
    "log": lambda self, x: LOG.warning("called") or self.before_wrapping(x),
    "draw": lambda self, x: (torch.rand(1), self.before_wrapping(x))[1],
    "weight": lambda self, x: (self.weight.data.mul_(0.5), self.before_wrapping(x))[1],
    "twice": lambda self, x: (self.before_wrapping(x), self.before_wrapping(x))[1],
    "never": lambda self, x: x,
    "keyword": lambda self, x: self.before_wrapping(input=x),
    "size": lambda self, x: self.before_wrapping(x) if len(x) < 100 else x,
    "dtype": lambda self, x: self.before_wrapping(x) if torch.is_floating_point(x) else x,
    "class": lambda self, x: x if type(x) is torch.Tensor else self.before_wrapping(x),
    "grad mode": lambda self, x: self.before_wrapping(x) if torch.is_grad_enabled() else x,
}


@pytest.mark.parametrize("wrap", [as_method, as_closure, as_switch])
def test_passing_on(wrap):
    assert passes(linear(wrap))


def test_moving_whatever_is_a_tensor():
    def move(self, *args):
        return self.before_wrapping(*[x.to(self.weight.device) if torch.is_tensor(x) else x for x in args])

    assert passes(linear(as_method, move))


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_effect_is_found_without_having_it(name, capsys):
    module = linear(as_method, OTHERS[name])
    weight, state = module.weight.clone(), torch.get_rng_state()
    assert not passes(module)
    assert torch.equal(weight, module.weight) and torch.equal(state, torch.get_rng_state())
    assert not (SEEN or hasattr(module, "calls") or capsys.readouterr().out)


def test_another_modules_forward():
    module = linear()
    module.before_wrapping = nn.Linear(4, 4, device=DEVICE).forward
    assert not passes(module)


def test_a_device_check_that_would_move():
    assert not passes(linear().to("meta"))


def test_a_hook_beside_the_wrapper():
    module = linear()
    module.register_forward_hook(lambda *_: None)
    assert not passes(module)


def test_changes_are_noticed_both_ways():
    module = linear(as_switch)
    for factor in (None, 2, None):
        module.factor = factor
        assert passes(module) == (factor is None)
    module.before_wrapping = torch.relu
    assert not passes(module)


def test_modules_share_a_recording_and_a_counter_is_left_alone():
    with mock.patch.object(wrappers, "record_wrapper", wraps=record_wrapper) as record:
        assert all(passes(linear()) for _ in range(5)) and record.call_count <= 1
        module = linear(as_method, _counts)
        for _ in range(100):
            module(torch.zeros(4, device=DEVICE))
            assert not passes(module)
    assert record.call_count < 20


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"execution_device": "meta"}, False), ({"io_same_device": True}, False), ({"offload": True}, False)],
    ids=str,
)
def test_accelerates_hooks(options, expected):
    hooks = pytest.importorskip("accelerate.hooks")
    x = torch.zeros(2, 4, device=DEVICE)
    module = linear(hooks.add_hook_to_module, hooks.AlignDevicesHook(**{"execution_device": x.device, **options}))
    kwargs = {"tables": (x, x), "mask": None, "longest": 3, "dropout": 0.0, "use_cache": False}
    assert check_for((x,), kwargs).passes(module) == expected
    assert not check_for((x,), {"states": [x]}).passes(module)  # It would hand on a copy of the list.


@pytest.mark.parametrize("factor", [None, 2])
def test_accelerates_decorator_that_disables_the_compiler(factor):
    hooks = pytest.importorskip("accelerate.hooks")
    if not hasattr(hooks, "_compiler_disable"):
        pytest.skip("this accelerate has no such decorator")
    module = linear(as_method, hooks._compiler_disable(_scaled_on_demand))
    module.factor = factor
    assert passes(module) == (factor is None)


@pytest.mark.parametrize("index", [0, 1])
def test_a_device_map_names_a_gpu_by_its_number(index, monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    module = hooks.add_hook_to_module(nn.Identity(), hooks.AlignDevicesHook(index))
    if DEVICE.type != "cuda":
        monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda"), raising=False)
    verdict = record_wrapper(module, CallStructure(torch.device("cuda", 0), (Slot.TENSOR,), (), ()))
    assert verdict.passes_on == (index == 0) and verdict.holds((module,), {})


@pytest.mark.parametrize("factor", [None, 2])
def test_a_copy_computes_with_its_own_weights(factor):
    model = nn.Sequential(linear(as_switch))
    assert passes(model[0])
    model[0].factor = factor
    zeros = {id(x): torch.zeros_like(x) for x in model[0].parameters()} | {id(model[0].bias): torch.ones(4).to(DEVICE)}
    assert with_tensors_replaced(model, zeros)(torch.ones(4, device=DEVICE)).tolist() == [factor or 1] * 4


@pytest.mark.parametrize("wrap", [as_method, as_closure])
def test_neither_a_verdict_nor_a_snapshot_keeps_the_module(wrap):
    model = nn.Sequential(linear(wrap))
    as_closure(model)
    assert passes(model[0])
    snapshot, references = snapshot_of(model), [weakref.ref(model), weakref.ref(model[0])]
    del model
    gc.collect()
    assert snapshot and not any(reference() for reference in references)
