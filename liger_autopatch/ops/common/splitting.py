"""Splits a reduction among programs within one launch: the program that finishes last adds up the partial results.

It adds them in a fixed order, so the result does not depend on which program that is.
"""

from __future__ import annotations

from liger_autopatch.core.runtime import Pointer, Tile, jit, tl

# A launch that splits has at most this many reductions, each with an int32 counter that starts at zero.
COUNTERS = 1024


@jit
def is_last(COUNTER: Pointer, parts: Tile) -> Tile:
    """Call it after storing a partial result. The last program resets the counter for the next launch."""
    tl.debug_barrier()  # All of this program's threads have stored their share before one of them counts it.
    found = tl.atomic_add(COUNTER, 1, sem="acq_rel") == parts - 1
    tl.store(COUNTER, 0, mask=found)
    return found


@jit
def load_partial(pointers: Pointer, mask: Tile, other: tl.constexpr) -> Tile:
    """This bypasses the L1 cache, which does not see other programs' stores."""
    return tl.load(pointers, mask=mask, other=other, cache_modifier=".cg")
