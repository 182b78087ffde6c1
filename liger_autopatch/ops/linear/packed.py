"""Quantised weights. They are not among an operation's inputs: its Spec holds them, and their layers have no weight.

Each pass dequantises them for its own matmuls, so a dequantised weight is never saved for backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from liger_autopatch.core.quantised.four_bit import Packed
from .matmuls import Layer

Weights: TypeAlias = tuple[Packed | None, ...]  # It has an entry for each layer, or is empty if none is quantised.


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
