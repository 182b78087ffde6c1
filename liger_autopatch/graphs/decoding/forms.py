"""Forms: hashable descriptions of a layer's arguments, from which arguments like them can be built again."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import PLAIN_TYPES, Declined
from liger_autopatch.core.tracing.library import is_atom

_USUAL_ATOMS = frozenset({type(None), bool, int})
BySlot: TypeAlias = Sequence[Tensor] | dict[int, Tensor]


class Part(enum.Enum):
    CACHE = enum.auto()

    __hash__ = object.__hash__  # Enum's own hash is slower, since it runs Python.


class TensorForm(NamedTuple):
    slot: int  # its place in a list of tensors
    shape: tuple[int, ...]  # A mask's number of keys is given as 1.
    dtype: torch.dtype
    is_mask: bool = False


class ContainerForm(NamedTuple):
    kind: type
    items: tuple[Hashable, ...] = ()
    keys: tuple[Hashable, ...] | None = None  # None for a list or a tuple


def describe(value: object, describe_other: Callable[[object], Hashable]) -> Hashable:
    """`describe_other` is given all that is neither a constant nor a container."""
    kind = type(value)
    if kind in _USUAL_ATOMS:
        return value
    if isinstance(value, (tuple, list)) and kind in (tuple, list):
        return ContainerForm(kind, tuple([describe(item, describe_other) for item in value]))
    if isinstance(value, dict) and kind is dict:
        return ContainerForm(kind, tuple([describe(item, describe_other) for item in value.values()]), tuple(value))
    return value if kind is not Tensor and is_atom(value) else describe_other(value)


def build(form: Hashable, tensors: BySlot, cache: object = None) -> object:
    if type(form) is TensorForm:
        return tensors[form.slot]
    if type(form) is ContainerForm:
        items = [build(item, tensors, cache) for item in form.items]
        return form.kind(items if form.keys is None else zip(form.keys, items, strict=True))
    return cache if form is Part.CACHE else form


def of_results(results: object, cache: object) -> tuple[Hashable, list[Tensor]]:
    """The form of what a captured call has returned, and its tensors."""
    tensors: list[Tensor] = []

    def describe_other(value: object) -> Hashable:
        if value is cache:
            return Part.CACHE
        if not isinstance(value, Tensor) or type(value) not in PLAIN_TYPES:
            raise Declined(f"it returns a {type(value).__name__}")
        tensors.append(value)
        return TensorForm(len(tensors) - 1, (), value.dtype)

    return describe(results, describe_other), tensors


def tensor_forms(form: Hashable) -> list[TensorForm]:
    if type(form) is ContainerForm:
        return [found for item in form.items for found in tensor_forms(item)]
    return [form] if type(form) is TensorForm else []


class CallForm(NamedTuple):
    shape: torch.Size  # The first three describe the hidden states.
    dtype: torch.dtype
    device: torch.device
    others: tuple[Hashable, ...]  # the later arguments, with those by keyword last
    keywords: tuple[str, ...]

    def tensors(self) -> list[TensorForm]:
        return [found for form in self.others for found in tensor_forms(form)]

    def arguments(self, tensors: BySlot, cache: object) -> tuple[Args, Kwargs]:
        """The arguments after the hidden states."""
        values = [build(form, tensors, cache) for form in self.others]
        count = len(values) - len(self.keywords)
        return tuple(values[:count]), dict(zip(self.keywords, values[count:], strict=True))


class StepTensors:
    """The tensors that one model call has given its layers so far. Each gets a slot when it is first met."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.forms: list[TensorForm] = []
        self._known: dict[int, TensorForm] = {}

    def form_of(self, names: Sequence[str], args: Args, kwargs: Kwargs, cache: object) -> CallForm:
        """`names` are those of the positional parameters.

        A 4D tensor with "mask" in its name is taken for a mask, and so is flash attention's, which is 2D and boolean.
        `DecodingSpec` checks that only attention reads it.
        """
        hidden, name, others = args[1], "", []

        def describe_other(value: object) -> Hashable:
            if value is cache:
                return Part.CACHE
            if isinstance(value, Tensor) and type(value) in PLAIN_TYPES:
                return self._known.get(id(value)) or self._add(value, name, hidden.device)
            # Some models pass keys between layers in such a dictionary. A layer that uses it gets no plan.
            if isinstance(value, collections.UserDict):
                return ContainerForm(type(value), keys=())
            raise Declined(f"its argument {name} holds a {type(value).__name__}")

        for name, value in (*zip(names[2:], args[2:], strict=False), *kwargs.items()):  # noqa: B007
            others.append(value if type(value) in _USUAL_ATOMS else describe(value, describe_other))
        if len(args) > len(names):
            raise Declined("it takes any number of arguments")
        return CallForm(hidden.shape, hidden.dtype, hidden.device, tuple(others), tuple(kwargs))

    def _add(self, x: Tensor, name: str, device: torch.device) -> TensorForm:
        if x.device != device or x.layout is not torch.strided or x.is_nested:
            raise Declined(f"its argument {name} is not a dense tensor on {device}")
        is_mask = "mask" in name and (x.ndim == 4 or (x.ndim == 2 and x.dtype == torch.bool and x.shape[1] > 1))
        shape = (*x.shape[:-1], 1) if is_mask else tuple(x.shape)
        form = self._known[id(x)] = TensorForm(len(self.tensors), shape, x.dtype, is_mask)
        self.tensors.append(x)
        self.forms.append(form)
        return form
