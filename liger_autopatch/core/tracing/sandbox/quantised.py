"""bitsandbytes' 4-bit linear layer, recorded as one node."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING

from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.tracing import quantised
from liger_autopatch.core.tracing.sizes import Abort
from .proxies import source_of

if TYPE_CHECKING:
    from .watcher import Sandbox

OP = "quantised_linear"


def record(sandbox: Sandbox, function: types.FunctionType, module: object, x: Tensor) -> object:
    checks, recorder, source = sandbox.checks, sandbox.recorder, source_of(module)
    if source is None or not source.path:
        raise Abort("it calls a quantised layer that is not one of its own")
    settings = quantised.settings(source.value)
    checks.require_same(f"{checks.constant(function)}.__code__", function.__code__)
    checks.require(f"{checks.constant(quantised.settings)}({source.variable}) == {checks.constant(settings)}")
    if settings is None:
        raise Abort(f"{source.label} is quantised, and will change itself when it is called")
    bias, width = sandbox.read(source, "bias"), sandbox.read(source, "out_features")
    with _torch.disable_torch_function():
        return recorder.add(OP, source.path, x.new_zeros((*x.shape[:-1], width)), (x, bias), {})  # type: ignore[arg-type]
