"""The first kernel of the chunked scan, in both directions. It computes what a chunk needs apart from the state.

Take a chunk that starts from the state S. Let beta be each token's strength, and e its decay since the chunk's start.
Q, K and V have a row for each token, and K' is the transpose of K.

    writes     U = beta V, or with the delta rule T R: the values that the tokens add to the state
    residuals  R = beta (V - e K S)
    scores     P = Q K' for each token and those up to it, times the decay between the two
    overlaps   O = K K' for each token and those before it, times the same decay
    inverse    T = (I + beta O)^-1, which undoes what the chunk's earlier tokens have written to the same key
    output     e Q S + P U
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import exp, load
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Real, Stride, Tile, jit, tl
from .tiles import (
    BETA,
    ERASE,
    FACTOR_ROWS,
    FROM_START,
    HIGH,
    INVERSE_TERMS,
    KEY_SCALE,
    LOW,
    QUERY_SCALE,
    READ,
    WRITE,
    decays,
    inverse_norm,
    load_tile,
    matmul,
    split,
    store_terms,
    store_tile,
    transposed,
)

RESET = tl.constexpr(-1e4)  # This log decay erases the state, as at a document's start.


@jit
def _inverse(lower: Tile, CHUNK: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """Inverts the identity plus a strictly lower triangular matrix. Each round merges the diagonal blocks in pairs.

    A power series would take as many matmuls, but its terms cancel badly when keys repeat. Errors grow with each round,
    so operands have three terms.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, CHUNK.bit_length() - 1):
        joins = split(tl.where((row ^ column) >> level == 1, lower, 0.0), PRECISE, 3)
        blocks = split(inverse, PRECISE, 3)
        inverse -= matmul(split(matmul(blocks, joins), PRECISE, 3), blocks)
    return inverse


@Kernel
def scan_prepare(
    Q: Pointer, K: Pointer, LOG_DECAY: Pointer, STRENGTH: Pointer, DOCUMENTS: Pointer, FACTORS: Pointer,
    SCORES: Pointer, INVERSE: Pointer, EXACT_SCORES: Pointer, OVERLAPS: Pointer, q_batch: Stride, q_token: Stride,
    q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, length: Count, scale: Real, eps: Real,
    HAS_DELTA: tl.constexpr, NORMALISES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr,
    KEYS: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs are the fields of `launchers.Prepared`. Each after SCORES may be None."""
    place, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    batch, head, start = place // chunks // HEADS, place // chunks % HEADS, place % chunks * CHUNK
    token, tokens = tl.arange(0, CHUNK), (length - start).to(tl.int32)
    is_real, at = token < tokens, batch * length + start + token
    q = load_tile(Q + batch * q_batch + start * q_token + head // GROUP * q_head, q_token, tokens, KEY, CHUNK, KEYS)
    k = load_tile(K + batch * k_batch + start * k_token + head // GROUP * k_head, k_token, tokens, KEY, CHUNK, KEYS)
    beta = load(STRENGTH + at * HEADS + head, is_real)
    if HAS_DELTA:
        steps = load(LOG_DECAY + at * HEADS + head, is_real)
    else:
        steps = tl.where(is_real, beta * tl.load(LOG_DECAY + head).to(tl.float32), 0.0)
    is_reset = steps < RESET
    if DOCUMENTS is not None:
        has_previous = is_real & (start + token > 0)
        is_reset |= tl.load(DOCUMENTS + at, has_previous, 0) != tl.load(DOCUMENTS + at - 1, has_previous, 0)
    steps = tl.where(is_reset, RESET, steps).to(tl.float64)
    total = tl.cumsum(steps, 0)
    high = total.to(tl.float32)
    low = (total - high.to(tl.float64)).to(tl.float32)
    from_start, to_end = exp(high, PRECISE), exp((tl.sum(steps, 0) - total).to(tl.float32), PRECISE)

    query_scale, key_scale = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
    if NORMALISES:
        epsilons = tl.where(is_real, eps, 1.0)  # With eps = 0, the zeros past the last token would become NaN.
        query_scale, key_scale = inverse_norm(q, epsilons, PRECISE), inverse_norm(k, epsilons, PRECISE)
    FACTORS += place * (FACTOR_ROWS * CHUNK) + token
    tl.store(FACTORS + HIGH * CHUNK, high)
    tl.store(FACTORS + LOW * CHUNK, low)
    tl.store(FACTORS + FROM_START * CHUNK, from_start)
    tl.store(FACTORS + BETA * CHUNK, beta)
    tl.store(FACTORS + QUERY_SCALE * CHUNK, query_scale)
    tl.store(FACTORS + KEY_SCALE * CHUNK, key_scale)
    tl.store(FACTORS + READ * CHUNK, from_start * query_scale * scale)
    tl.store(FACTORS + ERASE * CHUNK, from_start * key_scale)
    tl.store(FACTORS + WRITE * CHUNK, to_end * key_scale)

    keys, left = split(k, PRECISE), decays(high, low, PRECISE) * key_scale[None, :]
    scores = matmul(split(q, PRECISE), transposed(keys)) * left * (query_scale * scale)[:, None]
    store_terms(SCORES, split(scores, PRECISE), place, 0, 0, CHUNK, CHUNK)
    if EXACT_SCORES is not None:
        store_tile(EXACT_SCORES + place * (CHUNK * CHUNK), scores, CHUNK, CHUNK, CHUNK)
    if HAS_DELTA:
        overlaps = matmul(keys, transposed(keys)) * left * key_scale[:, None]
        overlaps = tl.where(token[:, None] > token[None, :], overlaps, 0.0)
    if OVERLAPS is not None:
        store_tile(OVERLAPS + place * (CHUNK * CHUNK), overlaps, CHUNK, CHUNK, CHUNK)
    if INVERSE is not None:
        inverse = _inverse(beta[:, None] * overlaps, CHUNK, PRECISE)
        store_terms(INVERSE, split(inverse, PRECISE, INVERSE_TERMS), place, 0, 0, CHUNK, CHUNK)
