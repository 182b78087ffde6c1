"""What an output head would compute on one call, as the operands of deferred logits."""

from __future__ import annotations

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.dispatch.children import plan_of_child
from liger_autopatch.core.dispatch.rerun import Rerun
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.integrations.models import stored_weight
from liger_autopatch.ops.linear.lora_pattern import LoraPlan
from liger_autopatch.ops.loss.launchers import Head, Term
from liger_autopatch.ops.loss.logits.creation import require_support
from liger_autopatch.reporting import harmless

STOCK_FASTER_BELOW = 2**22  # With fewer logits, the kernel's CPU time and synchronisation outweigh what it saves.


def are_logits_small(rows: int, weight: Tensor) -> bool:
    """Deferring a head also costs a copy of its weight, which a few rows of logits do not repay."""
    return runtime.THRESHOLDS and (rows * weight.shape[0] < STOCK_FASTER_BELOW or 4 * rows < weight.shape[1])


def _require_gain(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    runtime.require_launchable(x, weight, bias)
    if len({runtime.matmul_dtype(tensor) for tensor in (x, weight, bias) if tensor is not None}) > 1:
        raise Declined("the head's dtype is not that of the hidden states")
    if x.ndim < 2 or weight.shape[1:] != x.shape[-1:] or not x.numel() or weight.shape[0] < 2:
        raise Declined("the hidden states do not fit the head")
    if are_logits_small(x.numel() // x.shape[-1], weight):
        raise Declined(harmless("the logits are too small to gain from it"))


def as_head(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Head[Tensor]:
    """The operands of a call of `F.linear`."""
    _require_gain(input, weight, bias)
    return Head(bias, (Term(input, weight),))


def operands_of(args: Args) -> Head[Tensor]:
    """What the head would compute on this call. Raises Unsupported before it has any effect."""
    layer, x = args[:2]
    if "parametrizations" in layer._modules:
        raise Declined("the head's weight is parametrised, and must be computed only once")
    if _torch.has_node_hooks(layer):
        raise Declined("the head has a backward hook, which wants the gradient of the logits")
    if isinstance(layer, nn.Linear):
        return as_head(x, layer.weight, layer.bias)
    plan = plan_of_child(layer, x) if len(args) == 2 else None
    whole = plan.whole(layer, x) if isinstance(plan, LoraPlan) else None
    if not isinstance(plan, LoraPlan) or whole is None or whole.weight is None:
        raise Declined("the head's adapter is not a plain, active LoRA over nn.Linear, or lora is not selected")
    weight, bias, lora_a, lora_b = whole.weight, whole.bias, whole.lora_a, whole.lora_b
    assert lora_a is not None and lora_b is not None
    _require_gain(x, weight, bias)
    require_support()
    low_rank = F.linear(plan.adapter_input(Rerun(plan.recording, args)).to(lora_a.dtype), lora_a) * whole.scale
    plan.health.count_kernel()
    return Head(bias, (Term(x, weight), Term(low_rank, lora_b)))


def is_decoding(layer: nn.Module, x: Tensor) -> bool:
    """Whether a call without labels is too small to defer. It is not reported, since no loss went unfused."""
    weight = stored_weight(layer)
    if x.ndim < 2 or x.shape[-2] <= 1 or weight is None or weight.ndim != 2:
        return True
    return are_logits_small(x.shape[:-1].numel(), weight)


class LinearInterceptor(TorchFunctionMode):
    """Intercepts `F.linear` in a head that builds its own weight. `answer` returns None to let a call go ahead."""

    def __init__(self, answer: Callable[..., Tensor | None]) -> None:
        super().__init__()
        self.answer = answer

    def __torch_function__(
        self, func: Callable, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result = self.answer(*args, **(kwargs or {})) if func is F.linear else None
        return func(*args, **(kwargs or {})) if result is None else result
