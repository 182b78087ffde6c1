"""The one adapter between an operation's plain functions and autograd.

An operation's file defines:

    Spec        every argument that is not differentiated: the formula's variant, sizes, dtypes
    Inputs[T]   the tensors. `Inputs[Need]` says which gradients are wanted, and `Inputs[Gradient]` holds them.
    Saved       the tensors that backward gets. Its first field, `inputs`, holds each input as backward will read it.
    forward(spec, inputs, needs) -> outputs, saved
    backward(spec, saved, gradients of the outputs, needs) -> gradients of the inputs
    reference   the same formula in PyTorch, which serves `create_graph` and a backward kernel that fails
    a Sampler   describes a small random version of a call, on which the kernels are checked on an unvalidated GPU

A field of `saved.inputs` is the input itself, None, or a snapshot: a new tensor, such as a cast, a copy or an alias.
Which one decides what backward sees if the script changes the input meanwhile, and should be what stock code saves.
The adapter joins each snapshot to its input, so that a second derivative can flow through it.
"""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import PLAIN_TYPES, KernelError
from liger_autopatch.core.validation.comparison import Sample, Subject
from liger_autopatch.core.validation.first_use import is_validated, passes_backward, require_checked
from liger_autopatch.core.validation.samples import Sampler
from .records import Gradient, Need, RecordLayout, gradients_of
from .shelf import Kept, Shelf, shelf_for
from .unused import hide_from_hooks

Spec = TypeVar("Spec")
Inputs = TypeVar("Inputs", bound=tuple)
Needs = TypeVar("Needs", bound=tuple)
Outputs = TypeVar("Outputs")
Saved = TypeVar("Saved", bound=tuple)
SECOND_BACKWARD = "Trying to backward through the graph a second time. Specify retain_graph=True."
_KIND = operator.attrgetter("dtype", "is_leaf")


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
    wanted = [x if need else None for x, need in zip(inputs, needs, strict=True)]
    return gradients_of((outputs,) if isinstance(outputs, Tensor) else outputs, wanted, grads, create_graph)


def joined(value: Tensor, target: Tensor) -> Tensor:
    """`value`, with a gradient that goes to `target`."""
    return value + (target - target.detach()).to(value.dtype)


def _saved_inputs(spec: object, saved: tuple, grads: object, needs: object) -> Any:
    return saved[0]


class Operation(Generic[Spec, Inputs, Needs, Outputs, Saved]):
    """Calling it runs `forward` as one node of the autograd graph, named `name`.

    `restore` gives `reference` its inputs where `saved.inputs` lacks some. `constants` lists the outputs that have no
    gradient. `form_of` tells apart the calls whose inputs differ in form, meaning in how their tuples nest, as with
    another number of layers. If an operation saves nothing and `is_reusable`, backward may run through it many times.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[[Spec, Inputs, Needs], tuple[Outputs, Saved]],
        backward: Callable[[Spec, Saved, Any, Needs], tuple],
        reference: Callable[[Spec, Inputs], Tensor | Sequence[Tensor | None]],
        restore: Callable[[Spec, Saved, Any, Needs], Inputs] = _saved_inputs,
        constants: Callable[[Outputs, Needs], Iterable[Tensor]] | None = None,
        form_of: Callable[[Inputs], Hashable] = type,
        is_reusable: bool = False,
        *,
        sampler: Sampler,
    ) -> None:
        self.forward, self.backward, self.reference, self.restore = forward, backward, reference, restore
        self.constants, self.is_reusable = constants, is_reusable
        self.subject = Subject(name, functools.partial(self, is_sample=True), reference, sampler)
        self._form_of = form_of
        self._forms: dict[Hashable, _InputForm] = {}
        self._apply = _torch.bare_apply(type(name, (_OperationFunction,), {}))

    def __call__(self, spec: Spec, inputs: Inputs, is_sample: bool = False) -> Outputs:
        """The caller must have checked that a kernel can read the tensors, and that no torch.func transform is on."""
        sample = None if is_validated() or is_sample else require_checked(self.subject, spec, inputs)
        key = sample or self._form_of(inputs)
        form = self._forms.get(key) or self._forms.setdefault(key, _InputForm(self, inputs, sample))
        shelf = _torch.saved_tensors_hooks(True) and shelf_for(self)
        values = self._apply((form, spec, inputs, shelf), *form.inputs.flatten(inputs))
        return values[0] if form.kind is None else tuple.__new__(form.kind, values[: form.count])  # type: ignore[return-value]


class _Wanted(NamedTuple):
    """The gradients that a call needs, as an `Inputs[Need]` and flattened."""

    record: tuple
    flat: tuple[Need, ...]
    positions: list[int]  # the flat indices of the inputs that need a gradient
    computed: list[int]  # the indices among those that are not leaf tensors


class _InputForm:
    """What all of an operation's calls with one form of inputs have in common."""

    saved: RecordLayout | None = None
    kind: type[tuple] | None = None  # the outputs' named tuple, or None for a single tensor
    count = 1  # the number of outputs

    def __init__(self, operation: Operation, inputs: tuple, sample: Sample | None) -> None:
        self.operation, self.inputs, self.sample = operation, RecordLayout(inputs), sample
        self.wanted: dict[tuple, _Wanted] = {}

    def learn(self, key: tuple, tensors: Sequence[Tensor], mask: Sequence[bool]) -> _Wanted:
        needs = tuple(x.dtype if need else None for x, need in zip(tensors, mask, strict=True))
        positions = [at for at, need in enumerate(needs) if need]
        computed = [at for at in positions if not tensors[at].is_leaf]
        return self.wanted.setdefault(key, _Wanted(self.inputs.unflatten(needs), needs, positions, computed))


def _through_reference(ctx: Any, saved: tuple, grads: Sequence[Gradient], as_record: object) -> list[Gradient]:
    form, spec, wanted, _ = ctx.call
    inputs = list(form.inputs.flatten(form.operation.restore(spec, saved, as_record, wanted.record)))
    edges = [edge for edge, _ in ctx.next_functions if edge is not None]
    for at, edge in zip(wanted.positions, edges, strict=True):
        leaf = getattr(edge, "variable", None) if torch.is_grad_enabled() else None
        if leaf is not None and not inputs[at].requires_grad and inputs[at].shape == leaf.shape:
            inputs[at] = joined(inputs[at], leaf)
    return differentiate(
        lambda *xs: form.operation.reference(spec, form.inputs.unflatten(xs)), inputs, wanted.flat, grads
    )


def _gradients(ctx: Any, kept: Kept, grads: Sequence[Gradient]) -> Sequence[Gradient]:
    form, spec, wanted, _ = ctx.call
    given, can_launch = 0, not torch.is_grad_enabled()
    for grad in grads:
        if grad is not None:
            given += 1
            if type(grad) not in PLAIN_TYPES or not _torch.has_storage(grad):
                can_launch = False
    if not given:
        return (None,) * len(wanted.flat)
    saved, as_record = form.saved.unflatten(kept), grads[0] if form.kind is None else tuple.__new__(form.kind, grads)
    found = None
    if can_launch and (form.sample is None or passes_backward(form.operation.subject, form.sample, grads)):
        try:
            found = form.inputs.flatten(form.operation.backward(spec, saved, as_record, wanted.record))
        except KernelError as error:
            warnings.warn(f"liger-autopatch: using PyTorch for a backward pass: {error}", stacklevel=1)
    found = found or _through_reference(ctx, saved, grads, as_record)
    if given < len(grads) and True in (is_unused := [found[at] is None for at in wanted.positions]):
        hide_from_hooks(ctx, is_unused)
    return found


def _with_hidden(ctx: Any, kept: Kept, grads: Sequence[Gradient]) -> Sequence[Gradient]:
    """The gradient of a hidden output goes to the input whose snapshot it is."""
    form, _, _, hidden = ctx.call
    found = list(_gradients(ctx, kept, grads[: form.count]))
    for at, grad in zip(hidden, grads[form.count :], strict=True):
        if grad is not None:
            found[at] = grad if (other := found[at]) is None else other + grad
    return found


class _OperationFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: tuple[_InputForm, object, tuple, Shelf | None], *tensors: Tensor
    ) -> tuple[Tensor | None, ...]:
        form, spec, inputs, shelf = given
        operation = form.operation
        mask = ctx.needs_input_grad[1:]
        key = mask, *map(_KIND, itertools.compress(tensors, mask))
        wanted = form.wanted.get(key) or form.learn(key, tensors, mask)
        outputs, saved = operation.forward(spec, inputs, wanted.record)
        if operation.constants is not None:
            ctx.mark_non_differentiable(*operation.constants(outputs, wanted.record))
        if form.saved is None:
            form.kind, form.count = (type(outputs), len(outputs)) if isinstance(outputs, tuple) else (None, 1)
            form.saved = RecordLayout(saved)
        kept: Kept = form.saved.flatten(saved)
        # Backward can find a leaf from the graph. The snapshot of any other input becomes a hidden output.
        hidden = [at for at in wanted.computed if kept[at] is not None and kept[at] is not tensors[at]]
        outputs = (outputs,) if form.kind is None else outputs
        outputs = (*outputs, *[kept[at] for at in hidden]) if hidden else tuple(outputs)
        if shelf is not None and wanted.positions:
            shelf, kept = shelf.put(kept, outputs)
        ctx.call, ctx.shelf = (form, spec, wanted, hidden), shelf
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Gradient) -> tuple[Gradient, ...]:
        if _torch.is_any_autocast_enabled():  # Forward has chosen every dtype, and autocast must not change them.
            with _torch.disable_autocast():
                return _OperationFunction.backward(ctx, *grads)
        form, _, wanted, hidden = ctx.call
        # They are unpacked even if no gradient came, since an activation offloader expects to return all that it took.
        kept: Kept = (None,) * len(wanted.flat) if form.operation.is_reusable else ctx.saved_tensors
        if ctx.shelf is not None:
            kept = ctx.shelf.take(kept)
        found = _with_hidden(ctx, kept, grads) if hidden else _gradients(ctx, kept, grads)
        if not (form.operation.is_reusable or _torch.is_graph_kept()):
            # A spec may hold tensors, and the node lives for as long as the script keeps its loss.
            ctx.call = form, None, wanted, hidden
        return None, *found
