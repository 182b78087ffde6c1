"""What a call of transformers' flash attention function computes.

Its kernels are compiled code, so they cannot be recorded, and each version ignores some arguments. They are run on a
few small batches instead, and compared with the formula in results and gradients.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from liger_autopatch.batch import varlen
from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.batch.terms import Reach
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.integrations import flash
from . import operation
from .operation import Options

Attention: TypeAlias = Callable[..., tuple[Tensor, None]]
_KEYS, _FEWER_QUERIES = 24, 17
_TOLERANCE = 0.03  # Rounding to bf16 gives a fifth of this, and an ignored argument several times as much.


class FlashArguments(NamedTuple):
    """The arguments that decide the formula, under transformers' names."""

    dropout: float
    scaling: float | None
    sliding_window: int | tuple[int, int] | None
    softcap: float | None
    is_causal: bool
    s_aux: Tensor | None  # the sinks

    @classmethod
    def of(cls, names: tuple[str, ...], args: Args, kwargs: Kwargs) -> FlashArguments:
        """`names` are those of the function's parameters."""
        named = dict(zip(names[5:], args[5:], strict=False), **kwargs)
        dropout, scaling, window, softcap, is_causal, sinks = map(named.get, cls._fields)
        is_causal = args[0].is_causal if is_causal is None else is_causal
        return cls(dropout or 0.0, scaling, window, softcap, bool(is_causal), sinks)


def packing_arguments(kwargs: Kwargs) -> varlen.PackingArguments:
    given = [kwargs.get(name) is not None for name in flash.BOUNDARIES]
    if any(given) and not all(given):
        raise Declined("it is given only some of cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k")
    return varlen.PackingArguments(*map(kwargs.get, flash.PACKING[:3]))


def dtype_of(module: nn.Module, q: Tensor) -> torch.dtype:
    """The dtype that flash computes in. It casts fp32 inputs, also without autocast."""
    find = vars(sys.modules[flash.MODULE]).get("get_target_dtype") if q.dtype == torch.float32 else None
    return (find and find(q, module)) or q.dtype


class FlashFormula(NamedTuple):
    """Which of a call's arguments the loaded kernels obey."""

    has_window: bool
    has_softcap: bool
    has_sinks: bool
    has_dropout: bool = False
    has_cross_mask: bool = False  # Older releases apply the keys' padding to the queries of cross attention too.

    def options(self, given: FlashArguments, size: int) -> Options:
        scale = size**-0.5 if given.scaling is None else given.scaling
        return Options(scale, (self.has_softcap and given.softcap) or None, given.dropout if self.has_dropout else 0.0)

    def reach(self, given: FlashArguments) -> Reach:
        window = given.sliding_window if self.has_window else None
        limits = (-1, -1) if window is None else window if isinstance(window, tuple) else (window - 1, window - 1)
        before, after = (None if limit < 0 else limit for limit in limits)
        return Reach(before, 0 if given.is_causal else after)

    def sinks(self, given: FlashArguments) -> Tensor | None:
        return given.s_aux if self.has_sinks else None

    def describe(self) -> str:
        features = {"window": self.has_window, "cap": self.has_softcap, "sinks": self.has_sinks}
        found = [name for name, is_on in (features | {"dropout": self.has_dropout}).items() if is_on]
        return f"attention({', '.join(['flash', *found])})"


class _Batch(NamedTuple):
    rows: int
    queries: int
    mask: Tensor | None = None
    packing: Kwargs | None = None

    def ranges(self, reach: Reach) -> KeyRanges:
        if self.mask is not None:
            return varlen.under_padding(self.mask, self.queries, reach).ranges
        if self.packing is None:
            return varlen.unmasked(self.rows, self.queries, _KEYS, reach, torch.device("cpu"))
        packing = varlen.packing_of(packing_arguments(self.packing), self.rows, _KEYS, torch.device("cpu"))
        assert packing is not None
        return packing.ranges(reach)


class _Trial:
    """Runs the stock function with arguments like the call's, at values where each of them changes the result."""

    def __init__(self, stock: Attention, args: Args, given: FlashArguments, with_gradients: bool) -> None:
        self.stock, self.module, self.like, self.with_gradients = stock, args[0], args[1:4], with_gradients
        self.dtype, self.generator = args[1].dtype, torch.Generator().manual_seed(0)
        window = given.sliding_window
        self.given = given._replace(
            dropout=0.0,
            scaling=given.scaling and 2 * self.like[0].shape[3] ** -0.5,
            sliding_window=(3, 1) if isinstance(window, tuple) else window and 4,
            softcap=given.softcap and 1.0,
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).to(self.dtype)

    def inputs(self, batch: _Batch) -> list[Tensor]:
        """Queries, keys, values and any sinks."""
        lengths = zip(self.like, (batch.queries, _KEYS, _KEYS), strict=True)
        made = [self._random(batch.rows, length, x.shape[1], x.shape[3]).transpose(1, 2) for x, length in lengths]
        return made if self.given.s_aux is None else [*made, self._random(self.like[0].shape[1]) + 3]

    def run(self, batch: _Batch, inputs: list[Tensor], dropout: float = 0.0) -> Tensor:
        def moved(x: object) -> object:
            return x.to(self.like[0].device) if isinstance(x, Tensor) else x

        given = self.given._replace(dropout=dropout, s_aux=inputs[3] if inputs[3:] else None)._asdict()
        named = {name: moved(x) for name, x in (given | (batch.packing or {})).items() if x is not None}
        return self.stock(self.module, *map(moved, (*inputs[:3], batch.mask)), **named)[0].cpu()

    def agreeing(self, batch: _Batch, formulas: list[FlashFormula]) -> list[FlashFormula]:
        inputs = [x.requires_grad_(self.with_gradients) for x in self.inputs(batch)]
        stock = self.run(batch, inputs)
        grad = self._random(*stock.shape)

        def with_gradients(output: Tensor) -> list[Tensor | None]:
            return [
                output,
                *(torch.autograd.grad(output, inputs, grad, allow_unused=True) if self.with_gradients else ()),
            ]

        def ours(formula: FlashFormula) -> Tensor:
            q, k, v, *sinks = inputs
            options, ranges = formula.options(self.given, q.shape[3]), batch.ranges(formula.reach(self.given))
            return operation.reference(options, q, k, v, ranges, *sinks[: formula.has_sinks])

        expected = with_gradients(stock)
        return [
            x
            for x in formulas
            if (y := ours(x)).shape == stock.shape and all(map(_is_close, with_gradients(y), expected))
        ]

    def has_dropout(self, batch: _Batch) -> bool:
        inputs, device = self.inputs(batch), self.like[0].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return not _is_close(self.run(batch, inputs, 0.5), self.run(batch, inputs))


def _is_close(ours: Tensor | None, stock: Tensor | None) -> bool:
    if ours is None or stock is None:
        return ours is stock
    return ours.dtype == stock.dtype and bool(
        (ours.float() - stock.float()).norm() <= _TOLERANCE * stock.float().norm()
    )


def find_formula(stock: Attention, args: Args, given: FlashArguments, with_gradients: bool) -> FlashFormula:
    """`args` are the module and tensors like the call's, in the dtype that flash gets. Call this in a fresh thread."""
    trial, places = _Trial(stock, args, given, with_gradients), torch.arange(_KEYS)
    real = torch.stack([places < 19, places >= 10])
    starts = torch.tensor([0, 9, 10, _KEYS], dtype=torch.int32)
    positions = places - starts[:-1].repeat_interleave(starts.diff())
    batches = [
        _Batch(2, _KEYS),
        _Batch(2, _KEYS, real),
        _Batch(1, _KEYS, packing={flash.POSITIONS: positions[None] + 2}),
        _Batch(1, _KEYS, packing=dict(zip(flash.BOUNDARIES, (starts, starts, 14, 14), strict=True))),
        *[_Batch(2, _FEWER_QUERIES, real)] * given.is_causal,
        *[_Batch(2, _FEWER_QUERIES)] * (given.is_causal or given.sliding_window is None),
    ]
    choices = [(False,) if x is None else (True, False) for x in (given.sliding_window, given.softcap, given.s_aux)]
    formulas = list(itertools.starmap(FlashFormula, itertools.product(*choices)))
    for batch in batches:
        if not (formulas := trial.agreeing(batch, formulas)):
            raise Mismatch("its numbers differ from those of attention with a scale, a window, a cap and sinks")
    is_cross = not given.is_causal and given.sliding_window is None
    return formulas[0]._replace(
        has_dropout=bool(given.dropout) and trial.has_dropout(batches[0]),
        has_cross_mask=is_cross and bool(trial.agreeing(_Batch(2, _FEWER_QUERIES, real), formulas[:1])),
    )
