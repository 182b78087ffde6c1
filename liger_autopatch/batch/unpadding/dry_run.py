"""Shows, before a model call runs, that none of the results that its caller keeps depends on the padding.

A CPU copy of the model (`cpu_model.py`) runs a short padded batch, with each layer replaced by fixed random results.
Then it runs again with those results as `skipping.py` would pass them on. If what the caller keeps has the same bits,
the code around the layers ignores the padding. The layers' plans show that they keep it from the real tokens.

A short batch stands for all others only in the libraries' own code, so any other code ends the dry run.
In an encoder-decoder only the encoder's layers are replaced, and the decoder is part of the code around them.
`media.py` extends the proof to calls with images or audio.
"""

from __future__ import annotations

import functools
import inspect
import random
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.batch.padding import Padding
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch import checking, install
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.parallelism import ForOriginal, parallelism_of
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.selection import Kernels, selection
from liger_autopatch.core.threads import in_fresh_thread
from liger_autopatch.core.tracing.isolation import collector_paused
from liger_autopatch.core.tracing.library import has_base
from liger_autopatch.core.tracing.wrappers import OriginalsWrapper, SkippedWrappers, check_for
from liger_autopatch.core.trees import leaves_of, map_tensors, tensors_in
from liger_autopatch.integrations import bodies, sharding
from liger_autopatch.integrations.bodies import ROUTER_LOGITS
from liger_autopatch.integrations.patchers import package_of
from liger_autopatch.layer.biases import makes_bias
from liger_autopatch.layer.plan import LayerPlan, LayerPlans, is_layer
from liger_autopatch.ops.attention.flash_rows import flash_as_formula
from liger_autopatch.ops.scan.pattern import separated
from liger_autopatch.reporting import with_cause
from . import media
from .batch import Reads, before_labelled, first_column, labelled, last_token, needed_by
from .callers import Root
from .cpu_model import REAL, CpuModel, DryRunMode
from .flat import FlatSpec, find_plan, find_spec, row_numbers, takes_documents
from .skipping import LayerStep

RETURNS_PADDING = "the script gets its padded positions, so forward computes them"
WRAPPED_LAYER = "a layer has a forward of its own, which may move, offload or read the padded positions"
_ROUNDING = 1e-5  # the relative error of one token after one layer in fp32
_HEADS: tuple[tuple[Reads, ...], ...] = (
    (before_labelled,), (last_token,), (first_column,), (labelled,), (labelled, first_column),
)  # fmt: skip


class Proof(NamedTuple):
    steps: tuple[LayerStep, ...]
    heads: tuple[Reads, ...]  # These find the padded positions that the model does read.
    has_scans: bool
    scans_ignore_padding: bool  # The scans give a row's first real token the state of a new row.
    functions: tuple[tuple[dict, str, object], ...]  # the globals through which the dry run called its code
    wrappers: SkippedWrappers  # A layer's own guards would notice a change only after others had skipped the padding.
    makes_bias: bool  # The layer before the first step keeps its padding, because it makes the others' bias.
    # This is None for text alone. A call with media also needs the proof for its `media.outline` at the first layer.
    by_outline: dict[Hashable, Proof] | None

    def holds(self) -> bool:
        is_same_code = all(scope.get(name) is function for scope, name, function in self.functions)
        return is_same_code and self.wrappers.still_pass()

    def covers(self, padding: Padding) -> bool:
        return not self.has_scans or padding.is_on_the_right or (self.scans_ignore_padding and padding.needs_no_pad)


class _OriginalsHook(ForOriginal):
    """Calls `hook` as if it were on the original module."""

    def __init__(self, original: nn.Module, hook: Callable[..., None]) -> None:
        self.original, self._hook = original, hook

    def __call__(self, _copy: nn.Module, *seen: object) -> None:
        self._hook(self.original, *seen)


class _RecordedCall(NamedTuple):
    """A layer's call in the first run."""

    step: LayerStep
    given: list[Tensor]
    result: object
    routed: list[Tensor]


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_layer(child) else layers_of(child)


def layer_forward(layer: nn.Module, kernels: Kernels, kernel: str) -> PatchedFunction:
    """The dispatcher that gets the layer's arguments as its caller gave them."""
    forward = inspect.unwrap(type(layer).forward, stop=lambda f: f in PATCHED or package_of(f) != "transformers")
    patched = PATCHED.get(forward)
    if patched is None or kernel not in selection.for_call(patched.site, layer, kernels):
        raise Declined(f"its {type(layer).__name__} has a `forward` that is not patched")
    return patched


def _leaves(value: object) -> list[object]:
    items = leaves_of(list(value.values()) if isinstance(value, Mapping) else value)
    return [leaf for item in items for leaf in (_leaves(item) if isinstance(item, Mapping) else [item])]


def _is_media(value: object) -> bool:
    """Whether the short batch has no values for it. A `ModelOutput` holds features that the script has computed."""
    return value.is_meta if isinstance(value, Tensor) else has_base(value, "ModelOutput")


class _DryRun:
    def __init__(
        self, root: Root, model: nn.Module, kernels: Kernels, names: set[str], real: list[media.RunningFunction] | None
    ) -> None:
        """`model` is the root or a part of it, and holds the layers. `real` describes the real call's first layer."""
        self.root, self.kernels, self.cpu_model = root, kernels, CpuModel(root.model)
        self.pad_id = bodies.text_setting(model, "pad_token_id")
        self.encoder = bodies.encoder_of(model)
        short = self.cpu_model.short_arguments(root.arguments, self.pad_id, self.encoder is not None)
        self.arguments = {name: x for name, x in short.items() if not any(map(_is_media, leaves_of(x)))}
        self.real, self.has_media = real, len(self.arguments) < len(short)
        self.names, self.mode = names, DryRunMode(self.cpu_model)
        self.calls: list[_RecordedCall] = []
        self.at = 0  # the number of layer calls so far in this run
        self.padding: Padding | None = None  # It is None in the first run.
        self.has_scans, self.scans_ignore_padding = False, True
        self.functions: dict[object, tuple[dict, str, object]] = {}
        self._buffers: list[tuple[Tensor, int]] = []  # the buffers' versions at the first layer's call
        self._foreign: Declined | None = None
        self._plans: dict[PatchedFunction, LayerPlans] = {}
        self._examples: dict[LayerPlan, tuple[object, list[Tensor]]] = {}
        self._latest: tuple[Tensor, int] | None = None  # the last layer's hidden states, and their version
        self.wrappers = SkippedWrappers()
        self._bias_maker: nn.Module | None = None
        layers = list(layers_of(self.encoder or model))
        self._unseen = {self.cpu_model.copy(layer) for layer in layers_of(model) if layer not in layers}
        for layer in self._unseen:
            layer.register_forward_pre_hook(lambda layer, _: self._unseen.discard(layer))
        for layer in layers:
            for inner in map(sharding.unwrapped, layer.modules()):
                if "forward" in vars(inner):
                    vars(self.cpu_model.copy(inner))["forward"] = self._wrapper_of(inner)
            vars(self.cpu_model.copy(layer))["forward"] = functools.partial(self._layer, layer)
        for module in filter(bodies.is_watched, root.model.modules()):
            self.cpu_model.copy(module).register_forward_hook(_OriginalsHook(module, self._require_upstream))
        self.cpu_model.copy(model).register_forward_pre_hook(_OriginalsHook(model, self._require_upstream))

    def _wrapper_of(self, module: nn.Module) -> OriginalsWrapper:
        device = self.root.arguments["attention_mask"].device
        return OriginalsWrapper(module, self.cpu_model.copy(module), device, self.wrappers)

    def _require_upstream(self, module: nn.Module, *seen: object) -> None:
        if self.at and isinstance(module, nn.Embedding) and seen[0]:  # Checkpointing hooks a decoder's embedding.
            self.mode.terms += [x.clone() for x in tensors_in(seen)]
        elif self.at:
            name, under = type(module).__name__, bodies.watching_parallelism(module)
            raise Declined(f"a hook or a compiler on its {name} would see the padded positions{under}")

    def _require_library(self, frame: FrameType, event: str, _: object) -> None:
        """Python calls this before it runs any function."""
        if event != "call" or frame.f_code in self.functions:
            return
        scope, name = frame.f_globals, frame.f_code.co_name
        if bodies.is_library(scope.get("__name__", "")):
            self.functions[frame.f_code] = scope, name, scope.get(name)
            self.names.update(frame.f_code.co_names, [x for x in frame.f_code.co_consts if isinstance(x, str)])
            return
        outer: FrameType | None = frame
        while outer is not None and not outer.f_globals.get("__name__", "").startswith(("importlib", "logging")):
            outer = outer.f_back
        if outer is None:
            self._foreign = Declined(f"it runs {name} of {scope.get('__name__')}, which may use the padded positions")
            raise self._foreign

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        sys.setprofile(None)  # A layer's code may be anyone's, since its plan shows all that it does.
        if not self.at and self._makes_bias(layer, args, kwargs):  # No padding has been skipped before it.
            result = type(layer).forward(self.cpu_model.copy(layer), *args, **kwargs)
            sys.setprofile(self._require_library)
            return result
        if not self.at:
            self._buffers = self._buffer_versions()
            if self.real is not None:
                media.hand_over(self.real, self.cpu_model.copy(self.root.model))
        if self.padding is None:
            earlier = len(self.mode.terms)
            self.calls.append(self._learn(layer, args, kwargs))
            del self.mode.terms[earlier:]  # Only the first run looks inside the layers.
        call, self.at = self.calls[self.at], self.at + 1
        given = tensors_in((args, kwargs))
        result, routed = map_tensors((call.result, call.routed), Tensor.clone)
        if (padding := self.padding) is not None:
            if call.step.layer != id(layer) or not all(map(self._is_same_where_needed, given, call.given)):
                raise Declined("the code between its layers mixes padding and real tokens")
            own = [x for at, x in enumerate(tensors_in(result)) if at not in call.step.passed_on]
            flat = {id(x): padding.take(x) for x in own}
            flat |= {id(x): padding.fill(flat[id(x)]) for x in own[call.step.stays_flat :]}
            result = map_tensors(result, lambda x: flat.get(id(x), x))
            routed = [padding.fill(padding.take(x.view(*REAL.shape, -1))).view_as(x) for x in routed]
        bodies.collected_outputs().get(ROUTER_LOGITS, []).extend(routed)
        hidden = tensors_in(result)[0]
        self._latest = hidden, _torch.version_of(hidden)
        sys.setprofile(self._require_library)
        return result

    def _makes_bias(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        """Only the first layer may. Any other would have to keep its padding too."""
        if self.padding is None and self._bias_maker is None and "forward" not in vars(layer):
            patched = layer_forward(layer, self.kernels, "unpad")
            plans = self._plans.setdefault(patched, LayerPlans(patched.stock))
            if makes_bias(
                find_plan(plans, *install.bind(patched, (self.cpu_model.copy(layer), *args), kwargs)).recording
            ):
                self._bias_maker = layer
        return layer is self._bias_maker

    def _is_same_where_needed(self, x: Tensor, before: Tensor) -> bool:
        assert self.padding is not None
        if before.shape[:2] == REAL.shape and not x.is_meta:
            x, before = (self.padding.take(y) if y.shape == before.shape else y for y in (x, before))
        return x.is_meta or torch.equal(x, before)

    def _learn(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> _RecordedCall:
        patched, copy = layer_forward(layer, self.kernels, "unpad"), self.cpu_model.copy(layer)
        if "forward" in vars(layer):
            check = check_for(args, kwargs)
            if check is None or not self._wrapper_of(layer).passes(check.call):
                raise Declined(WRAPPED_LAYER + parallelism_of(layer))
        given, has_scans = [x.clone() for x in tensors_in((args, kwargs))], takes_documents(patched, layer)
        kwargs = kwargs | {DOCUMENTS: row_numbers(REAL)} if has_scans else kwargs
        args, kwargs = install.bind(patched, (copy, *args), kwargs)
        plan, spec = find_spec(self._plans.setdefault(patched, LayerPlans(patched.stock)), args, kwargs)
        if args[1].shape[:2] != REAL.shape:
            raise Declined("its layers get other tokens than its mask describes")
        for mask, is_mask in zip(tensors_in((args, kwargs)), spec.is_mask, strict=True):
            mask = mask[:, None, None] if is_mask and mask.ndim == 2 else mask  # Flash attention's is only the padding.
            if is_mask and ((mask if mask.dtype == torch.bool else mask == 0) & ~REAL[:, None, None]).any():
                raise Declined("its mask does not hide the padding")
        if plan not in self._examples:
            with self.cpu_model.with_cheap_experts(copy):
                self._examples[plan] = self._example(patched, spec, args, kwargs)
        if self._latest is not None and args[1] is self._latest[0] and _torch.version_of(args[1]) == self._latest[1]:
            self.calls[-1] = self.calls[-1]._replace(step=self.calls[-1].step._replace(stays_flat=True))
        step = LayerStep(id(layer), patched, list(self._examples).index(plan), has_scans, False, spec.passed_on)
        return _RecordedCall(step, given, *map_tensors(self._examples[plan], self._random_like))

    def _example(
        self, patched: PatchedFunction, spec: FlatSpec, args: Args, kwargs: Kwargs
    ) -> tuple[object, list[Tensor]]:
        """A layer's result and its router logits, from a real run that also tries its scans."""

        def run(**others: Tensor) -> object:
            given, named = spec.with_blank_cache(args, kwargs | others)
            return patched.stock(*given, **named)

        routed, before = list[Tensor](), separated.calls
        with bodies.collecting({ROUTER_LOGITS: routed if ROUTER_LOGITS in bodies.collected_outputs() else None}):
            result = run()
        if separated.calls - before < spec.scans:
            raise Declined("its convolutions or scans cannot be told where a row ends")
        if spec.scans:
            with bodies.collecting({ROUTER_LOGITS: None}):
                apart = run(**{DOCUMENTS: 2 * row_numbers(REAL) + REAL})  # Padding is a document of its own here.
            ours, stock = (tensors_in(x)[0][REAL] for x in (apart, result))
            self.has_scans = True
            self.scans_ignore_padding &= bool(((ours - stock).norm(dim=1) <= _ROUNDING * stock.norm(dim=1)).all())
        return result, routed

    def _buffer_versions(self) -> list[tuple[Tensor, int]]:
        return [(x, _torch.version_of(x)) for x in self.cpu_model.copy(self.root.model).buffers()]

    def _random_like(self, x: Tensor) -> Tensor:
        return self.cpu_model.normal(*x.shape) if x.is_floating_point() else torch.arange(x.numel()).view_as(x) % 2

    def _run(self) -> list[object]:
        """Runs the model, and returns what its caller keeps."""
        self.at, self.mode.terms, state = 0, [], random.getstate()
        try:
            with self.mode:
                sys.setprofile(self._require_library)
                result = self.cpu_model.copy(self.root.model)(**map_tensors(self.arguments, Tensor.clone))
        finally:
            sys.setprofile(None)
        if self._foreign is not None:  # The model's code has caught the exception.
            raise self._foreign
        if random.getstate() != state:
            random.setstate(state)
            raise Declined("it draws random numbers in Python, and so may take another path at every call")
        if not self.at or self.at != len(self.calls):
            raise Declined("it has no stack of layers that it always runs")
        if self._unseen and self.encoder is not None:
            raise Declined("its decoder does not always run all of its layers")
        if [(id(x), at) for x, at in self._buffers] != [(id(x), at) for x, at in self._buffer_versions()]:
            raise Declined("it keeps statistics in a buffer, and those may count the padding")
        if self.root.keeps_only_loss:
            result = result["loss"] if isinstance(result, dict) else result[0]
        return [*_leaves(result), *self.mode.terms]

    def prove(self) -> Proof:
        kept = self._run()
        if any(not isinstance(x, Tensor | int | float | None) for x in kept):
            raise Declined(RETURNS_PADDING)
        tried: list[Tensor] = []
        for heads in _HEADS if self.encoder is None else [()]:
            needed = needed_by(heads, REAL, self.arguments, self.pad_id)
            if not any(torch.equal(needed, other) for other in tried):
                tried.append(needed)
                self.padding = Padding(REAL, needed, REAL.device)
                if _are_same(self._run(), kept):
                    steps = tuple(call.step for call in self.calls)
                    functions = tuple(found for found in self.functions.values() if found[2] is not None)
                    scans = self.has_scans, self.scans_ignore_padding
                    bias = self._bias_maker is not None
                    return Proof(steps, heads, *scans, functions, self.wrappers, bias, {} if self.has_media else None)
        raise Declined(RETURNS_PADDING)


def _are_same(ours: Sequence[Any], stock: Sequence[Any]) -> bool:
    """A NaN is not the same as anything, so it cannot hide a difference."""
    pairs = zip(ours, stock, strict=False)
    return len(ours) == len(stock) and all(torch.equal(a, b) if isinstance(b, Tensor) else a == b for a, b in pairs)


def _prove_in_thread(start: Callable[[], _DryRun]) -> Proof:
    # A finaliser that the garbage collector ran would look like the model's own code.
    with checking.against_stock(), flash_as_formula(), torch.no_grad(), torch.random.fork_rng([]), collector_paused():
        return start().prove()


def prove(root: Root, model: nn.Module, names: set[str], is_at_layer: bool = False) -> Proof | str:
    """How calls like this one can do without their padding, or why they cannot. No other rank takes part.

    The names in the code that runs are added to `names`. `is_at_layer` says that the real call has reached its first
    layer, so that what it has made of its media is known.
    """
    try:
        functions = media.running_functions(root.model, root.arguments["attention_mask"].shape) if is_at_layer else None
        start = functools.partial(_DryRun, root, model, running.scope.kernels, names, functions)
        return in_fresh_thread(functools.partial(_prove_in_thread, start))
    except Declined as reason:
        return str(reason)
    except Exception as error:  # Training must go on, whatever the model's code has raised.
        return with_cause("its dry run on a short batch failed", error)
