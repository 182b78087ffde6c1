"""A whole model. While its forward runs, its output head returns deferred logits."""

from __future__ import annotations

import collections
import traceback
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import logits
from ..config import KERNELS
from ..dispatch import scope
from ..dispatch.attempt import attempt, count_kernel, count_stock
from ..dispatch.scope import Offers, running
from ..dispatch.symbol import SYMBOLS, Args, Plan, Recogniser, Symbol, plan_of_child, symbol_of
from ..kernels import embedding, runtime
from ..kernels.runtime import Declined
from ..reporting import Entry
from ..tracing.guards import is_unhooked
from ..tracing.probe import Probe
from . import others
from .lora import LoraPlan
from .replay import Replay

FUSED_LOSS = "fused_linear_cross_entropy"
STOCK_FASTER_BELOW = 2**22  # logits
RECENT = 3  # calls whose logits may yet reach a loss, as a policy's and a reference's do together
PATIENCE = 3  # calls without labels whose logits were simply read, after which they are no longer deferred


def is_model_class(cls: type) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in cls.__mro__)


def _embeddings(model: Any, end: str) -> nn.Module | None:
    try:
        found = getattr(model, f"get_{end}_embeddings")()
    except (AttributeError, NotImplementedError):
        return None
    return found if isinstance(found, nn.Module) else None


def _head_layers(model: Any) -> list[nn.Module]:
    """The layers that may produce the logits: the head, or what a wrapper around it holds."""
    head = _embeddings(model, "output")
    if head is None:
        config: Any = getattr(model, "config", None)
        width = getattr(config.get_text_config() if hasattr(config, "get_text_config") else config, "vocab_size", None)
        return [child for child in model.children() if width and getattr(child, "out_features", None) == width]
    if type(head) is nn.Linear or "lora_A" in head._modules:
        return [head]
    linears = [module for module in head.modules() if isinstance(module, nn.Linear)]
    return [module for module in linears if module.out_features == max(each.out_features for each in linears)] or [head]


def _note_replaced_callers() -> None:
    """A patcher's own `forward` calls the body directly, so the task model around it is only seen on the stack."""
    for frame, _ in traceback.walk_stack(None):
        is_patcher = frame.f_globals.get("__name__", "").partition(".")[0] in others.PATCHERS
        if is_patcher and isinstance(caller := frame.f_locals.get("self"), nn.Module):
            others.note_instances(caller)


class _ModelCall:
    def __init__(self, plan: ModelPlan, entry: Entry, has_labels: bool) -> None:
        self.plan, self.entry, self.has_labels = plan, entry, has_labels
        self.sources: list[logits.Source] = []
        self.was_asked = False
        self.tied: tuple[Tensor, Tensor] | None = None  # the embedding's weight, and its port for the head's gradient

    def embed(self, args: Args) -> Tensor | None:
        module, ids = args
        weight = module.weight
        is_simple = module.max_norm is None and not module.scale_grad_by_freq and not module.sparse
        if self.tied or not is_simple or type(ids) is not Tensor or not runtime.can_launch(weight):
            return None
        if not torch.is_grad_enabled() or _is_small(ids.numel(), weight):
            return None
        embedded, port = embedding.run(ids, weight, module.padding_idx)
        self.tied = (weight, port)
        return embedded

    def _operands(self, args: Args) -> tuple[Any, ...]:
        """The bias, then each input with its weight."""
        head, x = args[:2]
        if "parametrizations" in head._modules:
            raise Declined("the head's weight is parametrised, and must be computed only once")
        if isinstance(head, nn.Linear):
            return head.bias, x, head.weight
        plan = plan_of_child(head, x) if len(args) == 2 else None
        whole = plan.whole(head, x) if isinstance(plan, LoraPlan) else None
        if not isinstance(plan, LoraPlan) or whole is None:
            raise Declined("the head's adapter is not a plain, active LoRA over nn.Linear, or lora is not selected")
        self._require_gain(x, whole.weight, whole.bias)
        given = plan.adapter_input(Replay(plan.recording, args))
        low_rank = nn.functional.linear(given.to(whole.lora_a.dtype), whole.lora_a) * whole.scale
        count_kernel(plan.entry)
        return whole.bias, x, whole.weight, low_rank, whole.lora_b

    def _require_gain(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        runtime.require_launchable(x, weight, bias)
        if len({runtime.matmul_dtype(tensor) for tensor in (x, weight, bias) if tensor is not None}) > 1:
            raise Declined("the head's dtype is not that of the hidden states")
        if x.ndim < 2 or weight.shape[1:] != x.shape[-1:] or not x.numel() or weight.shape[0] < 2:
            raise Declined("the hidden states do not fit the head")
        if _is_small(x.numel() // x.shape[-1], weight):
            raise Declined("the logits are too small to gain from it")

    def _defer(self, *args: Any) -> Tensor:
        operands = self._operands(args)
        self._require_gain(operands[1], operands[2], operands[0])
        port = self.tied[1] if self.tied and self.tied[0] is operands[2] and torch.is_grad_enabled() else None
        deferred, source = logits.defer_head(self.entry, operands, port)
        # Sharding and offloading take the weight away as soon as the head, or the unit around it, returns.
        if not is_unhooked(args[0]) or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            source.take_copies(of_frozen=True)
        if port is not None:
            count_kernel(self.plan.tied_embedding)
        if not self.has_labels:
            source.on_outcome = self.plan.note_outcome
        self.sources.append(source)
        self.plan.remember(source)
        return deferred

    def project(self, args: Args) -> Tensor | None:
        self.was_asked = True
        if not self.has_labels and (not isinstance(args[1], Tensor) or _is_decoding(args)):
            return None
        return attempt(self.entry, self._defer, None, args, counts=False)


def _stored_weight(module: nn.Module) -> Any:
    """None if reading it would run a parametrisation, which may draw random numbers or update its state."""
    return None if "parametrizations" in module._modules else getattr(module, "weight", None)


def _is_small(rows: int, weight: Tensor) -> bool:
    """Deferring costs a synchronisation and a copy of the weight, which a few rows of logits do not repay."""
    return runtime.THRESHOLDS and (rows * weight.shape[0] < STOCK_FASTER_BELOW or 4 * rows < weight.shape[1])


def _is_decoding(args: Args) -> bool:
    """Without labels, logits that would not be deferred anyway are no loss that went unfused."""
    x, weight = args[1], _stored_weight(args[0])
    return (
        x.ndim < 2 or x.shape[-2] <= 1 or weight is None or weight.ndim != 2 or _is_small(x.shape[:-1].numel(), weight)
    )


class ModelPlan(Plan):
    kernel = FUSED_LOSS
    formula = "deferred logits"

    def __init__(self, symbol: Symbol) -> None:
        code = symbol.function.__code__
        names = code.co_varnames[: code.co_argcount]
        self.labels_at = names.index("labels") if "labels" in names else None
        self.unlabelled, self.tied_embedding = symbol.entry("fused_logprobs"), symbol.entry("tied_embedding")
        self.reads_in_a_row = {True: 0, False: 0}  # with gradients and without
        self.seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.recent: collections.deque[weakref.ref[logits.Source]] = collections.deque()

    def is_selected(self, kernels: frozenset[str]) -> bool:
        return True

    def note_outcome(self, with_gradients: bool, fused: bool) -> None:
        self.reads_in_a_row[with_gradients] = 0 if fused else self.reads_in_a_row[with_gradients] + 1

    def remember(self, source: logits.Source) -> None:
        self.recent.append(weakref.ref(source))
        if len(self.recent) > RECENT and (old := self.recent.popleft()()) is not None:
            old.shrink()

    def _is_worth_deferring(self) -> bool:
        # Backward repeats a checkpointed forward, and must find it deferring as it did.
        return self.reads_in_a_row[torch.is_grad_enabled()] < PATIENCE or logits.checkpointed_region() is not None

    def _meet(self, symbol: Symbol, model: nn.Module) -> None:
        self.seen.add(model)
        others.note_instances(model)
        if not _head_layers(model):
            _note_replaced_callers()
        package = symbol.module.rpartition(".")[0]
        # The parts of a composite model are of other types. Checkpointing calls them again on their own.
        for module in model.modules() if package in scope.by_package else ():
            if not type(module).__module__.startswith((f"{package}.", "torch.")):
                scope.apply_to(module, scope.by_package[package])

    def call(self, symbol: Symbol, args: Args, kwargs: dict[str, Any]) -> Any:
        model, kernels, enclosing = args[0], running.kernels, running.has_labels
        if model not in self.seen:
            self._meet(symbol, model)
        own_labels = (kwargs.get("labels") if self.labels_at is None else args[self.labels_at]) is not None
        has_labels = own_labels or enclosing
        entry = self.entry if has_labels else self.unlabelled
        is_wanted = entry.kernel in kernels and (has_labels or self._is_worth_deferring())
        heads = _head_layers(model) if is_wanted else []
        if not heads and not own_labels:
            return symbol.stock(*args, **kwargs)
        call = _ModelCall(self, entry, has_labels)
        running.has_labels = has_labels
        try:
            with Offers() as offers:
                self._make_offers(model, heads, call, offers)
                result = symbol.stock(*args, **kwargs)
        finally:
            running.has_labels = enclosing
        for source in call.sources:
            source.take_copies(of_frozen=False)
        if heads and own_labels and not call.was_asked:
            count_stock(entry, f"its head, a {type(heads[0]).__name__}, did not run nn.Linear's forward")
        return result

    def _make_offers(self, model: nn.Module, heads: list[nn.Module], call: _ModelCall, offers: Offers) -> None:
        for head in heads:
            head_symbol = SYMBOLS.get(nn.Linear.forward) if isinstance(head, nn.Linear) else symbol_of(head)
            if isinstance(head, nn.Linear) or "lora_A" in head._modules:
                # An enclosing model may have the same head; it then keeps the account.
                if (head_symbol, id(head)) in running.offers:
                    call.was_asked = True
                    return
                offers.make(head_symbol, head, call.project)
        table = _embeddings(model, "input") if offers and "tied_embedding" in running.kernels else None
        if not isinstance(table, nn.Embedding) or _stored_weight(table) is None or not table.weight.requires_grad:
            return
        # A forward hook, as checkpointing adds, still sees the lookup's output. Other hooks may swap the weight.
        if table._forward_pre_hooks or "forward" in vars(table):
            return
        if any(_stored_weight(head) is table.weight and is_unhooked(head) for head in heads):
            self.tied_embedding.formula = "one gradient for the embedding and the head"
            offers.make(SYMBOLS.get(nn.Embedding.forward), table, call.embed)


class ModelRecogniser(Recogniser):
    kernels = tuple(KERNELS)
    probes = False

    def claims(self, symbol: Symbol, module: Any) -> bool:
        return (
            module is not None
            and (symbol.is_model or hasattr(module, "get_output_embeddings"))
            and not (symbol.module.startswith("peft."))
        )

    def signature(self, args: Args, kwargs: dict[str, Any]) -> Any:
        return None

    def examples(self, symbol: Symbol, module: Any) -> list[list[Any]]:
        return [[]] if _head_layers(module) else []

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan:
        return ModelPlan(symbol)
