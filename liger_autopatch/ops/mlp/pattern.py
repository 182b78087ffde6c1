"""A gated MLP. Whatever else its forward does (dropout, a scale, a norm) is rerun around the kernel."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch import selective
from liger_autopatch.core.dispatch.attempt import Finished, attempt
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.rerun import Rerun, require_rerunnable
from liger_autopatch.core.dispatch.scope import DECODING_GRAPH, require_launchable, running
from liger_autopatch.core.runtime import Declined, KernelError, Unsupported, cast, matmul_dtype
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch, Node, without_casts
from liger_autopatch.core.tracing.modules import follow, output_width
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.ops.activation import operation as activations
from liger_autopatch.ops.activation.gating import Gating, describe, find_gating
from liger_autopatch.ops.linear import operation as projections
from liger_autopatch.ops.linear.children import (
    Linear,
    as_linear,
    by_reference,
    count_adapters,
    have_dropout,
    linear_children,
    project,
    require_linears,
    share,
)
from . import gated_projection, operation
from . import tiled as tiled_mlp


def _is_call_on(node: Node, source: Node | None) -> bool:
    return node.op == "call" and len(node.leaves()) == 1 and without_casts(node.inputs[0]) is source


class MlpPlan(Replacement):
    includes = ("shared_input",)

    def __init__(self, recording: Recording, gating: Gating, shared_input: Health, tiled: Health) -> None:
        self.recording, self.gating, self.shared_input, self.tiled = recording, gating, shared_input, tiled
        self.kernel, self.formula = gating.kernel, describe(gating.variant)
        self.operands = [node for node in (gating.gate, gating.up) if node is not None]
        self.width = gating.product.value.shape[-1]
        x = recording.inputs.get(1)
        direct = all(_is_call_on(node, x) and node.inputs[0] is x for node in self.operands)
        self.reads_input = direct and len(set(self.operands)) == len(self.operands)
        # The layer that alone reads the product, in the operands' dtype, can rebuild it in backward.
        last = gating.product
        while len(users := recording.users(last)) == 1 and users[0].op == "cast":
            last = users[0]
        is_sole = len(users) == 1 and _is_call_on(users[0], without_casts(last))
        is_sole &= last not in leaves_of(recording.output) and gating.product not in leaves_of(recording.output)
        self.down = users[0] if is_sole and last.value.dtype == gating.gate.value.dtype else None
        self.is_whole = self.reads_input and recording.output is self.down
        self.is_whole &= sum(node.op in ("call", "dropout") for node in recording.nodes) == len(self.operands) + 1
        self.takes_any_dtype = self.is_whole and not recording.reads_dtypes
        self.takes_any_dtype &= all(node.op != "cast" for node in recording.nodes)
        # Sharded and quantised layers may return another width or dtype than they state, which this form can take.
        self.takes_any = self.takes_any_dtype and gating.up is not None and not recording.reads_sizes
        # Layers with dropout are computed ahead of their turn only if no other step could draw in between.
        steps = [node for node in recording.nodes if node.op in ("call", "dropout") or node is gating.product]
        self.first_calls = [node for node in steps[: len(self.operands)] if node in self.operands]
        self.is_down_next = steps[steps.index(gating.product) + 1 :][:1] == [self.down]

    def _plain_down(self, module: nn.Module, like: Tensor, dtype: torch.dtype) -> Linear | None:
        """The down projection of a `dtype` input, if it can be computed along with the activation."""
        if self.down is None or selective.is_active() or DECODING_GRAPH.get() is not None:
            return None
        layer = as_linear(follow(module, self.down.target), like, self.width, dtype)
        try:
            projections.require_fit([layer.projection] if layer else [], self.width, matmul_dtype(like))
        except Unsupported as reason:
            self.health.entry.note(f"its down projection is called by itself: {reason}")
            return None
        return None if layer and layer.dropout and not self.is_down_next else layer

    def _run_whole(self, x: Tensor, layers: dict[Node, Linear], down: Linear, dtype: torch.dtype) -> dict[Node, Tensor]:
        assert self.down is not None
        variant = self.gating.variant
        if drops := have_dropout([*layers.values(), down]):
            operation.require_fit(variant, x, [layer.projection for layer in layers.values()], down.projection)
        drawn = {node: layer.drawn(x) for node, layer in layers.items()}
        first, last = [drawn[node] for node in self.operands], down.drawn(x)
        shared, source, is_copied = share(x, first)
        args = variant, shared, first, last, source, is_copied
        is_long = "tiled_mlp" in running.scope.kernels and tiled_mlp.is_due(shared, first, last)
        try:
            y = attempt(self.tiled, tiled_mlp.run, None, args) if is_long else None
            y = operation.run(*args) if y is None else y
        except (Unsupported, KernelError) as failure:
            if not drops:
                raise
            y = by_reference(activations.reference(variant, *[by_reference(x, layer) for layer in first]), last)
            raise Finished({self.down: cast(y, down.result_dtype(dtype, y.dtype))}, failure) from None
        return {self.down: cast(y, down.result_dtype(dtype, y.dtype))}

    def _share_input(self, module: nn.Module, x: Tensor) -> dict[Node, Tensor]:
        """The values of gate and up; or, if one node of the autograd graph can do it all, that of the result."""
        are_first = len(self.first_calls) == len(self.operands)
        nodes = self.first_calls if are_first else self.operands
        layers = require_linears([follow(module, node.target) for node in nodes], x)
        if not are_first and have_dropout(layers):
            raise Declined("another step could draw random numbers before its adapters' dropout")
        computed_in, down = matmul_dtype(x), None
        dtype, *others = {layer.result_dtype(x.dtype, computed_in) for layer in layers}
        if self.is_whole and not others and (dtype == computed_in or self.takes_any_dtype):
            down = self._plain_down(module, x, dtype)
        if down is not None:
            known = self._run_whole(x, dict(zip(nodes, layers, strict=True)), down, dtype)
            layers.append(down)
        else:
            try:
                known = dict(zip(nodes, project(x, layers), strict=True))
            except Finished as finished:
                raise Finished(dict(zip(nodes, finished.result, strict=True)), finished.cause) from None
        count_adapters(layers)
        return known

    def _activate(self, module: nn.Module, gate: Tensor, up: Tensor | None = None) -> dict[Node, Tensor]:
        """The value of the product, or that of the down projection after it."""
        require_launchable(gate, up)
        if up is not None and up.shape != gate.shape:
            raise Unsupported("gate and up differ in shape")
        variant, product, expected = self.gating.variant, self.gating.product, self.gating.gate.value
        is_one_dtype = up is None or up.dtype == gate.dtype
        if gate.shape[-1] != expected.shape[-1] or gate.dtype != expected.dtype:
            if not (self.takes_any and is_one_dtype):
                raise Declined("a child returned another width or dtype than its kind suggests")
            return {product: activations.run(variant, gate, up, gate.dtype)}
        down = self._plain_down(module, gate, gate.dtype) if is_one_dtype and gate.dtype == matmul_dtype(gate) else None
        if down is None or self.down is None:
            return {product: activations.run(variant, gate, up, product.value.dtype)}
        last = down.drawn(gate)
        try:
            y = gated_projection.run(variant, gate, up, last)
        except (Unsupported, KernelError) as failure:
            if down.dropout is None:
                raise
            raise Finished({self.down: by_reference(activations.reference(variant, gate, up), last)}, failure) from None
        count_adapters([down])
        return {self.down: y}

    def run(self, *args: Any) -> object:
        module, x = args[:2]
        require_launchable(x)
        shares = self.reads_input and "shared_input" in running.scope.kernels
        known = (attempt(self.shared_input, self._share_input, None, (module, x)) if shares else None) or {}
        if self.down is not None and self.down in known:
            return known[self.down]
        rerun = Rerun(self.recording, args)
        rerun.known.update(known)
        failures: list[Exception] = []

        def fuse() -> None:
            gate, *up = map(rerun.value, self.operands)
            try:
                rerun.known.update(self._activate(module, gate, *up))
            except Finished as finished:
                rerun.known.update(finished.result)
                failures.append(finished.cause)
            except (Unsupported, KernelError) as failure:
                failures.append(failure)
                for node in self.recording.nodes:  # A view that names the stand-ins' batch shape needs the real one.
                    if node.sized and node.inputs[0] is self.gating.gate:
                        rerun.known[node] = gate.unflatten(-1, node.value.shape[gate.ndim - 1 :])

        try:
            result = rerun.finish(self.gating.product, fuse)
            if failures:
                raise Finished(result, failures[0])
            return result
        finally:
            failures.clear()  # A failure's traceback leads back to this list, and that cycle would hold activations.


def is_named_mlp(patched: PatchedFunction) -> bool:
    return re.search(MlpPattern.lookalike, patched.name, re.IGNORECASE) is not None


def could_be_mlp(patched: PatchedFunction, module: nn.Module) -> bool:
    code = patched.function.__code__
    is_simple = code.co_argcount <= 3 and not code.co_flags & inspect.CO_VARKEYWORDS
    is_simple &= not patched.name.endswith(("Attention", "Attn")) and not patched.site.is_model
    return len(linear_children(module)) >= 2 and (is_simple or is_named_mlp(patched))


class MlpPattern(Pattern):
    kernels = ("swiglu", "geglu", "activation")
    lookalike = r"MLP|FeedForward|FFN|GatedAct"
    helps_decoding = False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return could_be_mlp(patched, module)

    def resembles(self, patched: PatchedFunction, module: nn.Module | None) -> str | None:
        """A gated MLP has three linear layers, or two of which the first is twice as wide as the second's input."""
        layers = [] if module is None else linear_children(module)
        is_packed = len(layers) == 2 and output_width(layers[0]) == 2 * getattr(layers[1], "in_features", 0)
        is_gated = is_packed or len(layers) > 2
        return super().resembles(patched, module) if is_gated else None

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        assert module is not None
        first = next(iter(linear_children(module)), module)
        dtype = next((p.dtype for p in first.parameters() if p.is_floating_point()), torch.float32)
        x = torch.empty(
            (2, 3, getattr(first, "in_features", None) or getattr(first, "nx", 8)), dtype=dtype, device="cpu"
        )
        return [[x]]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement | None:
        recording = probe.record()
        gating = find_gating(recording.nodes)
        if gating is None or 1 not in recording.inputs:
            stateless = [child for child in probe.module.children() if next(child.parameters(), None) is None]
            if not all(map(_torch.is_unhooked, stateless)):
                raise Mismatch("its activation has a hook, and so must be called")
            raise Mismatch("it has no product of a known activation and another value")
        fused = graph.ancestors(gating.product, stop=tuple(node for node in (gating.gate, gating.up) if node))
        outside = graph.ancestors(recording.only_output(), stop=(gating.product,)) + graph.ancestors(gating.gate)
        if any(node.sized and (node not in fused or node in outside) for node in recording.nodes):
            raise Mismatch("it reshapes by the batch's shape")
        require_rerunnable(patched, recording)
        calls = [follow(probe.module, node.target) for node in recording.nodes if node.op == "call"]
        if recording.reads_dtypes and any(output_width(child) is None for child in calls):
            raise Mismatch("it depends on the dtype that one of its children returns")
        shared_input = patched.health("shared_input")
        plan = MlpPlan(recording, gating, shared_input, patched.health("tiled_mlp"))
        if plan.reads_input:
            shared_input.entry.formula = "gate and up"
        if plan.is_whole:
            plan.tiled.entry.formula = "slices of tokens, in a very long batch"
        return plan
