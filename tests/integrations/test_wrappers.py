"""Wrappers that only pass a call on, as ms-swift's and a `device_map`'s do, cost no kernel."""

import pytest
import torch

import liger_autopatch as la
from tests.batch.conftest import quick_attention  # noqa: F401
from tests.batch.harness import BACKWARD, KEPT, MODES, NEVER, expecting, padded, step, trainers_loss
from tests.batch.sharing import harness as sharing
from tests.graphs import harness as graphs
from tests.graphs.decoding import harness as decoding
from tests.habits.harness import with_lora
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.decoding import forced_decoding
from tests.support.graphs import forced_replay
from tests.support.wrappers import adapters_of, as_closure, as_method, as_switch, dispatched, with_wrapped_adapters

pytestmark = pytest.mark.usefixtures("quick_attention")
FUSIONS = "lora,swiglu,rms_norm,residual_norm,shared_input"
UNPADDED = f"{FUSIONS},attention,unpad"
CHECKPOINTING = pytest.mark.parametrize(
    "checkpointing", [pytest.param(None, marks=pytest.mark.slow), False], ids=["kept", "checkpointed"]
)
SETUPS = {
    "device checks": lambda model: with_wrapped_adapters(with_lora(model)),
    "closures": lambda model: with_wrapped_adapters(with_lora(model), as_closure),
    "device_map": dispatched,
    "both": lambda model: with_wrapped_adapters(with_lora(dispatched(model))),
}


def model_of(setup, checkpointing=None):
    torch.manual_seed(0)
    return setup(graphs.model_of(layers=2, checkpointing=checkpointing))


def assert_stocks_step(model, script=trainers_loss, mode=NEVER, seed=0):
    __tracebackhide__ = True
    with la.disabled():
        expected = step(model, padded(seed=seed), script)
    with expecting(mode):
        graphs.assert_close(step(model, padded(seed=seed), script), expected, 2e-5)


def unplanned_calls():
    return sum(entry.unplanned_calls for entry in la.report().layers)


@CHECKPOINTING
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("setup", SETUPS)
def test_fusions_plans_and_skipped_padding(setup, mode, checkpointing):
    activate_afresh(UNPADDED)
    assert_stocks_step(model_of(SETUPS[setup], checkpointing), MODES[mode], mode)
    fusions = set(FUSIONS.split(",")) - ({"lora"} if setup == "device_map" else set())
    assert fusions <= {name for name, calls in ran().items() if calls} and not unplanned_calls(), la.report()
    assert not any(entry.stock_calls for entry in la.report().symbols if entry.kernel in fusions), la.report()


@pytest.mark.parametrize("setup", ["device checks", "closures", "device_map"])
def test_a_gradient_that_reaches_the_padding(setup):
    """Backward then runs a copy of each layer, which must not compute with the original's weights."""
    activate_afresh(UNPADDED)

    def script(model, batch):
        return {"loss": model(**batch).logits.square().mean()}

    assert_stocks_step(model_of(SETUPS[setup]), script, KEPT)
    assert "reach" in " ".join(entry.reason or "" for entry in la.report().symbols) and not unplanned_calls()


@CHECKPOINTING
@pytest.mark.parametrize("setup", SETUPS)
def test_replay(setup, checkpointing):
    activate_afresh(f"{FUSIONS},replay")
    model = model_of(SETUPS[setup], checkpointing)
    with la.disabled():
        expected = [graphs.step(model, graphs.dense(seed=seed)) for seed in range(4)]
    with forced_replay():
        found = [graphs.step(model, graphs.dense(seed=seed)) for seed in range(4)]
    assert graphs.replays() == 4, graphs.reasons()
    graphs.assert_close(found, expected, 2e-5)


def _add(module):
    del module.forward
    as_method(module, lambda self, x: 2 * self.before_wrapping(x))


CHANGES = {"switched": lambda module: setattr(module, "factor", 2), "replaced": _add}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_last_layer_ends_skipping_in_forward(change):
    activate_afresh(UNPADDED)
    model = model_of(lambda model: with_wrapped_adapters(with_lora(model), as_switch))
    assert_stocks_step(model)
    CHANGES[change](last := adapters_of(model)[-1])
    assert_stocks_step(model, mode=BACKWARD)
    assert unplanned_calls()
    del last.forward
    assert_stocks_step(model)


@pytest.mark.parametrize("where", ["layers.1", "layers.1.self_attn", "layers.1.mlp.up_proj", "norm"])
def test_a_hook_with_an_effect_sees_stocks_tensors(where):
    hooks, seen = pytest.importorskip("accelerate.hooks"), []

    class Noting(hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append((output[0] if isinstance(output, tuple) else output).detach().clone())
            return output

    activate_afresh(UNPADDED)
    model = model_of(dispatched)
    assert_stocks_step(model)
    hooks.add_hook_to_module(model.model.get_submodule(where), Noting())
    assert_stocks_step(model, mode=BACKWARD)
    stock, ours = seen
    graphs.assert_close(ours, stock, 2e-5)


@pytest.mark.parametrize("is_before_backward", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_replays(change, is_before_backward):
    def script():
        model = model_of(lambda model: with_wrapped_adapters(with_lora(model), as_switch), is_before_backward or None)
        graphs.warm_up(model)
        loss = model(**graphs.dense()).loss
        if is_before_backward:
            CHANGES[change](adapters_of(model)[-1])
        loss.backward()
        before = graphs.gradients(model)
        CHANGES[change](adapters_of(model)[-1])
        return before, graphs.step(model, graphs.dense())

    activate_afresh("replay,residual_norm")
    with la.disabled():
        expected = script()
    with forced_replay():
        graphs.assert_close(script(), expected, 2e-5)
    assert graphs.replays() >= 4, graphs.reasons()


@pytest.mark.parametrize("has_adapters", [True, False], ids=["device checks", "device_map"])
def test_decoding(has_adapters):
    def script(model):
        wrapped = with_wrapped_adapters(decoding.with_lora(model)) if has_adapters else dispatched(model)
        loop = decoding.Loop(wrapped.eval())
        before = loop.logits()
        as_switch(last := model.model.layers[-1].mlp.up_proj)
        last.factor = 2
        return before, loop.logits()

    with forced_decoding():
        decoding.assert_like_stock(script, decoding.model_of())


@pytest.mark.parametrize("setup", ["device checks", "device_map"])
def test_shared_prefixes(setup):
    activate_afresh(f"{UNPADDED},shared_prefix")
    model, batch = model_of(SETUPS[setup]), sharing.batch_of(("abcdefg.", "abcdhi..", "abcdj..."))
    with la.disabled():
        expected = step(model, batch, trainers_loss)
    graphs.assert_close(step(model, batch, trainers_loss), expected, 2e-5)
    assert sharing.shared_tokens(), sharing.reasons()
