"""A model's body, run on a padded batch's real tokens. The task model around it lends its labels and its logits."""

from __future__ import annotations

import types
import weakref

import torch
from torch import Tensor, nn

from .. import recompute
from ..compat.bodies import CACHE_NAMES, is_token_loss
from ..compat.models import embeddings, is_model_class
from ..dispatch import modes
from ..dispatch.plans import Pattern, Proceed, Wrapper
from ..dispatch.scope import Args, Kwargs, running
from ..dispatch.symbol import Symbol
from ..tracing.graph import flatten
from ..tracing.probe import Probe
from ..unpadding.body import Body
from ..unpadding.flat import BodyCall
from ..unpadding.mixers import FlatRow, is_mixer
from ..unpadding.reads import watch_logits
from ..unpadding.task import Task, enclosing


def _parameters(symbol: Symbol) -> tuple[str, ...]:
    return symbol.stock.__code__.co_varnames[1 : symbol.arity]


def _are_token_logits(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 3


class TaskPlan(Wrapper):
    kernel = "unpad"
    formula = "its body on one row of real tokens"

    def __init__(self, symbol: Symbol) -> None:
        names = _parameters(symbol)
        self.labels_at = 1 + names.index("labels") if "labels" in names else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        labels, outer = kwargs.get("labels") if self.labels_at is None else args[self.labels_at], enclosing.task
        if outer is not None and labels is None:
            return proceed(args, kwargs)
        task = Task(args[0], labels, kwargs.get("shift_labels"), [] if outer is None else outer.watches)
        try:
            enclosing.task = task
            result = proceed(args, kwargs)
        finally:
            enclosing.task = outer
        if task.watches and not torch.is_grad_enabled():
            loss = result.get("loss") if isinstance(result, dict) else next(flatten(result), None)
            for watch in () if task.token_loss and task.token_loss(loss) else task.watches:
                watch.note_other_loss()
        return _with_watched_logits(result, task) if task.watches and outer is None else result


class TokenLossPlan(Wrapper):
    kernel = "unpad"
    formula = "a loss of the labelled positions"

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        loss, task = proceed(args, kwargs), enclosing.task
        if task is not None and task.watches and not torch.is_grad_enabled() and isinstance(loss, Tensor):
            with torch.inference_mode(False):  # where it would have no version
                loss = loss.clone()
            task.token_loss = modes.same_call(loss)
        return loss


def _with_watched_logits(result: object, task: Task) -> object:
    watches = task.watches

    def on_read(reader: str) -> None:
        for watch in watches:
            watch.note_logits_read(reader)

    if isinstance(result, dict):
        for name in [name for name, value in result.items() if name.endswith("logits") and _are_token_logits(value)]:
            result[name] = watch_logits(result[name], on_read)
    elif type(result) is tuple:
        return tuple(watch_logits(value, on_read) if _are_token_logits(value) else value for value in result)
    return result


class BodyPlan(Wrapper):
    kernel = "unpad"
    formula = "one row of real tokens"

    def __init__(self, symbol: Symbol) -> None:
        self.names, self.stock = _parameters(symbol), symbol.stock
        self.mask_at = 1 + self.names.index("attention_mask")
        self.bodies: weakref.WeakKeyDictionary[nn.Module, Body | None] = weakref.WeakKeyDictionary()

    def _run_stock(self, args: Args, kwargs: Kwargs) -> object:
        return self.stock(*args, **kwargs)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        module, mask = args[0], args[self.mask_at]
        if type(mask) is not Tensor or mask.ndim != 2 or running.scope.documents is not None:
            return proceed(args, kwargs)
        enclosing.masks_seen += 1
        arguments = dict(zip(self.names, args[1:], strict=False), **kwargs)
        if any(arguments.get(name) is not None for name in CACHE_NAMES):
            if module.training:  # while generating, there is nothing to report
                self.health.count_stock("it is given a KV cache")
            return proceed(args, kwargs)
        if getattr(module, "_is_replica", False) or len(args) != 1 + len(self.names):
            self.health.count_stock("it is one of DataParallel's replicas, or takes arguments that have no name")
            return proceed(args, kwargs)
        if module not in self.bodies:
            self.bodies[module] = None if _holds_a_model(module) else Body(self.health, self._run_stock)
        if (body := self.bodies[module]) is not None:
            return body.run(BodyCall(module, self.names, arguments), proceed)
        # It leaves the work to the body inside it, unless that turns out not to be given the padding mask.
        masks_seen = enclosing.masks_seen
        result = proceed(args, kwargs)
        if enclosing.masks_seen == masks_seen:
            self.bodies[module] = Body(self.health, self._run_stock)
        return result


class MixerPlan(Wrapper):
    kernel = "unpad"
    formula = "the batch's own rows, inside a flat body"

    def __init__(self, symbol: Symbol) -> None:
        self.names = _parameters(symbol)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        scope = running.scope
        enclosing.mixed_without_gradients += not torch.is_grad_enabled()
        row = recompute.decide(self, scope.separation)
        if not isinstance(row, FlatRow) or not row.gives_rows:
            return proceed(args, kwargs)
        scope.documents = scope.separation = None
        call = BodyCall(args[0], self.names, dict(zip(self.names, args[1:], strict=True), **kwargs))
        return row.run_in_rows(lambda arguments: call.changed(**arguments).run(proceed), call.arguments)


def _has_a_head(model: nn.Module, takes_labels: bool) -> bool:
    """A few bodies take labels too, and do nothing with them."""
    is_around_a_body = model.base_model is not model or any(isinstance(part, nn.Linear) for part in model.children())
    return embeddings(model, "output") is not None or (takes_labels and is_around_a_body)


def _holds_a_model(module: nn.Module) -> bool:
    return any(is_model_class(type(part)) and part is not module and _reads_tokens(part) for part in module.modules())


def _reads_tokens(model: nn.Module) -> bool:
    return isinstance(embeddings(model, "input"), nn.Module) and getattr(model, "main_input_name", "") == "input_ids"


class UnpadPattern(Pattern):
    kernels = ("unpad",)
    replaces = False
    probes = False

    def nominates(self, function: types.FunctionType) -> bool:
        return is_token_loss(function)

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        return is_model_class(type(module)) or is_mixer(module)  # its `forward` may be a mixin's

    def signature(self, args: Args, kwargs: Kwargs) -> object:
        return type(args[0]) if args and isinstance(args[0], nn.Module) else None

    def recognise(self, symbol: Symbol, probe: Probe) -> Wrapper | None:
        names = _parameters(symbol)
        if not symbol.is_method:
            return TokenLossPlan()
        if not is_model_class(type(probe.module)):
            return MixerPlan(symbol)
        if probe.module is not None and _has_a_head(probe.module, "labels" in names):
            return TaskPlan(symbol)
        return BodyPlan(symbol) if "attention_mask" in names and {"input_ids", "inputs_embeds"} & {*names} else None
