"""Linear layers that read one input, each with an optional LoRA adapter: `y = x W' + bias + scale * (x A') B'`.
Under dropout the adapter reads `x * mask`.

`x` is (..., in) and each `y` (..., out). Saves the matrices as they were read, `x A'`, and `x` once, if any gradient
needs it. If a norm has just produced `x`, it saves the norm's operands instead, and backward recomputes `x`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Generic, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import recompute
from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T, map_record
from liger_autopatch.core.quantised.four_bit import Packed
from liger_autopatch.core.runtime import Declined, Unsupported, can_launch, cast, matmul_dtype
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Blank, Sampler
from liger_autopatch.ops.norm import launchers as norm_launchers
from liger_autopatch.ops.norm import operation as norm_op
from liger_autopatch.ops.norm.launchers import Norm
from . import matmuls
from .bit_masks import as_booleans
from .matmuls import Layer, Projected, Weights, matrix, unpacked
from .own_matmul import OwnMatmul

TOO_WIDE_FOR_FP16 = "without autocast, an fp32 adapter's values may not fit in its base layer's fp16"


class Projection(NamedTuple):
    """A layer as callers pass it: the tensors of a `Layer`, plus the values that go into the Spec."""

    weight: Tensor | None  # It is None for a quantised layer, and in `add_adapter`, which has no base layer.
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0  # the adapter's scale, times its dropout's 1 / (1 - p)
    mask: Tensor | None = None
    packed: Packed | None = None

    @property
    def layer(self) -> Layer[Tensor]:
        weight, bias, lora_a, lora_b, _, mask, _ = self
        return tuple.__new__(Layer, (weight, bias, lora_a, lora_b, mask))

    @property
    def shape(self) -> torch.Size:
        weight = self.packed or self.weight
        assert weight is not None
        return weight.shape


def packed_weights(projections: Sequence[Projection]) -> Weights:
    found = tuple([projection.packed for projection in projections])
    return found if any(found) else ()


def plain_layers(projections: Sequence[Projection]) -> tuple[Layer[Tensor], ...]:
    return unpacked([projection.layer for projection in projections], packed_weights(projections))


class NormSource(NamedTuple):
    """The norm call that produced an input, from which backward can recompute it."""

    norm: Norm
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None


NormOperands: TypeAlias = norm_op.Inputs[Tensor | None]  # the operands of the norm that produced x, if one did
NO_OPERANDS: NormOperands = norm_op.Inputs(None)


class Spec(NamedTuple):
    scale: float  # the scale that all the adapters share
    shape: torch.Size  # the shape of x
    dtype: torch.dtype  # the dtype of x and of the matmuls
    norm: Norm | None  # the norm that produced x
    copies_input: bool  # If stock saves only a cast of x, the user's code may modify x, so a copy is saved.
    handover: list[NormOperands]  # `forward` moves the norm's operands from this list to Saved.
    packed: Weights = ()
    is_unread: bool = False  # Nothing reads the outputs, as at the end of a checkpoint's recomputation.


class Inputs(NamedTuple, Generic[T]):
    x: T
    base: T | None  # `x W' + bias`, for a single layer that has no weight
    layers: tuple[Layer[T], ...]


class Saved(NamedTuple):
    inputs: Inputs[Tensor | None]
    low_rank: Tensor | None
    source: NormOperands


def reference(x: Tensor, layer: Layer[Tensor], scale: float, base: Tensor | None = None) -> Tensor:
    if type(layer.weight) is OwnMatmul:
        base = layer.weight.reference(x, layer.bias)
    elif layer.weight is not None:
        base = F.linear(x, cast(layer.weight, x.dtype), cast(layer.bias, x.dtype))
    assert base is not None
    if layer.lora_a is None or layer.lora_b is None:
        return base
    kept = x if layer.mask is None else x * as_booleans(layer.mask, x.shape[-1])
    low_rank = F.linear(kept.to(layer.lora_a.dtype), layer.lora_a)
    return (base + F.linear(low_rank, layer.lora_b) * scale).to(base.dtype)


def take_source(spec: Spec) -> NormOperands:
    """The norm's operands get no gradient from this operation, so they are not among its inputs."""
    return spec.handover.pop() if spec.handover else NO_OPERANDS


def kept_input(spec: Spec, x: Tensor, source: NormOperands) -> Tensor | None:
    return norm_op.copied_if(spec.copies_input, x) if source.x is None else None


def multiply(
    x: Tensor, layers: Sequence[Layer], scale: float, packed: Weights, base: Tensor | None = None
) -> Projected:
    if not packed:
        return matmuls.forward(x, layers, scale, base)
    outputs, kept, low_rank = matmuls.forward(x, unpacked(layers, packed), scale, base)
    saved = [layer if own is None else layer._replace(weight=None) for layer, own in zip(kept, packed, strict=True)]
    return Projected(outputs, tuple(saved), low_rank)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[tuple[Tensor, ...], Saved]:
    source = take_source(spec)
    if spec.is_unread:
        outputs, layers, low_rank = matmuls.saved_without_outputs(inputs.x, inputs.layers, spec.scale)
    else:
        outputs, layers, low_rank = multiply(inputs.x, inputs.layers, spec.scale, spec.packed, inputs.base)
    if not needs.x:  # Only the gradient of x reads the weights.
        layers = tuple([layer._replace(weight=None) for layer in layers])
    if not any([need.weight or need.lora_a or need.lora_b for need in needs.layers]):
        return outputs, Saved(Inputs(None, None, layers), low_rank, NO_OPERANDS)
    return outputs, Saved(Inputs(kept_input(spec, inputs.x, source), None, layers), low_rank, source)


def input_rows(spec: Spec, saved: Saved) -> Tensor | None:
    if spec.norm is None or saved.source.x is None:
        return None if saved.inputs.x is None else matrix(saved.inputs.x)
    x, weight, bias = saved.source.x, saved.source.weight, saved.source.bias
    return norm_launchers.forward(Norm(spec.norm.variant, spec.norm.eps, spec.dtype), matrix(x), weight, bias).y


def backward(spec: Spec, saved: Saved, grads: Sequence[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    layers: Sequence[Layer] = saved.inputs.layers
    matrices = [None if grad is None else cast(matrix(grad), spec.dtype) for grad in grads]
    grad_low_rank = matmuls.low_rank_gradient(layers, saved.low_rank, matrices, spec.scale)
    grad_x = None
    if needs.x:
        grad_x = matmuls.input_gradient(unpacked(layers, spec.packed), matrices, grad_low_rank, spec.dtype)
        grad_x = grad_x.view(spec.shape)
    rows = input_rows(spec, saved) if matmuls.reads_input(needs.layers) else None
    found = matmuls.parameter_gradients(rows, layers, saved.low_rank, matrices, grad_low_rank, needs.layers)
    return Inputs(grad_x, grads[0] if needs.base else None, found)


def restore_input(spec: Spec, saved: Saved) -> Tensor | None:
    """Returns `x`, connected to the autograd graph, or None if it was not saved."""
    if spec.norm is None or saved.source.x is None:
        return saved.inputs.x
    return norm_op.reference(spec.norm, saved.source.x, saved.source.weight, saved.source.bias).to(spec.dtype)


def restore_layer(layer: Layer, like: Tensor, width: int, out: int, need: Layer[Need]) -> Layer[Tensor]:
    """Zeros stand in for a weight or bias that was not saved, since no wanted gradient depends on its value."""
    weight = like.new_zeros((out, width)) if layer.weight is None else layer.weight
    return layer._replace(weight=weight, bias=like.new_zeros(out) if layer.bias is None and need.bias else layer.bias)


def _restore(spec: Spec, saved: Saved, grads: Sequence[Gradient], needs: Inputs[Need]) -> Inputs[Tensor]:
    used = next(grad for grad in grads if grad is not None)
    zeros = torch.zeros(spec.shape, dtype=spec.dtype, device=used.device)
    x, layers = restore_input(spec, saved), []
    for layer, grad, need in zip(unpacked(saved.inputs.layers, spec.packed), grads, needs.layers, strict=True):
        known = layer.weight if layer.lora_b is None else layer.lora_b
        out = (used if grad is None else grad).shape[-1] if known is None else len(known)
        layers.append(restore_layer(layer, zeros, spec.shape[-1], out, need))
    base = zeros.new_zeros(used.shape, dtype=needs.base) if needs.base else None
    return Inputs(zeros if x is None else x, base, tuple(layers))


def _reference(spec: Spec, inputs: Inputs[Tensor]) -> list[Tensor]:
    outputs = [reference(inputs.x, layer, spec.scale) for layer in inputs.layers]
    return outputs if inputs.base is None else [inputs.base + outputs[0]]


def _constants(outputs: tuple[Tensor, ...], needs: Inputs[Need]) -> Sequence[Tensor]:
    """Lists the outputs that need no gradient: those of frozen layers, if the input is frozen too."""
    if needs.x or needs.base:
        return ()
    return [y for y, need in zip(outputs, needs.layers, strict=True) if not any(need)]


def sampled_layer(layer: Layer[Tensor], packed: Packed | None, dtype: torch.dtype) -> Layer:
    """Describes a layer for validation. A quantised weight becomes a plain one, as its kernel is checked separately."""
    weight, bias, lora_a, lora_b, mask = layer
    blank = samples.weight(weight)
    if packed is not None:
        bound = samples.bound_for(packed.shape[1])
        blank = Blank(tuple(packed.shape), dtype, -bound, bound)
        bias = cast(bias, dtype) if packed.is_apart else bias
    values = (-(2**31), 2**31) if mask is not None and mask.dtype is torch.int32 else (0, 2)
    return Layer(blank, samples.like(bias), samples.weight(lora_a), samples.weight(lora_b), samples.rows(mask, *values))


def sampled(spec: Spec, inputs: Inputs[Tensor]) -> tuple[tuple, Inputs]:
    """Describes a call for validation. The first value holds what `completed` needs to build the Spec."""
    pairs = zip(inputs.layers, spec.packed or [None] * len(inputs.layers), strict=True)
    layers = tuple([sampled_layer(layer, packed, spec.dtype) for layer, packed in pairs])
    source = map_record(samples.rows, spec.handover[-1]) if spec.handover else NO_OPERANDS
    return (spec.norm, source, spec.copies_input), Inputs(samples.rows(inputs.x), samples.rows(inputs.base), layers)


def completed(parts: tuple, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs[Tensor]]:
    (norm, source, copies_input), x = parts, inputs.x
    if source.x is not None:
        with torch.no_grad():
            x = norm_op.reference(norm._replace(dtype=x.dtype), *source)
        x.requires_grad_(inputs.x.requires_grad)
    return Spec(0.5, x.shape, x.dtype, norm, copies_input, [source]), inputs._replace(x=x)


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[tuple, Inputs] | None:
    """A call with no adapter and no norm to recompute uses only cuBLAS, so there is nothing to validate."""
    is_plain = spec.norm is None and all([layer.lora_a is None for layer in inputs.layers])
    return None if is_plain else sampled(spec, inputs)


def _on_given_base(spec: Spec, inputs: Inputs[Tensor]) -> list[Tensor]:
    return [reference(inputs.x, layer, spec.scale, inputs.base) for layer in inputs.layers]


_operation = Operation(
    "Projections",
    forward,
    backward,
    _reference,
    _restore,
    _constants,
    lambda inputs: len(inputs.layers),
    sampler=Sampler(_describe, completed, _on_given_base),
)


def require_fit(layers: Sequence[Projection], width: int, dtype: torch.dtype) -> None:
    """Raises unless the layers accept rows of `width` values in `dtype`, so that stock code reports the error."""
    adapter = None
    for weight, bias, lora_a, lora_b, scale, _, packed in layers:
        if packed is not None and packed.shape[-1] != width:
            raise Unsupported(f"a quantised weight {tuple(packed.shape)} does not fit {width} values")
        if weight is not None and (weight.shape[-1] != width or weight.ndim != 2 or not _reads_as(weight, dtype)):
            raise Unsupported(f"a {weight.dtype} weight {tuple(weight.shape)} does not fit {width} values of {dtype}")
        if bias is not None and not (_reads_as(bias, dtype) or (packed is not None and packed.is_apart)):
            raise Unsupported(f"a {bias.dtype} bias does not fit {dtype}")
        if lora_a is not None and lora_b is not None:
            adapter = adapter or (lora_a.dtype, lora_a.dtype, scale)
            if lora_a.shape[-1] != width or not (lora_a.dtype == torch.float32 or _reads_as(lora_a, dtype)):
                raise Unsupported(f"a {lora_a.dtype} adapter {tuple(lora_a.shape)} does not fit {width} x {dtype}")
            if dtype == torch.float16 and not _reads_as(lora_a, dtype):
                raise Declined(TOO_WIDE_FOR_FP16)
            if adapter != (lora_a.dtype, lora_b.dtype, scale):
                raise Declined("the adapters' dtypes or scales differ")


def _reads_as(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or matmul_dtype(tensor) == dtype


def prepare(
    x: Tensor, projections: Sequence[Projection], source: NormSource | None, copies_input: bool,
    base: Tensor | None = None,
) -> tuple[Spec, Inputs[Tensor]]:  # fmt: skip
    """The layers must have passed `require_fit`, and `x` must be in the matmul dtype."""
    scale, layers = 1.0, []
    for projection in projections:
        layers.append(projection.layer)
        scale = scale if projection.lora_a is None else projection.scale
    handover: list[NormOperands] = [] if source is None else [norm_op.Inputs(*source[1:])]
    norm = None if source is None else source.norm
    spec = Spec(scale, x.shape, x.dtype, norm, copies_input, handover, packed_weights(projections))
    return spec, Inputs(x, base, tuple(layers))


def _run(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Tensor, ...]:
    if may_launch_directly():
        return tuple(matmuls.outputs_of(inputs.x, unpacked(inputs.layers, spec.packed), spec.scale, inputs.base))
    return recompute.run_sparingly(
        _run, lambda is_last: _operation(spec._replace(is_unread=True) if is_last else spec, inputs)
    )


def run(
    x: Tensor, layers: Sequence[Projection], source: NormSource | None = None, copies_input: bool = False
) -> tuple[Tensor, ...]:
    """Returns the layers' outputs. The caller has checked that kernels can read the tensors."""
    dtype = matmul_dtype(x)
    require_fit(layers, x.shape[-1], dtype)
    return _run(*prepare(cast(x, dtype), layers, source, copies_input))


def add_adapter(base: Tensor, x: Tensor, adapter: Projection, copies_input: bool = False) -> Tensor:
    """Adds the adapter's output to `base`, the output of any base layer. The caller has checked `require_fit`."""
    layers = [adapter._replace(weight=None, bias=None)]
    return _run(*prepare(cast(x, matmul_dtype(x)), layers, None, copies_input, base))[0]


def add_expanded(base: Tensor, low_rank: Tensor, lora_b: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """`base + scale * (low_rank B' + bias)`, where the matmul itself scales and adds, forward and backward."""
    y = torch.addmm(matrix(base), matrix(cast(low_rank, base.dtype)), cast(lora_b, base.dtype).t(), alpha=scale)
    return (y if bias is None else y.add_(bias, alpha=scale)).view(base.shape)


@or_reference
def lora(x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias + scale * (x @ lora_a.T) @ lora_b.T`. The adapter may be fp32 over a narrower base."""
    if lora_a.shape[1:] != weight.shape[1:] or lora_b.shape != (weight.shape[0], lora_a.shape[0]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (weight, lora_a, lora_b))
        raise ValueError(f"weight, lora_a and lora_b are {shapes}; they must be (out, in), (rank, in) and (out, rank)")
    layer = Projection(weight, bias, lora_a, lora_b, float(scale))
    if can_launch(x, weight, bias, lora_a, lora_b):
        with contextlib.suppress(Unsupported):
            return run(x, [layer])[0]
    return reference(x, layer.layer, layer.scale)
