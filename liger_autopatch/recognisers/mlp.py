"""A gated MLP. Whatever else its forward does (dropout, a scale, a norm) is replayed around the kernel."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.attempt import Finished, count_kernel
from ..dispatch.scope import running
from ..dispatch.symbol import Plan, Recogniser, Symbol
from ..kernels import activations, mlp, projections, runtime
from ..kernels.runtime import KernelError, Unsupported
from ..reporting import Entry
from ..tracing import graph
from ..tracing.graph import Mismatch, Node, without_casts
from ..tracing.probe import Probe, Recording, output_width
from ..tracing.stand_in import follow
from .gating import Gating, describe, find_gating
from .linear import as_layer, count_adapters, linear_children, project, with_source
from .replay import Replay, require_replayable


def _is_call_on(node: Node, source: Node | None) -> bool:
    return node.op == "call" and len(list(node.leaves())) == 1 and without_casts(node.inputs[0]) is source


class MlpPlan(Plan):
    def __init__(self, recording: Recording, gating: Gating, shared_input: Entry) -> None:
        self.recording, self.gating, self.shared_input = recording, gating, shared_input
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
        is_sole &= last not in graph.flatten(recording.output) and gating.product not in graph.flatten(recording.output)
        self.down = users[0] if is_sole and last.value.dtype == gating.gate.value.dtype else None
        self.is_whole = self.reads_input and recording.output is self.down
        self.is_whole &= sum(node.op in ("call", "dropout") for node in recording.nodes) == len(self.operands) + 1
        # Sharded and quantised layers may return another width or dtype than they state, which this form can take.
        self.takes_any = self.is_whole and gating.up is not None and not recording.reads_dtypes
        self.takes_any &= not recording.reads_sizes and all(node.op != "cast" for node in recording.nodes)

    def _run_whole(self, module: nn.Module, x: Tensor) -> Tensor | None:
        layers: list[Any] = [as_layer(follow(module, node.target), x) for node in self.operands]
        down = None if None in layers else self.down and as_layer(follow(module, self.down.target), x, self.width)
        if not down:
            return None
        x, source = with_source(x)
        try:
            y = mlp.run(self.gating.variant, x, [layer.projection for layer in layers], down.projection, source)
        except Unsupported:
            return None
        count_adapters([*layers, down])
        count_kernel(self.shared_input)
        return y

    def _project_input(self, module: nn.Module, x: Tensor) -> Any:
        if not self.reads_input or "shared_input" not in running.kernels:
            return None
        layers: list[Any] = [as_layer(follow(module, node.target), x) for node in self.operands]
        if None in layers:
            return None
        try:
            outputs = project(x, layers)
        except Unsupported:
            return None
        count_adapters(layers)
        count_kernel(self.shared_input)
        return outputs

    def _project_down(self, module: nn.Module, gate: Tensor, up: Tensor | None = None) -> Tensor | None:
        layer = self.down and as_layer(follow(module, self.down.target), gate, self.width)
        if not layer or gate.dtype != runtime.matmul_dtype(gate) or (up is not None and up.dtype != gate.dtype):
            return None
        try:
            projections.require_fit([layer.projection], self.width, gate.dtype)
        except Unsupported:
            return None
        y = projections.run_gated(self.gating.variant, gate, up, layer.projection)
        count_adapters([layer])
        return y

    def run(self, *args: Any) -> Any:
        module, x = args[:2]
        runtime.require_launchable(x)
        if self.is_whole and "shared_input" in running.kernels and (y := self._run_whole(module, x)) is not None:
            return y
        projected = self._project_input(module, x)
        replay = Replay(self.recording, args)
        replay.known.update(zip(self.operands, projected or (), strict=False))
        failures: list[Exception] = []

        def fuse() -> None:
            operands: list[Any] = [*map(replay.value, self.operands), None]
            gate, up = operands[:2]
            try:
                runtime.require_launchable(gate, up)
                if up is not None and up.shape != gate.shape:
                    raise Unsupported("gate and up differ in shape")
                expected = self.gating.gate.value
                is_expected = gate.shape[-1] == expected.shape[-1] and gate.dtype == expected.dtype
                if not is_expected and not (self.takes_any and up.dtype == gate.dtype):
                    raise runtime.Declined("a child returned another width or dtype than its kind suggests")
                if is_expected and self.down is not None and (y := self._project_down(module, gate, up)) is not None:
                    replay.known[self.down] = y
                else:
                    dtype = self.gating.product.value.dtype if is_expected else gate.dtype
                    replay.known[self.gating.product] = activations.run(self.gating.variant, gate, up, dtype)
            except (Unsupported, KernelError) as failure:
                failures.append(failure)
                for node in self.recording.nodes:  # views that name the probe's batch shape take the real one
                    if node.sized and node.inputs[0] is self.gating.gate:
                        replay.known[node] = gate.unflatten(-1, node.value.shape[gate.ndim - 1 :])

        result = replay.finish(self.gating.product, fuse)
        if failures:
            raise Finished(result, failures[0])
        return result


class MlpRecogniser(Recogniser):
    kernels = ("swiglu", "geglu", "activation")
    lookalike = r"MLP|FeedForward|FFN|GatedAct"

    def claims(self, symbol: Symbol, module: Any) -> bool:
        code = symbol.function.__code__
        is_simple = code.co_argcount <= 3 and not code.co_flags & inspect.CO_VARKEYWORDS
        is_simple &= not symbol.name.endswith(("Attention", "Attn"))  # those have a recogniser of their own
        return (
            module is not None
            and len(linear_children(module)) >= 2
            and (is_simple or bool(super().resembles(symbol, module)))
        )

    def resembles(self, symbol: Symbol, module: Any) -> str | None:
        """Only what is shaped like a gated MLP: three layers, or a first one twice as wide as the second reads."""
        layers = linear_children(module)
        is_packed = len(layers) == 2 and output_width(layers[0]) == 2 * getattr(layers[1], "in_features", 0)
        is_gated = is_packed or len(layers) > 2
        return super().resembles(symbol, module) if is_gated else None

    def examples(self, symbol: Symbol, module: Any) -> list[list[Any]]:
        first = next(iter(linear_children(module)), module)
        dtype = next((p.dtype for p in first.parameters() if p.is_floating_point()), torch.float32)
        x = torch.empty(
            (2, 3, getattr(first, "in_features", None) or getattr(first, "nx", 8)), dtype=dtype, device="cpu"
        )
        return [[x]]

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan | None:
        recording = probe.record()
        gating = find_gating(recording.nodes)
        if gating is None or 1 not in recording.inputs:
            raise Mismatch("it has no product of a known activation and another value")
        fused = graph.ancestors(gating.product, stop=tuple(node for node in (gating.gate, gating.up) if node))
        replayed = graph.ancestors(recording.only_output(), stop=(gating.product,)) + graph.ancestors(gating.gate)
        if any(node.sized and (node not in fused or node in replayed) for node in recording.nodes):
            raise Mismatch("it reshapes by the batch's shape")
        require_replayable(symbol, recording)
        calls = [follow(probe.module, node.target) for node in recording.nodes if node.op == "call"]
        if recording.reads_dtypes and any(output_width(child) is None for child in calls):
            raise Mismatch("it depends on the dtype that one of its children returns")
        shared_input = symbol.entry("shared_input")
        plan = MlpPlan(recording, gating, shared_input)
        if plan.reads_input:
            shared_input.formula = "gate and up"
        return plan
