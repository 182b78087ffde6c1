"""Stands in for the flash-attn package, so that transformers' own flash path runs where that is not installed.

On a GPU it calls torch's flash kernel, which is FlashAttention-2's. That kernel takes no fp32, soft-cap or sinks, so
such calls, and all calls on a CPU, get a plain formula.
"""

import contextlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor


def _formula(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float, causal: bool, window: tuple[int, int],
    softcap: float, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """One document, as (tokens, heads, size). Its last query lines up with its last key."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.to(wide), keys) * scale
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    before, after = window[0], 0 if causal else window[1]
    is_hidden = ((ahead < -before) & (before >= 0)) | ((ahead > after) & (after >= 0))
    # The last column is the sink. Without one it takes the weight only of a query that sees no key.
    sinks = scores.new_full((len(scores),), -1e30) if sinks is None else sinks.to(wide)
    scores = torch.cat([scores.masked_fill(is_hidden, -torch.inf), sinks[:, None, None].expand(-1, len(q), 1)], -1)
    weights = F.dropout(scores.softmax(-1)[..., :-1], dropout).to(v.dtype).to(wide)
    return torch.einsum("hqk,khd->qhd", weights, values).to(q.dtype)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, starts_q: Tensor | None, starts_k: Tensor | None, longest_q: Any, longest_k: Any,
    dropout: float, scale: float | None, causal: bool, window: tuple[int, int], softcap: float, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Without starts, the tensors have a first dimension of rows."""
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if q.is_cuda and q.dtype in (torch.float16, torch.bfloat16) and not softcap and sinks is None:
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        limits = {"window_size_left": window[0], "window_size_right": 0 if causal else window[1]}
        sizes = starts_q, starts_k, int(longest_q), int(longest_k)
        return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, dropout, causal, False, scale=scale, **limits)[
            0
        ]
    rest = dropout, scale, causal, window, softcap, sinks
    with torch.autocast(q.device.type, enabled=False):
        if starts_q is None or starts_k is None:
            return torch.stack([_formula(*row, *rest) for row in zip(q, k, v, strict=True)])
        of_q, of_k = ([slice(*pair) for pair in itertools.pairwise(x.tolist())] for x in (starts_q, starts_k))
        return torch.cat([_formula(q[a], k[b], v[b], *rest) for a, b in zip(of_q, of_k, strict=True)])


def _version_2() -> tuple[Callable[..., Tensor], ...]:
    """transformers reads from these signatures which features a version has."""

    def rows(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
             deterministic=False):  # fmt: skip
        sizes = None, None, q.shape[1], k.shape[1]
        return _attend(q, k, v, *sizes, dropout_p, softmax_scale, causal, window_size, softcap, None)

    def documents(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
                  causal=False, window_size=(-1, -1), softcap=0.0, deterministic=False):  # fmt: skip
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return _attend(q, k, v, *sizes, dropout_p, softmax_scale, causal, window_size, softcap, None)

    return rows, documents


def _version_3() -> tuple[Callable[..., Tensor], ...]:
    """It has no dropout, and takes sinks as the Hub's builds do."""

    def rows(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, deterministic=False,
             s_aux=None):  # fmt: skip
        sizes = None, None, q.shape[1], k.shape[1]
        return _attend(q, k, v, *sizes, 0.0, softmax_scale, causal, window_size, softcap, s_aux)

    def documents(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
                  window_size=(-1, -1), softcap=0.0, deterministic=False, s_aux=None):  # fmt: skip
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return _attend(q, k, v, *sizes, 0.0, softmax_scale, causal, window_size, softcap, s_aux)

    return rows, documents


def package(name: str, version: int) -> types.ModuleType:
    """A module whose functions are its own, as an installed package's or a Hub kernel's are."""
    module = types.ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(_attend=_attend, flash_attn_with_kvcache=None)
    functions = _version_2() if version == 2 else _version_3()
    for public, function in zip(("flash_attn_func", "flash_attn_varlen_func"), functions, strict=True):
        setattr(module, public, types.FunctionType(function.__code__, vars(module), public, function.__defaults__))
    return module


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """A model can be made with `attn_implementation="flash_attention_2"` or 3 in this block, and run after it."""
    from transformers import modeling_flash_attention_utils as utilities

    padding = types.ModuleType("flash_attn.bert_padding")
    vars(padding).update(pad_input=utilities._pad_input, unpad_input=utilities._unpad_input)
    modules = package("flash_attn", 2), package("flash_attn_interface", 3), padding
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.callback(_put_back, module.__name__, sys.modules.get(module.__name__))
            sys.modules[module.__name__] = module
        for version in (2, 3):
            checks = utilities.FLASH_ATTENTION_COMPATIBILITY_MATRIX[version]
            stack.enter_context(mock.patch.dict(checks, general_availability_check=lambda *_, **__: True))
        stack.enter_context(mock.patch.object(utilities, "is_flash_attn_2_available", _is_available))
        utilities._loaded_implementation = None
        yield


def _put_back(name: str, module: types.ModuleType | None) -> None:
    del sys.modules[name]
    if module is not None:
        sys.modules[name] = module


def _is_available() -> bool:
    return True
