"""A pre-norm layer: each residual add is fused with the norm after it, and in backward with the norm before it.

The layer's own forward runs. Its input is normalised ahead of time, an add on the residual stream normalises its sum as
well, and each norm is offered that result when it is called on that very tensor. A wrong guess only wastes the work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import modes
from ..dispatch.attempt import attempt, count_kernel
from ..dispatch.scope import Offers, running
from ..dispatch.symbol import Args, Plan, Recogniser, Symbol, plan_of_child, symbol_of, with_defaults
from ..kernels import norms, runtime
from ..kernels.projections import NormSource
from ..tracing.guards import is_unhooked
from ..tracing.probe import Probe, Recording, linear_result, output_width
from .linear import Normed, linear_children
from .norm import NormPlan, NormRecogniser


class Stream(Tensor):
    """The residual stream while its layer runs: an ordinary tensor, except that `+` may do more."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_plain = True
    on_add: Callable[[Tensor, Tensor], Tensor | None]

    def __add__(self, other: Any) -> Tensor:
        total = self.on_add(self, other) if type(other) is Tensor else None
        return Tensor.__add__(self, other) if total is None else total

    __radd__ = __add__  # type: ignore[assignment]


runtime.PLAIN_TYPES.add(Stream)


class _LayerCall:
    def __init__(self, plan: ResidualPlan, layer: nn.Module, offers: Offers) -> None:
        self.plan, self.layer, self.offers = plan, layer, offers
        self.waiting, self.modes = list(plan.norms), modes.current()
        self.stream: Any = None
        # A hook could edit a norm's output through `.data`, which leaves no trace, or ask for its gradient.
        self.shares = "shared_input" in running.kernels and all(
            child is None or is_unhooked(child) for child in layer._modules.values()
        )

    def release(self) -> None:
        if self.stream is not None:
            self.stream.__class__ = Tensor
            del self.stream.on_add
            self.stream = None

    def advance(self, x: Tensor, branch: Tensor | None = None) -> Tensor | None:
        """`x + branch`, with the next norm's result on offer."""
        self.release()
        if branch is not None and modes.current() != self.modes:
            return None
        child = self.layer._modules[self.waiting.pop(0)]
        fits = branch is None or (branch.shape == x.shape and torch.promote_types(x.dtype, branch.dtype) == x.dtype)
        plan = plan_of_child(child, x) if child is not None and fits and x.is_contiguous() else None
        symbol = symbol_of(child)
        if not isinstance(plan, NormPlan) or plan.gate is not None or not symbol:
            return None
        shares, dtype = self.shares, runtime.matmul_dtype(x)
        copy_dtype = dtype if shares and plan.norm.dtype == x.dtype != dtype else None
        made: list[Any] = []

        def kernel(module: nn.Module, x: Tensor, branch: Tensor | None) -> Any:
            weight, bias = plan.parameters(module)
            runtime.require_launchable(x, branch, weight, bias)
            made[:] = (*norms.run_residual(plan.norm, x, branch, weight, bias, copy_dtype), weight, bias)
            if running.rehearsing:
                count_kernel(plan.entry)
            return made[:2]

        def stock(module: nn.Module, x: Tensor, branch: Tensor | None) -> Any:
            total = x.view_as(x) if branch is None else x + branch
            return symbol.stock(*with_defaults(symbol, (module, total))), total

        if attempt(self.plan.entry, kernel, stock, (child, x, branch)) is None:
            return None
        y, total, cast, weight, bias = made
        is_same = modes.same_call(total)
        unused = [y]

        def offer(args: Args) -> Tensor | None:
            if not unused or not is_same(args[1]) or args[2:] != with_defaults(symbol, args[:2])[2:]:
                return None
            count_kernel(plan.entry)
            if shares:
                running.normed = Normed(modes.same_call(y), NormSource(plan.norm, total, weight, bias), cast)
            return unused.pop()

        self.offers.make(symbol, child, offer)
        if self.waiting:
            total.__class__, total.on_add, self.stream = Stream, self.advance, total
        return total


class ResidualPlan(Plan):
    kernel = "residual_norm"

    def __init__(self, norms: list[str]) -> None:
        self.norms, self.formula = norms, f"residual add with {', '.join(norms)}"

    def call(self, symbol: Symbol, args: Args, kwargs: dict[str, Any]) -> Any:
        layer, x = args[:2]
        if type(x) is not Tensor or not x.requires_grad or x.__dict__:  # an alias would lack its attributes
            return symbol.stock(*args, **kwargs)
        with Offers() as offers:
            call = _LayerCall(self, layer, offers)
            try:
                alias = call.advance(x)
                return symbol.stock(layer, x if alias is None else alias, *args[2:], **kwargs)
            finally:
                call.release()
                running.normed = None


def is_norm(module: nn.Module | None) -> bool:
    symbol = symbol_of(module)
    return bool(symbol) and isinstance(symbol.role(module), NormRecogniser)  # type: ignore[union-attr]


def _norms_on_the_stream(recording: Recording, layer: nn.Module) -> list[str]:
    found: list[str] = []
    stream = recording.inputs.get(1)
    while stream is not None:
        users = recording.users(stream)
        calls = [node for node in users if node.op == "call" and len(node.target) == 1 and node.inputs == [stream]]
        names = [node.target[0] for node in calls if is_norm(layer._modules[node.target[0]])]
        adds = [node for node in users if node.op == "add" and len(node.inputs) == 2]
        # The first must be seen to meet an add that is not in place, which an alias could not take.
        if not names or not (found or adds):
            break
        found.append(names[0])
        stream = adds[0] if adds else None
    return found


class ResidualRecogniser(Recogniser):
    kernels = ("residual_norm",)
    needs_gradients = True

    def claims(self, symbol: Symbol, module: Any) -> bool:
        children = [] if module is None else list(module.children())
        blocks = [child for child in children if output_width(child) is None and len(linear_children(child)) >= 2]
        return bool(blocks) and any(map(is_norm, children)) and symbol.function.__code__.co_argcount >= 2

    def signature(self, args: Args, kwargs: dict[str, Any]) -> Any:
        return tuple(args[0]._modules), args[0].training

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan | None:
        best: list[str] = []
        for extras in (1, 2, 0):  # how many more values attention returns is not known

            def result(child: nn.Module, x: Tensor, arguments: int, extras: int = extras) -> Any:
                y = linear_result(child, x, arguments)
                return (y, *[None] * extras) if extras and arguments > 1 else y

            recording = probe.record(same_rows=False, partial=True, child_result=result)
            best = max(best, _norms_on_the_stream(recording, probe.module), key=len)
            if len(best) > 1:
                break
        return ResidualPlan(best) if best else None
