import math

import torch

from liger_autopatch import kernels
from liger_autopatch.ops.moe import operation as experts
from liger_autopatch.ops.moe.kernels import ExpertsVariant
from tests.ops.accuracy import Case
from tests.ops.activation.cases import stock_gating
from tests.ops.tensors import normal

ROWS, WIDTH, INNER, EXPERTS, CHOSEN = (33,), 80, 48, 5, 2


def moe(dtype, rows=ROWS, width=WIDTH, variant=None, has_biases=False, routing_dtype=None):
    variant = variant or ExpertsVariant()
    tokens, packed = math.prod(rows), INNER * (1 + variant.activation.is_packed)

    def weight(out, inputs):
        return normal(EXPERTS, *((inputs, out) if variant.transposed else (out, inputs)), dtype=dtype, deviation=0.15)

    def inputs():
        routing, index = normal(tokens, EXPERTS).softmax(-1).topk(CHOSEN)
        tensors = {
            "x": normal(tokens, width, dtype=dtype),
            "index": index,
            "routing": routing.to(routing_dtype or dtype),
        }
        tensors |= {"gate_up": weight(packed, width), "down": weight(width, INNER)}
        if has_biases:
            tensors["gate_up_bias"] = normal(EXPERTS, packed, dtype=dtype)
            tensors["down_bias"] = normal(EXPERTS, width, dtype=dtype)
        return tensors

    def linear(x, weights, biases, expert):
        y = x @ (weights[expert] if variant.transposed else weights[expert].t())
        return y if biases is None else y + biases[expert]

    def stock(x, index, routing, gate_up, down, gate_up_bias=None, down_bias=None):
        y = torch.zeros_like(x)
        for expert in range(EXPERTS):
            token, slot = torch.where(index == expert)
            active = stock_gating(variant.activation, linear(x[token], gate_up, gate_up_bias, expert))
            share = linear(active, down, down_bias, expert) * routing[token, slot, None]
            y = y.index_add(0, token, share.to(y.dtype))
        return y

    return Case(
        inputs,
        lambda x, index, routing, **weights: kernels.moe(x, index, routing, **weights, variant=variant),
        stock,
        lambda **tensors: experts.reference(variant, **tensors),
        forward=["_sum_rows", "_activation"],
        backward=["_sum_rows", "_activation"],
    )
