"""A whole gated MLP, `down(act(gate(x)) * up(x))`, as one node of the autograd graph: each node costs the host time.

Saves what its two halves in `projections.py` save.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import activations, layer_products, projections
from .activations import ActivationVariant
from .function import Gradients, KernelFunction, differentiate
from .layer_products import FIELDS, cast
from .projections import GatedProjection, NormSource, Projection, Projections
from .runtime import Unsupported, matmul_dtype


class _Mlp(KernelFunction):
    @staticmethod
    def forward(ctx: Any, spec: Any, x: Tensor, *tensors: Any) -> Tensor:
        first_spec, second_spec = spec
        # The activation's second derivative needs the input even where every weight is frozen.
        projected, first_spec, first = Projections.compute(first_spec, x, None, tensors[:-FIELDS], True)
        up = projected[1] if len(projected) == 2 else None
        y, second = GatedProjection.compute(second_spec, projected[0], up, tensors[-FIELDS:])
        KernelFunction.keep(ctx, (first_spec, second_spec, len(first), len(projected)), *first, *second)
        return y

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        first_spec, second_spec, split, count = spec
        second = GatedProjection.gradients(second_spec, saved[split:], grads, (True, True, *needed[-FIELDS:]))
        first = Projections.gradients(first_spec, saved[:split], second[:count], (needed[0], False, *needed[1:-FIELDS]))
        return (first[0], *first[2:], *second[2:])

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        first_spec, (variant, scale), split, count = spec

        def outputs(x: Tensor, *tensors: Any) -> list[Tensor]:
            projected = projections.references(first_spec[0], x, None, tensors[:-FIELDS])
            return projections.references(scale, activations.reference(variant, *projected), None, tensors[-FIELDS:])

        tensors = (*saved[3 : 3 + FIELDS * count], *saved[split + 2 : split + 2 + FIELDS])
        return differentiate(outputs, (Projections.rebuild_input(first_spec, saved), *tensors), needed, grads)


def run(
    variant: ActivationVariant, x: Tensor, layers: Sequence[Projection], down: Projection, source: NormSource | None
) -> Tensor:
    """For launchable tensors. `layers` are gate and up, or the one that packs both."""
    dtype = matmul_dtype(x)
    if len({layer.weight.shape for layer in layers}) > 1:
        raise Unsupported("gate and up differ in shape")
    projections.require_fit((down,), layers[0].weight.shape[0] // (1 + variant.is_packed), dtype)
    projections.require_fit(layers, x.shape[-1], dtype)
    scale, tensors = projections.spread(layers)
    if not torch.is_grad_enabled():
        gate, *up = layer_products.forward(cast(x, dtype), tensors, scale)[0]
        return GatedProjection.compute((variant, down.scale), gate, up[0] if up else None, down[:FIELDS])[0]
    return _Mlp.run(((scale, source), (variant, down.scale)), cast(x, dtype), *tensors, *down[:FIELDS])
