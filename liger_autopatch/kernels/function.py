"""The autograd function that kernels build on: a kernel in backward, and the reference wherever a kernel cannot go."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .runtime import PLAIN_TYPES, KernelError

Gradients = Sequence[Tensor | None]


def differentiate(
    reference: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], grads: Gradients
) -> list[Tensor | None]:
    """Gradients of `reference(*inputs)` through autograd, themselves differentiable under `create_graph`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep out the paths by which one input depends on another.
        inputs = [
            (x.view_as(x) if x.requires_grad else x.detach().requires_grad_()) if need else x
            for x, need in zip(inputs, needed, strict=True)
        ]
        outputs = reference(*inputs)
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    used = [(y, g.to(y.dtype)) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
    ends, seeds = zip(*used, strict=True)
    found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _has_memory(grad: Tensor) -> bool:
    return type(grad) in PLAIN_TYPES and torch._C._has_storage(grad)


class KernelFunction(torch.autograd.Function):
    """Subclasses take `(spec, *tensors)` and write `forward`, `gradients` and `reference_gradients`.

    Both gradient methods get the saved tensors, the incoming gradients (None for an unused output) and which of the
    tensors need one. `forward` keeps its spec in `ctx.spec`.
    """

    saves = True  # if not, backward may pass through it more than once

    @classmethod
    def run(cls, spec: Any, *tensors: Any) -> Any:
        """`apply` without its Python preamble for torch.func, which callers have already ruled out."""
        return super(torch.autograd.Function, cls).apply(spec, *tensors)  # type: ignore[misc]

    @staticmethod
    def keep(ctx: Any, spec: Any, *tensors: Tensor | None) -> None:
        ctx.spec = spec
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        raise NotImplementedError

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch._C._is_any_autocast_enabled():  # forward has chosen every dtype
            with torch._C._DisableAutocast():
                return KernelFunction.backward(ctx, *grads)
        function, needed = ctx._forward_cls, ctx.needs_input_grad[1:]
        readable = [_has_memory(grad) for grad in grads if grad is not None]
        if not readable:
            return (None,) * (1 + len(needed))
        arguments = (ctx.spec, ctx.saved_tensors if function.saves else (), grads, needed)
        if False not in readable and not torch.is_grad_enabled():
            try:
                return (None, *function.gradients(*arguments))
            except KernelError as error:
                warnings.warn(f"liger-autopatch: using PyTorch for a backward pass: {error}", stacklevel=1)
        return (None, *function.reference_gradients(*arguments))
