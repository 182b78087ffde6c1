"""Threads, workers, reloading and long runs."""

import gc
import importlib
import operator
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import liger_autopatch as la
from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.cache import MOST_PLANS
from liger_autopatch.core.dispatch.dispatcher import DISPATCHERS
from liger_autopatch.core.dispatch.scope import running
from liger_autopatch.core.selection import selection
from tests.support.activation import activate_afresh
from tests.support.blocks import Layer, RMSNorm, applied, hidden, normalised, ran, row
from tests.support.configs import HIDDEN
from tests.support.models import tiny_batch, tiny_model
from tests.support.steps import assert_step_matches_stock, run_step


def test_threads_that_meet_a_model_at_once(patched):
    model = tiny_model("qwen3", use_cache=False)

    def gradients(seed):
        return torch.autograd.grad(model(**tiny_batch(model, seed=seed)).loss, list(model.parameters()))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(gradients, range(3)))
    calls = ran()
    torch.testing.assert_close(together, list(map(gradients, range(3))), rtol=1e-4, atol=1e-6)
    twice = {kernel: count for kernel, count in ran().items() if kernel != "replay"}  # which starts when sizes recur
    assert twice == {kernel: 2 * calls[kernel] for kernel in twice | calls if kernel != "replay"}
    assert calls["qk_norm_rope"]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_data_loader_workers(patched, method):
    model = tiny_model("llama")
    model(**tiny_batch(model))
    before = ran()["rms_norm"]
    rows = torch.arange(4, 52).view(4, 12)
    for ids in DataLoader(list(rows), batch_size=2, num_workers=1, multiprocessing_context=method):
        model(input_ids=ids.to(model.device))
    assert ran()["rms_norm"] == 3 * before > 0


def test_activating_twice_counts_each_call_once(patched):
    model = tiny_model("llama")
    la.activate()
    model(**tiny_batch(model))
    assert ran()["swiglu"] == model.config.num_hidden_layers


def test_models_from_before_and_after_a_reload_both_get_kernels(patched):
    old = tiny_model("helium")
    module = sys.modules[type(old).__module__]
    kept = dict(vars(module))
    try:
        importlib.reload(module)
        new = module.HeliumForCausalLM(old.config).to(old.device)
        assert type(new) is not type(old)
        new(**tiny_batch(new))
        calls = ran()
        x = hidden()
        old.model.norm(x), old.model.layers[0].mlp(x)
        assert ran()["swiglu"] == calls["swiglu"] + 1 > 1
        la.deactivate()
    finally:
        la.deactivate()
        vars(module).update({name: value for name, value in kept.items() if "liger" not in name})
    assert_step_matches_stock(old)


def _held():
    while gc.collect():  # what earlier tests left may take several passes
        pass
    plans = sum(operator.length_hint(cache) for each in DISPATCHERS.values() for cache in each.finders.values())
    tensors = sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects())
    records = sum(len(entry.reason or "") for entry in la.report().symbols)
    return plans, tensors, records, len(running.scope.overrides), len(selection.by_module)


def test_a_thousand_steps_with_changing_shapes_keep_caches_flat(monkeypatch):
    if runtime.INTERPRETED:  # it would take minutes, and the values do not matter here
        monkeypatch.setattr(runtime.Kernel, "_interpret", lambda *_: None)
    layer = applied(Layer())

    def train(steps):
        for step in steps:
            layer(hidden(shape=(1 + step % 7, 1 + step % 61, HIDDEN)).requires_grad_()).sum().backward()
        return _held()

    assert train(range(10)) == train(range(10, 1000))
    assert ran()["qk_norm_rope"] == 1000


def test_a_step_leaves_no_tensor_for_the_collector(patched):
    model = tiny_model("qwen3")
    run_step(model, tiny_batch(model))
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            if runtime.INTERPRETED:  # the interpreter has cycles of its own
                patch.setattr(runtime.Kernel, "_interpret", lambda *_: None)
            with torch.enable_grad():
                model.model(tiny_batch(model)["input_ids"]).last_hidden_state.sum().backward()
        gc.collect()
        assert not [value.shape for value in gc.garbage if issubclass(type(value), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert ran()["residual_norm"]


def test_a_setting_that_changes_at_every_call_ends_on_the_stock_path(monkeypatch):
    monkeypatch.setattr("liger_autopatch.core.dispatch.cache.MOST_PLANS", 4)
    norm = applied(RMSNorm())
    for step in range(8):
        norm.eps = 0.1 * (step + 1)
        with la.disabled():
            stock = norm(hidden())
        torch.testing.assert_close(norm(hidden()), stock)
    assert "keep changing" in row("RMSNorm", "rms_norm").reason
    assert 0 < ran()["rms_norm"] < 4 < MOST_PLANS


def test_switching_everything_off_reaches_torchs_layers():
    activate_afresh()
    model = tiny_model("gpt2", use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    run_step(model, tiny_batch(model))
    before = ran()
    la.activate("none")
    run_step(model, tiny_batch(model))
    assert ran() == before and before["layer_norm"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons evaluate annotations as the class is defined")
def test_annotations_are_not_evaluated():
    class Annotated(RMSNorm):
        def forward(self, x: OnlyForTypeCheckers):  # noqa: F821
            return self.weight * normalised(x)

    applied(Annotated())(hidden())
    assert ran() == {"rms_norm": 1}
