"""Tile sizes for attention's kernels, by head size, dtype and device. None depends on the batch."""

from __future__ import annotations

from typing import NamedTuple

from liger_autopatch.core.runtime import DeviceProperties

SMALLEST = 16  # the smallest side of a matmul in Triton
_LEAST_SHARED_BYTES = 2**16


class AttnTiling(NamedTuple):
    held: int  # the tokens that a program holds: queries, or keys in the keys' kernel
    streamed: int  # the tokens of the other kind that it reads in each step
    warps: int
    stages: int
    tma: bool = False  # Hopper's copy engine loads the streamed tiles, which saves 4 to 17% of these kernels' time.


class Tilings(NamedTuple):
    forward: AttnTiling
    queries: AttnTiling
    keys: AttnTiling  # Its `streamed` must divide `queries.held`.
    splits_kv: bool = False  # If registers are short, the gradients of keys and values take a launch each.


# These serve 16-bit heads up to each width. Up to 256, each was the fastest of three to six tried on an H200, over
# short and long ranges.
_HOPPER = {
    64: Tilings(AttnTiling(64, 64, 4, 3), AttnTiling(64, 64, 4, 3, tma=True), AttnTiling(64, 64, 4, 3)),
    128: Tilings(
        AttnTiling(64, 64, 4, 3, tma=True), AttnTiling(64, 64, 4, 2, tma=True), AttnTiling(64, 64, 4, 2, tma=True)
    ),
    256: Tilings(
        AttnTiling(128, 64, 8, 2), AttnTiling(128, 32, 8, 3, tma=True), AttnTiling(128, 32, 8, 3), splits_kv=True
    ),
    512: Tilings(AttnTiling(64, 32, 8, 2), AttnTiling(32, 32, 8, 2), AttnTiling(32, 32, 8, 2), splits_kv=True),
}
_KEYS_WITHOUT_TMA = AttnTiling(128, 64, 8, 3)


def _default_tilings(device: DeviceProperties, width: int, itemsize: int) -> Tilings:
    """Keeps accumulators within 64 registers a thread. fp32 matmuls take many more registers than 16-bit ones."""
    most = 64 if itemsize == 2 and not device.has_racy_matmuls else 32
    held = max(min(most, 32768 // (width * itemsize)), SMALLEST)
    tiling = AttnTiling(held, min(held, 64 if width * itemsize <= 128 else 32), 4 if width * itemsize <= 256 else 8, 2)
    return Tilings(tiling, tiling, tiling, splits_kv=width > 128)


def _shared_bytes(
    device: DeviceProperties, tiling: AttnTiling, held_tensors: int, row_bytes: int, has_bias: bool
) -> int:
    """An upper estimate of what Triton allocates without Hopper's matmuls. On AMD, held tiles do not stay there."""
    held, streamed, _, stages, _ = tiling
    if device.is_nvidia:
        rows = held_tensors * held + 2 * streamed * max(stages - 1, 1)
    else:
        rows = max(held, streamed * stages)
    return rows * row_bytes + 4 * held * streamed * (1 + has_bias * stages)


def _fitted(
    device: DeviceProperties, tiling: AttnTiling, held_tensors: int, row_bytes: int, has_bias: bool
) -> AttnTiling | None:
    """Shrinks the tiles, and then the number of stages, until they fit in shared memory."""
    limit = max(device.shared_bytes, _LEAST_SHARED_BYTES)
    while _shared_bytes(device, tiling, held_tensors, row_bytes, has_bias) > limit:
        if tiling.streamed > SMALLEST:
            tiling = tiling._replace(streamed=tiling.streamed // 2)
        elif tiling.held > SMALLEST:
            tiling = tiling._replace(held=tiling.held // 2)
        elif tiling.stages > 1:
            tiling = tiling._replace(stages=tiling.stages - 1)
        else:
            return None
    return tiling


def choose(
    device: DeviceProperties, width: int, itemsize: int, has_bias: bool = False, allows_tma: bool = True
) -> Tilings | None:
    """`width` is a tile's columns, a power of two. Returns None if even the smallest tiles overflow shared memory."""
    if device.is_nvidia and device.major == 9 and itemsize == 2 and not (has_bias and width > 64):
        found = _HOPPER[max(width, 64)]
        if allows_tma:
            return found
        keys = _KEYS_WITHOUT_TMA if found.keys.tma else found.keys
        return Tilings(found.forward._replace(tma=False), found.queries._replace(tma=False), keys, found.splits_kv)
    wanted = _default_tilings(device, width, itemsize)
    forward = _fitted(device, wanted.forward, 1, width * itemsize, has_bias)
    backward = _fitted(device, wanted.queries, 2, width * itemsize, has_bias)
    return Tilings(forward, backward, backward, wanted.splits_kv) if forward and backward else None


def share_of_heads(key_heads: int, group: int) -> int:
    """How many of a key head's query heads one program of the keys' kernel sums over.

    With very few key heads there would be too few programs. Splitting a group costs a sum of fp32 partial results.
    """
    return next((share for share in range(group, 1, -1) if group % share == 0 and key_heads * group >= 4 * share), 1)
