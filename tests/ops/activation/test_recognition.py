"""An entry in FUNCTIONS is all that a model needs to get an activation's kernel."""

import pytest
import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.ops.activation.functions import FUNCTIONS
from tests.ops.activation.cases import STOCK
from tests.support.blocks import GatedMLP, applied, assert_like_stock, hidden, ran


@pytest.mark.parametrize("name", [name for name, function in FUNCTIONS.items() if function.is_recognised])
def test_each_function_is_recognised_in_a_gated_mlp(name):
    function = STOCK[name]

    class MLP(GatedMLP):
        def forward(self, x):
            return self.down(function(self.gate(x)) * self.up(x))

    assert_like_stock(applied(MLP()))
    assert ran().get(FUNCTIONS[name].gated_kernel)


def test_a_function_that_is_replaced_in_torch_runs_instead_of_the_kernel(monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x: 2 * x)
    assert kernels.activation(hidden(), "silu").equal(2 * hidden())
