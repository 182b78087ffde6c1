"""The deferred mask: a tensor that holds a mask's structure, and builds the square only if some code reads it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from .dense import Contents, DeferredSquare, aten
from .structure import Structure


class MaskRecipe(NamedTuple):
    structure: Structure
    fill: float | None  # of an additive mask, where a key is hidden; None for a boolean one

    def compute(self, like: Tensor) -> Tensor:
        allowed = self.structure.allowed().expand(like.shape)
        if self.fill is None:
            return allowed
        return torch.where(allowed, torch.zeros((), dtype=like.dtype, device=like.device), self.fill)


class DeferredMask(DeferredSquare):
    contents: Contents[MaskRecipe]

    def put_off(self, op: OpOverload, args: tuple, kwargs: dict) -> DeferredSquare | None:
        """Checkpointing, sharding and device maps move and cast a layer's arguments, and read none of them."""
        if self.contents.recipe is None or op not in (_torch.aten_to_copy, aten.clone.default):
            return super().put_off(op, args, kwargs)
        structure, fill = self.contents.recipe
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if kwargs.get("pin_memory") or kwargs.get("memory_format") not in (None, torch.preserve_format):
            return None
        if dtype != self.dtype:
            if fill is None or not dtype.is_floating_point:
                return None
            fill = torch.tensor(fill, dtype=self.dtype, device="cpu").to(dtype).item()
        return defer(MaskRecipe(structure if device == self.device else structure.to(device), fill), dtype)


def defer(recipe: MaskRecipe, dtype: torch.dtype, is_shared: bool = False) -> DeferredMask:
    """With `is_shared` the batch's rows have the same memory, as in stock's boolean masks when they are all alike."""
    first, keys = recipe.structure.ranges.first, recipe.structure.ranges.keys
    batch, queries = first.shape
    strides = (0, queries * keys, keys, 1) if is_shared and batch > 1 else None
    return DeferredMask(Contents(recipe), (batch, 1, queries, keys), strides, dtype, first.device)


def recipe_of(mask: object) -> MaskRecipe | None:
    return mask.contents.recipe if type(mask) is DeferredMask and not mask.requires_grad else None


def plain(mask: object) -> object:
    """For stock code that only reads the mask."""
    return mask.read() if type(mask) is DeferredMask and not mask.requires_grad else mask
