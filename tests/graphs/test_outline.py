"""Layers that get the same tensors share one `Outline` of them."""

import gc

import pytest
import torch

from liger_autopatch.graphs import call
from tests.graphs.harness import LIGHT, assert_like_eager, dense, model_of, replays, step, warm_up
from tests.support.activation import activate_afresh

LAYERS = 3


def hooked(model, hook=lambda *_: None):
    """Layers with hooks are replayed one by one."""
    for layer in model.model.layers:
        layer.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def test_a_pass_has_one_outline_which_ends_with_it(monkeypatch):
    activate_afresh(LIGHT)
    model, made, original = hooked(model_of(layers=LAYERS)), [], call.Outline.__init__
    warm_up(model)
    monkeypatch.setattr(call.Outline, "__init__", lambda *args: made.append(args[1]) or original(*args))
    before = replays()
    step(model, dense())
    gc.collect()
    assert replays() == before + LAYERS and len(made) == 1 and made[0].last_outline() is None


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_layer_that_gets_other_tensors_reads_those(has_gradient):
    def script(model):
        scale = torch.tensor(0.5, requires_grad=has_gradient)

        def rescale(layer, args, kwargs):
            if layer is model.model.layers[1]:
                return args, kwargs | {"position_embeddings": tuple(x * scale for x in kwargs["position_embeddings"])}

        return warm_up(hooked(model, rescale)), scale.grad

    assert_like_eager(script, model_of(layers=LAYERS), None)
