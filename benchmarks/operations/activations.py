"""The gated activations, and GELU spelt as GPT-2's many operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.operations.case import Case, liger, random
from benchmarks.operations.timing import memory_floor
from liger_autopatch import kernels


def eager_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu(rows: int, width: int) -> Case:
    gate = random(rows, width)
    providers = {"eager": eager_swiglu, "liger": lambda *inputs: liger().liger_swiglu(*inputs), "ours": kernels.swiglu}
    return Case((gate, random(rows, width)), providers, memory_floor(gate.nbytes, 3, 5))


def eager_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def geglu(rows: int, width: int) -> Case:
    gate = random(rows, width)
    providers = {"eager": eager_geglu, "liger": lambda *inputs: liger().liger_geglu(*inputs), "ours": kernels.geglu}
    return Case((gate, random(rows, width)), providers, memory_floor(gate.nbytes, 3, 5))


def eager_gelu_new(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def activation(rows: int, width: int) -> Case:
    x = random(rows, width)
    providers = {
        "eager": eager_gelu_new,
        "aten": lambda x: F.gelu(x, approximate="tanh"),
        "ours": lambda x: kernels.activation(x, "gelu_tanh"),
    }
    return Case((x,), providers, memory_floor(x.nbytes, 2, 3))
