"""Binds the arguments of a function that may be a scan to a formula's roles, and runs it on one document at a time.

A chooser is transformers' wrapper that calls an optional package's kernel, or else its own PyTorch fallback.
"""

from __future__ import annotations

import inspect
import itertools
import types
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.batch.layout import DOCUMENTS
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.tracing.fallbacks import RUNNING_LENGTHS, fallback_of, fallbacks_beside
from liger_autopatch.core.tracing.graph import Mismatch
from liger_autopatch.core.tracing.guards import summarise
from liger_autopatch.integrations.attention import keywords_read
from .documents import require_documents
from .formulas import FORMULAS, Given, ScanFormula


def parameters_of(function: types.FunctionType) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def is_nominated(formula: ScanFormula, function: types.FunctionType) -> bool:
    return formula.nominates(parameters_of(function), function.__code__.co_names)


def boundaries_obeyed(fallback: types.FunctionType) -> tuple[str, ...]:
    """The keywords for document boundaries that every scan and convolution in the fallback's file can honour."""
    beside = fallbacks_beside(fallback)
    if {name for name in fallback.__globals__ if name.endswith("conv1d_fn")} - {other.__name__ for other in beside}:
        return ()  # This file has a convolution with no chooser, which would ignore them.
    formulas = (formula for formula in FORMULAS if any(is_nominated(formula, other) for other in beside))
    return next(formulas, ScanFormula).boundaries


def document_ids(keyword: str, boundaries: Tensor, batch: int, length: int) -> Tensor:
    """Turns the boundaries that were passed as `keyword` into an id for each token, without a GPU synchronisation."""
    if keyword not in RUNNING_LENGTHS:
        return boundaries
    tokens = torch.arange(batch * length, device=boundaries.device, dtype=boundaries.dtype)
    return torch.searchsorted(boundaries.contiguous(), tokens, right=True, out_int32=True).view(batch, length)


class Binding:
    """In every method, `named` maps each of the function's parameters, in order, to its value in one call."""

    def __init__(self, formula: ScanFormula, stock: types.FunctionType) -> None:
        self.formula, self.function = formula, fallback_of(stock) or stock
        self.has_chooser = self.function is not stock
        # Only a chooser is passed boundaries, because they are meant for the optional package's kernel.
        self.boundaries = boundaries_obeyed(self.function) if self.has_chooser else ()
        self.parameters = parameters_of(self.function)
        self.roles = formula.roles(self.parameters)
        self.axes = {name: formula.axes[role] for name, role in self.roles.items() if role in formula.axes}
        self.like = next(name for name, role in self.roles.items() if role == formula.like)
        self.token_dim = self.axes[self.like].index("t")
        self.reads_other_keywords = not self.has_chooser and keywords_read(self.function) != ()
        declared = inspect.signature(self.function, follow_wrapped=False).parameters
        self._defaults = {name: declared[name].default for name in self.parameters}
        self._absent_roles = dict.fromkeys((*formula.axes, *formula.named.values()))

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        named = self._defaults | dict(zip(self.parameters, args, strict=False))
        return named | {name: value for name, value in kwargs.items() if name in named}

    def by_role(self, named: Kwargs) -> Given:
        return self._absent_roles | {role: named[name] for name, role in self.roles.items()}

    def signature(self, named: Kwargs) -> Hashable:
        """The cache key of a call. It covers everything but the batch size and the length."""
        key: list[object] = []
        for name, value in named.items():
            if isinstance(value, Tensor):
                sizes = itertools.zip_longest(self.axes.get(name, ""), value.shape)
                key += (value.dtype, value.get_device(), *[size for axis, size in sizes if axis not in ("b", "t")])
            key.append(value.ndim if isinstance(value, Tensor) else summarise(value))
        return tuple(key)

    def sizes(self, named: Kwargs) -> dict[str, int]:
        """The size of each axis. Raises Mismatch if the tensors do not fit the formula."""
        sizes: dict[str, int] = {}
        for index, (name, value) in enumerate(named.items()):
            axes = self.axes.get(name)
            if axes is None and isinstance(value, Tensor):
                raise Mismatch(f"it is also given {name}")
            if axes is None or (value is None and index >= self.formula.leading):
                continue
            is_tensor = isinstance(value, Tensor) and value.is_floating_point() and value.ndim == len(axes)
            if not is_tensor or any(sizes.setdefault(*pair) != pair[1] for pair in zip(axes, value.shape, strict=True)):
                raise Mismatch(f"its {name} has another shape than in {self.formula.text}")
        if "k" in sizes and (not sizes["k"] or sizes["h"] % sizes["k"]):
            raise Mismatch("its heads do not share their keys evenly")
        return sizes

    def cannot_obey(self, kwargs: Kwargs) -> bool:
        """Whether the user passes boundaries that only a part of the mixer would honour."""
        return (
            self.has_chooser and not self.boundaries and any(kwargs.get(x) is not None for x in ScanFormula.boundaries)
        )

    def given_boundaries(self, kwargs: Kwargs) -> str | None:
        return next((name for name in self.boundaries if kwargs.get(name) is not None), None)

    def documents(self, named: Kwargs, kwargs: Kwargs) -> Tensor | None:
        """Each token's document id. It combines the user's boundaries with the rows of a batch that was unpadded."""
        x, name = named[self.like], self.given_boundaries(kwargs)
        rows = kwargs.get(DOCUMENTS) if self.has_chooser else None
        rows = None if rows is None else self._numbered(x, DOCUMENTS, rows)
        if name is None:
            return rows
        packed = self._numbered(x, name, kwargs[name])
        return packed if rows is None else (rows.long() << 32) + packed

    def _numbered(self, x: Tensor, name: str, given: Tensor) -> Tensor:
        given, rows, length = given.to(x.device), len(x), x.shape[self.token_dim]
        if name in RUNNING_LENGTHS and (rows != 1 or given.ndim != 1):
            raise ValueError(f"{name} of shape {tuple(given.shape)} cannot divide {rows} rows; pack one row")
        ids = document_ids(name, given, rows, length)
        if ids.ndim == 2 and 0 < ids.shape[1] < length:  # A cache has put earlier inputs in front.
            ids = F.pad(ids - ids[:, :1], (length - ids.shape[1], 0))
        require_documents(ids, rows, length, x.device)
        return ids

    def run_stock(self, named: Kwargs, documents: Tensor | None = None) -> Any:
        if documents is None:
            return self.function(**named)
        rows = []
        for row, numbers in enumerate(documents.tolist()):
            edges = [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(numbers))]
            parts = [self.function(**self._part(named, row, *span)) for span in itertools.pairwise(edges)]
            rows.append([[part] if isinstance(part, Tensor) else part for part in parts])
        out = torch.cat([torch.cat([part[0] for part in parts], self.token_dim) for parts in rows])
        if len(last := rows[0][-1]) == 1:
            return out
        return out, None if last[1] is None else torch.cat([parts[-1][1] for parts in rows])

    def _part(self, named: Kwargs, row: int, start: int, end: int) -> Kwargs:
        part = dict(named)
        for name, axes in self.axes.items():
            if (x := named[name]) is not None and "b" in axes:
                x = x[row : row + 1]
                part[name] = x.narrow(axes.index("t"), start, end - start) if "t" in axes else None if start else x
        return part
