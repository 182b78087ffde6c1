"""Splits a run's call into the tensors that a graph reads, and a key for all that is fixed at capture."""

from __future__ import annotations

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.batch.mask import DeferredMask, MaskRecipe, defer, recipe_of
from liger_autopatch.batch.structure import Structure
from liger_autopatch.core import _torch
from liger_autopatch.core._torch import allows_tf32
from liger_autopatch.core.dispatch.patched import PATCHED
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import quantised
from liger_autopatch.core.tracing.library import stock_of
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import map_tensors, tensors_in
from liger_autopatch.integrations.attention import is_sdpa, sdpa_backends
from liger_autopatch.layer.encoder_states import encoder_tokens
from liger_autopatch.layer.spec import LayerSpec, is_active_dropout
from liger_autopatch.layer.tokens import TAKE_SHAPES, MixesTokens, is_flash, rows_and_length
from .corners import Axes
from .documents import PackedCall, packing_places
from .policy import Kind

_matmul = torch.backends.cuda.matmul
_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is not aligned to this many bytes.
_EXACT = Axes()
_DEVICE, _REQUIRES_GRAD = operator.attrgetter("device"), operator.attrgetter("requires_grad")
_SHAPE_AND_GRAD = operator.attrgetter("shape", "requires_grad")
_MUTABLE = frozenset({list, dict, collections.OrderedDict, collections.UserDict})
# transformers hands these numbers to every layer, for the loss and for flash attention. They change with each batch.
_PASSED_THROUGH = frozenset({"num_items_in_batch", "max_length_q", "max_length_k", "max_seqlen"})


class GraphSpec(LayerSpec):
    """What a layer plan says about capturing its layers. Raises Declined if they cannot be captured."""

    def __init__(self, recording: Recording, layer: nn.Module, lends_keys: bool) -> None:
        super().__init__(recording, layer, lends_keys)
        # Eager attention is recorded as one node, whose formula is known only if the kernel takes it.
        self.has_eager_attention = not all(is_sdpa(stock_of(x.target)) or is_flash(x) for x in self.attentions)
        self.packing_places, self.has_flash = packing_places(recording), any(map(is_flash, self.attentions))
        if any(is_flash(x) and x.target not in PATCHED for x in self.attentions):
            raise Declined("its attention is flash_attention_forward, which may wait for the GPU")
        uses_sizes = any(x.sized and x.op not in TAKE_SHAPES and x.op != "attention" for x in recording.nodes)
        self.unread_numbers = frozenset() if uses_sizes else _PASSED_THROUGH
        self.why_exact = self.why_mixing  # If it is set, batches cannot be padded to a length bucket.
        shape, dropouts = recording.inputs[1].value.shape, filter(is_active_dropout, recording.nodes)
        if self.why_exact is None and any(len(shape) < 3 or x.value.shape[:2] != shape[:2] for x in dropouts):
            self.why_exact = "its dropout is not on rows of tokens, so a mask drawn for the real ones would not fit"
        self.own_axes = [Axes(dims) for dims in self.input_dims]
        self.last_outline: Callable[[], Outline | None] = lambda: None  # It becomes a weak reference.
        # If an encoder's states may be padded, these are the dimensions that count them in each input and output.
        self.encoder_dims: list[list[int]] | None = None
        self.output_encoder_dims: list[list[int]] = []
        with contextlib.suppress(MixesTokens):
            tokens = encoder_tokens(recording)
            self.encoder_dims = [*map(tokens.dims, self.input_values)]
            self.output_encoder_dims = [*map(tokens.dims, self.output_values)]


class GraphInput(NamedTuple):
    """A tensor to copy into a graph. A deferred mask makes several, such as the ends of each query's range of keys."""

    value: Tensor
    token_dim: int | None
    is_range: bool = False
    axes: Axes | None = None  # If it is set, the value fills only a corner of its buffer.


class Placement(NamedTuple):
    """The weights' addresses and strides, which are fixed at capture.

    Staged weights have no address of their own. Each has a number in its place, which tied weights share.
    """

    addresses: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    quantised: tuple[int, ...]  # the addresses of packed weights and their scales


def _numbered(weights: Sequence[Tensor]) -> Placement:
    """`id` is the last resort, since each call of it runs Python's audit hooks, and some libraries install one."""
    if len({*map(Tensor.data_ptr, weights)}) == len(weights):
        return Placement(tuple(range(len(weights))), (), ())
    numbers: dict[int, int] = {}
    return Placement(tuple([numbers.setdefault(id(x), len(numbers)) for x in weights]), (), ())


def _copy_if_mutable(value: Any) -> object:
    return value.copy() if type(value) in _MUTABLE else value


def is_dense(x: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions. A clone then has the same strides."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def _backend_settings() -> Hashable:
    """The global settings that make torch choose other kernels."""
    sums = _matmul.allow_bf16_reduced_precision_reduction, _matmul.allow_fp16_reduced_precision_reduction
    return sdpa_backends(), sums, allows_tf32()


class Outline:
    """All that a graph needs to know of a call's tensors, apart from the values of its hidden states.

    The layers of one pass mostly get the same masks and positions, and then share this. It lives only as long as their
    calls do, so it keeps no tensor alive.
    """

    def __init__(
        self, spec: GraphSpec, given: Sequence[Tensor], recipes: Sequence[MaskRecipe | None], signature: object,
        may_pad: bool, size_for: Callable[[int], int],
    ) -> None:  # fmt: skip
        hidden = given[0]
        self.spec, self.recipes, self._objects, self._signature = spec, recipes, (*given[1:], *recipes), signature
        self.is_padded = may_pad and self._masks_hide_padding()
        self.rows, self.length = rows_and_length(hidden.shape)
        # The second length is that of an encoder's states, or that of the batch from which a flat row's bias comes.
        self.axes = self._find_axes()
        others = [x.shape[axes.other[0]] for x, axes in zip(given, self.axes, strict=True) if axes.other]
        self.other_length, self.other_size = (others[0], size_for(others[0])) if others else (0, 0)
        inputs: list[GraphInput] = []
        self.facts: list[Hashable] = []  # These go into `LayerCall.work`.
        for x, recipe, is_read, is_bias, axes in zip(
            given, recipes, spec.is_read, spec.is_bias, self.axes, strict=True
        ):
            if not is_read:
                continue
            self.facts += (self.shape(x, axes, 1), x.requires_grad)
            if recipe is not None:
                inputs += self._read_mask(recipe)
            elif type(x) is DeferredMask or x.device != hidden.device:
                raise Declined("its mask may have been edited, or one of its arguments is on another device")
            elif is_bias or axes.other:
                inputs.append(GraphInput(x, None, axes=axes))
            else:
                inputs.append(GraphInput(x, axes.own[0] if axes.own else None))
        self.hidden_form, self.other_inputs = inputs[0][1:], inputs[1:]

    @staticmethod
    def of(spec: GraphSpec, given: Sequence[Tensor], may_pad: bool, size_for: Callable[[int], int]) -> Outline:
        """`given` are the call's tensors, whose dtypes and devices the plan's guards have checked."""
        recipes, last = [*map(recipe_of, given)], spec.last_outline()
        signature = may_pad, *map(_SHAPE_AND_GRAD, given)
        if (
            last is not None
            and last._signature == signature
            and all(map(operator.is_, last._objects, (*given[1:], *recipes)))
            and (not last.other_length or size_for(last.other_length) == last.other_size)
        ):
            return last
        outline = Outline(spec, given, recipes, signature, may_pad, size_for)
        spec.last_outline = weakref.ref(outline)
        return outline

    def _read_mask(self, recipe: MaskRecipe) -> list[GraphInput]:
        structure, ranges = recipe.structure, recipe.structure.ranges
        if structure.attends_in_rows:
            raise Declined("its attention puts the flat row back into the batch's rows")
        if recipe.flash is not None and not self.spec.has_flash:
            raise Declined("it reads flash attention's mask outside attention")
        self.facts += (recipe.flash and recipe.flash.reach, ranges.copies and ranges.copies.sources.shape[2])
        self.facts += (ranges.rows is None, recipe.fill, structure.has_empty_rows, structure.is_unpadded)
        places = [structure.places] if self.spec.may_drop and structure.places is not None else []
        self.facts.append(len(places))
        return [GraphInput(part, 1 if self.is_padded else None, True) for part in (*ranges.tensors(), *places)]

    def _masks_hide_padding(self) -> bool:
        """A query that sees no key may attend to all of them, and so to the padding. Under flash it gets zeros."""
        masks = [recipe for recipe, is_mask in zip(self.recipes, self.spec.is_mask, strict=True) if is_mask]
        return all(x is not None and (x.flash is not None or not x.structure.has_empty_rows) for x in masks)

    def _find_axes(self) -> Sequence[Axes]:
        """The dimensions of each of the call's tensors that are padded."""
        spec = self.spec
        axes = spec.own_axes if self.is_padded else [_EXACT] * len(spec.own_axes)
        if spec.encoder_dims is not None and self._masks_hide_padding():
            return [Axes(x.own, dims) for x, dims in zip(axes, spec.encoder_dims, strict=True)]
        if True in spec.is_bias and any(recipe and recipe.structure.ranges.rows for recipe in self.recipes):
            return [Axes((), (2, 3)) if is_bias else x for x, is_bias in zip(axes, spec.is_bias, strict=True)]
        return axes

    def shape(self, x: Tensor, axes: Axes, size: int) -> tuple[int, ...]:
        shape = [*x.shape]
        for dim in axes.own:
            shape[dim] = shape[dim] // self.length * size
        for dim in axes.other:
            shape[dim] = self.other_size
        return tuple(shape)


class LayerCall:
    """The call of a run of `layers`, with the arguments of the first. Each later one gets the result before it.

    Calls with equal `work` launch the same kernels for each layer, apart from their weights, and from their `length` if
    they can have bucket padding. If their `key` is equal too, they can share graphs.

    FSDP gathers a layer's weights into new memory for each pass. They are *staged*: copied into static buffers before
    each replay, as the inputs are. The key then names no address, and so is the same for all layers with one plan.
    """

    def __init__(
        self, spec: GraphSpec, kind: Kind, layers: Sequence[nn.Module], args: Args, kwargs: Kwargs, may_pad: bool,
        size_for: Callable[[int], int],
    ) -> None:  # fmt: skip
        """`size_for` gives the size to which a second length is padded."""
        # Later layers fill a cache or a dict with tensors whose autograd graph holds this call. Copies avoid a cycle.
        args, kwargs = spec.with_blank_cache(args, kwargs)
        if not _MUTABLE.isdisjoint(map(type, (*args, *kwargs.values()))):
            args, kwargs = tuple(map(_copy_if_mutable, args)), {name: _copy_if_mutable(x) for name, x in kwargs.items()}
        self.spec, self.kind, self.layers, self.args, self.kwargs = spec, kind, layers, args, kwargs
        hidden, given = args[1], tensors_in((*args[1:], *kwargs.values()))
        self.strides = None if hidden.is_contiguous() else hidden.stride()  # The result's strides may follow them.
        if self.strides and not is_dense(hidden):
            raise Declined("its hidden states overlap or have gaps in memory")
        may_pad = may_pad and spec.why_exact is None and not self.strides
        self.outline = outline = Outline.of(spec, given, may_pad, size_for)
        self.is_padded, self.rows, self.length = outline.is_padded, outline.rows, outline.length
        self.other_length, self.other_size = outline.other_length, outline.other_size
        self.inputs = [GraphInput(hidden, *outline.hidden_form), *outline.other_inputs]
        self.weights = [weight for layer in layers for weight in spec.weights(layer)]
        self.trained = tuple(map(_REQUIRES_GRAD, self.weights))
        self.is_staged = _torch.is_managed_by_fsdp(layers[0])
        if self.is_staged and (spec.quantised(layers[0]) or not {hidden.device}.issuperset(map(_DEVICE, self.weights))):
            raise Declined("its weights are sharded, and some are quantised or on another device")
        self.placement = _numbered(self.weights) if self.is_staged else self.find_placement()

        facts = [x for n, x in kwargs.items() if type(x) is int and n not in spec.unread_numbers] + outline.facts
        if spec.has_flash and "attention" not in running.scope.kernels:
            raise Declined("stock flash attention waits for the GPU, so it needs attention to be selected too")
        self.packed = PackedCall(spec.packing_places, given) if spec.packing_places else None
        if self.packed is not None:
            self.inputs += [GraphInput(x, 1 if self.is_padded else None, True) for x in self.packed.bounds]
            facts.append(bool(self.packed.bounds))
        self.work = (spec, kind, self.is_padded, self.strides, running.scope.kernels, _backend_settings(), *facts)
        self.key = self.work, self.trained, self.placement

    def find_placement(self) -> Placement:
        if self.is_staged:
            return self.placement
        packed: tuple[int, ...] = ()
        if modules := [module for layer in self.layers for module in self.spec.quantised(layer)]:
            with _torch.disable_torch_function():
                packed = tuple([x.data_ptr() for module in modules for x in quantised.tensors_of(module)])
        return Placement(tuple(map(Tensor.data_ptr, self.weights)), tuple(map(Tensor.stride, self.weights)), packed)

    def weight_layouts(self) -> tuple[object, ...]:
        """The weights' strides and alignment, on which kernels are specialised. Layers that are alike count once."""
        if self.is_staged:
            return self.trained, self.placement
        addresses, strides, packed = self.placement
        count, weights = max(len(addresses) // len(self.layers), 1), zip(strides, self.trained, strict=True)
        misaligned = [(at, x % _ALIGNMENT) for at, x in enumerate((*addresses, *packed)) if x % _ALIGNMENT]
        return frozenset((at % count, weight) for at, weight in enumerate(weights)), *misaligned

    def with_hidden(self, hidden: Tensor) -> LayerCall:
        other = object.__new__(LayerCall)
        vars(other).update(vars(self), args=(self.args[0], hidden, *self.args[2:]))
        other.inputs = [GraphInput(hidden, self.inputs[0].token_dim), *self.inputs[1:]]
        return other

    def differentiable(self) -> list[Tensor]:
        """The inputs and then the weights. A gradient is identified by its index in this list."""
        return [x.value for x in self.inputs] + self.weights

    def with_inputs(self, inputs: Sequence[Tensor], size: int | None) -> tuple[Args, Kwargs]:
        """The call's arguments with other tensors. With a `size`, they are a graph's own, and have that length."""
        supply, outline = iter(inputs), self.outline
        described = zip(outline.recipes, self.spec.is_read, outline.axes, strict=True)

        def replace(x: Tensor) -> Tensor:
            recipe, is_read, axes = next(described)
            if not is_read:  # Only the guards look at it.
                return x if size is None else torch.empty(outline.shape(x, axes, size), dtype=x.dtype, device=x.device)
            if recipe is None:
                return next(supply)
            old = recipe.structure
            tables = [next(supply) for _ in old.ranges.tensors()]
            places = next(supply) if self.spec.may_drop and old.places is not None else None
            if size is None:
                return x
            ranges = old.ranges.with_tensors(tables, outline.shape(x, axes, size)[-1])
            structure = Structure(ranges, old.has_empty_rows, False, is_unpadded=old.is_unpadded, places=places)
            return defer(recipe._replace(structure=structure), x.dtype)

        if (packed := self.packed) is not None and size is not None:
            return map_tensors((self.args, self.kwargs), lambda x: packed.marked(x, replace(x), inputs))
        return map_tensors((self.args, self.kwargs), replace)
