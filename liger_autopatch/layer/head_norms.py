"""Per-head norms that wait for the rotation after them, so that one kernel does both."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, recompute
from ..dispatch import modes
from ..dispatch.attempt import attempt
from ..dispatch.children import plan_of_child, replacement_for, symbol_of
from ..dispatch.health import Health
from ..dispatch.plans import Proceed, Wrapper
from ..dispatch.scope import Args, Kwargs, running
from ..dispatch.symbol import Symbol
from ..kernels import runtime
from ..kernels.rotary import RopeVariant
from ..ops import norm_rotary, norms
from ..patterns.norm import NormPlan, is_norm
from ..patterns.rope import RopePlan
from ..tracing.graph import flatten
from ..tracing.probe import Probe
from .shared_input import SharedInputPattern


class _Debt(NamedTuple):
    module: nn.Module
    plan: NormPlan
    x: Tensor
    unwritten: list[Tensor]  # the result's memory, until it has been written
    holders: list[weakref.ref[Tensor]]  # every tensor that has been handed out unwritten


class Unwritten(Tensor):
    """A norm's result, with its memory and its place in the graph. Any use but a transpose first computes it."""

    debt: _Debt
    x: Tensor  # the norm's input, transposed as this is

    def write(self) -> None:
        module, plan, x, unwritten, _ = self.debt
        self.__class__ = Tensor  # type: ignore[assignment]
        self.__dict__.clear()
        if unwritten:
            with torch.no_grad():
                y = attempt(plan.health, plan.run, None, ((module, x),))
                unwritten.pop().copy_(norms.reference(plan.norm, x, *plan.parameters(module)) if y is None else y)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.transpose and not kwargs and args[0].debt.unwritten:
            with _torch.disable_subclass_functions():
                if not {-1, args[0].ndim - 1}.intersection(args[1:]):
                    return _mark(func(*args), args[0].debt, func(args[0].x, *args[1:]))
        for leaf in flatten((args, tuple((kwargs or {}).values()))):
            if type(leaf) is Unwritten:
                leaf.write()
        with _torch.disable_subclass_functions():
            return func(*args, **(kwargs or {}))


def _mark(y: Any, debt: _Debt, x: Tensor) -> Tensor:
    y.__class__, y.debt, y.x = Unwritten, debt, x
    debt.holders.append(weakref.ref(y))
    return y


def _defer_norm(args: Args, holders: list[weakref.ref[Tensor]]) -> Tensor | None:
    module, x = args[:2]
    plan = plan_of_child(module, x) if len(args) == 2 and type(x) is Tensor else None
    if not isinstance(plan, NormPlan) or plan.weight is None or plan.bias or plan.norm.variant.centered:
        return None
    weight: Any = plan.parameters(module)[0]
    if plan.norm.variant.groups > 1 or not runtime.can_launch(x, weight) or x.shape[-1] > 1024:
        return None
    y = norms.run_unwritten(plan.norm, x, weight)
    return _mark(y, _Debt(module, plan, x, [y.data], holders), x)


def _rotate(entry: Health, rope: Symbol, args: Args) -> Any:
    q, k = args[:2]
    if type(q) is not Unwritten or type(k) is not Unwritten or q.debt.plan.norm != k.debt.plan.norm:
        return None
    if not (q.debt.unwritten and k.debt.unwritten):  # another view has been used, and perhaps written to
        return None
    with _torch.disable_subclass_functions():
        plan = replacement_for(rope, (q.data, k.data, *args[2:]))
    if not isinstance(plan, RopePlan) or plan.rotation.variant != RopeVariant() or plan.rotation.contiguous:
        return None
    if not plan.rotates_all or plan.positions != [0, 1]:
        return None
    first, second = q.debt, k.debt

    def kernel(q_norm: nn.Module, k_norm: nn.Module, *args: Any) -> Any:
        q, k, cos, sin = plan.operands(args)
        assert k is not None
        weights: Any = first.plan.parameters(q_norm)[0], second.plan.parameters(k_norm)[0]
        runtime.require_launchable(q, k, cos, sin)
        result = norm_rotary.run(first.plan.norm, plan.rotation.dtypes, q, k, weights[0], weights[1], cos, sin)
        for part in (first.plan, second.plan, plan):
            part.health.count_kernel()
        return result

    def stock(q_norm: nn.Module, k_norm: nn.Module, q: Tensor, k: Tensor, *tables: Any) -> Any:
        return rope.stock(q_norm(q), k_norm(k), *tables)

    return attempt(entry, kernel, stock, (first.module, second.module, q.x, k.x, *args[2:]))


class Waiting:
    """The norms of one call of a block."""

    def __init__(self, entry: Health, rope: Symbol) -> None:
        self.entry, self.rope, self.modes = entry, rope, modes.current()
        self.holders: list[weakref.ref[Tensor]] = []

    def make_offers(self, children: list[nn.Module]) -> None:
        if recompute.decide(self.rope.site.package, self.entry.failure is None):
            for child in children:
                running.scope.offer(symbol_of(child), child, self._defer)
            running.scope.offer(self.rope, None, self._rotate)

    def _defer(self, args: Args) -> Tensor | None:
        return _defer_norm(args, self.holders) if modes.current() == self.modes else None

    def _rotate(self, args: Args) -> Any:
        result = _rotate(self.entry, self.rope, args) if modes.current() == self.modes else None
        if result is None:
            self.settle()
        return result

    def settle(self) -> None:
        """Compute what someone still holds, before the weights can change."""
        for holder in self.holders:
            if type(tensor := holder()) is Unwritten:
                tensor.write()


class HeadNormsPlan(Wrapper):
    kernel = "qk_norm_rope"

    def __init__(self, rope: Symbol, names: list[str]) -> None:
        self.rope, self.names, self.formula = rope, names, f"{' and '.join(names)}, then {rope.name}"

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        if "rope" not in running.scope.kernels:
            return proceed(args, kwargs)
        waiting = Waiting(self.health, self.rope)
        waiting.make_offers([args[0]._modules[name] for name in self.names])
        result = proceed(args, kwargs)
        waiting.settle()
        return result


class HeadNormsPattern(SharedInputPattern):
    kernels = ("qk_norm_rope",)

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        return super().claims(symbol, module) and sum(map(is_norm, module.children())) >= 2

    def recognise(self, symbol: Symbol, probe: Probe) -> Any:
        recording, block = probe.record(same_rows=False, partial=True), probe.module
        for function in (node for node in recording.nodes if node.op == "function" and len(node.inputs) == 4):
            names = []
            for node in function.inputs[:2]:
                source = (
                    node.inputs[0] if node.op == "transpose" and len(recording.users(node.inputs[0])) == 1 else node
                )
                if source.op == "call" and len(source.target) == 1 and is_norm(block._modules[source.target[0]]):
                    names.append(source.target[0])
            if len(set(names)) == 2:
                return HeadNormsPlan(function.target, names)
        return None
