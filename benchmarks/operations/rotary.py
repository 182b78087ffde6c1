"""Rope, on queries and keys that are transposed as attention hands them over."""

import torch
from torch import Tensor

from benchmarks.operations.case import Case, liger, random
from benchmarks.operations.timing import memory_floor
from liger_autopatch import kernels


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rope(batch: int, length: int, heads: int, kv_heads: int, head_size: int) -> Case:
    q, k = (
        random(batch, length, count, head_size, trained=False).transpose(1, 2).detach().requires_grad_()
        for count in (heads, kv_heads)
    )
    angles = random(1, length, head_size // 2, trained=False).repeat(1, 1, 2)
    providers = {"eager": eager_rope, "liger": lambda *inputs: liger().liger_rope(*inputs), "ours": kernels.rope}
    return Case((q, k, angles.cos(), angles.sin()), providers, memory_floor(q.nbytes + k.nbytes, 2, 2))
