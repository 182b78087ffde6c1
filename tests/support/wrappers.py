"""Wrappers that libraries put around a module's `forward`, on the instance."""

import functools
import types

import pytest

from tests.support.compare import DEVICE


def _on_the_weights_device(self, x, *others, **named):
    if x.device != self.weight.device:
        x = x.to(self.weight.device)
    return self.before_wrapping(x, *others, **named)


def as_method(module, function=_on_the_weights_device):
    """By default it is a device check, bound as ms-swift binds its own."""
    module.before_wrapping, module.forward = module.forward, types.MethodType(function, module)


def as_closure(module):
    inner = module.forward

    @functools.wraps(inner)
    def forward(*args, **kwargs):
        return inner(*args, **kwargs)

    module.forward = forward


def _scaled_on_demand(self, *args, **kwargs):
    y = self.before_wrapping(*args, **kwargs)
    return y if self.factor is None else y * self.factor


def as_switch(module):
    """It passes calls on until the module's `factor` is set."""
    module.factor = None
    as_method(module, _scaled_on_demand)


def adapters_of(model):
    return [module for name, module in model.named_modules() if name.endswith(("lora_A.default", "lora_B.default"))]


def with_wrapped_adapters(model, wrap=as_method):
    for module in adapters_of(model):
        wrap(module)
    return model


def dispatched(model):
    """Gives the model the hooks of a `device_map` that offloads nothing."""
    accelerate = pytest.importorskip("accelerate")
    places = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    places += ["lm_head", *(f"model.layers.{at}" for at in range(len(model.model.layers)))]
    device_map = dict.fromkeys(places, 0 if DEVICE.type == "cuda" else "cpu")
    accelerate.dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement, force_hooks=True)
    assert all("forward" in vars(x) for x in (model.model.layers[0], model.model.layers[0].mlp.up_proj))
    return model
