"""RMSNorm as Llama writes it, and LayerNorm written out in fp32 as Cohere does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.operations.case import Case, liger, random
from benchmarks.operations.timing import memory_floor
from liger_autopatch import kernels

EPS = 1e-6


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def rms_norm(rows: int, width: int) -> Case:
    x = random(rows, width)
    providers = {
        "eager": eager_rms_norm,
        "aten": lambda x, weight: F.rms_norm(x, (width,), weight, EPS),
        "liger": lambda x, weight: liger().liger_rms_norm(x, weight, EPS),
        "ours": lambda x, weight: kernels.rms_norm(x, weight, EPS),
    }
    return Case((x, random(width)), providers, memory_floor(x.nbytes, 2, 3))


def eager_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    return (weight * (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + EPS)) + bias).to(x.dtype)


def layer_norm(rows: int, width: int) -> Case:
    x = random(rows, width)
    providers = {
        "eager": eager_layer_norm,
        "aten": lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias, EPS),
        "liger": lambda x, weight, bias: liger().liger_layer_norm(x, weight, bias, EPS),
        "ours": lambda x, weight, bias: kernels.layer_norm(x, weight, bias, EPS),
    }
    return Case((x, random(width), random(width)), providers, memory_floor(x.nbytes, 2, 3))
