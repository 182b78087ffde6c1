"""Whatever records a model's operations records stock's."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import liger_autopatch as la
from tests.integrations.loops import batch, llama
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*is deprecated")


class LossAndLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = llama(num_hidden_layers=1)

    def forward(self, input_ids, labels):
        causal = torch.ones(8, 8, dtype=torch.bool, device=input_ids.device).tril()[None, None]
        outputs = self.model(input_ids, attention_mask=causal, labels=labels)
        return outputs.loss, outputs.logits


def plain_layers():
    return nn.Sequential(nn.Embedding(128, 64), nn.Linear(64, 64), nn.LayerNorm(64)).to(DEVICE)


def fx_operations(module):
    return [str(node.target) for node in module.graph.nodes if node.op.startswith("call")]


def jit_operations(module):
    return [node.kind() for node in module.inlined_graph.nodes()]


def exported(model, inputs, strict):
    module = torch.export.export(model, inputs, strict=strict).module()
    return module, fx_operations(module)


def traced(model, inputs):
    module = torch.jit.trace(model, inputs, check_trace=False)
    return module, jit_operations(module)


def made_fx(model, inputs):
    module = make_fx(model)(*inputs)
    return module, fx_operations(module)


RECORDERS = [
    pytest.param(lambda *args: exported(*args, strict=False), id="export"),
    pytest.param(lambda *args: exported(*args, strict=True), id="strict-export", marks=pytest.mark.slow),
    pytest.param(traced, id="jit-trace"),
    pytest.param(made_fx, id="make_fx"),
]


@pytest.mark.parametrize("record", RECORDERS)
def test_a_recorded_model_has_stocks_operations(record):
    model, inputs, others = LossAndLogits(), tuple(batch(0).values()), tuple(batch(1).values())
    stock, stock_operations = record(model, inputs)
    activate_afresh()
    ours, our_operations = record(model, inputs)
    assert our_operations == stock_operations
    assert not kernel_calls(la.report())
    torch.testing.assert_close(ours(*others), stock(*others), rtol=0, atol=0)
    model(*inputs)
    assert kernel_calls(la.report())["rms_norm"], "the same model, run eagerly, gets its kernels"


def test_plain_layers_can_be_scripted(patched):
    """torch's own layers carry a dispatcher, in programs that have nothing to do with it."""
    model, tokens = plain_layers(), batch(0)["input_ids"]
    ours = torch.jit.script(model)
    la.deactivate()
    assert torch.equal(ours(tokens), model(tokens))
    assert [kind for kind in jit_operations(ours) if kind in ("aten::linear", "aten::layer_norm")] == [
        "aten::linear",
        "aten::layer_norm",
    ]
    assert "prim::PythonOp" not in jit_operations(ours)


class _IntoEveryLayer(torch.fx.Tracer):
    def is_leaf_module(self, module, name):
        return False


@pytest.mark.parametrize("tracer", [torch.fx.Tracer, _IntoEveryLayer])
@pytest.mark.parametrize("part", ["plain", "mlp", "input_layernorm"])
def test_symbolic_tracing_gives_stocks_code(tracer, part):
    module = plain_layers() if part == "plain" else getattr(llama().model.layers[0], part)
    stock = torch.fx.GraphModule(module, tracer().trace(module))
    activate_afresh()
    assert torch.fx.GraphModule(module, tracer().trace(module)).code == stock.code


@pytest.mark.parametrize("layer", [lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4)], ids=["linear", "layer_norm"])
def test_a_plain_layer_as_the_root_of_a_symbolic_trace(layer):
    stock = torch.fx.symbolic_trace(layer())
    activate_afresh()
    assert torch.fx.symbolic_trace(layer()).code == stock.code
