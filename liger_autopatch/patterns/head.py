"""A whole model. While its forward runs, its output head returns deferred logits."""

from __future__ import annotations

import collections
import weakref

import torch
from torch import Tensor, nn

from .. import _torch, logits, recompute
from ..compat import replaced, sharding
from ..compat.models import embeddings, head_layers, stored_weight
from ..compat.peft import has_lora, may_merge_into
from ..config import KERNELS
from ..dispatch.attempt import attempt
from ..dispatch.children import is_unhooked, plan_of_child, symbol_of
from ..dispatch.health import Health
from ..dispatch.plans import Pattern, Proceed, Wrapper
from ..dispatch.scope import Args, Kwargs, running
from ..dispatch.symbol import SYMBOLS, Symbol
from ..kernels import runtime
from ..kernels.losses import Head, Term
from ..kernels.runtime import Declined
from ..selection import Kernels, selection
from ..tracing.probe import Probe
from .lora import LoraPlan
from .rerun import Rerun
from .sizes import are_logits_small
from .tied_embedding import TiedLookup, find_tied_table

RECENT = 3  # calls whose logits may yet reach a loss, as a policy's and a reference's do together
PATIENCE = 3  # calls without labels whose logits were simply read, after which they are no longer deferred


def _require_gain(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    runtime.require_launchable(x, weight, bias)
    if len({runtime.matmul_dtype(tensor) for tensor in (x, weight, bias) if tensor is not None}) > 1:
        raise Declined("the head's dtype is not that of the hidden states")
    if x.ndim < 2 or weight.shape[1:] != x.shape[-1:] or not x.numel() or weight.shape[0] < 2:
        raise Declined("the hidden states do not fit the head")
    if are_logits_small(x.numel() // x.shape[-1], weight):
        raise Declined("the logits are too small to gain from it")


def _operands(args: Args) -> Head[Tensor]:
    """What the head would compute on this call. Raises Unsupported before it has any effect."""
    layer, x = args[:2]
    if "parametrizations" in layer._modules:
        raise Declined("the head's weight is parametrised, and must be computed only once")
    if _torch.has_node_hooks(layer):
        raise Declined("the head has a backward hook, which wants the gradient of the logits")
    if isinstance(layer, nn.Linear):
        _require_gain(x, layer.weight, layer.bias)
        return Head(layer.bias, (Term(x, layer.weight),))
    plan = plan_of_child(layer, x) if len(args) == 2 else None
    whole = plan.whole(layer, x) if isinstance(plan, LoraPlan) else None
    if not isinstance(plan, LoraPlan) or whole is None:
        raise Declined("the head's adapter is not a plain, active LoRA over nn.Linear, or lora is not selected")
    weight, bias, lora_a, lora_b, scale = whole
    assert weight is not None and lora_a is not None and lora_b is not None
    _require_gain(x, weight, bias)
    logits.require_support()
    low_rank = nn.functional.linear(plan.adapter_input(Rerun(plan.recording, args)).to(lora_a.dtype), lora_a) * scale
    plan.health.count_kernel()
    return Head(bias, (Term(x, weight), Term(low_rank, lora_b)))


def _is_decoding(layer: nn.Module, x: Tensor) -> bool:
    """Without labels, logits that would not be deferred anyway are no loss that went unfused, and are not reported."""
    weight = stored_weight(layer)
    if x.ndim < 2 or x.shape[-2] <= 1 or weight is None or weight.ndim != 2:
        return True
    return are_logits_small(x.shape[:-1].numel(), weight)


class _ModelCall:
    def __init__(self, plan: HeadPlan, health: Health, model: nn.Module, has_labels: bool) -> None:
        self.plan, self.health, self.model, self.has_labels = plan, health, model, has_labels
        self.tied = TiedLookup(plan.tied_embedding)
        self.sources: list[logits.Source] = []
        self.was_asked = False

    def make_offers(self, heads: list[nn.Module]) -> None:
        scope, offered = running.scope, [head for head in heads if isinstance(head, nn.Linear) or has_lora(head)]
        for head in offered:
            symbol = SYMBOLS.get(nn.Linear.forward) if isinstance(head, nn.Linear) else symbol_of(head)
            if scope.has_offer(symbol, head):  # an enclosing model has the same head, and keeps the account
                self.was_asked = True
                return
            scope.offer(symbol, head, self._project)
        if offered and "tied_embedding" in scope.kernels:
            table = recompute.decide_by(find_tied_table, find_tied_table, self.model, heads)
            if table is not None:
                self.tied.health.entry.formula = "one gradient for the embedding and the head"
                scope.offer(SYMBOLS.get(nn.Embedding.forward), table, self.tied.look_up)

    def _project(self, args: Args) -> Tensor | None:
        self.was_asked = True
        if not self.has_labels and (not isinstance(args[1], Tensor) or _is_decoding(args[0], args[1])):
            return None
        return attempt(self.health, self._defer, None, args, counts=False)

    def _defer(self, *args: object) -> Tensor:
        head = _operands(args)
        logits.require_support()
        weight, earlier = head.terms[0].weight, self.sources[-1] if self.sources else None
        deferred, source = logits.defer_head(self.health, head, self.tied.sink_for(weight), earlier)
        is_hooked = isinstance(args[0], nn.Module) and not is_unhooked(args[0])
        is_adapted = not weight.requires_grad and may_merge_into(embeddings(self.model, "input"), weight)
        if sharding.may_release_weights() or is_hooked or is_adapted:
            source.copy_weight()
            source.share_weight(earlier)
        if not self.has_labels:
            source.on_outcome = self.plan.note_outcome
        if not self.sources:
            self.plan.shrink_old_logits()
        self.sources.append(source)
        return deferred


class HeadPlan(Wrapper):
    kernel = "fused_linear_cross_entropy"
    formula = "deferred logits"

    def __init__(self, symbol: Symbol) -> None:
        names = symbol.function.__code__.co_varnames[: symbol.arity]
        self.site, self.labels_at = symbol.site, names.index("labels") if "labels" in names else None
        self.tokens_at = [at for at, name in enumerate(names) if name in ("input_ids", "inputs_embeds")]
        self.unlabelled, self.tied_embedding = symbol.health("fused_logprobs"), symbol.health("tied_embedding")
        self.reads_in_a_row = {True: 0, False: 0}  # with gradients and without
        self.seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.recent: collections.deque[list[weakref.ref[logits.Source]]] = collections.deque()  # by call

    def is_selected(self, kernels: Kernels) -> bool:
        return True

    def note_outcome(self, with_gradients: bool, fused: bool) -> None:
        self.reads_in_a_row[with_gradients] = 0 if fused else self.reads_in_a_row[with_gradients] + 1

    def shrink_old_logits(self) -> None:
        while len(self.recent) >= RECENT:
            for reference in self.recent.popleft():
                if (source := reference()) is not None:
                    source.shrink()

    def _meet(self, model: nn.Module) -> None:
        self.seen.add(model)
        replaced.note_instances(model)
        if not head_layers(model):
            replaced.note_callers()
        selection.extend_to_parts(model, self.site)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        model, scope = args[0], running.scope
        if model not in self.seen:
            self._meet(model)
        if runtime.THRESHOLDS and not torch.is_grad_enabled():
            lengths = [args[at].shape[1:2] for at in self.tokens_at if isinstance(args[at], Tensor)]
            scope.is_decoding = lengths == [(1,)]
        own_labels = (kwargs.get("labels") if self.labels_at is None else args[self.labels_at]) is not None
        scope.has_labels = has_labels = own_labels or scope.has_labels
        kernel, health = (self.kernel, self.health) if has_labels else ("fused_logprobs", self.unlabelled)
        is_worth_it = has_labels or recompute.decide(self, self.reads_in_a_row[torch.is_grad_enabled()] < PATIENCE)
        heads = head_layers(model) if is_worth_it and kernel in scope.kernels else []
        if not heads:
            return proceed(args, kwargs)
        call = _ModelCall(self, health, model, has_labels)
        call.make_offers(heads)
        try:
            result = proceed(args, kwargs)
        finally:  # a hook may have kept logits, even from a call that fails
            logits.copy_changing_weights(call.sources)
            if call.sources:
                self.recent.append([weakref.ref(source) for source in call.sources])
        if own_labels and not call.was_asked:
            health.count_stock(
                f"its head, a {type(heads[0]).__name__}, did not run nn.Linear's forward, or is checkpointed"
            )
        return result


class HeadPattern(Pattern):
    kernels = tuple(KERNELS)  # any kernel's user is told what other patchers have done to the model
    replaces = False
    probes = False

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        is_model = symbol.site.is_model or hasattr(module, "get_output_embeddings")
        return is_model and not symbol.module.startswith("peft.")

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def examples(self, symbol: Symbol, module: nn.Module | None) -> list[list[Tensor]]:
        return [[]] if module is not None and head_layers(module) else []

    def recognise(self, symbol: Symbol, probe: Probe) -> HeadPlan:
        return HeadPlan(symbol)
