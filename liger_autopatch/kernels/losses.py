"""Cross entropy and row statistics of logits that never exist in fp32, or never exist at all.

A summed or averaged loss over a head forms its gradients during forward, while each chunk is at hand, and saves them.
Otherwise the gradient's scale is not yet known (a loss per token, a statistic, fp16 under a loss scaler): then the
operands are saved, and backward computes the logits again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import labels, logit_chunks
from .function import Gradients, KernelFunction, differentiate
from .logit_chunks import Logits, sweep
from .products import rescale
from .runtime import Unsupported, can_launch, matmul_dtype
from .softmax_rows import Statistics, Transform, reference_statistics

INDEX_DTYPES = (torch.int64, torch.int32)


class LossOptions(NamedTuple):
    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0


def _keep_operands(ctx: Any, spec: Any, logits: Logits, targets: Tensor, *more: Tensor | None) -> None:
    layout = (logits.transform, len(logits.values))
    KernelFunction.keep(ctx, (layout, spec), targets, logits.rows, *logits.values, *logits.ports, *more)


def _saved_operands(spec: Any, saved: Any) -> tuple[Logits, Tensor, Sequence[Any]]:
    transform, count = spec[0]
    logits = Logits(saved[2 : 2 + count], saved[2 + count : 2 + 2 * count], transform, saved[1])
    return logits, saved[0], saved[2 + 2 * count :]


def _through_reference(
    logits: Logits, finish: Callable[[Tensor], Any], needed: Sequence[bool], grads: Any
) -> Gradients:
    def outputs(*ports: Any) -> Any:
        values = [
            value if port is None else value.detach() + (port - port.detach()).to(value.dtype)
            for value, port in zip(logits.values, ports, strict=True)
        ]
        return finish(logit_chunks.reference(logits._replace(values=tuple(values))))

    return differentiate(outputs, logits.ports, needed, grads)


class _Statistics(KernelFunction):
    @staticmethod
    def forward(ctx: Any, spec: tuple[Logits, Tensor, bool], *ports: Tensor | None) -> tuple[Tensor, ...]:
        logits, targets, moments = spec
        statistics = targets.new_empty((len(targets), 5), dtype=torch.float32)
        sweep(logits, targets, statistics, moments)
        outputs = tuple(column.contiguous() for column in statistics.unbind(1))
        ctx.mark_non_differentiable(outputs[0])
        _keep_operands(ctx, None, logits, targets)
        return outputs

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        logits, targets, _ = _saved_operands(spec, saved)
        factors = [None if grad is None else grad.contiguous() for grad in grads[1:]]
        return sweep(logits, targets, None, False, factors, needed)

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        logits, targets, _ = _saved_operands(spec, saved)
        return _through_reference(logits, lambda z: reference_statistics(z, targets), needed, grads)


def _row_losses(statistics: Statistics, smoothing: float, width: int) -> Tensor:
    losses = statistics.log_sum - (statistics.picked - statistics.peak)
    if smoothing:
        uniform = statistics.log_sum - (statistics.total / width - statistics.peak)
        losses = (1 - smoothing) * losses + smoothing * uniform
    return losses


class _WeightedLoss(KernelFunction):
    """`sum(shares * row losses)`, with the gradients formed during forward."""

    @staticmethod
    def forward(ctx: Any, spec: tuple[Logits, Tensor, Tensor, float], *ports: Tensor | None) -> Tensor:
        logits, targets, shares, smoothing = spec
        statistics = shares.new_empty((len(targets), 5))
        factors = (shares, shares * (smoothing - 1), shares * (-smoothing / logits.width) if smoothing else None, None)
        grads = sweep(logits, targets, statistics, smoothing > 0, factors, ctx.needs_input_grad[1:])
        _keep_operands(ctx, smoothing, logits, targets, shares, *grads)
        return (_row_losses(Statistics(*statistics.unbind(1)), smoothing, logits.width) * shares).sum()

    @staticmethod
    def gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        formed = _saved_operands(spec, saved)[2][1:]
        if torch._C._autograd._get_current_graph_task_keep_graph():
            return [None if grad is None else rescale(grad.clone(), grads[0]) for grad in formed]
        return [None if grad is None else rescale(grad, grads[0]) for grad in formed]

    @staticmethod
    def reference_gradients(spec: Any, saved: Any, grads: Any, needed: Sequence[bool]) -> Gradients:
        logits, targets, (shares, *_) = _saved_operands(spec, saved)

        def loss(z: Tensor) -> Tensor:
            return (F.cross_entropy(z, targets.long(), reduction="none", label_smoothing=spec[1]) * shares).sum()

        return _through_reference(logits, loss, needed, grads)


def statistics(logits: Logits, targets: Tensor) -> Statistics:
    """Differentiable statistics of each row, for launchable operands and one target a row."""
    return Statistics(*_Statistics.run((logits, labels.asserted_in_range(targets, logits.width), True), *logits.ports))


def require_fit(targets: Tensor, rows: int, width: int, options: LossOptions) -> None:
    """Raise for what the kernel leaves to stock, which either computes it or explains what is wrong."""
    if type(targets) is not Tensor or targets.dtype not in INDEX_DTYPES or targets.shape != (rows,):
        raise Unsupported("the targets are not one class index for each row")
    if options.reduction not in ("mean", "sum", "none") or not 0 <= options.label_smoothing <= 1 or width == 0:
        raise Unsupported("the reduction, the label smoothing or the vocabulary is invalid")
    weight = options.weight
    if weight is not None and (options.label_smoothing or weight.requires_grad or weight.shape != (width,)):
        raise Unsupported("class weights are fused only as constants, one a class, without label smoothing")


def _loss(logits: Logits, targets: Tensor, labelled: Tensor | None, options: LossOptions) -> Tensor:
    """For targets within the vocabulary. Rows count where `labelled` is true; all of them if it is None."""
    count, smoothing, is_mean = len(targets), float(options.label_smoothing), options.reduction == "mean"
    shares: Any = labelled
    if options.weight is not None:
        shares = options.weight.float()[targets] * (1 if labelled is None else labelled)

    trains = torch.is_grad_enabled() and any(port is not None and port.requires_grad for port in logits.ports)
    scale_is_known = options.reduction != "none" and logits.values[-1].dtype != torch.float16
    if trains and scale_is_known and count and not logits.is_dense:
        # A sum is mostly divided by the number of labels afterwards, which then leaves nothing to rescale.
        mass = shares.sum() if is_mean and shares is not None else count
        shares = targets.new_full((count,), 1 / count, dtype=torch.float32) if shares is None else shares / mass
        shares = shares.float() if labelled is None else torch.where(labelled, shares.float(), 0)
        loss = _WeightedLoss.run((logits, targets, shares, smoothing), *logits.ports)
        if labelled is not None:
            loss = loss + (mass / mass - 1)  # with no label, stock's mean is NaN and its gradients are zero
        return loss if is_mean else loss * mass

    found = Statistics(*_Statistics.run((logits, targets, smoothing > 0), *logits.ports))
    losses = _row_losses(found, smoothing, logits.width)
    if options.weight is not None:
        losses = losses * shares
    if labelled is not None:
        losses = torch.where(labelled, losses, 0)
    if options.reduction == "none":
        return losses
    return losses.sum() / (count if shares is None else shares.sum()) if is_mean else losses.sum()


def run(logits: Logits, targets: Tensor, options: LossOptions) -> Tensor:
    """Cross entropy in fp32, for launchable operands that have passed `require_fit`."""
    targets = targets.to(logits.values[-1].device).long().contiguous()
    if logits.is_dense or labels.is_capturing(targets):  # skipping a row would save little, or is not allowed
        with labels.checked_meanwhile(targets, options.ignore_index, logits.width) as safe:
            return _loss(logits, safe, targets != options.ignore_index, options)
    kept = labels.kept_rows(targets, options.ignore_index, logits.width)
    if kept is None:
        return _loss(logits, targets, None, options)
    logits = logits._replace(rows=kept if logits.rows is None else logits.rows.index_select(0, kept))
    loss = _loss(logits, targets.index_select(0, kept), None, options)
    return loss.new_zeros(len(targets)).index_copy(0, kept, loss) if options.reduction == "none" else loss


def _kernel_or_reference(logits: Logits, leading: torch.Size, target: Tensor, options: LossOptions) -> Tensor:
    if target.shape not in (leading, (*leading, logits.width)):
        raise ValueError(f"target has shape {tuple(target.shape)}; it needs one class for each of {tuple(leading)}")
    target = target.reshape(leading.numel(), *target.shape[len(leading) :])
    loss = None
    if can_launch(*reversed(logits.values)):
        try:
            require_fit(target, leading.numel(), logits.width, options)
            loss = run(logits, target, options)
        except Unsupported:
            pass
    if loss is None:
        z = logit_chunks.reference(logits)
        target = target.to(z.device, torch.int64 if target.dtype in INDEX_DTYPES else target.dtype)
        weight = None if options.weight is None else options.weight.to(z.dtype)
        loss = F.cross_entropy(z, target, **options._replace(weight=weight)._asdict())
    return loss.reshape(leading) if options.reduction == "none" else loss


def cross_entropy(
    logits: Tensor, target: Tensor, *, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """`F.cross_entropy(logits.float(), ...)` with classes along the last dimension."""
    rows = (logits.reshape(logits.shape[:-1].numel(), logits.shape[-1]),)
    options = LossOptions(weight, ignore_index, reduction, label_smoothing)
    return _kernel_or_reference(Logits(rows, rows), logits.shape[:-1], target, options)


def fused_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *, scale: float = 1.0,
    softcap: float | None = None, class_weight: Tensor | None = None, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """Cross entropy of `z = scale * (hidden @ weight.T + bias)`, or of `softcap * tanh(z / softcap)`, in fp32."""
    if weight.shape[1:] != hidden.shape[-1:] or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(f"weight {tuple(weight.shape)} or its bias does not fit hidden states {tuple(hidden.shape)}")
    if len({matmul_dtype(tensor) for tensor in (hidden, weight, bias) if tensor is not None}) > 1:
        raise ValueError(f"hidden is {hidden.dtype} and the head {weight.dtype}; cast one, or use autocast")
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None")
    ports = (bias, hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]), weight)
    values = tuple(None if port is None else port.to(matmul_dtype(port)) for port in ports)
    transform = Transform(scale) if softcap is None else Transform(scale / softcap, softcap)
    options = LossOptions(class_weight, ignore_index, reduction, label_smoothing)
    return _kernel_or_reference(Logits(values, ports, transform), hidden.shape[:-1], target, options)
