"""Finds what SDPA returns for a query that sees no key, by running it, since that depends on torch's choice of backend.

Most backends return zeros. cuDNN masks with a finite number, so a fully masked query attends to every key.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.batch.layout import KeyRanges
from liger_autopatch.core.runtime import Declined, matmul_dtype
from liger_autopatch.core.threads import in_fresh_thread
from . import operation
from .operation import EmptyRows, Options

UNKNOWN = "some query sees no key, and stock's value for it comes from rounding"
_TOKENS = 64
_TOLERANCE = 0.05  # Rounding to bf16 gives a tenth of this, and the wrong kind of row over ten times as much.


class _SdpaCall(NamedTuple):
    """Everything that decides torch's choice of backend, apart from lengths at which our kernels never run."""

    device: torch.device
    dtype: torch.dtype
    size: int
    value_size: int
    with_gradients: bool
    may_use_cudnn: bool
    is_deterministic: bool


_found: dict[_SdpaCall, EmptyRows | None] = {}


def _try(call: _SdpaCall) -> EmptyRows | None:
    generator = torch.Generator().manual_seed(0)
    sizes = call.size, call.size, call.value_size
    q, k, v = (torch.randn(1, 2, _TOKENS, size, generator=generator, dtype=call.dtype) for size in sizes)
    end = torch.arange(_TOKENS)[None] % 2 * _TOKENS
    query, key, value = (x.to(call.device, copy=True).requires_grad_(call.with_gradients) for x in (q, k, v))
    mask = torch.arange(_TOKENS) < end[:, None, :, None]
    stock = F.scaled_dot_product_attention(query, key, value, mask.to(call.device))
    stock = stock.detach().transpose(1, 2).cpu().float()
    for kind in EmptyRows:
        ours = operation.reference(Options(call.size**-0.5, empty_rows=kind), q, k, v, KeyRanges(end * 0, end, _TOKENS))
        if (ours.float() - stock).norm() <= _TOLERANCE * stock.norm():
            return kind
    return None


def empty_rows_of_sdpa(q: Tensor, k: Tensor, v: Tensor) -> EmptyRows:
    """The answer holds for a boolean mask. Only the first call of each kind synchronises with the GPU."""
    call = _SdpaCall(
        q.device,
        matmul_dtype(q),
        q.shape[3],
        v.shape[3],
        torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
    if call not in _found and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        _found[call] = in_fresh_thread(lambda: _try(call))
    kind = _found.get(call)
    if kind is None:
        raise Declined(UNKNOWN)
    return kind
