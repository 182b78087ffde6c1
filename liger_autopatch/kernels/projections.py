"""Linear layers that read one input, each with an optional LoRA adapter: `y = x W' + bias + scale * (x A') B'`.

The products accumulate in place, so neither an adapter's output nor a layer's share of the input gradient is ever a
tensor of its own. The input is saved once, or not at all if it can be rebuilt: from the norm that produced it, or, in
`run_gated`, from the gate and up projections. Also saves each adapter's `x A'`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import activations, norms
from .activations import ActivationVariant
from .function import Gradients, KernelFunction, differentiate
from .products import product, thin_product
from .runtime import Unsupported, can_launch, matmul_dtype

FIELDS = 4  # tensors in a Projection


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
        base = F.linear(x, layer.weight.to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype))
    if layer.lora_a is None:
        return base
    return (base + F.linear(F.linear(x.to(layer.lora_a.dtype), layer.lora_a), layer.lora_b) * layer.scale).to(
        base.dtype
    )


def _layers(tensors: Sequence[Any], scales: Sequence[float]) -> list[Projection]:
    return [Projection._make((*tensors[FIELDS * i : FIELDS * (i + 1)], scale)) for i, scale in enumerate(scales)]


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _project(x: Tensor, layers: list[Projection], base: Tensor | None = None) -> tuple[list[Tensor], list[Any]]:
    """The outputs, and what backward reuses: all adapters' `x A'` and `A`, then each layer's weight and `B` as read."""
    rows, dtype = _matrix(x), x.dtype
    adapters = [layer.lora_a for layer in layers if layer.lora_a is not None]
    stacked = low_rank = narrow = None
    if adapters:
        stacked = _cast(torch.cat(adapters) if len(adapters) > 1 else adapters[0], matmul_dtype(adapters[0]))
        low_rank = thin_product(stacked.new_empty((len(rows), len(stacked))), rows, stacked.t())
        narrow = _cast(low_rank, dtype)
    outputs, reused, start = [], [low_rank, stacked], 0
    for weight, bias, _, lora_b, scale in layers:
        weight = _cast(weight, dtype)
        width = (lora_b if weight is None else weight).shape[0]
        y = (x if base is None else base).new_empty((*x.shape[:-1], width))
        out = _matrix(y)
        if lora_b is not None:
            assert narrow is not None and stacked is not None
            lora_b = _cast(lora_b, stacked.dtype)
            part, factor = narrow[:, start : start + lora_b.shape[1]], _cast(lora_b, dtype).t()
            start += lora_b.shape[1]
            addend = bias if base is None else _matrix(base)
            product(out if addend is None else out.copy_(addend), part, factor, addend is not None, scale)
            if weight is not None:  # last, where reading `out` hides behind the arithmetic
                product(out, rows, weight.t(), accumulate=True)
        elif bias is not None:
            torch.addmm(_cast(bias, dtype), rows, weight.t(), out=out)
        else:
            product(out, rows, weight.t())
        outputs.append(y)
        reused += (weight, lora_b)
    return outputs, reused


def _input_gradient(layers: list[Projection], reused: Sequence[Any], grads: Sequence[Any], needed: bool) -> Any:
    """The gradients of the input's rows, if needed, and of `x A'`."""
    low_rank, stacked = reused[:2]
    grad_x = grad_low_rank = None
    if low_rank is not None:
        grad_low_rank, start = torch.empty_like(low_rank), 0
        for layer, lora_b, grad in zip(layers, reused[3::2], grads, strict=True):
            if lora_b is not None:
                part = grad_low_rank[:, start : start + lora_b.shape[1]]
                start += lora_b.shape[1]
                part.zero_() if grad is None else thin_product(part, grad, lora_b, layer.scale)
    if needed:
        terms = [
            (g, weight) for g, weight in zip(grads, reused[2::2], strict=True) if g is not None and weight is not None
        ]
        if grad_low_rank is not None:
            dtype = next(grad.dtype for grad in grads if grad is not None)
            terms.insert(0, (_cast(grad_low_rank, dtype), _cast(stacked, dtype)))
        grad_x = terms[0][0].new_empty((terms[0][0].shape[0], terms[0][1].shape[1]))
        for index, (grad, weight) in enumerate(terms):
            product(grad_x, grad, weight, accumulate=index > 0)
    return grad_x, grad_low_rank


def _reads_input(needed: Sequence[bool]) -> bool:
    return any(needed[0::FIELDS]) or any(needed[2::FIELDS])


def _parameter_gradients(
    rows: Any, layers: list[Projection], low_rank: Any, grads: Sequence[Any], grad_low_rank: Any, needed: Sequence[bool]
) -> list[Tensor | None]:
    found: list[Tensor | None] = [None] * len(needed)
    grad_stacked: Any = None
    if any(needed[2::FIELDS]):
        like = next(layer.lora_a for layer in layers if layer.lora_a is not None)
        grad_stacked = like.new_empty((low_rank.shape[1], rows.shape[1]))
        if rows.dtype == grad_low_rank.dtype:
            product(grad_stacked, grad_low_rank.t(), rows)
        else:
            thin_product(grad_stacked.t(), rows.t(), grad_low_rank)
    start = 0
    for index, (layer, grad) in enumerate(zip(layers, grads, strict=True)):
        at = FIELDS * index
        rank = slice(start, start := start + (0 if layer.lora_a is None else layer.lora_a.shape[0]))
        if grad is None:
            continue
        if needed[at]:
            found[at] = product(layer.weight.new_empty(layer.weight.shape), grad.t(), rows)
        if needed[at + 1] and layer.bias is not None:
            found[at + 1] = grad.sum(0, dtype=torch.float32).to(layer.bias.dtype)
        if needed[at + 2]:
            found[at + 2] = grad_stacked[rank]
        if needed[at + 3]:
            found[at + 3] = thin_product(
                layer.lora_b.new_empty(layer.lora_b.shape), grad.t(), low_rank[:, rank], layer.scale
            )
    return found


def _references(scales: Sequence[float], x: Tensor, *tensors: Any) -> list[Tensor]:
    return [reference(x, layer) for layer in _layers(tensors, scales)]


class _Projections(KernelFunction):
    """Takes the input, a base output to add to, then the layers' tensors."""

    @staticmethod
    def forward(ctx: Any, spec: Any, x: Tensor, base: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        scales, source = spec
        outputs, reused = _project(x, _layers(tensors, scales), base)
        needed = ctx.needs_input_grad
        if not _reads_input(needed[3:]) and not any(needed[6::FIELDS]):
            source, held = None, (None, None, None)
        else:
            held = (x, None, None) if source is None else source[1:]
        if not needed[1] and base is None:  # a frozen layer's output needs no gradient if its input needs none
            ctx.mark_non_differentiable(
                *[y for i, y in enumerate(outputs) if not any(needed[3 + FIELDS * i : 3 + FIELDS * (i + 1)])]
            )
        KernelFunction.keep(ctx, (scales, source and source.norm, x.shape, x.dtype), *held, *tensors, *reused)
        return tuple(outputs)

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        scales, norm, shape, dtype = spec
        layers, reused = _layers(saved[3:], scales), saved[3 + FIELDS * len(scales) :]
        matrices = [None if grad is None else _cast(_matrix(grad), dtype) for grad in grads]
        grad_x, grad_low_rank = _input_gradient(layers, reused, matrices, needed[0])
        rows = None
        if _reads_input(needed[2:]):
            rows = _matrix(saved[0] if norm is None else norms.forward(norm._replace(dtype=dtype), *saved[:3])[0])
        found = _parameter_gradients(rows, layers, reused[0], matrices, grad_low_rank, needed[2:])
        return (None if grad_x is None else grad_x.view(shape), grads[0] if needed[1] else None, *found)

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        scales, norm, shape, dtype = spec
        x = saved[0] if norm is None else norms.reference(norm, *saved[:3]).to(dtype)
        if x is None:  # only weights that are frozen read it, so its value does not matter
            x = saved[3 if saved[3] is not None else 5].new_zeros(shape, dtype=dtype)
        tensors = saved[3 : 3 + FIELDS * len(scales)]
        base = None if tensors[0] is not None else torch.zeros_like(grads[0])

        def outputs(x: Tensor, base: Tensor | None, *tensors: Any) -> list[Tensor]:
            return [reference(x, layer, base) for layer in _layers(tensors, scales)]

        return differentiate(outputs, (x, base, *tensors), needed, grads)


class _GatedProjection(KernelFunction):
    @staticmethod
    def forward(ctx: Any, spec: Any, gate: Tensor, up: Tensor | None, *tensors: Any) -> Tensor:
        variant, scales = spec
        outputs, reused = _project(activations.forward(variant, gate, up, gate.dtype), _layers(tensors, scales))
        KernelFunction.keep(ctx, spec, gate, up, *tensors, *reused)
        return outputs[0]

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        layers, reused, matrices = _layers(saved[2:], spec[1]), saved[2 + FIELDS :], [_matrix(grads[0])]
        rows, grad_low_rank = _input_gradient(layers, reused, matrices, True)
        grad_gate, grad_up, _ = activations.backward(spec[0], saved[0], saved[1], rows, _reads_input(needed[2:]))
        return (grad_gate, grad_up, *_parameter_gradients(rows, layers, reused[0], matrices, grad_low_rank, needed[2:]))

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        def outputs(gate: Tensor, up: Tensor | None, *tensors: Any) -> list[Tensor]:
            return _references(spec[1], activations.reference(spec[0], gate, up), *tensors)

        return differentiate(outputs, saved[: 2 + FIELDS], needed, grads)


def require_fit(layers: Sequence[Projection], width: int, dtype: torch.dtype) -> None:
    """Raise unless these layers read rows of `width` values in `dtype`, so that stock gets to explain what is wrong."""
    adapter_dtypes = set()
    for weight, bias, lora_a, lora_b, _ in layers:
        if weight is not None and (weight.shape[1:] != (width,) or matmul_dtype(weight) != dtype):
            raise Unsupported(f"a {weight.dtype} weight {tuple(weight.shape)} does not fit {width} values of {dtype}")
        if bias is not None and matmul_dtype(bias) != dtype:
            raise Unsupported(f"a {bias.dtype} bias does not fit {dtype}")
        if lora_a is not None:
            adapter_dtypes |= {lora_a.dtype, lora_b.dtype}
            if lora_a.shape[1:] != (width,) or matmul_dtype(lora_a) not in (dtype, torch.float32):
                raise Unsupported(
                    f"a {lora_a.dtype} adapter {tuple(lora_a.shape)} does not fit {width} values of {dtype}"
                )
    if len(adapter_dtypes) > 1:
        raise Unsupported("the adapters' dtypes differ")


def run(x: Tensor, layers: Sequence[Projection], source: NormSource | None = None) -> Sequence[Tensor]:
    """The layers' outputs, for launchable tensors."""
    dtype = matmul_dtype(x)
    require_fit(layers, x.shape[-1], dtype)
    if not torch.is_grad_enabled():
        return _project(_cast(x, dtype), list(layers))[0]
    tensors = [tensor for layer in layers for tensor in layer[:FIELDS]]
    return _Projections.run(([layer.scale for layer in layers], source), _cast(x, dtype), None, *tensors)


def run_gated(variant: ActivationVariant, gate: Tensor, up: Tensor | None, layer: Projection) -> Tensor:
    """The layer's output for the gated activation, which is not saved. The caller has checked `require_fit`."""
    if not torch.is_grad_enabled():
        return _project(activations.forward(variant, gate, up, gate.dtype), [layer])[0][0]
    return _GatedProjection.run((variant, (layer.scale,)), gate, up, *layer[:FIELDS])


def add_adapter(base: Tensor, x: Tensor, layer: Projection) -> Tensor:
    """`base` plus the adapter's output, for a base layer of any kind. The caller has checked `require_fit`."""
    return _Projections.run(((layer.scale,), None), _cast(x, matmul_dtype(x)), base, None, None, *layer[2:FIELDS])[0]


def lora(x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias + scale * (x @ lora_a.T) @ lora_b.T`. The adapter may be fp32 over a narrower base."""
    if lora_a.shape[1:] != weight.shape[1:] or lora_b.shape != (weight.shape[0], lora_a.shape[0]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (weight, lora_a, lora_b))
        raise ValueError(f"weight, lora_a and lora_b are {shapes}; they must be (out, in), (rank, in) and (out, rank)")
    layer = Projection(weight, bias, lora_a, lora_b, float(scale))
    if can_launch(x, *layer[:FIELDS]):
        try:
            return run(x, [layer])[0]
        except Unsupported:
            pass
    return reference(x, layer)
