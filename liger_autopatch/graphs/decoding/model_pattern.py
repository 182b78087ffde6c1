"""Serves a model's whole one-token call from graphs, in a `generate` loop that runs only library code.

Once graphs serve all of the layers, one more token shows that the model changes none of its modules and draws no random
numbers. The next token captures its code, and compares the graphs' results with that code's. Later tokens are replayed.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, Args, Kwargs, ScopeVar
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.runtime import Declined, Unsupported
from liger_autopatch.core.tracing import kv_cache
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.integrations.bodies import CACHE_NAMES, collected_outputs
from liger_autopatch.integrations.caches import Cache
from liger_autopatch.integrations.models import is_model_class
from ..check import compare, tolerance_for
from . import check, graph
from .generation import ClosedLoop, current_generation
from .graph import Places, RunGraph
from .model_graphs import ModelGraphs, TokenCall, modules_around
from .pattern import NO_MEMORY
from .runs import DecodingRun

# Capturing takes about as long as this many tokens save, for each run of layers.
LEAST_TOKENS = 16
MOST_RUNS = 4  # Each run costs the CPU a share of what the model's own code would.
_IS_INSIDE = ScopeVar(False)  # An enclosing model has been asked already.


class _ModuleState:
    """It goes stale when a module's attribute or buffer is set, its container grows, or its tensor is edited."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.values = [x for module in modules for table in (vars(module), module._buffers) for x in table.values()]
        self.counts = [len(x) for x in self.values if isinstance(x, list | dict | set)]
        self.counts += _torch.versions_of(x for x in self.values if isinstance(x, Tensor))

    def is_current(self) -> bool:
        now = _ModuleState(self.modules)
        return now.counts == self.counts and list(map(id, now.values)) == list(map(id, self.values))


class _Progress:
    """How far one call of `generate` has come toward replaying a model whose layers these runs serve."""

    def __init__(self, model: nn.Module, runs: list[DecodingRun]) -> None:
        self.runs = runs
        self.layers: list[RunGraph] = [run.graph for run in runs if run.graph is not None]
        self.snapshot = _ModuleState(modules_around(model, self.layers))
        self.graphs: ModelGraphs | None = None
        self.is_declined = self.has_drawn = False

    def watch(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        """Runs a token, and notes whether it draws random numbers. LayerDrop draws them on the CPU."""
        generators = self.runs[0].members[0].pool.device.generator, torch.default_generator
        before = [x.get_state() for x in generators]
        results = proceed(args, kwargs)
        self.has_drawn = not all(map(torch.equal, before, [x.get_state() for x in generators]))
        return results

    def decline(self, cause: object) -> str:
        """Returns the reason for the report."""
        self.is_declined, self.graphs = True, None
        reason, line_break, error = f"only its layers are captured, since {cause}".partition("\n")
        return reporting.harmless(reason) + line_break + error

    def is_usable(self) -> bool:
        """The layers go their own way while a graph of theirs is being checked against stock."""
        return [run.graph for run in self.runs] == self.layers and not any(map(check.is_wanted, self.layers))


class ModelDecoder(Wrapper):
    kernel = "decode"

    def __init__(self, patched: PatchedFunction, pattern: Pattern) -> None:
        self.patched, self.pattern = patched, pattern
        self._cache_at = [at for at, name in enumerate(patched.names) if name in CACHE_NAMES]
        self._tokens_at = [at for at, name in enumerate(patched.names) if name in ("input_ids", "inputs_embeds")]

    def _cache_in(self, args: Args) -> Cache | None:
        return next((args[at] for at in self._cache_at if kv_cache.is_dynamic(args[at])), None)

    def find(self, args: Args, kwargs: Kwargs) -> ModelDecoder | None:
        if torch.is_grad_enabled() or _IS_INSIDE.get() or DECODING_GRAPH.get() is not None:
            return None
        lengths = [args[at].shape[1:2] for at in self._tokens_at if isinstance(args[at], Tensor)]
        return self if lengths == [(1,)] and self._cache_in(args) is not None else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        _IS_INSIDE.set(True)
        (remaining, loop), model, cache = current_generation(), args[0], self._cache_in(args)
        if loop is None:
            return proceed(args, kwargs)
        progress: _Progress | None = loop.models.get((model, id(cache)))
        runs = [ahead.run for ahead in loop.ahead.values() if ahead.cache is cache]
        if runs and (progress is None or runs != progress.runs):
            if len(runs) <= MOST_RUNS and remaining >= LEAST_TOKENS * len(runs):
                loop.models[model, id(cache)] = progress = _Progress(model, runs)
                return progress.watch(proceed, args, kwargs)
            return proceed(args, kwargs)
        if progress is None or progress.is_declined or not progress.is_usable():
            return proceed(args, kwargs)
        self.health = self.patched.health(self.kernel)
        results = attempt(self.health, self._serve, None, (progress, loop, proceed, args, kwargs), counts=False)
        return proceed(args, kwargs) if results is None else results

    def _serve(self, progress: _Progress, loop: ClosedLoop, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        arguments, cache = dict(zip(self.patched.names[1:], args[1:], strict=True), **kwargs), self._cache_in(args)
        try:
            call = TokenCall.of(arguments, cache)
            with progress.layers[0].pool.lock:
                if progress.graphs is not None:
                    return self._replay(progress, loop, call, commits=True)
                ours = self._capture(progress, loop, args[0], call)
        except Unsupported as reason:
            raise Declined(progress.decline(reason)) from None
        except torch.OutOfMemoryError:
            raise Declined(progress.decline(NO_MEMORY)) from None
        results = proceed(args, kwargs)
        self._compare(progress, ours, results)
        return results

    def _capture(self, progress: _Progress, loop: ClosedLoop, model: nn.Module, call: TokenCall) -> object:
        """Returns the new graphs' results for this token, and leaves the cache as it was."""
        if not progress.snapshot.is_current():
            raise Declined("its code changes its modules")
        if progress.has_drawn:
            raise Declined("it draws random numbers")
        if collected_outputs():  # A decorator around this `forward` would miss what its hooks collect.
            raise Declined("its layers' outputs are collected outside its own code")
        try:
            progress.graphs = ModelGraphs(self.patched, model, call, progress.layers)
            return self._replay(progress, loop, call, commits=False)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Generation must go on, whatever the model's code has made of the stand-ins.
            raise Declined(reporting.with_cause("its own code could not be captured", error)) from error

    def _replay(self, progress: _Progress, loop: ClosedLoop, call: TokenCall, commits: bool) -> object:
        """Without `commits`, the cache stays as it was."""
        assert progress.graphs is not None
        places: list[Places] = []
        for run, layers in zip(progress.runs, progress.layers, strict=True):
            ahead = loop.ahead.pop(layers.members[0].layer(), None)  # type: ignore[arg-type]
            is_current = ahead is not None and ahead.run is run and ahead.is_current(call.cache)
            if located := ahead.places if is_current else graph.locate(layers.members, call.cache):
                places.append(located)
        if len(places) < len(progress.runs) or (found := progress.graphs.replay(call, places)) is None:
            raise Declined("its arguments change with the length")
        if commits:
            for run, layers, launch in zip(progress.runs, progress.layers, found[1], strict=True):
                for at in range(len(layers.members)):
                    layers.commit(launch, at)
                run.count_token()
                run.prepare_next_token(loop, launch)
            progress.graphs.counts.count()
            self.health.count_kernel()
        return found[0]

    def _compare(self, progress: _Progress, ours: object, results: object) -> None:
        """A difference may be a router's tie, so the next call of `generate` tries again."""
        found, expected = (tensors_in(dict(x) if isinstance(x, dict) else x) for x in (ours, results))
        try:
            compare("result", found, expected, tolerance_for(progress.layers[0].members[0].hidden))
            self.health.entry.formula = "CUDA graphs of one token's whole call"
        except (WrongResult, Declined):
            self.health.count_stock(progress.decline("graphs of its own code did not match that code"))
        except torch.OutOfMemoryError:
            self.health.count_stock(progress.decline(NO_MEMORY))


class ModelDecodePattern(Pattern):
    kernels = ("decode",)
    replaces = helps_decoding = False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_model_class(type(module)) and not set(CACHE_NAMES).isdisjoint(patched.names)

    def finder(self, patched: PatchedFunction) -> ModelDecoder:
        return ModelDecoder(patched, self)
