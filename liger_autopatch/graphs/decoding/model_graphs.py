"""Graphs of a model's own code around its layers, with which a token needs none of the model's Python.

One graph comes before each run of layers, and fills that run's inputs. The last computes the model's results. Each is
captured from the start of `forward`, with the earlier layers answered by their runs' outputs, so none of them needs
another's intermediate results. They last for one call of `generate`, and so need no guards of their own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.cuda import CUDAGraph

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch import exposure
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, Args, Kwargs, running
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.library import is_transformers
from liger_autopatch.core.trees import map_leaves
from liger_autopatch.integrations.caches import Cache
from liger_autopatch.layer.eager import CallModes
from .. import policy
from ..counts import uncounted
from . import forms, graph
from .forms import Part, StepTensors, TensorForm
from .generation import refusing_script_code
from .graph import Places, RunGraph
from .lengths import HiddenLength, mask_for
from .member import serve_linear_layers

_PADDING = "attention_mask"
_MOST_BYTES = 2**20  # The arguments are copied at every token.
_COPIES_OF_RESULTS = 4  # Scaling or capping the logits makes about this many tensors of their size.


class TokenCall(NamedTuple):
    """The arguments of a model's one-token call."""

    form: Hashable  # It describes all but the padding mask, and the cache's contents.
    tensors: list[Tensor]
    padding: Tensor | None
    cache: Cache

    @classmethod
    def of(cls, arguments: Kwargs, cache: Cache) -> TokenCall:
        tensors, padding = list[Tensor](), arguments.get(_PADDING)
        if padding is not None and (type(padding) is not Tensor or padding.ndim != 2):
            raise Declined("its mask is not one value for each token")

        def describe_other(value: object) -> Hashable:
            if value is cache:
                return Part.CACHE
            if type(value) is not Tensor or value.nbytes > _MOST_BYTES:
                raise Declined(f"it is given a large tensor, or a {type(value).__name__}")
            tensors.append(value)
            return TensorForm(len(tensors) - 1, tuple(value.shape), value.dtype)

        return cls(
            forms.describe({**arguments, _PADDING: padding is not None}, describe_other), tensors, padding, cache
        )


class _InputsLoaded(BaseException):
    """Ends the model's code at a run's first layer. No `except Exception` in that code can catch it."""


class _Stage(NamedTuple):
    run: RunGraph
    loader: CUDAGraph  # the graph that fills the run's inputs
    most_keys: dict[TensorForm, float]  # for each of the run's masks


class _Rehearsal:
    """Runs the model's code on static buffers, with its layers answered by their runs' outputs."""

    def __init__(
        self,
        patched: PatchedFunction,
        model: nn.Module,
        call: TokenCall,
        runs: Sequence[RunGraph],
        around: list[nn.Module],
    ) -> None:
        self.patched, self.model, self.call, self.runs, self.around = patched, model, call, runs, around
        self.first = first = runs[0].members[0]
        if any(x.device != first.hidden.device for x in (*call.tensors, call.padding) if x is not None):
            raise Declined("it is given tensors on another device than its layers'")
        self.inputs, self.modes = [x.clone() for x in call.tensors], CallModes.current(first.hidden.device.type)
        self.length = HiddenLength(_as_boolean(call, first.hidden), call.cache)
        self.given = StepTensors()
        self._answered = 0

    def run(self, until: RunGraph | None = None) -> object:
        """Returns the model's results, or else stops once it has loaded the inputs of `until`."""
        arguments = cast(Kwargs, forms.build(self.call.form, self.inputs, self.length.cache))
        arguments[_PADDING] = self.length.mask if arguments[_PADDING] else None
        if self.call.padding is None and _PADDING not in self.patched.names:
            del arguments[_PADDING]
        self.given, self._answered = StepTensors(), 0
        with self.modes.entered(with_gradients=False), contextlib.suppress(_InputsLoaded):
            scope = running.scope
            DECODING_GRAPH.set(self.first.counters)
            exposure.IS_IN_GRAPH.set(True)
            serve_linear_layers(self.around)
            answers = [(run, at, result) for run in self.runs for at, result in enumerate(run.static_results)]
            for turn, (run, at, result) in enumerate(answers):
                answer = functools.partial(self._answer, turn, None if at else run, until, result)
                scope.override(run.members[at].code.patched, run.members[at].layer(), answer, takes_keywords=True)
            try:
                results = self.length.run(lambda: self.patched.stock(self.model, **arguments))
            finally:
                scope.overrides.clear()
            if self._answered != len(answers):
                raise Declined("it leaves out some of its layers")
            return results
        return None

    def _answer(
        self, turn: int, begun: RunGraph | None, until: RunGraph | None, result: object, args: Args, kwargs: Kwargs
    ) -> object:
        if turn != self._answered:
            raise Declined("it calls its layers in another order")
        self._answered += 1
        if begun is not None:
            (args, kwargs), first = map_leaves((args, kwargs), self.length.revealed), begun.members[0]
            if self.given.form_of(first.code.patched.names, args, kwargs, self.length.cache) != first.form.call:
                raise Declined("its layers get other arguments when it is captured")
            if begun is until:
                begun.load_inputs(args[1], self.given.tensors)
                raise _InputsLoaded
        return map_leaves(result, lambda x: self.length.cache if x is Part.CACHE else x)

    def most_keys(self, run: RunGraph) -> dict[TensorForm, float]:
        built = {id(x.stock): x.most_keys for x in self.length.built}
        masks = {x.mask: id(self.given.tensors[x.mask.slot]) for x in run.members if x.mask is not None}
        if not built.keys() >= set(masks.values()):
            raise Declined("its layers get a mask that transformers did not build")
        return {form: built[identity] for form, identity in masks.items()}


def _as_boolean(call: TokenCall, hidden: Tensor) -> Tensor:
    if call.padding is not None:
        return call.padding.bool()
    return hidden.new_ones((len(hidden), call.cache.get_seq_length() + 1), dtype=torch.bool)


def modules_around(model: nn.Module, runs: Sequence[RunGraph]) -> list[nn.Module]:
    """The model's modules, but for the runs' layers and what those hold."""
    layers = {id(member.layer()) for run in runs for member in run.members}
    found = [model]
    for module in found:
        found += [child for child in module.children() if id(child) not in layers]
    return found


class ModelGraphs:
    """Raises Declined unless the model's code is the same for every token. Hold the pool's lock for its methods."""

    def __init__(self, patched: PatchedFunction, model: nn.Module, call: TokenCall, runs: Sequence[RunGraph]) -> None:
        self.form, self.pool, self._hidden = call.form, runs[0].pool, runs[0].members[0].hidden
        self._outputs: list[Tensor] = []
        if any(a.order > b.order for a, b in itertools.pairwise(runs)):
            raise Declined("the graph of its later layers could overwrite the results of its earlier ones")
        around = modules_around(model, runs)
        weights = [x for module in around for x in (*module.parameters(False), *module.buffers(False))]
        self._memory = [x.untyped_storage() for x in weights]  # Another thread could free what the graphs read.
        with torch.inference_mode(False), torch.no_grad():
            rehearsal = _Rehearsal(patched, model, call, runs, around)
            self._inputs = rehearsal.inputs
            with uncounted():
                self._warm_up(rehearsal)
                most_keys = [rehearsal.most_keys(run) for run in runs]
                loaders = [self._capture(functools.partial(rehearsal.run, run)) for run in runs]
            with uncounted() as self.counts:
                self._last = self._capture(lambda: self._keep(rehearsal.run(), rehearsal.length.cache))
        self._stages = list(map(_Stage, runs, loaders, most_keys))
        unmasked = [x.most_keys for x in rehearsal.length.built if x.stock is None]
        self._is_unmasked, self._most_tokens = bool(unmasked), min(unmasked, default=math.inf)

    def _warm_up(self, rehearsal: _Rehearsal) -> None:
        """Stock's mask builders wait for the GPU, so only the second run, which skips them, is watched for that."""
        device, versions = self.pool.device, _torch.versions_of(self._inputs)
        with refusing_script_code():
            self._keep(rehearsal.run(), rehearsal.length.cache)
        # The pool keeps this memory after `generate` has returned.
        if _COPIES_OF_RESULTS * sum(x.nbytes for x in self._outputs) > policy.memory_budget(device.memory()[0], 0):
            raise Declined("its logits would take too much of the graphs' memory")
        with device.refusing_syncs():
            rehearsal.run()
        if versions != _torch.versions_of(self._inputs):
            raise Declined("it edits its arguments")

    def _capture(self, work: Callable[[], object]) -> CUDAGraph:
        return self.pool.capture(work, lets_others_draw=True)

    def _keep(self, results: object, cache: Cache) -> None:
        if not (isinstance(results, dict) and is_transformers(type(results))):
            raise Declined(f"it returns a {type(results).__name__}")
        self._kind, (self._result, self._outputs) = type(results), forms.of_results(dict(results), cache)

    def _launches(self, call: TokenCall, places: Sequence[Places], padding: Tensor) -> list[graph.Launch] | None:
        launches = []
        for stage, found in zip(self._stages, places, strict=True):
            if any(keys > stage.most_keys[form] for form, keys in found.readers):
                return None
            masks = {form.slot: mask_for(padding, keys, form.dtype) for form, keys in found.readers}
            if (launch := graph.prepare(found, self._hidden, masks, call.cache, [])) is None:
                return None
            launches.append(launch)
        return launches

    def replay(self, call: TokenCall, places: Sequence[Places]) -> tuple[object, list[graph.Launch]] | None:
        """The model's results, and what each run must commit. Returns None if the graphs do not fit this token."""
        tokens, given = call.cache.get_seq_length() + 1, call.padding
        if call.form != self.form or tokens > self._most_tokens:
            return None
        if given is not None and (given.shape != (len(self._hidden), tokens) or given.device != self._hidden.device):
            return None
        if self._is_unmasked and given is not None and not given.all():  # Stock waits for the same answer.
            return None
        _torch.copy_each(self._inputs, call.tensors)
        self._stages[0].loader.replay()  # The GPU runs this while the masks are made.
        if (launches := self._launches(call, places, _as_boolean(call, self._hidden))) is None:
            return None
        for at, (stage, launch) in enumerate(zip(self._stages, launches, strict=True)):
            if at:
                stage.loader.replay()
            stage.run.replay_loaded(launch.table)
        self._last.replay()
        results = cast(Kwargs, forms.build(self._result, [x.clone() for x in self._outputs], call.cache))
        return self._kind(**results), launches
