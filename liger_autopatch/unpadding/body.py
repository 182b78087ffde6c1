"""Decides, for each call of one body, between skipping its padding, watching it, and leaving it alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from .. import _torch, recompute, reporting
from ..batch.padding import RealTokens, has_holes
from ..compat import bodies, unsharded
from ..dispatch.attempt import attempt
from ..dispatch.health import Health
from ..dispatch.plans import Proceed
from ..dispatch.scope import running
from ..kernels import runtime
from ..kernels.runtime import Declined
from ..reporting import harmless
from ..tracing.graph import flatten
from . import verification
from .flat import POOLED, REENTRANT, BodyCall, Method, run_flat
from .mixers import SCAN_KERNELS
from .proof import prove
from .task import Task, enclosing
from .watch import CallWatch, Evidence, Watch

LEAST_SHARE = 0.05
LEAST_TOKENS = 128  # skipped; the flat call's own work on the host is about a millisecond
MOST_PROOFS = 16  # a body that changes at every call is left alone
WATCHING = harmless("the first padded steps run in full, to see whether the script uses padded positions")
_AUTOGRAD = ModuleTracker()  # torch's public way to ask whether backward is running


class _Batch(NamedTuple):
    real: Tensor  # (rows, length), boolean, on the CPU
    tokens: RealTokens
    has_last_position: bool  # the batch's highest position is that of a real token


def _require_ordinary_call(call: BodyCall) -> None:
    mask, backend = call.arguments["attention_mask"], getattr(call.body.config, "_attn_implementation", None)
    if "attention" not in running.scope.kernels:
        raise Declined("it needs attention to be selected too")
    if reason := _torch.lacks(_torch.Feature.UNPAD):
        raise Declined(reason)
    if backend not in ("sdpa", "eager"):
        raise Declined(f"its attention is {backend}, which was chosen for it")
    if not mask.is_cuda and not (runtime.INTERPRETED and mask.is_cpu):
        raise Declined(runtime.NOT_ON_GPU)
    if runtime.THRESHOLDS and mask.numel() <= LEAST_TOKENS:
        raise Declined(harmless("the batch is too small to gain from it"))
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Declined("a CUDA graph is being captured, and its shapes are fixed")
    if _AUTOGRAD.is_bw or recompute.current_region() is not None:
        raise Declined("the whole body is checkpointed or run again in backward, and both runs must be alike")
    try:
        runtime.require_eager()
    except runtime.Unsupported as reason:
        raise Declined(str(reason)) from None


def _is_frozen(call: BodyCall) -> bool:
    if any(isinstance(x, Tensor) and x.requires_grad for x in call.arguments.values()):
        return False
    is_trained = (weight.requires_grad for weight in call.body.parameters())
    return not next(is_trained, True) and not any(is_trained)  # FSDP 1 may leave it no parameter of its own


def _require_gain(real: Tensor) -> None:
    skipped = real.numel() - int(real.count_nonzero())
    if skipped < LEAST_SHARE * real.numel():
        raise Declined(harmless(f"the batch has under {LEAST_SHARE:.0%} padding"))
    if skipped == real.numel() or (runtime.THRESHOLDS and skipped < LEAST_TOKENS):
        raise Declined(harmless("the batch is too small to gain from it"))


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


class Body:
    """What is known about one body. It holds no reference to it."""

    def __init__(self, health: Health, stock: Proceed) -> None:
        self.health, self.stock = health, stock
        self.watch = Watch(health.entry)
        self.proofs: dict[Hashable, Method | str] = {}
        self.attention_calls = 1, 0  # in its last run, by the mask's structure and on stock code
        self.has_reentrant_mixers = False

    def run(self, call: BodyCall, proceed: Proceed) -> object:
        watch, task = self.watch, enclosing.task
        evidence = watch.training if torch.is_grad_enabled() else watch.evaluation
        try:
            self._require_no_objection(evidence)
            if evidence is watch.evaluation:
                self._require_own_loss(call, task)
            elif _is_frozen(call):
                raise Declined("nothing in it is trained, so no gradient would show a use of its padding")
            _require_ordinary_call(call)
            if asked := bodies.asked_of_layers(call.body, call.arguments):
                watch.object(evidence, f"the script asks for its {asked.strip('_').replace('_', ' ')}")
                self._require_no_objection(evidence)
            call.row_dims()
            batch = self._read(call, task)
            self._require_no_objection(evidence)  # the last step's gradients have been judged by now
            structure = bodies.structure_of(call.body)
            observer = CallWatch(watch, evidence, batch.tokens, bodies.is_routed(call.body, call.arguments))
            method = self._method(call, batch, structure) if observer.was_skipped else None
        except Declined as reason:
            watch.raise_if_strict()
            self.health.count_stock(str(reason))
            return call.run(proceed) if evidence is watch.training else self._run_without_gradients(call, proceed)
        watch.is_step_counted = False
        if method is None:
            result = self._run_in_full(call, proceed, observer)
        else:
            result = attempt(self.health, self._skip, None, (call, proceed, batch, method, observer))
            if result is None:
                return call.run(proceed)
        if task is not None and not task.is_encoder_decoder:
            task.watches.append(observer)
        return result

    def _require_no_objection(self, evidence: Evidence) -> None:
        if objection := evidence.objection or self.health.failure:
            raise Declined(objection)

    def _require_own_loss(self, call: BodyCall, task: Task | None) -> None:
        is_routed = bodies.is_routed(call.body, call.arguments)
        labels = task and task.token_labels(call.arguments["attention_mask"].shape)
        if (
            task is None
            or labels is None
            or is_routed
            or call.body.training
            or not task.goes_straight_to_loss(call.body)
        ):
            raise Declined("without gradients, padding is skipped only in evaluation by the model's own loss")

    def _read(self, call: BodyCall, task: Task | None) -> _Batch:
        """The step's one wait for the device."""
        mask, positions = call.arguments["attention_mask"], call.arguments.get("position_ids")
        labels = task and task.token_labels(mask.shape)
        wanted = {"mask": mask, "labels": labels, "positions": positions}
        wanted = {name: value for name, value in wanted.items() if type(value) is Tensor}
        found = dict(zip(wanted, self.watch.fetch(list(wanted.values())), strict=True))
        real = found["mask"] != 0
        _require_gain(real)
        if (found["mask"] != real).any():
            raise Declined("the mask holds other values than 0 and 1")
        if has_holes(real):
            raise Declined("the mask has holes, across which a window or a position may count")
        if task is not None and labels is not None:
            if (task.positions_with_loss(found["labels"]) & ~real).any():
                raise Declined(
                    "a padded position has a loss (with left padding, the last pad predicts the first token)"
                )
        elif not real.any(1).all():
            raise Declined("a row is all padding, and no labels show that it is unused")
        places = found.get("positions", torch.arange(real.shape[1]))
        has_last_position = bool(((places == places.max()) & real).any())
        return _Batch(real, RealTokens.of(real, mask.device), has_last_position)

    def _method(self, call: BodyCall, batch: _Batch, structure: Hashable) -> Method:
        tokens = batch.tokens
        kinds = [(name, _kind(value)) for name, value in call.arguments.items()]
        key = structure, tokens.is_right_padded, tuple(kinds), running.scope.kernels & SCAN_KERNELS
        if key not in self.proofs:
            if len(self.proofs) >= MOST_PROOFS:
                raise Declined("its settings keep changing")
            self.proofs[key] = prove(call, self.stock, tokens.is_right_padded)
        method = self.proofs[key]
        if isinstance(method, str):
            raise Declined(method)
        if method.mixer_calls and self.has_reentrant_mixers and torch.is_grad_enabled():
            raise Declined(REENTRANT)
        if (method.mixer_calls or method.separated) and not tokens.is_right_padded and tokens.shape[0] == 1:
            raise Declined("its convolutions or scans may not mask the left padding of a lone row")
        if tokens.total > method.most_tokens:
            raise Declined(f"its code changes course on a row of more than {method.most_tokens} tokens")
        if method.reads_last_position and not batch.has_last_position:
            raise Declined("it depends on the batch's highest position, which is padding")
        (rows, length), (ours, stock) = tokens.shape, self.attention_calls
        has_square_attention = stock or not (ours or method.separated)  # a model of scans alone has no attention
        if runtime.THRESHOLDS and has_square_attention and tokens.total**2 > rows * length**2:
            raise Declined("its attention runs stock code, which would cost more on one long row")
        return method

    def _skip(self, call: BodyCall, proceed: Proceed, batch: _Batch, method: Method, observer: CallWatch) -> object:
        verification.check(self.health, call, self.stock, batch.real, method)
        try:
            result = self._observed(functools.partial(run_flat, call, proceed, batch.tokens, method, observer))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, Declined) else reporting.with_cause("it failed on one row", error)
            self.watch.object(observer.evidence, reason)
            if unsharded.is_sharded(call.body):  # a second pass would gather weights while the other ranks do not
                raise RuntimeError(f"{self.health.entry.name}: {reason}. Add -unpad to LIGER_KERNELS.") from error
            raise Declined(reason) from error
        reporting.count_skipped(self.health.entry, batch.real.numel() - batch.tokens.total, batch.real.numel())
        return result

    def _observed(self, run: Callable[[], Any]) -> Any:
        """Note how the body runs, which its twin cannot show."""
        (ours, stock), mixed = reporting.calls_of("attention"), enclosing.mixed_without_gradients
        try:
            return run()
        finally:
            ours_now, stock_now = reporting.calls_of("attention")
            self.attention_calls = ours_now - ours, stock_now - stock
            self.has_reentrant_mixers |= torch.is_grad_enabled() and enclosing.mixed_without_gradients != mixed

    def _run_in_full(self, call: BodyCall, proceed: Proceed, observer: CallWatch) -> object:
        self.health.count_stock(WATCHING)
        routed = bodies.collected_outputs().get(bodies.ROUTER_LOGITS, [])
        earlier = len(routed)
        result = self._observed(functools.partial(call.run, proceed))
        results = [value for name, value in result.items() if name != POOLED] if isinstance(result, dict) else result
        observer.follow_stock(list(flatten(results)), routed[earlier:])
        return result

    def _run_without_gradients(self, call: BodyCall, proceed: Proceed) -> object:
        """Gradient caching runs a batch without gradients, and again with them on the same dropout masks."""
        device = call.arguments["attention_mask"].device
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not call.body.training or self.watch.training.objection or is_capturing:
            return call.run(proceed)
        before = _random_state(device)
        result = call.run(proceed)
        if not torch.equal(before, _random_state(device)):
            reason = "it draws random numbers without gradients too, and a later call may have to draw the same"
            self.watch.object(self.watch.training, reason)
        return result


def _kind(value: object) -> Hashable:
    """As much of an argument as a proof depends on. A number may be a count of the batch's labels."""
    if isinstance(value, Tensor):
        return value.ndim, value.is_floating_point()
    return value if isinstance(value, (bool, str)) else type(value).__name__
