"""Scans and the causal convolution. Eager is transformers' fallback. A floor is the bytes of the sequences."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.operations.case import Case, random
from benchmarks.operations.timing import bytes_per_ms
from liger_autopatch import kernels


def fallback(model_type: str, name: str) -> Any:
    """Unwrapped, or an installed package would run in its place."""
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    return inspect.unwrap(getattr(module, name))


def floor_of(inputs: tuple[Tensor, ...], like_result: Tensor) -> Callable[[], tuple[float, float]]:
    """Backward reads the inputs and the result's gradient, and writes the inputs' gradients."""
    read = sum(x.nbytes for x in inputs)
    return lambda: ((read + like_result.nbytes) / bytes_per_ms(), (2 * read + like_result.nbytes) / bytes_per_ms())


def leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def delta_rule(batch: int, length: int, heads: int, key_heads: int, key: int, value: int) -> Case:
    def eager(q: Tensor, k: Tensor, *others: Tensor) -> Tensor:
        q, k = (x.repeat_interleave(heads // key_heads, 2) for x in (q, k))
        return fallback("qwen3_next", "torch_chunk_gated_delta_rule")(q, k, *others, use_qk_l2norm_in_kernel=True)[0]

    def fla(*inputs: Tensor) -> Tensor:
        rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        return rule(*inputs, use_qk_l2norm_in_kernel=True)[0]

    q, k = (random(batch, length, key_heads, key) for _ in range(2))
    v, steps = random(batch, length, heads, value), random(2, batch, length, heads)
    inputs = q, k, v, leaf(-0.1 * steps[0].float().abs()), leaf(steps[1].sigmoid())
    return Case(inputs, {"eager": eager, "ours": kernels.delta_rule}, floor_of(inputs, v), {"fla": fla})


def ssm_scan(batch: int, length: int, heads: int, groups: int, state: int, size: int) -> Case:
    def eager(*inputs: Tensor) -> Tensor:
        return fallback("mamba2", "mamba2_chunk_scan")(*inputs[:5], 256, inputs[5], dt_softplus=True).to(x.dtype)

    x, dt = random(batch, length, heads, size), random(batch, length, heads)
    b, c = (random(batch, length, groups, state, scale=state**-0.25) for _ in range(2))
    inputs = x, dt, leaf(-0.1 * random(heads).float().exp()), b, c, random(heads)
    providers = {"eager": eager, "ours": lambda *inputs: kernels.ssm_scan(*inputs, dt_softplus=True)}
    return Case(inputs, providers, floor_of(inputs, x))


def selective_scan(batch: int, length: int, channels: int, state: int) -> Case:
    def eager(*inputs: Tensor) -> Tensor:
        return fallback("mamba", "mamba_selective_scan")(*inputs, delta_softplus=True)

    x, dt, z, b, c = (leaf(random(batch, length, width).mT) for width in (*[channels] * 3, state, state))
    inputs = x, dt, leaf(-random(channels, state).float().exp()), b, c, random(channels), z
    providers = {"eager": eager, "ours": lambda *xs: kernels.selective_scan(*xs[:6], z=xs[6], dt_softplus=True)}
    return Case(inputs, providers, floor_of(inputs, x))


def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = torch.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return torch.nn.functional.silu(y[..., : x.shape[2]])


def causal_conv(batch: int, length: int, channels: int, taps: int) -> Case:
    def fla(x: Tensor, *others: Tensor) -> Tensor:
        function = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
        return function(x.mT, *others, activation="silu")[0].mT

    inputs = leaf(random(batch, length, channels).mT), random(channels, taps), random(channels)
    providers = {"eager": convolve, "ours": lambda *inputs: kernels.causal_conv(*inputs, activation="silu")}
    return Case(inputs, providers, floor_of(inputs, inputs[0]), {"fla": fla})
