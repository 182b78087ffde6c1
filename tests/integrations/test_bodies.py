"""A model's fingerprint changes with every module and hook, however deep in its layers."""

import pytest
from torch import nn

from liger_autopatch.integrations.bodies import fingerprint


class HashedAlike(nn.Identity):
    def __hash__(self):
        return 0


CHANGES = {
    "hook": lambda layer: layer["a"].register_forward_hook(print),
    "pre-hook": lambda layer: layer["a"].register_forward_pre_hook(print),
    "backward hook": lambda layer: layer["a"].register_full_backward_hook(print),
    "backward pre-hook": lambda layer: layer["a"].register_full_backward_pre_hook(print),
    "own forward": lambda layer: setattr(layer["a"], "forward", print),
    "mode": lambda layer: layer["a"].eval(),
    "class": lambda layer: setattr(layer["a"], "__class__", nn.Tanh),
    "replaced child": lambda layer: layer.update({"a": type(layer["a"])()}),
    "new child": lambda layer: layer.update({"absent": nn.Identity()}),
}


@pytest.mark.parametrize("kind", [nn.Identity, HashedAlike])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_inside_the_last_layer_changes_the_fingerprint(change, kind):
    layers = nn.ModuleList(nn.ModuleDict({"a": kind(), "absent": None}) for _ in range(3))
    model = nn.Sequential(layers)
    before = fingerprint(model, {"forward"})
    assert fingerprint(model, {"forward"}) == before
    CHANGES[change](layers[-1])
    assert fingerprint(model, {"forward"}) != before
