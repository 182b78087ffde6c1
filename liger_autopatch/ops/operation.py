"""The one adapter between an operation's plain functions and autograd.

An operation's file defines:

    Spec        what is not a tensor to differentiate: the formula's variant, sizes, dtypes
    Inputs[T]   the tensors. `Inputs[Need]` says which gradients are wanted, and `Inputs[Gradient]` holds them.
    Saved       the tensors that backward gets. Its first field, `inputs`, holds each input as backward will read it.
    forward(spec, inputs, needs) -> outputs, saved
    backward(spec, saved, gradients of the outputs, needs) -> gradients of the inputs
    reference   the same formula in PyTorch, which serves `create_graph` and a backward kernel that fails

A field of `saved.inputs` is the input itself, None, or a snapshot: a new tensor, such as a cast, a copy or an alias.
Which one decides what backward sees if the script changes the input meanwhile, and should be what stock code saves.
The adapter makes each snapshot a hidden output, so that a second derivative can flow through it to its input.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .. import _torch
from ..kernels.runtime import PLAIN_TYPES, KernelError
from .records import Gradient, Layout, Need, flatten, leaves_of, unflatten
from .unused import hide_from_hooks

Spec = TypeVar("Spec")
Inputs = TypeVar("Inputs", bound=tuple)
Needs = TypeVar("Needs", bound=tuple)
Outputs = TypeVar("Outputs")
Saved = TypeVar("Saved", bound=tuple)


def differentiate(
    function: Callable[..., Tensor | Sequence[Tensor | None]], inputs: Sequence[Tensor | None],
    needs: Sequence[object], grads: Sequence[Gradient],
) -> list[Gradient]:  # fmt: skip
    """Gradients of `function(*inputs)` through autograd, themselves differentiable under `create_graph`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep out the paths by which one input depends on another.
        inputs = [
            (x.view_as(x) if x.requires_grad else x.detach().requires_grad_()) if need and x is not None else x
            for x, need in zip(inputs, needs, strict=True)
        ]
        outputs = function(*inputs)
    pairs = zip((outputs,) if isinstance(outputs, Tensor) else outputs, grads, strict=True)
    used = [(y, grad.to(y.dtype)) for y, grad in pairs if y is not None and grad is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need and x is not None]
    ends, seeds = zip(*used, strict=True)
    found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needs]


def _saved_inputs(spec: object, saved: tuple, grads: object, needs: object) -> Any:
    return saved[0]


class Operation(Generic[Spec, Inputs, Needs, Outputs, Saved]):
    """Calling it runs `forward` as one node of the autograd graph, named `name`.

    `restore` gives `reference` its inputs where `saved.inputs` lacks some. `constants` lists the outputs that have no
    gradient. An operation that saves nothing and `is_reusable` may be passed by several backward passes.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[[Spec, Inputs, Needs], tuple[Outputs, Saved]],
        backward: Callable[[Spec, Saved, Any, Needs], tuple],
        reference: Callable[[Spec, Inputs], Tensor | Sequence[Tensor | None]],
        restore: Callable[[Spec, Saved, Any, Needs], Inputs] = _saved_inputs,
        constants: Callable[[Outputs, Needs], Iterable[Tensor]] | None = None,
        is_reusable: bool = False,
    ) -> None:
        self.forward, self.backward, self.reference, self.restore = forward, backward, reference, restore
        self.constants, self.is_reusable = constants, is_reusable
        self._apply = _torch.bare_apply(type(name, (_Adapter,), {}))

    def __call__(self, spec: Spec, inputs: Inputs) -> Outputs:
        """For tensors that a kernel can read, with no torch.func transform active."""
        tensors: list[Tensor | None] = []
        call = _Call(self, spec, flatten(inputs, tensors))
        return call.as_outputs(self._apply((call, inputs), *tensors))


class _Call:
    """What the node remembers of one call, apart from the saved tensors."""

    __slots__ = ("count", "flat_needs", "kind", "layout", "needs", "operation", "saved_layout", "snapshots", "spec")
    flat_needs: list[Need]
    needs: tuple
    kind: type | None  # of the outputs' record; None for a lone tensor
    count: int  # of the outputs
    saved_layout: Layout
    snapshots: list[int]  # the position of the input that each hidden output stands for

    def __init__(self, operation: Operation, spec: object, layout: Layout) -> None:
        self.operation, self.spec, self.layout = operation, spec, layout

    def as_outputs(self, values: Sequence[Tensor | None]) -> Any:
        return values[0] if self.kind is None else tuple.__new__(self.kind, values[: self.count])

    def gradients(self, saved: tuple, grads: Sequence[Gradient]) -> list[Gradient]:
        operation, arguments = self.operation, (self.spec, saved, self.as_outputs(grads), self.needs)
        unreadable = [g for g in grads if g is not None and not (type(g) in PLAIN_TYPES and _torch.has_storage(g))]
        if not unreadable and not torch.is_grad_enabled():
            try:
                return leaves_of(operation.backward(*arguments))
            except KernelError as error:
                warnings.warn(f"liger-autopatch: using PyTorch for a backward pass: {error}", stacklevel=1)

        def reference(*tensors: Tensor | None) -> Tensor | Sequence[Tensor | None]:
            return operation.reference(self.spec, unflatten(self.layout, iter(tensors)))

        return differentiate(reference, leaves_of(operation.restore(*arguments)), self.flat_needs, grads)


class _Adapter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, tuple], *tensors: Tensor) -> tuple[Tensor | None, ...]:
        call, inputs = given
        operation, wanted = call.operation, ctx.needs_input_grad[1:]
        call.flat_needs = needs = [x.dtype if need else None for x, need in zip(tensors, wanted, strict=True)]
        call.needs = unflatten(call.layout, iter(needs))
        outputs, saved = operation.forward(call.spec, inputs, call.needs)
        if operation.constants is not None:
            ctx.mark_non_differentiable(*operation.constants(outputs, call.needs))
        call.kind, outputs = (type(outputs), outputs) if isinstance(outputs, tuple) else (None, (outputs,))
        kept: list[Tensor | None] = []
        call.count, call.saved_layout = len(outputs), flatten(saved, kept)
        call.snapshots = [
            i for i, need in enumerate(needs) if need and kept[i] is not None and kept[i] is not tensors[i]
        ]
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return (*outputs, *[kept[position] for position in call.snapshots])

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        if _torch.is_any_autocast_enabled():  # forward has chosen every dtype
            with _torch.disable_autocast():
                return _Adapter.backward(ctx, *grads)
        call: _Call = ctx.call
        # Fetched even if no gradient came: an offloader expects to hand back all that it took.
        kept = [None] * len(call.flat_needs) if call.operation.is_reusable else ctx.saved_tensors
        own = grads[: call.count]
        found: list[Gradient] = [None] * len(call.flat_needs)
        if [grad for grad in own if grad is not None]:
            found = call.gradients(unflatten(call.saved_layout, iter(kept)), own)
            if [need for need, grad in zip(call.flat_needs, found, strict=True) if need and grad is None]:
                hide_from_hooks(ctx, [grad is None for need, grad in zip(call.flat_needs, found, strict=True) if need])
        for position, grad in zip(call.snapshots, grads[call.count :], strict=True):
            if grad is not None:
                found[position] = grad if (other := found[position]) is None else other + grad
        if not (call.operation.is_reusable or _torch.is_graph_kept()):
            call.spec = None  # it may hold tensors, and the node lives for as long as the script keeps its loss
        return (None, *found)
