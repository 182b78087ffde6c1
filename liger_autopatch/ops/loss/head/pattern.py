"""Wraps a whole model's forward, during which its output head returns deferred logits."""

from __future__ import annotations

import collections
import weakref

import torch
from torch import Tensor, nn

from liger_autopatch.config import KERNELS
from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.children import is_unhooked, patched_forward
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar, running
from liger_autopatch.core.selection import Kernels, selection
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations import replaced, sharding
from liger_autopatch.integrations.models import head_layers
from liger_autopatch.integrations.peft import has_lora, has_trainable_tokens
from liger_autopatch.ops.embedding.tied import TiedLookup, find_tied_table
from liger_autopatch.ops.loss.launchers import Head
from liger_autopatch.ops.loss.logits import building
from liger_autopatch.ops.loss.logits.creation import defer_head, require_support
from liger_autopatch.ops.loss.logits.source import LogitsSource, copy_weights
from .bare import BareHead
from .operands import LinearInterceptor, are_logits_small, as_head, is_decoding, operands_of
from .patience import RESTING, Patience, patience_with

_HAS_LABELS = ScopeVar(False)  # An enclosing model was given labels.
RECENT = 3  # The logits of this many calls may still meet in one loss, as a policy's and a reference model's do.


class _ModelCall:
    def __init__(self, plan: HeadPlan, health: Health, model: nn.Module, patience: Patience | None) -> None:
        self.plan, self.health, self.model = plan, health, model
        self.patience = patience  # None if the model has labels
        self.tied = TiedLookup(plan.tied_embedding, are_logits_small)
        self.sources: list[LogitsSource] = []
        self.was_asked = False

    def override_heads(self, heads: list[nn.Module]) -> None:
        scope = running.scope
        supported = [x for x in heads if isinstance(x, nn.Linear) or has_lora(x) or has_trainable_tokens(x)]
        for head in supported:
            patched = PATCHED.get(nn.Linear.forward) if isinstance(head, nn.Linear) else patched_forward(head)
            if scope.is_overridden(patched, head):  # An enclosing model has the same head, and reports on it.
                self.was_asked = True
                return
            scope.override(patched, head, self._project)
        if supported and "tied_embedding" in scope.kernels:
            table = recompute.decide_by(find_tied_table, find_tied_table, self.model, heads)
            if table is not None:
                self.tied.health.entry.formula = "one gradient for the embedding and the head"
                scope.override(PATCHED.get(nn.Embedding.forward), table, self.tied.look_up)

    def _project(self, args: Args) -> Tensor | None:
        self.was_asked = True
        layer, x = args[:2]
        if self.patience and (not isinstance(x, Tensor) or is_decoding(layer._modules.get("base_layer") or layer, x)):
            return None
        if not has_trainable_tokens(layer):
            return attempt(self.health, lambda: self._defer(layer, operands_of(args)), None, (), counts=False)

        def answer(*given: Tensor, **named: Tensor) -> Tensor | None:
            return attempt(self.health, lambda: self._defer(layer, as_head(*given, **named)), None, (), counts=False)

        patched = patched_forward(layer)
        if patched is None or _torch.has_node_hooks(layer):
            return None
        with LinearInterceptor(answer):
            return patched.stock(*args)

    def _defer(self, layer: nn.Module, head: Head[Tensor]) -> Tensor:
        require_support()
        weight = head.terms[0].weight
        deferred, source = defer_head(self.health, head, self.tied.sink_for(weight), bool(self.sources))
        # Only transformers' own code is known to leave the weight alone until the model's forward returns.
        if sharding.may_release_weights() or not is_unhooked(layer) or not self.plan.is_transformers:
            source.copy_weight()
        source.on_outcome = self.patience.note_outcome if self.patience else None
        source.distillation = self.plan.distillation if "distillation" in running.scope.kernels else None
        if not self.sources:
            self.plan.shrink_old_logits()
        self.sources.append(source)
        return deferred


class HeadPlan(Wrapper):
    kernel = "fused_linear_cross_entropy"
    formula = "deferred logits"

    def __init__(self, patched: PatchedFunction) -> None:
        names = patched.function.__code__.co_varnames[: patched.arity]
        self.site, self.labels_at = patched.site, names.index("labels") if "labels" in names else None
        self.tokens_at = [at for at, name in enumerate(names) if name in ("input_ids", "inputs_embeds")]
        self.unlabelled, self.tied_embedding = patched.health("fused_logprobs"), patched.health("tied_embedding")
        self.distillation = patched.health("distillation")
        self.is_transformers = patched.module.startswith("transformers.")
        self.seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.recent: collections.deque[list[weakref.ref[LogitsSource]]] = collections.deque()  # a list for each call
        self.old: list[weakref.ref[LogitsSource]] = []  # These are still deferred, and may yet be cut to a few rows.

    def is_selected(self, kernels: Kernels) -> bool:
        return True

    def shrink_old_logits(self) -> None:
        while len(self.recent) >= RECENT:
            self.old += self.recent.popleft()
        sources = [source for reference in self.old if (source := reference()) is not None]
        for source in sources:
            source.shrink()
        self.old = [weakref.ref(source) for source in sources if not source.is_dense]

    def keep_track(self, source: LogitsSource) -> None:
        self.shrink_old_logits()
        self.recent.append([weakref.ref(source)])

    def _inspect_once(self, model: nn.Module) -> None:
        self.seen.add(model)
        replaced.note_instances(model)
        replaced.note_own_attention(model)
        if not head_layers(model):
            replaced.note_callers()
        selection.extend_to_parts(model, self.site)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        model, scope = args[0], running.scope
        if model not in self.seen:
            self._inspect_once(model)
        if runtime.THRESHOLDS and not torch.is_grad_enabled():
            lengths = [args[at].shape[1:2] for at in self.tokens_at if isinstance(args[at], Tensor)]
            scope.is_decoding = lengths == [(1,)]
        own_labels = (kwargs.get("labels") if self.labels_at is None else args[self.labels_at]) is not None
        _HAS_LABELS.set(has_labels := own_labels or _HAS_LABELS.get())
        kernel, health = (self.kernel, self.health) if has_labels else ("fused_logprobs", self.unlabelled)
        if scope.is_outermost:
            running.after_body.clear()
        if scope.is_decoding and not has_labels:  # Such logits are never deferred.
            return proceed(args, kwargs)
        heads = head_layers(model) if kernel in scope.kernels else []
        patience = patience_with(model) if heads and not has_labels else None
        if scope.is_outermost and not heads and "fused_logprobs" in scope.kernels:
            distillation = self.distillation if "distillation" in scope.kernels else None
            BareHead(model, self.unlabelled, distillation, self.keep_track).override_head()
        if not heads:
            return proceed(args, kwargs)
        if patience and not recompute.decide(self, patience.defers_next_call()):
            health.count_stock(RESTING)
            building.note_built(health, building.ALWAYS_READ)
            return proceed(args, kwargs)
        call = _ModelCall(self, health, model, patience)
        call.override_heads(heads)
        stock_calls = health.entry.stock_calls
        try:
            result = proceed(args, kwargs)
        finally:  # A hook may have kept logits, even from a call that fails.
            copy_weights(call.sources, has_labels and torch.is_grad_enabled())
            if call.sources:
                self.recent.append([weakref.ref(source) for source in call.sources])
        if not call.was_asked and (own_labels or (not has_labels and torch.is_grad_enabled())):
            kind = type(heads[0]).__name__
            health.count_stock(f"its head, a {kind}, did not run nn.Linear's forward, or is checkpointed")
        if not call.sources and health.entry.stock_calls > stock_calls and health.entry.has_fallen_back:
            building.note_built(health, building.OWN_HEAD)
        return result


class HeadPattern(Pattern):
    kernels = tuple(KERNELS)  # Whichever kernels are on, the user is told what other patchers have done to the model.
    replaces = probes = helps_decoding = False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        is_model = patched.site.is_model or hasattr(module, "get_output_embeddings")
        return is_model and not patched.module.startswith("peft.")

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        return [[]] if module is not None and head_layers(module) else []

    def recognise(self, patched: PatchedFunction, probe: Probe) -> HeadPlan:
        return HeadPlan(patched)
