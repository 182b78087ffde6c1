"""Linear layers that read one input, each with an optional LoRA adapter: `y = x W' + bias + scale * (x A') B'`.

The input is saved once, or not at all if it can be rebuilt: from the norm that produced it, or, in `run_gated`, from
the gate and up projections. Also saves each adapter's `x A'`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import activations, layer_products, norms
from .activations import ActivationVariant
from .function import Gradients, KernelFunction, differentiate
from .layer_products import FIELDS, cast, input_gradient, matrix, parameter_gradients, reads_input
from .runtime import Declined, Unsupported, can_launch, matmul_dtype


class Projection(NamedTuple):
    weight: Any  # None in `add_adapter`, whose caller has applied the base layer
    bias: Tensor | None = None
    lora_a: Any = None
    lora_b: Any = None
    scale: float = 1.0


class NormSource(NamedTuple):
    """How to compute an input again."""

    norm: norms.Norm
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None


def reference(x: Tensor, layer: Projection, base: Tensor | None = None) -> Tensor:
    if base is None:
        base = F.linear(x, cast(layer.weight, x.dtype), cast(layer.bias, x.dtype))
    if layer.lora_a is None:
        return base
    low_rank = F.linear(x.to(layer.lora_a.dtype), layer.lora_a)
    return (base + F.linear(low_rank, layer.lora_b) * layer.scale).to(base.dtype)


def references(scale: float, x: Tensor, base: Tensor | None, tensors: Sequence[Any]) -> list[Tensor]:
    starts = range(0, len(tensors), FIELDS)
    return [reference(x, Projection._make((*tensors[at : at + FIELDS], scale)), base) for at in starts]


class Projections(KernelFunction):
    """Takes the input, a base output to add to, then the layers' tensors."""

    @staticmethod
    def compute(spec: Any, x: Tensor, base: Tensor | None, tensors: Sequence[Any], keeps_input: bool) -> Any:
        """The outputs, then the spec and the tensors that backward gets."""
        scale, source = spec
        outputs, reused = layer_products.forward(x, tensors, scale, base)
        held: Sequence[Any] = (x, None, None) if source is None else source[1:]
        if not keeps_input:
            source, held = None, (None, None, None)
        return outputs, (scale, source and source.norm, x.shape, x.dtype), (*held, *tensors, *reused)

    @staticmethod
    def forward(ctx: Any, spec: Any, x: Tensor, base: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        needed = ctx.needs_input_grad
        keeps_input = reads_input(needed[3:]) or True in needed[6::FIELDS]
        outputs, spec, saved = Projections.compute(spec, x, base, tensors, keeps_input)
        if not needed[1] and not needed[2]:  # then a frozen layer's output needs no gradient either
            frozen = [y for i, y in enumerate(outputs) if True not in needed[3 + FIELDS * i : 3 + FIELDS * (i + 1)]]
            ctx.mark_non_differentiable(*frozen)
        KernelFunction.keep(ctx, spec, *saved)
        return tuple(outputs)

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        scale, norm, shape, dtype = spec
        end, wanted = 3 + FIELDS * len(grads), needed[2:]
        reused = saved[end:]
        matrices = [None if grad is None else cast(matrix(grad), dtype) for grad in grads]
        grad_x, grad_low_rank = input_gradient(reused, matrices, scale, needed[0])
        rows = None
        if reads_input(wanted):
            rows = matrix(saved[0])
            if norm is not None:
                rows = norms.forward(norms.Norm(norm.variant, norm.eps, dtype), rows, saved[1], saved[2])[0]
        found = parameter_gradients(rows, saved[3:end], reused, matrices, grad_low_rank, wanted)
        return (None if grad_x is None else grad_x.view(shape), grads[0] if needed[1] else None, *found)

    @staticmethod
    def rebuild_input(spec: Any, saved: Any) -> Tensor:
        """With its place in the autograd graph."""
        _, norm, shape, dtype = spec
        if saved[0] is None:  # only weights that are frozen read it, so its value does not matter
            return next(tensor for tensor in saved if tensor is not None).new_zeros(shape, dtype=dtype)
        return saved[0] if norm is None else norms.reference(norm, *saved[:3]).to(dtype)

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        scale, x, tensors = spec[0], Projections.rebuild_input(spec, saved), saved[3 : 3 + FIELDS * len(grads)]
        base = None if tensors[0] is not None else torch.zeros_like(grads[0])

        def outputs(x: Tensor, base: Tensor | None, *tensors: Any) -> list[Tensor]:
            return references(scale, x, base, tensors)

        return differentiate(outputs, (x, base, *tensors), needed, grads)


class GatedProjection(KernelFunction):
    @staticmethod
    def compute(spec: Any, gate: Tensor, up: Tensor | None, tensors: Sequence[Any]) -> Any:
        """The output, and the tensors that backward gets."""
        outputs, reused = layer_products.forward(activations.forward(spec[0], gate, up, gate.dtype), tensors, spec[1])
        return outputs[0], (gate, up, *tensors, *reused)

    @staticmethod
    def forward(ctx: Any, spec: Any, gate: Tensor, up: Tensor | None, *tensors: Any) -> Tensor:
        y, saved = GatedProjection.compute(spec, gate, up, tensors)
        KernelFunction.keep(ctx, spec, *saved)
        return y

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        reused, matrices, wanted = saved[2 + FIELDS :], (matrix(grads[0]),), needed[2:]
        rows, grad_low_rank = input_gradient(reused, matrices, spec[1], True)
        grad_gate, grad_up, _ = activations.backward(spec[0], saved[0], saved[1], rows, reads_input(wanted))
        return (
            grad_gate,
            grad_up,
            *parameter_gradients(rows, saved[2 : 2 + FIELDS], reused, matrices, grad_low_rank, wanted),
        )

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        def outputs(gate: Tensor, up: Tensor | None, *tensors: Any) -> list[Tensor]:
            return references(spec[1], activations.reference(spec[0], gate, up), None, tensors)

        return differentiate(outputs, saved[: 2 + FIELDS], needed, grads)


def require_fit(layers: Sequence[Projection], width: int, dtype: torch.dtype) -> None:
    """Raise unless these layers read rows of `width` values in `dtype`, so that stock gets to explain what is wrong."""
    adapter = None
    for weight, bias, lora_a, lora_b, scale in layers:
        if weight is not None and (weight.shape[-1] != width or weight.ndim != 2 or not _reads_as(weight, dtype)):
            raise Unsupported(f"a {weight.dtype} weight {tuple(weight.shape)} does not fit {width} values of {dtype}")
        if bias is not None and not _reads_as(bias, dtype):
            raise Unsupported(f"a {bias.dtype} bias does not fit {dtype}")
        if lora_a is not None:
            adapter = adapter or (lora_a.dtype, lora_a.dtype, scale)
            if lora_a.shape[-1] != width or not (lora_a.dtype == torch.float32 or _reads_as(lora_a, dtype)):
                raise Unsupported(f"a {lora_a.dtype} adapter {tuple(lora_a.shape)} does not fit {width} x {dtype}")
            if dtype == torch.float16 and not _reads_as(lora_a, dtype):
                raise Declined("without autocast, an fp32 adapter's values may not fit in its base layer's fp16")
            if adapter != (lora_a.dtype, lora_b.dtype, scale):
                raise Declined("the adapters' dtypes or scales differ")


def _reads_as(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or matmul_dtype(tensor) == dtype


def spread(layers: Sequence[Projection]) -> tuple[float, list[Any]]:
    """The adapters' one scale, and the layers' tensors in a row."""
    tensors: list[Any] = []
    scale = 1.0
    for layer in layers:
        tensors += layer[:FIELDS]
        scale = scale if layer.lora_a is None else layer.scale
    return scale, tensors


def run(x: Tensor, layers: Sequence[Projection], source: NormSource | None = None) -> Sequence[Tensor]:
    """The layers' outputs, for launchable tensors."""
    dtype = matmul_dtype(x)
    require_fit(layers, x.shape[-1], dtype)
    scale, tensors = spread(layers)
    if not torch.is_grad_enabled():
        return layer_products.forward(cast(x, dtype), tensors, scale)[0]
    return Projections.run((scale, source), cast(x, dtype), None, *tensors)


def run_gated(variant: ActivationVariant, gate: Tensor, up: Tensor | None, layer: Projection) -> Tensor:
    """The layer's output for the gated activation, which is not saved. The caller has checked `require_fit`."""
    if not torch.is_grad_enabled():
        return GatedProjection.compute((variant, layer.scale), gate, up, layer[:FIELDS])[0]
    return GatedProjection.run((variant, layer.scale), gate, up, *layer[:FIELDS])


def add_adapter(base: Tensor, x: Tensor, layer: Projection) -> Tensor:
    """`base` plus the adapter's output, for a base layer of any kind. The caller has checked `require_fit`."""
    return Projections.run((layer.scale, None), cast(x, matmul_dtype(x)), base, None, None, *layer[2:FIELDS])[0]


def lora(x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias + scale * (x @ lora_a.T) @ lora_b.T`. The adapter may be fp32 over a narrower base."""
    if lora_a.shape[1:] != weight.shape[1:] or lora_b.shape != (weight.shape[0], lora_a.shape[0]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (weight, lora_a, lora_b))
        raise ValueError(f"weight, lora_a and lora_b are {shapes}; they must be (out, in), (rank, in) and (out, rank)")
    layer = Projection(weight, bias, lora_a, lora_b, float(scale))
    if can_launch(x, weight, bias, lora_a, lora_b):
        try:
            return run(x, [layer])[0]
        except Unsupported:
            pass
    return reference(x, layer)
