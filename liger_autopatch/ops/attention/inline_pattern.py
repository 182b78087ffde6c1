"""Attention with a bias that a module's `forward` writes out itself. `scores.py` follows its operations."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from liger_autopatch.batch import dense
from liger_autopatch.batch.mask import DeferredMask, HiddenKeys, MaskRecipe, defer, hidden_keys_of, recipe_of
from liger_autopatch.core import recompute
from liger_autopatch.core.dispatch import selective
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, require_launchable
from liger_autopatch.core.runtime import Declined, Unsupported, require_eager
from liger_autopatch.core.tracing.library import is_transformers
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.core.trees import map_tensors
from . import operation
from .empty_rows import UNKNOWN
from .operation import EmptyRows, Options
from .pattern import safe_to_save, why_attention_is_small, why_unstructured
from .scores import ABSORBING, Chain, DeferredScores, Operands, ScoresMode
from .weights import ASKED_FOR, is_watched, why_wanted, with_weights

_MASK = "attention_mask"


def _bias_in(names: tuple[str, ...]) -> int | None:
    return next((at for at, name in enumerate(names) if name == "alibi" or name.endswith("_bias")), None)


class _InlineCall:
    """One call of the module, whose second matmul this computes."""

    def __init__(self, plan: InlinePlan, module: nn.Module, recipe: MaskRecipe | HiddenKeys) -> None:
        self.plan, self.module, self.structure = plan, module, recipe.structure
        self.weights: Tensor | None = None

    def _by_heads(self, x: Tensor) -> Tensor:
        return x if x.ndim == 4 else x.unflatten(0, (len(self.structure.ranges.first) if len(x) > 1 else 1, -1))

    def _inputs(self, chain: Chain, operands: Operands, v: Tensor) -> operation.Inputs[Tensor]:
        q, k, v = map(self._by_heads, (operands.q, operands.transposed_k.mT, v))
        if (bias := operands.bias) is not None:
            bias = bias[(None,) * (4 - chain.is_bias_folded - bias.ndim)]
            bias = self._by_heads(bias)
        return operation.Inputs(q, safe_to_save(k), safe_to_save(v), bias=bias)

    def finish(self, weights: DeferredScores, chain: Chain, v: Tensor) -> Tensor | None:
        empty_rows = EmptyRows.MEAN if self.structure.has_empty_rows else EmptyRows.ZERO
        options, ranges = Options(float(chain.scale), empty_rows=empty_rows), self.structure.ranges

        def as_stock(output: Tensor) -> Tensor:
            return output.transpose(1, 2).clone(memory_format=torch.contiguous_format).view(*weights.shape[:-1], -1)

        def kernel(v: Tensor, *operands: Tensor) -> Tensor:
            q, k, v, _, _, bias = inputs = self._inputs(chain, Operands(*operands), v)
            output = operation.run(options, q, k, v, ranges, None, bias)
            output, self.weights = with_weights(output, self.module, options, ranges, inputs, True, weights.dtype)
            return as_stock(output)

        def verified(v: Tensor, *operands: Tensor) -> Tensor:
            q, k, v, _, _, bias = self._inputs(chain, Operands(*operands), v)
            return as_stock(operation.run(options, q, k, v, ranges, None, bias))

        def stock(v: Tensor, *operands: Tensor) -> Tensor:
            return chain.run(Operands(*operands)).to(v.dtype) @ v

        return attempt(self.plan.health, kernel, stock, (v, *chain.operands), verified_as=verified)


class InlinePlan(Wrapper):
    kernel = "attention"
    formula = "attention(bias), written out in the module"

    def __init__(self, patched: PatchedFunction) -> None:
        self.names, self.mask, self.bias = patched.names, patched.names.index(_MASK), _bias_in(patched.names)

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        if self.bias is None or args[self.bias] is None:
            return proceed(args, kwargs)
        recipe, mask = recompute.decide_by(self, self._decide, args), args[self.mask]
        if recipe is None:
            return proceed(args, kwargs)
        if type(mask) is not DeferredMask:  # A recomputation may get an offloaded mask back as a plain tensor.
            mask = defer(recipe, mask.dtype)
            args = (*args[: self.mask], mask, *args[self.mask + 1 :])
        call = _InlineCall(self, args[0], recipe)
        mode = ScoresMode(mask, call.finish)
        with mode:
            result = proceed(args, kwargs)
        if mode.reason is not None:
            self.health.count_stock(mode.reason)

        def real(x: Tensor) -> Tensor:
            chain, weights = x.state.recipe if type(x) is DeferredScores else None, call.weights
            if (
                chain
                and chain.is_normalised
                and weights is not None
                and (x.shape, x.dtype) == (weights.shape, weights.dtype)
            ):
                return weights
            return mode.value_of(x)

        return map_tensors(result, real)

    def _decide(self, args: Args) -> MaskRecipe | HiddenKeys | None:
        try:
            return self._recipe(args[0], args[1], args[self.mask], dict(zip(self.names, args, strict=True)))
        except Unsupported as reason:
            self.health.count_stock(str(reason))
            return None

    def _recipe(self, module: nn.Module, hidden: Tensor, mask: Tensor, named: Kwargs) -> MaskRecipe | HiddenKeys:
        require_eager()
        require_launchable(hidden)
        if (
            isinstance(mask, Tensor)
            and mask.ndim == 4
            and (reason := why_attention_is_small(len(mask), *mask.shape[2:]))
        ):
            raise Declined(reason)
        if (recipe := recipe_of(mask) or hidden_keys_of(mask)) is None:
            raise Declined(why_unstructured(mask))
        if reason := ASKED_FOR if named.get("output_attentions") else why_wanted(module) or dense.why_unavailable():
            raise Declined(reason)
        if any(isinstance(child, nn.Dropout) and is_watched(child) for child in module.children()):
            raise Declined("a hook on its dropout can read the attention weights")
        if selective.is_active():
            raise Declined(selective.CHOOSES)
        is_absorbed = isinstance(recipe, MaskRecipe) and -torch.inf < (recipe.fill or 0) < ABSORBING
        if recipe.structure.has_empty_rows and not is_absorbed:
            raise Declined(UNKNOWN)
        return recipe


class InlineAttentionPattern(Pattern):
    """Only transformers' own modules are followed, since other code could keep a deferred tensor past the call."""

    kernels = ("attention",)
    replaces = probes = helps_decoding = False

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        names, used = patched.names, patched.stock.__code__.co_names
        return _MASK in names and _bias_in(names) is not None and "softmax" in used and is_transformers(patched.stock)

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Wrapper:
        return InlinePlan(patched)
