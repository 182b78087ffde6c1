"""Models on bitsandbytes' 4-bit layers, and their twins on plain ones."""

import copy

import pytest
import torch
from torch import nn

from tests.support.compare import DEVICE


def _replace(root, is_due, make):
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if is_due(child):
                setattr(parent, name, make(child))


def in_4_bits(model, part=None, dtype=torch.float32, nested=True, stored=None):
    """Quantises the linear layers in `part`, or all of them, for matmuls in `dtype`, and from it or from `stored`."""
    bnb = pytest.importorskip("bitsandbytes")

    def quantise(plain):
        sizes = plain.in_features, plain.out_features, plain.bias is not None
        layer = bnb.nn.Linear4bit(*sizes, dtype, compress_statistics=nested, quant_type="nf4")
        weight = plain.weight.detach().to("cpu", stored or dtype)
        layer.weight = bnb.nn.Params4bit(weight, False, compress_statistics=nested, quant_type="nf4", module=layer)
        layer.bias = None if plain.bias is None else nn.Parameter(plain.bias.detach().to(dtype))
        return layer.to(DEVICE)

    _replace(model if part is None else part, lambda child: type(child) is nn.Linear, quantise)
    model.is_loaded_in_4bit = True
    return model


def dequantised(model):
    """A copy that can be widened. Its frozen weights have the values that the 4-bit ones stand for."""
    bnb = pytest.importorskip("bitsandbytes")

    def unpack(layer):
        plain = nn.Linear(layer.in_features, layer.out_features, False, device="meta")
        weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), layer.bias
        return plain

    twin = copy.deepcopy(model)
    _replace(twin, lambda child: isinstance(child, bnb.nn.Linear4bit), unpack)
    return twin


def curvature(model, x):
    """Second derivatives, for the input and for each trained weight."""
    (grad,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, *[p for p in model.parameters() if p.requires_grad]])
