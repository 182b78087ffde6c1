"""Runs loss code that is handed real logits on a deferred view of them, so that its cross entropy is fused."""

from __future__ import annotations

import types

from torch import Tensor, nn

from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.reporting import harmless
from .logits.creation import defer_dense, require_support
from .logits.tensor import DeferredLogits, dense_if_read

DENSE_STOCK_FASTER_BELOW = 2**25  # The kernel saves less on logits that already exist than on a head's.


class LossPlan(Wrapper):
    kernel = "cross_entropy"
    formula = "whatever cross entropy it takes of its logits"

    def __init__(self, logits_at: int) -> None:
        self.logits_at = logits_at

    def _defer(self, x: Tensor) -> Tensor:
        runtime.require_launchable(x)
        if runtime.THRESHOLDS and x.numel() < DENSE_STOCK_FASTER_BELOW:
            raise runtime.Declined(harmless("stock is as fast at this size"))
        if x.stride(-1) != 1 or not (x.is_contiguous() or x.ndim == 2):
            raise runtime.Declined("the classes are not adjacent in memory")
        require_support()
        return defer_dense(self.health, x)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        at = self.logits_at
        x = dense_if_read(args[at])
        if isinstance(x, Tensor) and type(x) is not DeferredLogits and x.ndim >= 2 and x.numel():
            deferred = attempt(self.health, self._defer, None, (x,), counts=False)
            x = x if deferred is None else deferred
        return proceed((*args[:at], x, *args[at + 1 :]), kwargs)


class LossPattern(Pattern):
    kernels = ("cross_entropy",)
    replaces = False
    probes = False

    def nominates(self, function: types.FunctionType) -> bool:
        takes_logits = function.__code__.co_argcount >= 2 and function.__code__.co_varnames[0] in ("logits", "source")
        return takes_logits and function.__module__ == "transformers.loss.loss_utils"

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return patched.function is nn.CrossEntropyLoss.forward

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> LossPlan:
        return LossPlan(int(patched.is_method))
