"""`qk_norm_rope`: per-head norms that wait for the rotation after them, so that one kernel does both.

It runs only in a planned layer, whose recording shows that nothing but the rotation reads the norms' results. The norms
then hand back their inputs, and the rotation is answered from those.
"""

from __future__ import annotations

import functools
import inspect
from typing import NamedTuple

from torch import Tensor, nn

from ..dispatch import modes
from ..dispatch.attempt import attempt
from ..dispatch.children import plan_of_child, replacement_for, symbol_of
from ..dispatch.health import Health
from ..dispatch.scope import Args, Scope, require_launchable
from ..dispatch.symbol import SYMBOLS, Symbol
from ..kernels.rotary import RopeVariant
from ..ops import norm_rotary
from ..ops.embedding import gradient_sink
from ..patterns.norm import NormPlan, is_norm
from ..patterns.rope import RopePlan
from ..tracing.graph import Node, Path
from ..tracing.probe import Call, Recording
from ..tracing.stand_in import follow

WIDEST_HEAD = 1024


class HeadNorm(NamedTuple):
    path: Path  # from the layer
    transposes: list[tuple[int, int]]  # between the norm and the rotation

    def transposed(self, x: Tensor) -> Tensor:
        for axes in self.transposes:
            x = x.transpose(*axes)
        return x


class HeadNorms(NamedTuple):
    health: Health
    rope: Symbol
    queries: HeadNorm
    keys: HeadNorm


def _norm_before(recording: Recording, layer: nn.Module, rope: Call, node: Node) -> HeadNorm | None:
    """The norm whose result reaches the rotation as `node`, and is read nowhere else."""
    if not all(user in rope.nodes for user in recording.users(node)):
        return None
    transposes: list[tuple[int, int]] = []
    while node.op == "transpose" and node.owner == rope.owner and len(recording.users(node.args[0])) == 1:
        if len(node.args) != 3 or {-1, node.value.ndim - 1}.intersection(node.args[1:]):
            return None
        transposes.insert(0, (node.args[1], node.args[2]))
        node = node.args[0]
    made = [call for call in recording.calls if call.result is node and call.owner and call.owner[:-1] == rope.owner]
    if not made or not is_norm(norm := follow(layer, made[0].owner)):
        return None
    calls = [call for call in recording.calls if call.owner == made[0].owner and call.function is type(norm).forward]
    return HeadNorm(made[0].owner, transposes) if len(calls) == 1 and calls[0].result is node else None


def _gets_offers(symbol: Symbol) -> bool:
    """A dispatcher passes over an offer if the call has keywords."""
    code = symbol.function.__code__
    return not (symbol.is_method or code.co_kwonlyargcount or code.co_flags & inspect.CO_VARKEYWORDS)


def find_head_norms(recording: Recording, layer: nn.Module) -> HeadNorms | None:
    patched = [(SYMBOLS[call.function], call) for call in recording.calls if call.function in SYMBOLS]
    for symbol, rope in patched:
        q, k, *others = *rope.arguments, None, None
        is_once = sum(other is symbol for other, _ in patched) == 1 and q not in others and k not in others
        if not _gets_offers(symbol) or not is_once or q is None or k is None:
            continue
        queries, keys = _norm_before(recording, layer, rope, q), _norm_before(recording, layer, rope, k)
        blocks = [block for block, call in patched if call.owner == rope.owner and block.is_method]
        is_edited = any(node.owner == rope.owner and node.is_in_place for node in recording.nodes)
        if queries and keys and queries.path != keys.path and blocks and not is_edited:
            health = blocks[0].health("qk_norm_rope")
            health.entry.formula = f"{queries.path[-1]} and {keys.path[-1]}, then {symbol.name}"
            return HeadNorms(health, symbol, queries, keys)
    return None


class _Waiting(NamedTuple):
    norm: HeadNorm
    module: nn.Module
    plan: NormPlan
    x: Tensor

    def input(self, given: Tensor) -> Tensor:
        """The norm's input, laid out as the rotation would get its result."""
        return given if given.dtype == self.x.dtype else self.norm.transposed(self.x)

    def weight(self, module: nn.Module) -> Tensor:
        weight, _ = self.plan.parameters(module)
        assert weight is not None
        return weight.clone() if self.plan.copies.weight else weight

    def compute(self) -> Tensor:
        """What the rotation would have been given."""
        symbol = symbol_of(self.module)
        assert symbol is not None
        y = self.plan.call(symbol, (self.module, self.x), {})
        assert isinstance(y, Tensor)
        return self.norm.transposed(y)


class HeadNormsCall:
    """The offers for one call of the layer."""

    def __init__(self, found: HeadNorms, layer: nn.Module, scope: Scope) -> None:
        self.found, self.modes = found, modes.current()
        self.waiting: list[_Waiting | None] = [None, None]  # queries, keys
        for side, norm in enumerate((found.queries, found.keys)):
            module = follow(layer, norm.path)
            scope.offer(symbol_of(module), module, functools.partial(self._wait, side, norm))
        scope.offer(found.rope, None, self._rotate)

    def _wait(self, side: int, norm: HeadNorm, args: Args) -> Tensor | None:
        module, x, *others = args
        plan = None if others or modes.current() != self.modes else plan_of_child(module, x)
        if not isinstance(plan, NormPlan) or plan.weight is None or plan.bias or x.shape[-1] > WIDEST_HEAD:
            return None
        if plan.norm.variant.centered or plan.norm.variant.groups > 1:
            return None
        self.waiting[side] = _Waiting(norm, module, plan, x)
        # The code may ask for the result's shape and dtype.
        return x if x.dtype == plan.norm.dtype else gradient_sink(x.new_empty(0, dtype=plan.norm.dtype), x.shape)

    def _rotate(self, args: Args) -> object:
        (q, k), self.waiting = self.waiting, [None, None]
        if q is None and k is None:
            return None
        result = None
        if q and k and q.plan.norm == k.plan.norm and modes.current() == self.modes:
            result = self._rotate_fused(q, k, args)
        if result is not None:
            return result
        return self.found.rope.function(q.compute() if q else args[0], k.compute() if k else args[1], *args[2:])

    def _rotate_fused(self, q: _Waiting, k: _Waiting, args: Args) -> object:
        rope = self.found.rope
        plan = replacement_for(rope, args)
        if not isinstance(plan, RopePlan) or plan.rotation.variant != RopeVariant() or plan.rotation.contiguous:
            return None
        if not plan.rotates_all or plan.positions != [0, 1]:
            return None

        def kernel(q_norm: nn.Module, k_norm: nn.Module, queries: Tensor, keys: Tensor, *others: object) -> object:
            _, _, cos, sin = plan.operands((queries, keys, *others))
            q_weight, k_weight = q.weight(q_norm), k.weight(k_norm)
            require_launchable(queries, keys, cos, sin, q_weight, k_weight)
            result = norm_rotary.run(q.plan.norm, plan.rotation.dtypes, queries, keys, q_weight, k_weight, cos, sin)
            for part in (q.plan, k.plan, plan):
                part.health.count_kernel()
            return result

        def stock(q_norm: nn.Module, k_norm: nn.Module, queries: Tensor, keys: Tensor, *others: object) -> object:
            return rope.stock(q_norm(queries), k_norm(keys), *others)

        return attempt(
            self.found.health, kernel, stock, (q.module, k.module, q.input(args[0]), k.input(args[1]), *args[2:])
        )

    def require_done(self) -> None:
        if any(self.waiting):
            raise RuntimeError(
                "A layer's rotation was changed while the layer ran. Add -qk_norm_rope to LIGER_KERNELS."
            )
