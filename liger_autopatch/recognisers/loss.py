"""Loss code that is handed real logits. It runs on a deferred view of them, so its cross entropy finds the kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .. import logits
from ..dispatch.attempt import attempt
from ..dispatch.symbol import Args, Plan, Recogniser, Symbol
from ..kernels import runtime
from ..tracing.probe import Probe

STOCK_FASTER_BELOW = 2**22  # logits; under this the kernel's host time and synchronisation outweigh what it saves


class LossPlan(Plan):
    kernel = "cross_entropy"
    formula = "whatever cross entropy it takes of its logits"

    def _defer(self, x: Tensor) -> Tensor:
        runtime.require_launchable(x)
        if runtime.THRESHOLDS and x.numel() < STOCK_FASTER_BELOW:
            raise runtime.Declined("stock is as fast at this size")
        if x.stride(-1) != 1 or not (x.is_contiguous() or x.ndim == 2):
            raise runtime.Declined("the classes are not adjacent in memory")
        return logits.defer_dense(self.entry, x)

    def call(self, symbol: Symbol, args: Args, kwargs: dict[str, Any]) -> Any:
        at = int(symbol.is_method)
        x = logits.dense_if_read(args[at])
        if isinstance(x, Tensor) and type(x) is not logits.DeferredLogits and x.ndim >= 2 and x.numel():
            deferred = attempt(self.entry, self._defer, None, (x,), counts=False)
            x = x if deferred is None else deferred
        return symbol.stock(*args[:at], x, *args[at + 1 :], **kwargs)


class LossRecogniser(Recogniser):
    kernels = ("cross_entropy",)
    probes = False

    def nominates(self, function: Any) -> bool:
        takes_logits = function.__code__.co_argcount >= 2 and function.__code__.co_varnames[0] in ("logits", "source")
        return takes_logits and function.__module__ == "transformers.loss.loss_utils"

    def claims(self, symbol: Symbol, module: Any) -> bool:
        return symbol.function is nn.CrossEntropyLoss.forward or (module is None and self.nominates(symbol.stock))

    def signature(self, args: Args, kwargs: dict[str, Any]) -> Any:
        return None

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan:
        return LossPlan()
