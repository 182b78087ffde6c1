"""The deferred mask: a tensor that holds a mask's structure, and builds the dense mask only if some code reads it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.lazy import aten
from .dense import DeferredDense, DenseState
from .structure import Structure
from .terms import Reach


class FlashMask(NamedTuple):
    """Flash attention's mask is only the padding, (batch, keys)."""

    real: Tensor  # stock's mask, in the batch's own shape
    reach: Reach  # the causality and window that the structure has besides


class MaskRecipe(NamedTuple):
    structure: Structure
    fill: float | None  # an additive mask's value where a key is hidden; None for a boolean mask
    flash: FlashMask | None = None

    def compute(self, like: Tensor) -> Tensor:
        if self.flash is not None:
            ranges, is_flat = self.structure.ranges, self.structure.in_rows is not None
            return ranges.first < ranges.end if is_flat else self.flash.real.to(like.device, copy=True)
        allowed = self.structure.allowed().expand(like.shape)
        if self.fill is None:
            return allowed
        return torch.where(allowed, torch.zeros((), dtype=like.dtype, device=like.device), self.fill)


class HiddenKeys(NamedTuple):
    """An additive mask that has been cast to bool, for `masked_fill`. It is true where a key is hidden."""

    structure: Structure

    def compute(self, like: Tensor) -> Tensor:
        return ~self.structure.allowed().expand(like.shape)


class DeferredMask(DeferredDense):
    state: DenseState[MaskRecipe | HiddenKeys]

    @classmethod
    def defer(cls, op: OpOverload, args: tuple, kwargs: dict) -> DeferredDense | None:
        """Checkpointing, sharding and device maps move and cast a layer's arguments, and read none of them."""
        if op.overloadpacket in (aten.sum, aten.nonzero) and _is_flat_for_flash(args[0]):
            raise RuntimeError(
                "Stock flash attention was given the mask of a batch whose padding is skipped, since the kernels have "
                "been switched after its forward pass. Switch them after backward."
            )
        if op not in (_torch.aten_to_copy, aten.clone.default) or type(args[0].state.recipe) is not MaskRecipe:
            return super().defer(op, args, kwargs)
        mask = args[0]
        structure, fill, flash = mask.state.recipe
        dtype, device = kwargs.get("dtype") or mask.dtype, kwargs.get("device") or mask.device
        if kwargs.get("pin_memory") or kwargs.get("memory_format") not in (None, torch.preserve_format):
            return None
        if fill is not None and (dtype, device) == (torch.bool, mask.device):
            return defer(HiddenKeys(structure), dtype)
        if dtype != mask.dtype:
            if fill is None or not dtype.is_floating_point:
                return None
            fill = torch.tensor(fill, dtype=mask.dtype, device="cpu").to(dtype).item()
        return defer(MaskRecipe(structure if device == mask.device else structure.to(device), fill, flash), dtype)


def _is_flat_for_flash(mask: object) -> bool:
    """No padding mask can tell flash where a flat row's documents end."""
    recipe = recipe_of(mask)
    return recipe is not None and recipe.flash is not None and recipe.structure.in_rows is not None


def defer(recipe: MaskRecipe | HiddenKeys, dtype: torch.dtype, is_shared: bool = False) -> DeferredMask:
    """With `is_shared` the batch's rows have the same memory, as in stock's boolean masks when they are all alike."""
    first, keys = recipe.structure.ranges.first, recipe.structure.ranges.keys
    batch, queries = first.shape
    if isinstance(recipe, MaskRecipe) and recipe.flash is not None:
        return DeferredMask(DenseState(recipe), (batch, keys), None, dtype, first.device)
    strides = (0, queries * keys, keys, 1) if is_shared and batch > 1 else None
    return DeferredMask(DenseState(recipe), (batch, 1, queries, keys), strides, dtype, first.device)


def recipe_of(mask: object) -> MaskRecipe | None:
    recipe = mask.state.recipe if type(mask) is DeferredMask and not mask.requires_grad else None
    return recipe if type(recipe) is MaskRecipe else None


def hidden_keys_of(mask: object) -> HiddenKeys | None:
    return mask.state.recipe if type(mask) is DeferredMask and type(mask.state.recipe) is HiddenKeys else None


def plain(mask: object) -> object:
    """The mask as a plain tensor, for stock code that only reads it."""
    return mask.read() if type(mask) is DeferredMask and not mask.requires_grad else mask
