"""Wrappers for torch's `checkpoint` inside a model that runs its layers on a flat row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from liger_autopatch.batch.mask import recipe_of
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.plans import OwnPlan, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.selection import Kernels
from liger_autopatch.ops.attention.mask_pattern import CURRENT_PADDING
from liger_autopatch.ops.common.dropout import seeds
from .skipping import KERNELS, current


class _AroundCheckpoint(OwnPlan, Wrapper):
    kernel, kernels, replaces = "unpad", KERNELS, False

    def is_selected(self, kernels: Kernels) -> bool:
        return True

    def nominates(self, function: Callable[..., object]) -> bool:
        return True


class FlatInputs(_AroundCheckpoint):
    """Flattens a layer's inputs before its checkpoint, which then saves and recomputes only the flat row."""

    def find(self, args: Args, kwargs: Kwargs) -> FlatInputs | None:
        skipping = current.skipping
        if skipping is None or len(args) < 2 or not skipping.expects(layer := _layer_of(args[0])):
            return None
        # Some releases of transformers gather a sharded layer's weights only inside the checkpoint, in its hooks.
        gathers_later = not args[0].args and _torch.is_managed_by_fsdp(layer) and not _torch.is_unhooked(layer)
        return None if gathers_later and kwargs.get("use_reentrant") is False else self

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        function, skipping = args[0], current.skipping
        assert skipping is not None

        def run(given: Args, named: Kwargs) -> object:
            return proceed((functools.partial(function.func, *function.args, **named), *given), kwargs)

        call = skipping.next_call(_layer_of(function), args[1:], function.keywords)
        return call(run, args[1:], function.keywords)


class MasksNotSaved(_AroundCheckpoint):
    """Keeps the mask out of a reentrant checkpoint's saved tensors while those are offloaded.

    It could come back as a plain tensor. The second run would then keep the padding, and draw other dropout masks.
    """

    def find(self, args: Args, kwargs: Kwargs) -> MasksNotSaved | None:
        is_at_risk = kwargs.get("use_reentrant") is not False and _torch.saved_tensors_hooks(True)
        return self if is_at_risk and (CURRENT_PADDING.get() or current.skipping) else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        function, *given = args
        masks = {at: x for at, x in enumerate(given) if recipe_of(x) is not None}

        def with_masks(*others: object) -> object:
            return function(*[masks.get(at, x) for at, x in enumerate(others)])

        return proceed((with_masks, *[None if at in masks else x for at, x in enumerate(given)]), kwargs)


class SameMasks(_AroundCheckpoint):
    """Raises an error if a reentrant checkpoint's second run cannot repeat the dropout of its first.

    The kernels make their masks from seeds, and stock code does not. So if either takes the other's place, the two runs
    draw different numbers of seeds. A non-reentrant checkpoint repeats its first run's decisions, and needs no check.
    """

    def find(self, args: Args, kwargs: Kwargs) -> SameMasks | None:
        repeats_draws = kwargs.get("use_reentrant") is not False and kwargs.get("preserve_rng_state", True)
        return self if repeats_draws and args else None

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        function, counts = args[0], list[int]()

        def counted(*given: object) -> object:
            before = seeds.count
            result = function(*given)
            counts.append(seeds.count - before)
            if counts[-1] != counts[0]:
                raise RuntimeError(
                    "A reentrant checkpoint has recomputed a layer with other dropout masks than its forward pass "
                    "used, so the gradients would be wrong. A kernel has failed or been switched since then, or a mode "
                    "such as FlopCounterMode covers only one of the passes. Checkpoint with use_reentrant=False, or "
                    "add -unpad to LIGER_KERNELS."
                )
            return result

        return proceed((counted, *args[1:]), kwargs)


def _layer_of(function: object) -> Any:
    """transformers checkpoints a layer's `forward` or its `__call__`, with the keywords bound."""
    if type(function) is not functools.partial or len(function.args) > 1:
        return None
    return function.args[0] if function.args else getattr(function.func, "__self__", None)
