"""One kernel at one size: its inputs, and each provider's function of them."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.harness import device

Providers = dict[str, Callable[..., Any]]


@dataclass(frozen=True)
class Case:
    inputs: tuple[torch.Tensor, ...]
    providers: Providers  # eager's is what torch.compile compiles, so it must not be a closure
    floor_ms: Callable[[], tuple[float, float]]  # forward and backward
    gpu_providers: Providers = field(default_factory=dict)  # These cannot run on the CPU.


def random(*shape: int, scale: float = 1.0, trained: bool = True) -> torch.Tensor:
    return torch.randn(shape, device=device.name(), dtype=torch.bfloat16).mul_(scale).requires_grad_(trained)


@functools.cache
def liger(module: str = "transformers.functional") -> Any:
    """Imported on first use: liger-kernel is optional."""
    return importlib.import_module(f"liger_kernel.{module}")
