"""The norms on a pre-norm layer's residual stream, and the kernel that fuses one with the add before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.dispatch import exposure, modes
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.children import patched_forward, plan_of_child
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import require_launchable, running
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.modules import output_width
from liger_autopatch.ops.linear.children import LATEST_NORM, Normed, linear_children
from liger_autopatch.ops.linear.operation import NormSource
from liger_autopatch.ops.norm import residual as residual_norm
from liger_autopatch.ops.norm.pattern import NormPlan, is_norm

REBUILT_FROM = 2**20  # An output with fewer values is saved, since rebuilding it would cost more CPU time.


class StreamNorm(NamedTuple):
    name: str  # the norm's name in the layer
    call: Node
    input: Node
    terms: tuple[Node, Node] | None  # the stream and the branch that add up to it; None for the layer's own input


def norms_on_the_stream(nodes: Sequence[Node], stream: Node | None, layer: nn.Module) -> list[StreamNorm]:
    """Follows the layer's input from add to add, for as long as a norm reads each sum."""
    found: list[StreamNorm] = []
    terms = None
    while stream is not None:
        users = [node for node in nodes if stream in node.inputs]
        calls = [node for node in users if node.op == "call" and len(node.target) == 1 and node.leaves() == [stream]]
        calls = [node for node in calls if is_norm(layer._modules[node.target[0]])]
        adds = [node for node in users if node.op == "add" and len(node.inputs) == len(node.leaves()) == 2]
        # A norm of the layer's input gains only if that input is added back later.
        if not calls or not (found or adds):
            break
        found.append(StreamNorm(calls[0].target[0], calls[0], stream, terms))
        if not adds:
            break
        first, second = adds[0].inputs
        stream, terms = adds[0], (stream, second if first is stream else first)
    return found


def last_add(nodes: Sequence[Node], norms: list[StreamNorm]) -> Node | None:
    """The layer's last residual add, if only that result would show a change in the memory layout of the stream.

    The stream must be each add's first term, whose layout a sum takes. Only norms and adds may read it: dropout would
    draw another mask, and a view could fail.
    """
    stream = norms[0].input if norms else None
    for norm in norms:
        users = [node for node in nodes if stream in node.inputs and node is not norm.call]
        if stream is not norm.input or len(users) != 1 or users[0].op != "add" or users[0].inputs[0] is not stream:
            return None
        if (users[0].value.shape, users[0].value.dtype) != (norm.input.value.shape, norm.input.value.dtype):
            return None
        stream = users[0]
    return None if any(stream in node.inputs for node in nodes) else stream


def is_transposed(x: Tensor) -> bool:
    """Whether tokens are adjacent in memory, as they are after the convolutions that embed images and audio."""
    return x.stride(-1) != 1 and x.ndim == 3 and x.mT.is_contiguous()


def could_be_pre_norm(patched: PatchedFunction, layer: nn.Module) -> bool:
    children = list(layer.children())
    blocks = [child for child in children if output_width(child) is None and len(linear_children(child)) >= 2]
    return bool(blocks) and any(map(is_norm, children)) and patched.arity >= 2 and not patched.site.is_model


def is_plain_stream(layer: nn.Module, x: object) -> bool:
    """Whether an alias can replace the input. It must have no attributes, and need a gradient if a weight does."""
    if type(x) is not Tensor or x.__dict__:
        return False
    return x.requires_grad or not torch.is_grad_enabled() or not any(p.requires_grad for p in layer.parameters())


class Fused(NamedTuple):
    y: Tensor
    total: Tensor  # the norm's input. The gradient that reaches this tensor is added inside the norm's backward kernel.
    cast_y: Tensor | None
    source: NormSource | None  # It is set if projections of `y` may rebuild it in backward.
    norm: Health

    def hand_over(self) -> Tensor:
        """Returns `y` as the result of the norm's call."""
        self.norm.count_kernel()
        if self.source is not None or self.cast_y is not None:
            LATEST_NORM.set(Normed(modes.same_call(self.y), self.source, self.cast_y))
        return self.y


def add_and_norm(health: Health, norm: nn.Module | None, x: Tensor, branch: Tensor | None) -> Fused | None:
    """The norm of `x + branch`, or None if the caller must add them and call the norm.

    Under `shared_input`, the projections that read the result will rebuild it in backward instead of saving it, and the
    kernel also writes it in autocast's dtype for them.
    """
    shares = "shared_input" in running.scope.kernels
    fits = branch is None or (branch.shape == x.shape and torch.promote_types(x.dtype, branch.dtype) == x.dtype)
    if norm is None or not fits or not recompute.decide(add_and_norm, x.is_contiguous()):
        return None
    patched, plan = patched_forward(norm), plan_of_child(norm, x)
    if patched is None or not isinstance(plan, NormPlan) or plan.gate is not None:
        return None
    dtype = runtime.matmul_dtype(x)
    cast_dtype = dtype if shares and plan.norm.dtype == x.dtype != dtype else None
    rebuilds = shares and not (runtime.THRESHOLDS and x.numel() < REBUILT_FROM)
    copies = plan.copies_for(x if branch is None else None)
    if branch is not None and exposure.may_change(None):  # Stock lets the layer edit the sum once the norm has run.
        copies = copies._replace(x=True)

    def kernel(module: nn.Module, x: Tensor, branch: Tensor | None) -> Fused:
        weight, bias = plan.parameters(module)
        require_launchable(x, branch, weight, bias)
        found = residual_norm.run(plan.norm, x, branch, weight, bias, cast_dtype, copies, rebuilds)
        kept = found.total if found.total_copy is None else found.total_copy
        source = NormSource(plan.norm, kept, found.weight_copy, found.bias_copy) if rebuilds else None
        return Fused(found.y, found.total, found.cast_y, source, plan.health)

    def stock(module: nn.Module, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x.view_as(x) if branch is None else x + branch
        return patched.stock(*patched.with_defaults((module, total))), total

    def as_stock_returns(module: nn.Module, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        plan.health.count_kernel()
        return kernel(module, x, branch)[:2]

    return attempt(health, kernel, stock, (norm, x, branch), verified_as=as_stock_returns)
