"""Eager attention's second result, its weights, which the kernels never compute.

If the script is known to want them, attention stays stock. Otherwise the caller gets a deferred tensor, in case some
code reads them after all. As in stock, attention's result depends on that tensor in the autograd graph: if the script
has kept or used it, backward goes through the weights, and not through the kernel.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.batch.dense import DeferredDense, DenseState
from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import differentiate
from liger_autopatch.core.autograd.records import Gradient
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import OwnPlan, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar
from liger_autopatch.core.runtime import matmul_dtype
from liger_autopatch.core.tracing.library import has_base
from liger_autopatch.integrations.attention import asks_for_weights, only_collects_outputs
from liger_autopatch.integrations.patchers import package_of
from liger_autopatch.integrations.sharding import is_sharding_code
from . import operation

ASKED_FOR = "the attention weights are asked for"
ARE_ASKED_FOR = ScopeVar(False)  # An enclosing model was given `output_attentions`.
_HOOKS_ON_RESULTS = [table for table in _torch.HOOK_TABLES if table != "_forward_pre_hooks"]
_readers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the modules whose deferred weights have been read


def why_wanted(module: nn.Module) -> str | None:
    if ARE_ASKED_FOR.get():
        return ASKED_FOR
    if _readers and module in _readers and not torch.are_deterministic_algorithms_enabled():
        return "its attention weights have been read"
    return "a hook on its module can read the attention weights" if is_watched(module) else None


def is_watched(module: nn.Module) -> bool:
    """Whether the script's own code gets the module's results."""
    state = module.__dict__
    if "forward" in state and package_of(state["forward"]) not in ("accelerate", "transformers"):
        return True
    hooks = [hook for table in _HOOKS_ON_RESULTS for hook in state[table].values()]
    return not all(only_collects_outputs(hook) or is_sharding_code(hook) for hook in hooks)


class _WeightsRecipe:
    """How to compute the weights. Its inputs are not saved tensors, so they are freed as soon as the weights are."""

    def __init__(
        self, module: nn.Module, options: operation.Options, ranges: KeyRanges, inputs: operation.Inputs,
        are_after_sinks: bool, dtype: torch.dtype,
    ) -> None:  # fmt: skip
        self.module, self.options, self.ranges, self.inputs, self.dtype = module, options, ranges, inputs, dtype
        self.are_after_sinks = are_after_sinks or inputs.sinks is None
        self.working_dtype, self.versions = matmul_dtype(inputs.q), _torch.versions_of(inputs)
        self.seed: Tensor | None = None
        self.link: weakref.ref[_Link]

    def keep_for_backward(self) -> None:
        _readers.add(self.module)
        if link := self.link():
            link.kept = self

    def weights(
        self, q: Tensor, k: Tensor, sinks: Tensor | None, bias: Tensor | None, after_sinks: bool = False
    ) -> Tensor:
        self.keep_for_backward()
        if _torch.versions_of(self.inputs) != self.versions:
            raise RuntimeError(
                "Attention weights were used after their queries, keys or values had been changed in place. "
                "Pass output_attentions=True, or add -attention to LIGER_KERNELS."
            )
        if self.options.dropout and self.seed is None:
            self.seed = operation.draw_seed(q.device)
        with _torch.disable_autocast():
            q, k = q.to(self.working_dtype), k.to(self.working_dtype)
            sinks = sinks if self.are_after_sinks or after_sinks else None
            return operation.weights(self.options, q, k, self.ranges, sinks, self.seed, bias).to(self.dtype)

    def compute(self, like: Tensor) -> Tensor:
        return self.weights(self.inputs.q, self.inputs.k, self.inputs.sinks, self.inputs.bias).contiguous()

    def output(
        self, weights: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if not self.are_after_sinks:
            weights = weights * self.weights(q, k, sinks, bias, after_sinks=True).sum(-1, keepdim=True)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        return (weights.to(self.working_dtype) @ v.to(self.working_dtype)).transpose(1, 2)


class _Link:
    """The autograd graph's reference to a recipe. It is weak until the script uses the weights, which few do."""

    def __init__(self, recipe: _WeightsRecipe) -> None:
        self.recipe, recipe.link = weakref.ref(recipe), weakref.ref(self)
        self.kept: _WeightsRecipe | None = None


class DeferredWeights(DeferredDense):
    def register_hook(self, hook: Any) -> Any:
        if self.state.recipe is not None and not is_sharding_code(hook):
            self.state.recipe.keep_for_backward()
        return super().register_hook(hook)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, recipe: _WeightsRecipe, q: Tensor, k: Tensor, *_: Tensor | None) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return DeferredWeights(DenseState(recipe), (*q.shape[:3], k.shape[2]), None, recipe.dtype, q.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Gradient, ...]:
        if grad is None:
            return (None,) * 6
        recipe = ctx.link.recipe()
        q, k, _, sinks, _, bias = recipe.inputs
        found = differentiate(recipe.weights, (q, k, sinks, bias), ctx.needs_input_grad[2:], (grad,))
        if not _torch.is_graph_kept():  # The node lives for as long as the script keeps its loss.
            ctx.link.kept = None
        return None, None, *found


class _Output(torch.autograd.Function):
    """The kernel's result, as a function of the weights too."""

    @staticmethod
    def forward(ctx: Any, link: _Link, output: Tensor, *_: Tensor | None) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Gradient, ...]:
        recipe = ctx.link.recipe()
        if recipe is None or grad is None:
            return None, grad, *[None] * 6
        q, k, v, sinks, _, bias = recipe.inputs
        tensors = recipe.weights(q, k, sinks, bias), q, k, v, sinks, bias
        return None, None, *differentiate(recipe.output, tensors, ctx.needs_input_grad[2:], (grad,))


_weights_of, _output_of = _torch.bare_apply(_Weights), _torch.bare_apply(_Output)


def with_weights(
    output: Tensor, module: nn.Module, options: operation.Options, ranges: KeyRanges, inputs: operation.Inputs,
    are_after_sinks: bool, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    recipe, (q, k, v, sinks, _, bias) = _WeightsRecipe(module, options, ranges, inputs, are_after_sinks, dtype), inputs
    weights = _weights_of(link := _Link(recipe), recipe, q, k, sinks, bias)
    if weights.requires_grad and not options.dropout:  # With dropout, a layer's plan shows them to be unused.
        output = _output_of(link, output, weights, q, k, v, sinks, bias)
    return output, weights


class WeightsRequestPattern(OwnPlan, Wrapper):
    """Notices a model call with `output_attentions`, which not every model passes to its attention function.

    It also notices a hook on a block that returns its attention's results. Decoder layers return no weights unasked.
    """

    kernel, kernels = "attention", ("attention",)
    replaces = helps_decoding = False

    def __init__(self, names: tuple[str, ...] = (), is_model: bool = False) -> None:
        super().__init__()
        self.names, self.is_model = names, is_model

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        holds_attention = any(hasattr(child, "is_causal") for child in module.children())
        return patched.site.is_model or (holds_attention and not has_base(module, "GradientCheckpointingLayer"))

    def finder(self, patched: PatchedFunction) -> WeightsRequestPattern:
        return WeightsRequestPattern(patched.names, patched.site.is_model)

    def find(self, args: Args, kwargs: Kwargs) -> Wrapper | None:
        if not self.is_model:
            return self if is_watched(args[0]) else None
        named = dict(zip(self.names, args, strict=False), **kwargs)
        return self if asks_for_weights(args[0], named) else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        ARE_ASKED_FOR.set(True)
        return proceed(args, kwargs)
