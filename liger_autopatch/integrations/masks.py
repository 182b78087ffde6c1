"""Reads the arguments of transformers' mask builders, and parses their mask functions into `batch/terms.py`'s terms."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.batch.structure import MaskRequest
from liger_autopatch.batch.terms import Blocks, Both, Chunks, Either, PackedDocuments, Reach, Repositioned, Term

MODULE = "transformers.masking_utils"
Named: TypeAlias = dict[str, Any]  # a builder's arguments
Build: TypeAlias = Callable[..., Any]
NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

# This holds the tensors of document ids that transformers derived from `position_ids`, keyed by `id(tensor)`.
found_by_positions: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class _MaskNeeded(Exception):
    """The mask has to be evaluated, since its function is unknown or its builder does not skip it."""


def is_builder(function: types.FunctionType) -> bool:
    code = function.__code__
    is_named = function.__module__ == MODULE and code.co_name.startswith(("sdpa_mask", "eager_mask"))
    return is_named and {"batch_size", "kv_length", "mask_function"} <= set(code.co_varnames[: code.co_argcount])


def is_flash_builder(function: types.FunctionType) -> bool:
    return function.__module__ == MODULE and function.__code__.co_name == "flash_attention_mask"


def backend_of(function: types.FunctionType) -> str | None:
    """The attention backend that this builder serves, if it is one that no kernel here replaces."""
    backend, _, rest = function.__code__.co_name.partition("_")
    return backend if function.__module__ == MODULE and rest == "attention_mask" and backend != "flash" else None


def finds_packing(function: types.FunctionType) -> bool:
    return function.__module__ == MODULE and function.__code__.co_name == "find_packed_sequence_indices"


def query_count(named: Named) -> int:
    return named["q_length"] if "q_length" in named else len(named["cache_position"])


def device_of(named: Named) -> torch.device:
    return torch.device(named["device"]) if "q_length" in named else named["cache_position"].device


def within_documents(builder: types.FunctionType, named: Named, documents: Tensor) -> Named:
    """Arguments for the same mask, but with each query kept to its own document. Cached tokens join the first one."""
    own, first_query = builder.__globals__, named["q_offset"] if "q_length" in named else named["cache_position"][0]
    positions = torch.arange(named["kv_offset"] + named["kv_length"], device=documents.device) - first_query
    packing = own["packed_sequence_mask_function"](documents[:, positions.clamp(0, documents.shape[1] - 1)])
    return {**named, **NO_SKIP, "mask_function": own["and_masks"](named["mask_function"], packing)}


def is_skipped(build: Build, named: Named) -> bool:
    """Whether stock would build no mask, and leave it to the attention function to be causal or not."""

    def refuse(*indices: Tensor) -> Tensor:
        raise _MaskNeeded

    if not any(named.get(name) for name in NO_SKIP):
        return False
    try:
        return build(**{**named, "mask_function": refuse, "use_vmap": False}) is None
    except _MaskNeeded:
        return False


def is_skipped_in_decoding(build: Build, named: Named) -> bool:
    """`is_skipped` for a padded batch. Stock rejects a missing mask function before it launches any kernel for it."""
    try:
        return bool(named.get("allow_is_causal_skip")) and build(**{**named, "mask_function": None}) is None
    except (RuntimeError, TypeError):
        return False


def _term(function: object, batch: int, device: torch.device) -> Term:
    """transformers' mask functions are closures, known by the factory that made them."""
    if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__") != MODULE:
        raise _MaskNeeded
    held = [cell.cell_contents for cell in function.__closure__ or ()]  # Python sorts the cells by name.

    def table(value: object, ndim: int = 2) -> Tensor:
        is_table = type(value) is Tensor and value.ndim == ndim and len(value) == batch and value.device == device
        if not is_table or value.dtype not in (torch.int32, torch.int64):  # type: ignore[attr-defined]
            raise _MaskNeeded
        return value  # type: ignore[return-value]

    match function.__qualname__.partition(".")[0], *held:
        case ("causal_mask_function",):
            return Reach(None, 0)
        case ("bidirectional_mask_function",):
            return Reach(None, None)
        case "sliding_window_overlay", int(window):
            return Reach(window - 1, None)
        case "sliding_window_bidirectional_overlay", int(window):
            return Reach(window, window)
        case "chunked_overlay", int(size), origin if size > 0:
            return Chunks(size, table(origin, 1))
        case "packed_sequence_mask_function", ids:
            return PackedDocuments(table(ids), found_by_positions.get(id(ids)) is ids)
        case "blockwise_overlay", ids:
            return Blocks(table(ids))
        case "remap_positions_for_packed_sequence", inner, positions:
            return Repositioned(_term(inner, batch, device), table(positions))
        case "and_masks", tuple(parts):
            return Both(tuple(_term(part, batch, device) for part in parts))
        case "or_masks", tuple(parts):
            return Either(tuple(_term(part, batch, device) for part in parts))
    raise _MaskNeeded


def padding_as_mask(named: Named) -> Tensor | None:
    """The boolean mask, if it is a view of the padding: one query comes last, and its function hides no key."""
    batch, padding, count = named["batch_size"], named["attention_mask"], named["kv_length"]
    position, first = named.get("q_offset"), named["kv_offset"]
    are_ints = type(position) is type(first) is type(count) is int
    if not are_ints or named["q_length"] != 1 or position != first + count - 1:
        return None
    if type(padding) is not Tensor or (padding.dtype, padding.shape) != (torch.bool, (batch, first + count)):
        return None
    try:
        term = _term(named["mask_function"], batch, padding.device)
    except _MaskNeeded:
        return None
    parts = term.terms if isinstance(term, Both) else (term,)
    sees_all = all(isinstance(x, Reach) and (x.before is None or x.before >= count - 1) for x in parts)
    return padding[:, None, None, first:] if sees_all and padding.device == device_of(named) else None


def request_for(build: Build, named: Named) -> MaskRequest:
    batch, padding, offset = named["batch_size"], named["attention_mask"], named.get("q_offset")
    if offset is None:  # Before 5.4, transformers passes `cache_position` instead.
        queries = named["cache_position"].long()
    elif isinstance(offset, Tensor):
        queries = torch.arange(named["q_length"], device=named["device"]) + offset
    else:
        queries = torch.arange(offset, offset + named["q_length"], device=named["device"])

    def evaluate(start: int, stop: int) -> Tensor:
        part = {"q_length": stop - start, "q_offset": offset + start} if offset is not None else {}
        mask = build(**{**named, **NO_SKIP, **(part or {"cache_position": queries[start:stop]})})
        return mask if mask.dtype == torch.bool else mask == 0

    try:
        term: Term | None = _term(named["mask_function"], batch, queries.device)
    except _MaskNeeded:
        term = None
    if padding is not None:
        is_usual = type(padding) is Tensor and padding.dtype == torch.bool and padding.device == queries.device
        if not is_usual or padding.ndim != 2 or len(padding) != batch:
            term = padding = None
    first_query = offset if isinstance(offset, int) else None
    return MaskRequest(term, evaluate, padding, batch, queries, first_query, named["kv_length"], named["kv_offset"])


def examples(builder: types.FunctionType) -> Iterator[Named]:
    """Arguments for small masks, which check that each term in this transformers means what `_term` assumes."""
    own, code = builder.__globals__, builder.__code__
    both, causal = own["and_masks"], own["causal_mask_function"]
    ids = torch.tensor([[0, 0, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1, 2]])
    positions = torch.tensor([[1, 2, 3, 4, 5, 0, 1], [0, 0, 1, 2, 3, 4, 0]])
    blocks = torch.tensor([[-1, 0, 0, 0, -1, 1, 1], [0, 0, -1, -1, -1, -1, -1]])
    padding = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0]]).bool()
    chunks, packed = own["chunked_overlay"](3, torch.tensor([2, 0])), own["packed_sequence_mask_function"](ids)
    functions = [both(own["sliding_window_overlay"](3), causal), chunks, packed]
    makers: dict[str, Callable[[Build], object]] = {
        "bidirectional_mask_function": lambda function: function,
        "sliding_window_bidirectional_overlay": lambda make: make(2),
        "blockwise_overlay": lambda make: own["or_masks"](causal, make(blocks)),
        "remap_positions_for_packed_sequence": lambda make: both(make(both(chunks, causal), positions), packed),
    }
    functions += [example(own[name]) for name, example in makers.items() if name in own]
    has_length = "q_length" in code.co_varnames[: code.co_argcount]
    queries = {"q_length": 5, "q_offset": 2, "device": "cpu"} if has_length else {"cache_position": torch.arange(2, 7)}
    for function in functions:
        yield dict(batch_size=2, kv_length=6, kv_offset=1, mask_function=function, attention_mask=padding, **queries)
