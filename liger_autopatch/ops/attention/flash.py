"""Calls torch's own flash attention, for masks that are a `Band`. Tensors are laid out as in `launchers.py`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from liger_autopatch.batch.layout import Band
from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import DeviceProperties, describe_device
from .launchers import AttentionGradients, Options

_LARGE_SHARED_MEMORY = 160 * 1024  # With fewer bytes of shared memory, flash's backward refuses some head sizes.


def is_known(device: DeviceProperties, version: str) -> bool:
    """The function is private, and its logsumexp's layout has changed before. This package's tests began at 2.11."""
    return device.is_nvidia and device.major >= 8 and TorchVersion(version) >= "2.11"


def is_faster(device: DeviceProperties) -> bool:
    """Flash uses none of Hopper's matmul instructions, and takes 1.1 to 2.9 x our kernel's time on an H100."""
    return device.major != 9


@functools.cache
def _suits(device: torch.device, size: int) -> bool:
    gpu = describe_device(device)
    return (
        is_known(gpu, torch.__version__)
        and is_faster(gpu)
        and size % 8 == 0
        and size <= (256 if gpu.shared_bytes >= _LARGE_SHARED_MEMORY else 192)
        and torch.backends.cuda.is_flash_attention_available()
        and not _torch.lacks(_torch.Feature.FLASH_ATTENTION)
    )


def serves(options: Options, q: Tensor, v: Tensor) -> bool:
    """Flash's backward is not deterministic. Dropout stays with our kernel, whose mask the reference can reproduce."""
    return (
        _suits(q.device, q.shape[3])
        and q.dtype != torch.float32
        and q.shape[2:] == v.shape[2:]
        and q.numel() > 0
        and options.softcap is None
        and not options.dropout
        and torch.backends.cuda.flash_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled()
    )


def _by_token(x: Tensor) -> Tensor:
    """Returns `x` as (tokens, heads, size), aligned for 16-byte loads. A projection's output needs no copy."""
    x = x.transpose(1, 2).flatten(0, 1)
    is_aligned = x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.data_ptr() % 16)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _mask(band: Band) -> tuple[Tensor, Tensor, int, int, float, bool]:
    # With a longest document of 1, flash would take its decoding path, which has another layout.
    starts, longest = band.documents.starts, max(band.documents.longest, 2)
    return starts, starts, longest, longest, 0.0, band.after == 0


def _window(band: Band) -> dict[str, int | None]:
    return {"window_size_left": band.before, "window_size_right": band.after}


def forward(scale: float, band: Band, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, heads, queries, size = q.shape
    out, lse, *_ = _torch.flash_forward(*map(_by_token, (q, k, v)), *_mask(band), False, scale=scale, **_window(band))
    out, lse = out.contiguous().view(batch, queries, heads, size), lse.view(heads, batch, queries)
    if sinks is not None:  # Backward needs only an output and a logsumexp that include the sinks.
        sinks = sinks.float()[:, None, None]
        out *= (lse - sinks).sigmoid_().permute(1, 2, 0)[..., None]
        lse = torch.logaddexp(lse, sinks)
    return out.detach(), lse  # Without `detach`, autograd would see a view of a tensor that it does not know.


def backward(
    scale: float, band: Band, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad: Tensor, for_sinks: bool
) -> AttentionGradients:
    no_dropout = q.new_empty(2, dtype=torch.uint64)
    tensors = map(_by_token, (grad.transpose(1, 2), q, k, v, out.transpose(1, 2)))
    found = _torch.flash_backward(
        *tensors, lse.flatten(1).contiguous(), *_mask(band), no_dropout, no_dropout, scale=scale, **_window(band)
    )
    grad_q, grad_k, grad_v = (x.unflatten(0, out.shape[:2]).transpose(1, 2) for x in found)
    return AttentionGradients(
        grad_q, grad_k, grad_v, grad.float().mul_(out).sum(3).permute(2, 0, 1) if for_sinks else None
    )
