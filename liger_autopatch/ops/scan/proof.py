"""Finds which recurrence a function computes by comparing numbers. It loops over tokens, so it cannot be traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.dispatch.scope import Kwargs
from liger_autopatch.core.dispatch.verify import KeepingFp64
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.probe import Probe
from .calls import Binding
from .formulas import ScanRequest

_TOLERANCE = 1e-6  # The comparison is in fp64, but must allow for a constant that was rounded to fp32.
_SHORT, _USUAL_CHUNK, _LONGEST_CHUNK = 9, 128, 1024
_LARGE, _SMALL = 30.0, 1e-3  # Inputs at these scales reveal a clamp or an epsilon.


class Proven(NamedTuple):
    variant: Any
    dtypes: tuple[torch.dtype | None, ...]  # the output's dtype, and the final state's if the function returns a pair
    is_contiguous: bool  # Stock's output is contiguous.


def _draw(role: str, shape: Sequence[int], scale: float, generator: torch.Generator) -> Tensor:
    normal = torch.randn(shape, generator=generator, dtype=torch.float64)
    if role in ("q", "k") and scale != _LARGE:  # Over many tokens, longer keys make the delta rule diverge.
        return normal * (0.7 * shape[-1] ** -0.5 * scale)
    if role == "beta":
        return 2 * normal.sigmoid()
    if role == "log_decay":
        return -normal.abs() * (0.05 if scale == 1 else scale)
    if role == "a":
        return -normal.sigmoid() * (0.05 if scale == 1 else 1 / _LARGE)
    if scale == _SMALL and role in ("dt", "skip", "initial"):  # Tiny steps show only without the other terms.
        return normal - 12 if role == "dt" else normal * 0
    return normal * scale


def _with_tensors(binding: Binding, named: Kwargs, make: Callable[[str, Tensor], Tensor]) -> Kwargs:
    return named | {name: make(name, named[name]) for name in binding.axes if named[name] is not None}


def _results(result: Any) -> list[Tensor | None]:
    results = [*result] if type(result) is tuple and len(result) == 2 else [result]
    if type(results[0]) is not Tensor or not isinstance(results[-1], Tensor | None):
        raise Mismatch("it returns something other than a sequence and its final state")
    return results


def _agree(ours: Sequence[Tensor | None], stock: Sequence[Tensor | None]) -> bool:
    return all(
        x is y if x is None or y is None else x.shape == y.shape and bool((x - y).norm() <= _TOLERANCE * y.norm())
        for x, y in zip(ours, stock, strict=False)
    )


def _gradients(results: Sequence[Tensor | None], leaves: list[Tensor]) -> Sequence[Tensor | None]:
    total = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in results if y is not None)
    return torch.autograd.grad(total, leaves, allow_unused=True)  # type: ignore[arg-type]


def _matching_variant(binding: Binding, variants: list[Any], named: Kwargs) -> Any:
    leaves = [x for x in named.values() if isinstance(x, Tensor)]
    copies = [x.detach().clone() for x in leaves]
    with KeepingFp64():
        stock = _results(binding.run_stock(named))
    if not all(map(torch.equal, leaves, copies)):
        raise Mismatch("it changes its arguments")
    with_final = len(stock) == 2 and stock[1] is not None
    for variant in variants:
        ours = binding.formula.compute(
            binding.by_role(named), ScanRequest(variant, None, torch.float64, with_final, False)
        )
        if _agree(ours, stock):
            if leaves[0].requires_grad and not _agree(_gradients(ours, leaves), _gradients(stock, leaves)):
                raise Mismatch(f"its gradients differ from those of {binding.formula.text}")
            return variant
    raise Mismatch(f"its numbers differ from those of {binding.formula.text}")


def _form_of_result(binding: Binding, probe: Probe, sizes: dict[str, int]) -> list[Tensor | None]:
    """Runs stock in the call's own dtypes and modes to get its outputs' form, and watches for outside state."""
    tiny = _with_tensors(binding, probe.kwargs, lambda name, x: x.new_zeros([sizes[a] for a in binding.axes[name]]))
    return _results(probe.run_guarded(binding.function, tiny))


def prove(binding: Binding, probe: Probe) -> Proven:
    """Compares at the call's own widths and options, with few heads and channels. Call it in a fresh thread."""
    named, real = probe.kwargs, binding.sizes(probe.kwargs)
    keys = min(real.get("k", 1), 2)
    sizes = real | {"b": 2, "t": _SHORT, "k": keys, "c": min(real.get("c", 1), 5)}
    sizes["h"] = keys * min(real.get("h", 1) // real.get("k", 1), 2)
    chunks = [min(option, _LONGEST_CHUNK) for option in named.values() if type(option) is int]
    past_a_chunk = max([*chunks, _USUAL_CHUNK]) + 3
    with checking.against_stock(), torch.random.fork_rng([probe.device] if probe.device.type == "cuda" else []):
        results = _form_of_result(binding, probe, sizes)
        variants = list(binding.formula.variants(binding.by_role(named)))
        for scale, shape in ((1, sizes), (_LARGE, sizes), (_SMALL, sizes), (1, sizes | {"b": 1, "t": past_a_chunk})):

            def draw(name: str, _: Tensor, scale: float = scale, shape: dict[str, int] = shape) -> Tensor:
                x = _draw(binding.roles[name], [shape[axis] for axis in binding.axes[name]], scale, probe.generator)
                return x.requires_grad_(scale == 1)

            variants = [_matching_variant(binding, variants, _with_tensors(binding, named, draw))]
    assert results[0] is not None
    return Proven(variants[0], tuple(None if y is None else y.dtype for y in results), results[0].is_contiguous())
