"""Small modules written as a user would write them, and their comparison with stock."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import liger_autopatch as la
from liger_autopatch import reporting
from tests.support.compare import DEVICE, kernel_calls, pooled_differences, reference_dtype
from tests.support.configs import HEAD, HIDDEN, MLP


def normalised(x, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def apply_rotary_pos_emb(q, k, cos, sin):
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


class RMSNorm(nn.Module):
    def __init__(self, width=HIDDEN):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.3 * torch.randn(width)), 1e-6

    def forward(self, x):
        return self.weight * normalised(x, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, inner=MLP):
        super().__init__()
        self.gate, self.up = nn.Linear(HIDDEN, inner, bias=False), nn.Linear(HIDDEN, inner, bias=False)
        self.down, self.act = nn.Linear(inner, HIDDEN, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(4))
        self.q_norm, self.k_norm = RMSNorm(HEAD), RMSNorm(HEAD)
        angles = torch.randn(1, 1, 64, HEAD // 2).repeat(1, 1, 1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def heads(self, x):
        return x.unflatten(-1, (-1, HEAD))

    def tables(self, x):
        return self.cos[:, :, : x.shape[1]], self.sin[:, :, : x.shape[1]]

    def attend(self, q, k, v):
        weights = torch.softmax(q @ k.mT / HEAD, -1)
        return self.out((weights @ self.heads(v).transpose(1, 2)).transpose(1, 2).flatten(2))

    def forward(self, x):
        q = self.q_norm(self.heads(self.q(x))).transpose(1, 2)
        k = self.k_norm(self.heads(self.k(x))).transpose(1, 2)
        v = self.v(x)
        return self.attend(*apply_rotary_pos_emb(q, k, *self.tables(x)), v)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second, self.mlp = RMSNorm(), Attention(), RMSNorm(), GatedMLP()

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def applied(module, kernels="all", dtype=torch.float32):
    la.apply(module.to(DEVICE, dtype), kernels)
    reporting.reset()
    return module


def hidden(seed=0, dtype=torch.float32, scale=1.0, shape=(2, 5, HIDDEN)):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(DEVICE, dtype)


def step(module, x, seed=0):
    """The output and every gradient, by name."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    module.zero_grad()
    y = module(x.clone())
    y.backward(hidden(seed + 100, torch.bfloat16, shape=y.shape).to(y.dtype))
    return {"output": y.detach(), "input": x.grad} | {name: p.grad for name, p in module.named_parameters()}


def assert_like_stock(module, scale=1.0, shape=(2, 5, HIDDEN), reference=None):
    """The module, as it is patched now, follows the accuracy rule."""
    __tracebackhide__ = True
    dtype = next(module.parameters()).dtype
    reference = (reference or copy.deepcopy(module)).to(reference_dtype(dtype))

    def trial(seed):
        x = hidden(seed, dtype, scale, shape)
        with la.disabled():
            stock, exact = step(module, x, seed), step(reference, x.to(reference_dtype(dtype)), seed)
        return step(module, x, seed), stock, exact

    differences = pooled_differences(map(trial, range(12)))
    assert not differences, f"{differences}\n{la.report()}"


def assert_same_draws(module, dtype=torch.float32, tolerance=1e-5):
    """Compares code with dropout, whose mask depends on the dtype and so has no wider reference."""
    __tracebackhide__ = True
    with la.disabled():
        stock, stock_next = step(module, hidden(dtype=dtype)), torch.rand(3, device=DEVICE)
    ours, our_next = step(module, hidden(dtype=dtype)), torch.rand(3, device=DEVICE)
    assert torch.equal(our_next, stock_next)
    for name, expected in stock.items():
        if expected is not None:
            assert ours[name].dtype == expected.dtype, name
            assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


def ran():
    return kernel_calls(la.report())


def row(name, kernel):
    """The report's line for a patched function."""
    rows = [entry for entry in la.report().symbols if (entry.name, entry.kernel) == (name, kernel)]
    assert len(rows) == 1, la.report()
    return rows[0]


def silu_product(module, x):
    return F.silu(module.gate(x)) * module.up(x)
