"""Quantised weights. They are not among an operation's inputs: its Spec holds them, and their layers have no weight.

Each pass unpacks them for its own products, so an unpacked weight is never kept for backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.ops.linear.matmuls import Layer


class Packed(NamedTuple):
    shape: torch.Size
    unpack: Callable[[], Tensor]  # in the dtype of the products


Weights: TypeAlias = tuple[Packed | None, ...]  # one for each layer; or empty, if no layer is quantised


def unpacked(layers: Sequence[Layer], weights: Weights) -> tuple[Layer, ...]:
    if not weights:
        return tuple(layers)
    pairs = zip(layers, weights, strict=True)
    return tuple([layer if packed is None else layer._replace(weight=packed.unpack()) for layer, packed in pairs])


def without_unpacked(layers: tuple[Layer, ...], weights: Weights) -> tuple[Layer, ...]:
    if not weights:
        return layers
    pairs = zip(layers, weights, strict=True)
    return tuple([layer if packed is None else layer._replace(weight=None) for layer, packed in pairs])
