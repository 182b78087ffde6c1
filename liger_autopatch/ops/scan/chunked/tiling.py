"""Tile sizes for the chunked scan's kernels, by head size, dtype and device. None depends on the batch."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from liger_autopatch.core import runtime
from liger_autopatch.core.runtime import DeviceProperties, describe_device, power_of_two

SMALLEST = 16  # the smallest side of a matmul in Triton


class ScanTile(NamedTuple):
    """A program's part of a state, whose sides lie along the head's value size and its key size."""

    values: int
    keys: int
    warps: int
    stages: int


class ChunkTiling(NamedTuple):
    chunk: int  # the tokens in a chunk
    is_precise: bool  # Matmuls are in fp32, and the state in fp64.
    preparing_warps: int
    along_row: ScanTile  # This is for `row_kernels.py`, and spans the whole key size.
    in_chunk: ScanTile  # This is for `scan_gradients`.


def has_sound_wgmma(gpu: DeviceProperties) -> bool:
    """Whether wgmma, which Triton uses on Hopper for matmuls of 64 rows or more, is assembled correctly here.

    With ptxas 12.8, which Triton 3.6 ships, a scan with narrow tiles made an illegal memory access. ptxas 13.0 fixes
    that. The two faults of flash-linear-attention#1262 last until 13.0 and 13.1, and triton#9433 until 13.3.
    Triton 3.9 ships 13.4, and an older Triton takes another ptxas from TRITON_PTXAS_PATH.
    """
    if not (gpu.is_nvidia and gpu.major == 9) or runtime.INTERPRETED or runtime.TRITON_VERSION < "3.6":
        return False
    from triton.backends.nvidia.compiler import get_ptxas

    return TorchVersion(get_ptxas(90).version) >= "13.3"


@functools.cache
def tiling_for(device: torch.device, dtype: torch.dtype, key: int, value: int, has_delta: bool) -> ChunkTiling:
    """Each half-precision tile was the fastest of six to twelve tried on an H200, with 128 and 256 keys.

    fp32 matmuls use no tensor cores and are unrolled in registers, so their tiles are the smallest. A GPU whose
    tensor cores Triton does not use gets that tiling for every dtype, as larger tiles overflow its shared memory.
    """
    keys, values = (max(power_of_two(size), SMALLEST) for size in (key, value))
    gpu = describe_device(device)
    if dtype == torch.float32 or gpu.lacks_tensor_cores:
        return ChunkTiling(16, True, 4, ScanTile(16, keys, 4, 1), ScanTile(min(values, 32), min(keys, 32), 4, 1))
    stages = min(max(gpu.shared_bytes // (256 * max(keys, 128)), 1), 3) if gpu.is_nvidia else 1
    if keys > 128:
        along_row = ScanTile(16, keys, 4, stages)
    elif min(keys, values) >= 64 and has_sound_wgmma(gpu):
        along_row = ScanTile(64, keys, 4, stages)
    else:
        along_row = ScanTile(min(values, 32), keys, 4, stages) if has_delta else ScanTile(16, keys, 2, stages)
    return ChunkTiling(32, False, 2 if has_delta else 1, along_row, ScanTile(16, keys, max(keys // 32, 4), stages))


def share_of_heads(group: int) -> int:
    """How many of the heads that share a query and a key one program sums over, to store fewer partial sums."""
    return next(share for share in (4, 3, 2, 1) if group % share == 0)
