"""Follows attention that a module writes out itself, as those with ALiBi do, from its first matmul to its second.

The first matmul returns deferred scores. Each later step only notes what it would do: a scale, a bias, the mask, the
softmax, a cast or a view. If the steps add up to attention, the second matmul runs the kernel. Any other use of a
deferred tensor runs all the steps so far, just as stock would have.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from liger_autopatch.batch.dense import DeferredDense, DenseState
from liger_autopatch.batch.mask import hidden_keys_of
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import PLAIN_TYPES, matmul_dtype
from liger_autopatch.core.tracing.operations import operation_name
from liger_autopatch.core.trees import leaves_of, map_tensors

ABSORBING = -1e30  # Adding a score to a mask value below this leaves the value unchanged.
DRAWS = "it has dropout, which must draw stock's random numbers"
_HIDING = torch.finfo(torch.float16).min  # This is the weakest fill that is taken to hide a key.
_FACTS = frozenset("shape size dim ndim dtype device".split())
_MATMULS = frozenset("matmul bmm".split())


class Operands(NamedTuple):
    """The tensors in the shapes that the module's own code gives them."""

    q: Tensor
    transposed_k: Tensor
    bias: Tensor | None = None


# Given the result of the step before it, a step computes its own as stock does.
Step: TypeAlias = Callable[[Tensor, Operands], Tensor]


class Chain(NamedTuple):
    """What the steps so far amount to."""

    operands: Operands
    steps: tuple[Step, ...]
    scale: float = 1.0
    is_bias_folded: bool = False  # The bias was added while rows and heads shared one dimension.
    is_masked: bool = False
    is_normalised: bool = False

    def run(self, operands: Operands) -> Tensor:
        x = operands.q
        for step in self.steps:
            x = step(x, operands)
        return x

    def compute(self, like: Tensor) -> Tensor:
        return self.run(self.operands)


class DeferredScores(DeferredDense):
    state: DenseState[Chain]


def _name_of(function: Callable) -> str:
    name = operation_name(function)
    return function.__name__ if name == "cast" else name


def _is_plain(x: object) -> TypeGuard[Tensor]:
    return type(x) in PLAIN_TYPES and isinstance(x, Tensor) and x.is_floating_point()


def _broadcasts(x: Tensor, to: Tensor) -> bool:
    return 0 < x.ndim <= to.ndim and all(a in (1, b) for a, b in zip(x.shape[::-1], to.shape[::-1], strict=False))


def _cast_step(dtype: torch.dtype, chain: Chain) -> Step:
    """A cast to the queries' dtype follows them, since verification runs the steps in a wider one."""
    is_own = dtype == chain.operands.q.dtype
    return lambda x, given: x.to(given.q.dtype if is_own else dtype)


class ScoresMode(TorchFunctionMode):
    """It is active in one call of the module. `finish` gets the weights and the values, and may return None."""

    def __init__(self, mask: Tensor, finish: Callable[[DeferredScores, Chain, Tensor], Tensor | None]) -> None:
        super().__init__()
        self.mask, self.finish = mask, finish
        self.made: list[DeferredScores] = []
        self.is_done = False
        self.reason: str | None = "its attention is not two matmuls around a softmax"  # It is None once finished.
        self._values: dict[int, Tensor] = {}  # The key is a deferred tensor's id.

    def __torch_function__(
        self, func: Callable, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not self.made:
            found = self._begin(_name_of(func), args, kwargs)
            return func(*args, **kwargs) if found is None else found
        if not any(type(x) is DeferredScores for x in leaves_of((args, kwargs))):
            return func(*args, **kwargs)
        name = _name_of(func)
        if name in _FACTS:
            return func(*args, **kwargs)
        if not self.is_done and args and type(x := args[0]) is DeferredScores:
            assert x.state.recipe is not None
            if (found := self._follow(name, x, x.state.recipe, args[1:], kwargs)) is not None:
                return found
            self.reason = self.reason and (DRAWS if name == "dropout" else f"it also runs {name} on its scores")
        args, named = map_tensors((args, kwargs), self.value_of)
        return func(*args, **named)

    def value_of(self, x: Tensor) -> Tensor:
        """Computes every deferred tensor at once, so that an edit of one cannot reach those that stock made earlier."""
        if type(x) is not DeferredScores:
            return x
        if not self._values:
            self.is_done, by_steps = True, dict[tuple[Step, ...], Tensor]()
            for scores in self.made:
                chain = scores.state.recipe
                assert chain is not None
                earlier = by_steps.get(chain.steps[:-1], chain.operands.q)
                by_steps[chain.steps] = self._values[id(scores)] = chain.steps[-1](earlier, chain.operands)
        return self._values[id(x)]

    def _defer(self, chain: Chain, step: Step, shape: tuple[int, ...], dtype: torch.dtype) -> DeferredScores:
        state = DenseState(chain._replace(steps=(*chain.steps, step)))
        self.made.append(DeferredScores(state, shape, None, dtype, self.mask.device))
        return self.made[-1]

    def _begin(self, name: str, args: Args, kwargs: Kwargs) -> Tensor | None:
        step: Step
        if name in _MATMULS and len(args) == 2 and not kwargs:
            chain, step = Chain(Operands(*args), ()), lambda _, x: x.q @ x.transposed_k
        elif name == "baddbmm":
            given = {
                "alpha": 1.0,
                "beta": 1.0,
                **dict(zip(("input", "batch1", "batch2"), args, strict=False)),
                **kwargs,
            }
            if len(given) != 5 or given["beta"] != 1 or not _is_plain(given["input"]) or given["input"].ndim != 3:
                return None
            scale = given["alpha"]
            chain = Chain(Operands(given["batch1"], given["batch2"], given["input"]), (), scale, True)

            def step(_: Tensor, x: Operands) -> Tensor:
                assert x.bias is not None
                return x.bias.baddbmm(x.q, x.transposed_k, alpha=scale)
        else:
            return None
        (q, k, _), (batch, _, queries, keys) = chain.operands, self.mask.shape
        if not (_is_plain(q) and _is_plain(k) and q.ndim in (3, 4) and q.shape[:-2] == k.shape[:-2]):
            return None
        has_rows = len(q) == batch if q.ndim == 4 else len(q) % batch == 0
        if not has_rows or (q.shape[-2], q.shape[-1], k.shape[-1]) != (queries, k.shape[-2], keys):
            return None
        return self._defer(chain, step, (*q.shape[:-1], keys), matmul_dtype(q))

    def _follow(self, name: str, x: DeferredScores, chain: Chain, args: Args, kwargs: Kwargs) -> Tensor | None:
        if name in ("view", "reshape") and not kwargs:
            shape, batch = torch.empty(x.shape, device="meta").view(*args).shape, len(self.mask)
            is_same = shape[-2:] == x.shape[-2:] and (len(shape) == 3 or (len(shape), shape[0]) == (4, batch))
            return self._defer(chain, lambda y, _: y.view(shape), shape, x.dtype) if is_same else None
        if name in ("to", "float") and not kwargs:
            dtype = torch.float32 if name == "float" else args[0] if len(args) == 1 else None
            return self._cast(x, chain, dtype) if isinstance(dtype, torch.dtype) else None
        if chain.is_normalised:
            return self._use_weights(name, x, chain, args, kwargs)
        if name == "softmax":
            return self._softmax(x, chain, args, kwargs)
        return None if kwargs or chain.is_masked else self._adjust(name, x, chain, args)

    def _cast(self, x: DeferredScores, chain: Chain, dtype: torch.dtype) -> Tensor | None:
        if dtype == x.dtype:
            return x
        is_allowed = dtype == torch.float32 or (chain.is_normalised and dtype.is_floating_point)
        return self._defer(chain, _cast_step(dtype, chain), x.shape, dtype) if is_allowed else None

    def _adjust(self, name: str, x: DeferredScores, chain: Chain, args: Args) -> Tensor | None:
        """Follows the steps before the softmax, which must come in the order scale, bias, mask."""
        mask, other, has_bias = self.mask, args[0] if args else None, chain.operands.bias is not None
        if other is mask and x.ndim == 4:
            chain = chain._replace(is_masked=True)
            if name == "add" and mask.is_floating_point():
                return self._defer(chain, lambda y, _: y + mask, x.shape, torch.promote_types(x.dtype, mask.dtype))
            if name == "masked_fill" and hidden_keys_of(mask) and type(fill := args[1]) is float and fill <= _HIDING:
                return self._defer(chain, lambda y, _: y.masked_fill(mask, fill), x.shape, x.dtype)
        elif name == "mul" and type(other) is float and 0 < other < math.inf and not has_bias:
            return self._defer(chain._replace(scale=chain.scale * other), lambda y, _: y * other, x.shape, x.dtype)
        elif name == "add" and _is_plain(other) and not has_bias and _broadcasts(other, x):
            chain = chain._replace(operands=chain.operands._replace(bias=other), is_bias_folded=x.ndim == 3)
            dtype = torch.promote_types(x.dtype, other.dtype)
            return self._defer(chain, lambda y, given: y + given.bias, x.shape, dtype)  # type: ignore[operator]
        return None

    def _softmax(self, x: DeferredScores, chain: Chain, args: Args, kwargs: Kwargs) -> Tensor | None:
        dim, dtype = args[0] if args else kwargs.get("dim"), kwargs.get("dtype")
        if len(args) > 1 or dim not in (-1, x.ndim - 1) or dtype not in (None, torch.float32) or not chain.is_masked:
            return None
        is_widened = dtype is not None or (x.is_cuda and torch.is_autocast_enabled("cuda"))

        def step(y: Tensor, _: Operands) -> Tensor:
            return y.softmax(-1, dtype=dtype and torch.promote_types(y.dtype, dtype))

        return self._defer(chain._replace(is_normalised=True), step, x.shape, torch.float32 if is_widened else x.dtype)

    def _use_weights(self, name: str, x: DeferredScores, chain: Chain, args: Args, kwargs: Kwargs) -> Tensor | None:
        if name == "dropout" and not args and not (kwargs.get("training", True) and kwargs.get("p", 0.5)):
            return x
        v = args[0] if name in _MATMULS and len(args) == 1 and not kwargs else None
        if not _is_plain(v) or v.shape[:-1] != (*x.shape[:-2], x.shape[-1]):
            return None
        self.is_done, self.reason = True, None
        return self.finish(x, chain, v)
