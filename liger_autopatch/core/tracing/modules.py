"""Finds what a recording's paths refer to in a real module."""

from __future__ import annotations

from typing import Any

from torch import nn

from .graph import Path

WIDTH_NAMES = ("out_features", "nf")  # transformers' `Conv1D` uses the second.


def follow(module: Any, path: Path) -> Any:
    """The submodule or attribute at `path`. This avoids `nn.Module.__getattr__`, which is slow."""
    for name in path:
        if (child := module._modules.get(name)) is not None:
            module = child
        elif name in module._parameters and name not in module.__dict__:
            module = module._parameters[name]
        else:
            module = getattr(module, name)
    return module


def output_width(child: nn.Module | None) -> int | None:
    """The output width of any kind of linear layer, or None for another module."""
    width = getattr(child, "out_features", None) or getattr(child, "nf", None)
    return width if isinstance(width, int) else None


def weight_sizes(module: nn.Module) -> set[int]:
    """Every dimension of the parameters and buffers in the module and its submodules."""
    tensors = [x for inner in module.modules() for x in (*inner._parameters.values(), *inner._buffers.values())]
    return {size for tensor in tensors if tensor is not None for size in tensor.shape}
