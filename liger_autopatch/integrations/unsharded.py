"""The modules and the weights' shapes that a sharded model had before it was sharded. No rank is asked."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from liger_autopatch.core import _torch


def _is_fsdp(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()))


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
