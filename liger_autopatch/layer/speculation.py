"""`residual_norm` for a pre-norm layer that has no plan, and so must run its own forward.

Each value of the residual stream is normalised ahead of time, and the norm is offered that result when it is called on
that very tensor. The next add then goes through the norm's autograd node, which adds the stream's gradient in its own
kernel. A wrong guess only wastes the work.

Such a layer may hand any tensor to the script, so every one keeps the place in the graph that stock gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from torch import Tensor, nn

from liger_autopatch.core import _torch, recompute, runtime
from liger_autopatch.core.dispatch import modes
from liger_autopatch.core.dispatch.children import symbol_of
from liger_autopatch.core.dispatch.dispatcher import Symbol
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.tracing.probe import Probe, linear_result, output_width
from liger_autopatch.ops.linear.children import linear_children
from liger_autopatch.ops.norm.pattern import is_norm
from .residual import add_and_norm, is_plain_stream, norms_on_the_stream


class Stream(Tensor):
    """The residual stream while its layer runs: an ordinary tensor, except that its layer sees `+`."""

    __torch_function__ = _torch.no_torch_function
    is_plain = True
    on_add: Callable[[Callable[[Tensor, Tensor], Tensor], Tensor], Tensor]

    def __add__(self, other: object) -> Tensor:
        return self.on_add(Tensor.__add__, other) if type(other) is Tensor else Tensor.__add__(self, other)  # type: ignore[operator]

    def __radd__(self, other: object) -> Tensor:  # type: ignore[misc]
        return self.on_add(_reflected_add, other) if type(other) is Tensor else Tensor.__radd__(self, other)  # type: ignore[operator]


def _reflected_add(stream: Tensor, other: Tensor) -> Tensor:
    return other.add(stream)


runtime.PLAIN_TYPES.add(Stream)


def _is_tree_unhooked(module: nn.Module) -> bool:
    children = module._modules.values()
    return all([child is None or (_torch.is_unhooked(child) and _is_tree_unhooked(child)) for child in children])


class _LayerCall:
    def __init__(self, plan: SpeculationPlan, layer: nn.Module, is_unhooked: bool) -> None:
        self.plan, self.layer, self.scope = plan, layer, running.scope
        self.waiting = list(plan.norms)
        self.stream: Tensor | None = None
        # A hook could edit a norm's output unseen, through `.data`, and a rebuilt one would lack the edit.
        self.shares = is_unhooked and "shared_input" in self.scope.kernels

    def release(self) -> None:
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.__class__ = Tensor
            vars(stream).pop("on_add", None)

    def normalise_ahead(self, x: Tensor) -> bool:
        """Put the next norm's result on offer, and make `x` the stream. It must be a tensor that was made here."""
        norm = self.layer._modules[self.waiting.pop(0)]
        symbol, fused = symbol_of(norm), add_and_norm(self.plan.health, norm, x, None, self.shares, casts=False)
        if symbol is None or fused is None:
            return False
        is_same, unused = modes.same_call(x), [fused]

        def answer(args: Args) -> Tensor | None:
            is_expected = unused and is_same(args[1]) and args[2:] == symbol.with_defaults(args[:2])[2:]
            return unused.pop().hand_over() if is_expected else None

        def on_add(add: Callable[[Tensor, Tensor], Tensor], branch: Tensor) -> Tensor:
            self.release()
            if not is_same(x):
                return add(x, branch)
            total = add(fused.total, branch)
            if self.waiting and total.shape == x.shape and total.dtype == x.dtype:
                self.normalise_ahead(total)
            return total

        self.scope.offer(symbol, norm, answer)
        self.stream = x
        vars(x)["on_add"], x.__class__ = on_add, Stream
        return True


class SpeculationPlan(Wrapper):
    kernel = "residual_norm"

    def __init__(self, norms: list[str]) -> None:
        self.norms, self.formula = norms, f"residual add with {', '.join(norms)}"

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        layer, x = args[:2]
        is_unhooked = recompute.decide(_is_tree_unhooked, _is_tree_unhooked(layer))
        running.scope.exposed = (*args, *kwargs.values()) if is_unhooked else None
        if not recompute.decide(self, is_plain_stream(x)) or _torch.lacks(_torch.Feature.LAYERS):
            return proceed(args, kwargs)
        # A tracer would record the alias. The kernel declines there, before anything is done to `x`.
        call, alias = _LayerCall(self, layer, is_unhooked), x.view_as(x) if runtime.can_launch(x) else x
        try:
            return proceed((layer, alias if call.normalise_ahead(alias) else x, *args[2:]), kwargs)
        finally:
            call.release()


def could_be_pre_norm(symbol: Symbol, module: nn.Module) -> bool:
    children = list(module.children())
    blocks = [child for child in children if output_width(child) is None and len(linear_children(child)) >= 2]
    return bool(blocks) and any(map(is_norm, children)) and symbol.arity >= 2 and not symbol.site.is_model


class SpeculationPattern(Pattern):
    kernels = ("residual_norm",)
    replaces = False
    needs_gradients = True

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        return could_be_pre_norm(symbol, module)

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        return tuple(args[0]._modules), args[0].training

    def recognise(self, symbol: Symbol, probe: Probe) -> SpeculationPlan | None:
        best: list[str] = []
        for extras in (1, 2, 0):  # how many more values attention returns is not known

            def result(child: nn.Module, x: Tensor, arguments: int, extras: int = extras) -> object:
                y = linear_result(child, x, arguments)
                return (y, *[None] * extras) if extras and arguments > 1 else y

            recording = probe.record(same_rows=False, partial=True, child_result=result)
            found = norms_on_the_stream(recording.nodes, recording.inputs.get(1), probe.module)
            best = max(best, [norm.name for norm in found], key=len)
            if len(best) > 1:
                break
        return SpeculationPlan(best) if best else None
