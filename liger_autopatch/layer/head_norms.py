"""`qk_norm_rope`: fuses the per-head norms of queries and keys with the rope after them.

It runs only in a planned layer, whose recording shows that nothing but the rope reads the norms' results. Each norm is
overridden to return its input, and the rope is overridden to compute both from that.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_autopatch.core.dispatch import modes
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.children import patched_forward, plan_of_child, replacement_for
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Scope, require_launchable
from liger_autopatch.core.tracing.graph import Node, Path
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.recording import FunctionCall, Recording
from liger_autopatch.ops.embedding.operation import gradient_sink
from liger_autopatch.ops.norm.pattern import NormPlan, is_norm
from liger_autopatch.ops.rope import norm_rope as norm_rotary
from liger_autopatch.ops.rope.kernels import RopeVariant
from liger_autopatch.ops.rope.pattern import RopePlan

WIDEST_HEAD = 1024


class HeadNorm(NamedTuple):
    path: Path  # the path from the layer
    transposes: list[tuple[int, int]]  # those between the norm and the rope

    def transposed(self, x: Tensor) -> Tensor:
        for axes in self.transposes:
            x = x.transpose(*axes)
        return x


class HeadNorms(NamedTuple):
    health: Health
    rope: PatchedFunction
    calls: list[list[HeadNorm]]  # for each call of the rotation, the norm before each tensor that it rotates


def _norm_before(recording: Recording, layer: nn.Module, rope: FunctionCall, node: Node) -> HeadNorm | None:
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


def _takes_only_positionals(patched: PatchedFunction) -> bool:
    """A dispatcher ignores an override if the call has keywords."""
    code = patched.function.__code__
    return not (patched.is_method or code.co_kwonlyargcount or code.co_flags & inspect.CO_VARKEYWORDS)


def _norms_before(recording: Recording, layer: nn.Module, rope: FunctionCall) -> list[HeadNorm]:
    """The norm before each tensor that the call rotates. The list is empty unless each has one."""
    count = 2 if rope.result is None else 1
    rotated, others = rope.arguments[:count], rope.arguments[count:]
    norms = [_norm_before(recording, layer, rope, x) for x in rotated if x is not None and x not in others]
    return [norm for norm in norms if norm] if len(norms) == count and all(norms) else []


def find_head_norms(recording: Recording, layer: nn.Module) -> HeadNorms | None:
    called = [(PATCHED[call.function], call) for call in recording.calls if call.function in PATCHED]
    for patched in filter(_takes_only_positionals, dict.fromkeys(patched for patched, _ in called)):
        ropes = [call for other, call in called if other is patched]
        calls, owner = [_norms_before(recording, layer, rope) for rope in ropes], ropes[0].owner
        paths = [norm.path for norms in calls for norm in norms]
        blocks = [block for block, call in called if call.owner == owner and block.is_method]
        is_edited = any(node.owner == owner and node.is_in_place for node in recording.nodes)
        is_one_block = all(rope.owner == owner for rope in ropes)
        if all(calls) and len(set(paths)) == len(paths) and is_one_block and blocks and not is_edited:
            health = blocks[0].health("qk_norm_rope")
            health.entry.formula = f"{' and '.join(str(path[-1]) for path in paths)}, then {patched.name}"
            return HeadNorms(health, patched, calls)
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
        patched = patched_forward(self.module)
        assert patched is not None
        y = self.plan.call(patched, (self.module, self.x), {})
        assert isinstance(y, Tensor)
        return self.norm.transposed(y)


class HeadNormsCall:
    """The overrides for one call of the layer."""

    def __init__(self, found: HeadNorms, layer: nn.Module, scope: Scope) -> None:
        self.found, self.modes = found, modes.current()
        self.waiting: dict[Path, _Waiting] = {}
        self.calls: Iterator[list[HeadNorm]] = iter(found.calls)
        for norm in itertools.chain.from_iterable(found.calls):
            module = follow(layer, norm.path)
            scope.override(patched_forward(module), module, functools.partial(self._wait, norm))
        scope.override(found.rope, None, self._rotate)

    def _wait(self, norm: HeadNorm, args: Args) -> Tensor | None:
        module, x, *others = args
        plan = None if others or modes.current() != self.modes else plan_of_child(module, x)
        if not isinstance(plan, NormPlan) or plan.weight is None or plan.bias or x.shape[-1] > WIDEST_HEAD:
            return None
        if plan.norm.variant.centered or plan.norm.variant.groups > 1:
            return None
        self.waiting[norm.path] = _Waiting(norm, module, plan, x)
        # The code may ask for the result's shape and dtype.
        return x if x.dtype == plan.norm.dtype else gradient_sink(x.new_empty(0, dtype=plan.norm.dtype), x.shape)

    def _rotate(self, args: Args) -> object:
        sides = [self.waiting.pop(norm.path, None) for norm in next(self.calls, ())]
        if not (waiting := [side for side in sides if side]):
            return None
        is_alike = len(waiting) == len(sides) and waiting[0].plan.norm == waiting[-1].plan.norm
        result = self._rotate_fused(waiting, args) if is_alike and modes.current() == self.modes else None
        if result is not None:
            return result
        normed = [side.compute() if side else x for side, x in zip(sides, args, strict=False)]
        self.calls = itertools.chain([[]], self.calls)  # The call below reaches this override too.
        return self.found.rope.function(*normed, *args[len(sides) :])

    def _rotate_fused(self, sides: list[_Waiting], args: Args) -> object:
        rope, count = self.found.rope, len(sides)
        plan = replacement_for(rope, args)
        if not isinstance(plan, RopePlan):
            return None
        if plan.rotation.variant != RopeVariant():
            self.found.health.count_stock("its rotation is not the default one, of halves from a head's start")
            return None
        if plan.positions != [0, 1][:count] or plan.returns_tuple != (count == 2):
            return None

        def kernel(*given: Any) -> object:
            q, k, cos, sin = plan.operands(given[count:])
            weights = [side.weight(module) for side, module in zip(sides, given, strict=False)]
            require_launchable(q, k, cos, sin, *weights)
            _, dtypes, contiguous = plan.rotation
            k_weight = None if k is None else weights[1]
            result = norm_rotary.run(sides[0].plan.norm, dtypes, q, k, weights[0], k_weight, cos, sin, contiguous)
            for part in (*[side.plan for side in sides], plan):
                part.health.count_kernel()
            return result if plan.returns_tuple else result[0]

        def stock(*given: Any) -> object:
            normed = [norm(x) for norm, x in zip(given[:count], given[count:], strict=False)]
            return rope.stock(*normed, *given[2 * count :])

        inputs = [side.input(x) for side, x in zip(sides, args, strict=False)]
        return attempt(self.found.health, kernel, stock, (*[side.module for side in sides], *inputs, *args[count:]))

    def require_done(self) -> None:
        if self.waiting:
            raise RuntimeError(
                "A layer's rotation was changed while the layer ran. Add -qk_norm_rope to LIGER_KERNELS."
            )
