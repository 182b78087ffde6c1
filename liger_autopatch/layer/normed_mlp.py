"""In a planned layer: a residual add, the norm after it and the gated MLP that alone reads the norm, as one node.

It runs the kernels that the three would run apart, and spares the host a node's work in each direction.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from .. import recompute, reporting
from ..dispatch.attempt import attempt
from ..dispatch.children import plan_of_child
from ..dispatch.health import Health
from ..dispatch.scope import running
from ..kernels.runtime import Unsupported, matmul_dtype
from ..ops import mlp, normed_mlp, norms, residual_norm
from ..ops.normed_mlp import Outputs
from ..patterns.linear import count_adapters
from ..patterns.mlp import MlpPlan
from ..tracing.graph import Node, flatten
from .residual import StreamNorm, plan_norm
from .steps import nodes_in


def sole_reader(steps: Sequence[Node], output: object, norm: StreamNorm) -> Node | None:
    """The step straight after the norm, if it calls a child on the norm's result, and nothing else reads that."""
    readers = [step for step in steps if norm.call in nodes_in((step.args, step.kwargs))]
    if norm.terms is None or len(readers) != 1 or norm.call in nodes_in(output):
        return None
    (reader,), start = readers, steps.index(norm.input)
    is_call = reader.op == "call" and len(reader.target) == 1 and list(flatten(reader.args)) == [norm.call]
    return (
        reader if is_call and not reader.kwargs and list(steps[start + 1 : start + 3]) == [norm.call, reader] else None
    )


def add_norm_and_mlp(
    health: Health, norm: nn.Module | None, child: nn.Module | None, x: Tensor, branch: Tensor | None
) -> Outputs[Tensor] | None:
    """None if the caller must take the steps apart, which also reports why. Verification checks them apart."""
    scope = running.scope
    is_wanted = "shared_input" in scope.kernels and scope.settled is not None and scope.settled.is_launchable
    is_wanted = is_wanted and health.failure is None and not reporting.settings.verify
    first = plan_norm(norm, x, branch, True, True) if recompute.decide(add_norm_and_mlp, is_wanted) else None
    if first is None or norm is None or child is None or first.plan.bias or first.spec.norm.dtype != x.dtype:
        return None
    second = plan_of_child(child, x)
    if not isinstance(second, MlpPlan) or not recompute.decide(second, second.shared_input.failure is None):
        return None
    linears = second.plain_layers(child, x)
    if linears is None:
        return None
    *layers, down = [linear.projection for linear in linears]
    try:
        norms.require_fit(first.spec.norm, x, branch)
        rebuilt_by = first.spec.norm if first.spec.copies_parameters else None
        spec, inputs = mlp.prepare(second.gating.variant, x, matmul_dtype(x), layers, down, rebuilt_by)
    except Unsupported:
        return None
    terms = residual_norm.Inputs(x, branch, *first.plan.parameters(norm))
    found = attempt(second.shared_input, normed_mlp.run, None, (normed_mlp.Spec(first.spec, spec), terms, inputs))
    if found is not None:
        for part in (health, first.plan.health, second.health):
            part.count_kernel()
        count_adapters(linears)
    return found
