"""`LIGER_VERIFY` for `unpad`: a few of a batch's own rows, flat and padded, through the body's own weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import reporting
from ..batch.padding import RealTokens
from ..compat import unsharded
from ..dispatch import verify
from ..dispatch.health import Health
from ..dispatch.plans import Proceed
from ..dispatch.scope import Scope, running
from ..selection import NOTHING
from .flat import POOLED, BodyCall, Method, run_flat
from .proof import UNOBSERVED

ROWS = 4  # both runs use stock attention, whose mask grows with the square of a flat row


def check(health: Health, call: BodyCall, stock: Proceed, real: Tensor, method: Method) -> None:
    """Raises WrongResult. Only values are compared: the flat call adds nothing to backward but a gather."""
    if health.verified >= reporting.settings.verify:
        return
    rows = real.any(1).nonzero()[:ROWS, 0]
    dims = {name: dim for name, dim in call.row_dims().items() if call.arguments[name].shape[dim] == len(real)}
    given = [call.arguments[name].index_select(dim, rows.to(call.arguments[name].device)) for name, dim in dims.items()]
    tokens = RealTokens.of(real[rows], call.arguments["attention_mask"].device)

    def real_results(run: Callable[[BodyCall], object]) -> Callable[..., list[Tensor]]:
        def results(body: nn.Module, *values: Tensor) -> list[Tensor]:
            outer, running.scope = running.scope, Scope(NOTHING)
            try:
                with unsharded.without_collectives():
                    result = run(call.changed(**dict(zip(dims, values, strict=True)))._replace(body=body.eval()))
            finally:
                running.scope = outer
            return [tokens.gather(result[0]), *([result[POOLED]] if method.has_pooler else [])]  # type: ignore[index]

        return results

    flat = real_results(lambda copy: run_flat(copy, stock, tokens, method, UNOBSERVED))
    with torch.no_grad():
        verify.check(health, flat, real_results(lambda copy: copy.run(stock)), (call.body, *given))
