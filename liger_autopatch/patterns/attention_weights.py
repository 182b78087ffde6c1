"""Eager attention's second result, its weights, which the kernels never compute.

Where they are seen to be wanted, attention stays stock. Otherwise the caller gets a deferred tensor, in case some code
reads them after all.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..batch.layout import KeyRanges
from ..batch.square import Contents, DeferredSquare
from ..compat.attention import asks_for_weights, only_collects_outputs
from ..compat.patchers import package_of
from ..compat.sharding import is_sharding_code
from ..dispatch.plans import Pattern, Proceed, Wrapper
from ..dispatch.scope import Args, Kwargs, running
from ..dispatch.symbol import Symbol
from ..kernels.runtime import matmul_dtype
from ..ops import attention
from ..ops.operation import differentiate
from ..tracing.sandbox.library import has_base

ASKED_FOR = "the attention weights are asked for"
_HOOKS_ON_RESULTS = [table for table in _torch.HOOK_TABLES if table != "_forward_pre_hooks"]
_readers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the modules whose deferred weights have been read


def why_wanted(module: nn.Module) -> str | None:
    if running.scope.wants_weights:
        return ASKED_FOR
    if _readers and module in _readers:
        return "its attention weights have been read"
    return "a hook on its module can read the attention weights" if _is_watched(module) else None


def _is_watched(module: nn.Module) -> bool:
    """Whether the script's own code gets the module's results."""
    state = module.__dict__
    if "forward" in state and package_of(state["forward"]) not in ("accelerate", "transformers"):
        return True
    hooks = [hook for table in _HOOKS_ON_RESULTS for hook in state[table].values()]
    return not all(only_collects_outputs(hook) or is_sharding_code(hook) for hook in hooks)


class _Recipe:
    def __init__(self, module: nn.Module, options: attention.Options, ranges: KeyRanges, dtype: torch.dtype) -> None:
        self.module, self.options, self.ranges, self.dtype = module, options, ranges, dtype
        self.seed: Tensor | None = None

    def hold(self, *inputs: Tensor | None) -> None:
        """Not as saved tensors: a checkpoint would recompute them, and they last only as long as the weights do."""
        self.inputs, self.working_dtype = inputs, matmul_dtype(inputs[0])  # type: ignore[arg-type]
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        return [_torch.version_of(x) for x in self.inputs if x is not None and not x.is_inference()]

    def weights(self, q: Tensor, k: Tensor, sinks: Tensor | None) -> Tensor:
        _readers.add(self.module)
        if self._versions() != self.versions:
            raise RuntimeError(
                "Attention weights were read after their queries or keys had been changed in place. "
                "Pass output_attentions=True, or add -attention to LIGER_KERNELS."
            )
        if self.options.dropout and self.seed is None:
            self.seed = attention.draw_seed(q.device)
        with _torch.disable_autocast():
            q, k = q.to(self.working_dtype), k.to(self.working_dtype)
            return attention.weights(self.options, q, k, self.ranges, sinks, self.seed).to(self.dtype)

    def compute(self, like: Tensor) -> Tensor:
        return self.weights(*self.inputs).contiguous()  # type: ignore[arg-type]


class DeferredWeights(DeferredSquare):
    def _refuse_gradient(self, *args: object) -> Any:
        raise RuntimeError(
            "Attention ran without its weights, so they have no gradient to watch. "
            "Pass output_attentions=True, or add -attention to LIGER_KERNELS."
        )

    retain_grad = _refuse_gradient

    def register_hook(self, hook: Any) -> Any:
        return super().register_hook(hook) if is_sharding_code(hook) else self._refuse_gradient()


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, q: Tensor, k: Tensor, sinks: Tensor | None) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return DeferredWeights(Contents(recipe), (*q.shape[:3], k.shape[2]), None, recipe.dtype, q.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        return None, *differentiate(ctx.recipe.weights, ctx.recipe.inputs, ctx.needs_input_grad[1:], (grad,))


_apply = _torch.bare_apply(_Weights)


def defer_weights(
    module: nn.Module, options: attention.Options, q: Tensor, k: Tensor, ranges: KeyRanges, sinks: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    recipe = _Recipe(module, options, ranges, dtype)
    recipe.hold(q, k, sinks)
    return _apply(recipe, *recipe.inputs)


class _RequestPlan(Wrapper):
    kernel = "attention"

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        running.scope.wants_weights = True
        return proceed(args, kwargs)


class _RequestFinder:
    def __init__(self, symbol: Symbol, pattern: Pattern) -> None:
        self.pattern, self.plan = pattern, _RequestPlan()
        self.names, self.is_model = symbol.stock.__code__.co_varnames[: symbol.arity], symbol.site.is_model

    def __len__(self) -> int:
        return 1

    def find(self, args: Args, kwargs: Kwargs) -> Wrapper | None:
        if not self.is_model:
            return self.plan if _is_watched(args[0]) else None
        named = dict(zip(self.names, args, strict=False), **kwargs)
        return self.plan if asks_for_weights(args[0], named) else None


class WeightsRequestPattern(Pattern):
    """A model that is called with `output_attentions`, which not every model hands on to its attention function.

    Also a hooked block that passes on the results of the attention inside it. A layer returns no weights unasked.
    """

    kernels = ("attention",)
    replaces = False

    def claims(self, symbol: Symbol, module: nn.Module) -> bool:
        holds_attention = any(hasattr(child, "is_causal") for child in module.children())
        return symbol.site.is_model or (holds_attention and not has_base(module, "GradientCheckpointingLayer"))

    def finder(self, symbol: Symbol) -> _RequestFinder:
        return _RequestFinder(symbol, self)
