"""Recognises what DDP, FSDP and DeepSpeed add to a model, and finds the shapes that it had before it was sharded.

Nothing here communicates with another rank.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from .patchers import function_of

FSDP = "torch.distributed.fsdp"
_PASSING_NODES = re.compile(r"(_DDPSink|RegisterPostBackwardFunction|(Pre|Post)BackwardFunction\w*)Backward")


def is_defined_in(function: object, packages: str | tuple[str, ...]) -> bool:
    return (getattr(function_of(function), "__module__", None) or "").startswith(packages)


def is_sharding_code(function: object) -> bool:
    return is_defined_in(function, ("torch.distributed", "deepspeed"))


def has_only_fsdp_hooks(module: nn.Module) -> bool:
    return _torch.is_unhooked_but_for(module, lambda hook: is_defined_in(hook, FSDP))


def only_passes_gradients(node_name: str) -> bool:
    """Whether this autograd node is there only to learn when backward reaches it."""
    return _PASSING_NODES.fullmatch(node_name) is not None


def may_release_weights() -> bool:
    """A sharded weight is taken away as soon as its module, or the unit around it, returns."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_fsdp(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(FSDP), "FullyShardedDataParallel", ()))


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if _is_fsdp(module) else module  # type: ignore[return-value]


def whole_shape(weight: Tensor) -> Sequence[int]:
    """ZeRO-3 leaves an empty tensor in a weight's place. A DTensor has the whole shape as it is."""
    return getattr(weight, "ds_shape", weight.shape)


def flattened_shapes(model: nn.Module) -> dict[int, dict[str, Sequence[int]]]:
    """The weights that FSDP 1 has flattened, by their module's id and their name."""
    shapes: dict[int, dict[str, Sequence[int]]] = defaultdict(dict)
    for unit in filter(_is_fsdp, model.modules()):
        for flat in unit.params:  # type: ignore[union-attr]
            for module, name, shape in _torch.flattened_weights(flat):
                shapes[id(module)][name] = shape
    return shapes
