"""Cross entropy of logits that never exist in fp32, or never exist at all.

A summed or averaged loss runs `weighted.py`, which computes its gradients during forward. Otherwise the gradient's
scale is not yet known (a loss per token, or fp16 under a loss scaler), and the loss is built from `statistics.py`.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.records import map_record
from liger_autopatch.core.runtime import Unsupported, can_launch, matmul_dtype
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.validation.first_use import or_reference
from . import labels, statistics, weighted
from .launchers import Dense, Head, Logits, Operands, Term, by_row
from .softmax_kernel import Transform
from .statistics import Sinks

INDEX_DTYPES = (torch.int64, torch.int32)


class LossOptions(NamedTuple):
    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0


def reference(logits: Logits, targets: Tensor, options: LossOptions) -> Tensor:
    z = statistics.reference_logits(logits)
    targets = targets.to(z.device, torch.int64 if targets.dtype in INDEX_DTYPES else targets.dtype)
    weight = None if options.weight is None else options.weight.to(z.dtype)
    return F.cross_entropy(z, targets, **options._replace(weight=weight)._asdict())


def require_fit(targets: Tensor, rows: int, width: int, options: LossOptions) -> None:
    """Raises for what the kernel leaves to stock, which either computes it or explains what is wrong."""
    if type(targets) is not Tensor or targets.dtype not in INDEX_DTYPES or targets.shape != (rows,):
        raise Unsupported("the targets are not one class index for each row")
    if options.reduction not in ("mean", "sum", "none") or not 0 <= options.label_smoothing <= 1 or width == 0:
        raise Unsupported("the reduction, the label smoothing or the vocabulary is invalid")
    weight = options.weight
    if weight is not None and (options.label_smoothing or weight.requires_grad or weight.shape != (width,)):
        raise Unsupported("class weights are fused only as constants, one a class, without label smoothing")


def _loss(
    logits: Logits, sinks: Sinks, targets: Tensor, labelled: Tensor | None, options: LossOptions, is_deferred: bool,
    is_early: bool,
) -> Tensor:  # fmt: skip
    """The targets must be within the vocabulary. Only the rows that `labelled` marks count, or all if it is None."""
    count, smoothing, is_mean = len(targets), float(options.label_smoothing), options.reduction == "mean"
    shares = labelled
    if options.weight is not None:
        shares = options.weight.float()[targets] * (1 if labelled is None else labelled)

    trains = torch.is_grad_enabled() and any(sink is not None and sink.requires_grad for sink in leaves_of(sinks))
    scale_is_known = options.reduction != "none" and by_row(logits.operands).dtype != torch.float16
    if trains and scale_is_known and count and is_early:
        # A sum is mostly divided by the number of labels afterwards, which then leaves nothing to rescale.
        mass: Tensor | int = count
        if is_mean and shares is not None:
            mass = shares.sum(dtype=torch.float32)  # Integers would be divided in the default dtype.
        elif labelled is not None:
            mass = labelled.sum(dtype=torch.float32).clamp(min=1)
        shares = targets.new_full((count,), 1 / count, dtype=torch.float32) if shares is None else shares / mass
        shares = shares.float() if labelled is None else torch.where(labelled, shares.float(), 0)
        loss = weighted.run(logits, sinks, targets, shares, labelled, smoothing, saves_operands=not is_deferred)
        if labelled is not None and is_mean:
            loss = loss + (mass / mass - 1)  # With no label, stock's mean is NaN and its gradients are zero.
        return loss if is_mean else loss * mass

    # A model's own loss leaves its dense logits free to be changed before backward, so they must not be saved.
    if trains and is_deferred and isinstance(logits.operands, Dense):
        logits = logits._replace(operands=map_record(Tensor.clone, logits.operands))
    found = statistics.run_in_range(logits, sinks, targets, smoothing > 0)
    losses = weighted.row_losses(found, smoothing, logits.width)
    if options.weight is not None and shares is not None:
        losses = losses * shares
    if labelled is not None:
        losses = torch.where(labelled, losses, 0)
    if options.reduction == "none":
        return losses
    return losses.sum() / (count if shares is None else shares.sum()) if is_mean else losses.sum()


def run(
    logits: Logits, sinks: Sinks, targets: Tensor, options: LossOptions, is_deferred: bool = False,
    is_early: bool = True,
) -> Tensor:  # fmt: skip
    """Cross entropy in fp32, for launchable operands that have passed `require_fit`.

    Deferred logits have a route of their own for second derivatives, so for them less is saved. Without `is_early`,
    no gradient is formed before backward.
    """
    operands = logits.operands
    targets = targets.to(by_row(operands).device).long().contiguous()
    # Skipping an ignored row takes a wait for the GPU, and would save little with dense logits.
    if isinstance(operands, Head) and labels.may_skip_rows(targets, by_row(operands).dtype):
        # This is queued before the wait for the labels, so that reading it adds no wait of its own.
        sums = [term.hidden.detach().sum(dtype=torch.float32) for term in operands.terms if torch.is_grad_enabled()]
        kept = labels.kept_rows(targets, options.ignore_index, logits.width)
        if kept is None:  # Backward must not see the targets change.
            return _loss(logits, sinks, targets.clone(), None, options, is_deferred, is_early)
        if all(map(math.isfinite, sums)):  # In stock, an ignored row's NaN reaches the gradients.
            logits = logits._replace(rows=kept if logits.rows is None else logits.rows.index_select(0, kept))
            loss = _loss(logits, sinks, targets.index_select(0, kept), None, options, is_deferred, is_early)
            return loss.new_zeros(len(targets)).index_copy(0, kept, loss) if options.reduction == "none" else loss

    def loss_of(safe: Tensor) -> Tensor:
        return _loss(logits, sinks, safe, targets != options.ignore_index, options, is_deferred, is_early)

    return labels.checked_meanwhile(targets, options.ignore_index, logits.width, loss_of, isinstance(operands, Dense))


@or_reference
def _kernel_or_reference(
    logits: Logits, sinks: Operands[Tensor], leading: torch.Size, target: Tensor, options: LossOptions
) -> Tensor:
    if target.shape not in (leading, (*leading, logits.width)):
        raise ValueError(f"target has shape {tuple(target.shape)}; it needs one class for each of {tuple(leading)}")
    target = target.reshape(leading.numel(), *target.shape[len(leading) :])
    loss = None
    if can_launch(by_row(logits.operands), *leaves_of(logits.operands)) and not _torch.lacks(_torch.Feature.LOSSES):
        with contextlib.suppress(Unsupported):
            require_fit(target, leading.numel(), logits.width, options)
            loss = run(logits, sinks, target, options)
    if loss is None:
        loss = reference(logits, target, options)
    return loss.reshape(leading) if options.reduction == "none" else loss


def cross_entropy(
    logits: Tensor, target: Tensor, *, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """`F.cross_entropy(logits.float(), ...)` with classes along the last dimension."""
    dense = Dense(logits.reshape(logits.shape[:-1].numel(), logits.shape[-1]))
    options = LossOptions(weight, ignore_index, reduction, label_smoothing)
    return _kernel_or_reference(Logits(dense), dense, logits.shape[:-1], target, options)


def described_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Head[Tensor], Head[Tensor]]:
    """A caller's operands, checked, and the same in the dtype of their matmul."""
    if weight.shape[1:] != hidden.shape[-1:] or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(f"weight {tuple(weight.shape)} or its bias does not fit hidden states {tuple(hidden.shape)}")
    if len({matmul_dtype(tensor) for tensor in (hidden, weight, bias) if tensor is not None}) > 1:
        raise ValueError(f"hidden is {hidden.dtype} and the head {weight.dtype}; cast one, or use autocast")
    head = Head(bias, (Term(hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]), weight),))
    return head, map_record(lambda tensor: tensor.to(matmul_dtype(tensor)), head)


def fused_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *, scale: float = 1.0,
    softcap: float | None = None, class_weight: Tensor | None = None, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """Cross entropy of `z = scale * (hidden @ weight.T + bias)`, or of `softcap * tanh(z / softcap)`, in fp32."""
    head, values = described_head(hidden, weight, bias)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or None")
    transform = Transform(scale) if softcap is None else Transform(scale / softcap, softcap)
    options = LossOptions(class_weight, ignore_index, reduction, label_smoothing)
    return _kernel_or_reference(Logits(values, transform), head, hidden.shape[:-1], target, options)
