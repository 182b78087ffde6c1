"""The kernels that carry a state, or its gradient, along one row of the batch. `prepare_kernel.py` has the formula.

A head's state is (key size, value size), and a program carries VALUES of its columns from chunk to chunk. It holds
them transposed, so the state is always a matmul's left operand. The state's update is each step's last matmul, because
Triton chooses the warp layout of them all to suit the last one.
"""

from __future__ import annotations

from liger_autopatch.core.arithmetic import bound
from liger_autopatch.core.runtime import Count, Kernel, Pointer, Stride, Tile, jit, tl
from .tiles import (
    BETA,
    ERASE,
    FACTOR_ROWS,
    FROM_START,
    HIGH,
    INVERSE_TERMS,
    LOW,
    READ,
    WRITE,
    factor,
    identity,
    load_terms,
    load_tile,
    matmul,
    split,
    store_terms,
    store_tile,
    transposed,
)


@jit
def _locate(HEADS: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr) -> Tile:
    """The index of the program's state, its batch and head, and its first value. Adjacent programs share keys."""
    PARTS: tl.constexpr = (VALUE + VALUES - 1) // VALUES
    row = (tl.program_id(0) // PARTS).to(tl.int64)
    return row, row // HEADS, row % HEADS, tl.program_id(0) % PARTS * VALUES


@jit
def _first_state(
    STATE: Pointer, row: Tile, column: Tile, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    """An fp32 scan has many short chunks, so its state is fp64."""
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if STATE is not None:
        state = tl.trans(load_tile(STATE + row * (KEY * VALUE) + column, VALUE, KEY, VALUE - column, KEYS, VALUES))
    return state.to(tl.float64 if PRECISE else tl.float32)


@jit
def _store_last_state(
    STATE: Pointer, state: Tile, row: Tile, column: Tile, KEY: tl.constexpr, VALUE: tl.constexpr
) -> None:  # fmt: skip
    if STATE is not None:
        store_tile(STATE + row * (KEY * VALUE) + column, tl.trans(state).to(tl.float32), VALUE, KEY, VALUE - column)


@jit
def _load_values(
    X: Pointer, stride: Tile, tokens: Tile, values: Tile, VALUES: tl.constexpr, CHUNK: tl.constexpr,
    PRECISE: tl.constexpr,
) -> Tile:  # fmt: skip
    """The program's part of a chunk's values, or of the output's gradient, in fp32 and with a row for each value."""
    value, token = tl.arange(0, VALUES)[:, None], tl.arange(0, CHUNK)[None, :]
    x = tl.load(X + (token * stride + value), mask=(token < tokens) & (value < values), other=0.0)
    if PRECISE or x.dtype != tl.bfloat16:
        result = x.to(tl.float32)
    else:
        result = matmul(split(x, PRECISE), identity(CHUNK))
    return result


@jit
def _read(state: Tile, x: Tile, scale: Tile) -> Tile:
    """`state @ x.T * scale`. Each pair of terms has its own accumulator, so no matmul waits for another."""
    total = tl.zeros((state[0].shape[0], scale.shape[0]), tl.float32)
    for i in tl.static_range(len(state) - 1):
        for j in tl.static_range(len(x) - 1):
            total += tl.dot(state[i], tl.trans(x[j]), input_precision="ieee") * scale[None, :]
    return total


@jit
def _whole_decay(FACTORS: Pointer, CHUNK: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """The decay over a whole chunk, in the state's dtype."""
    if PRECISE:
        high, low = tl.load(FACTORS + HIGH * CHUNK + CHUNK - 1), tl.load(FACTORS + LOW * CHUNK + CHUNK - 1)
        decay = tl.exp(high.to(tl.float64) + low.to(tl.float64))
    else:
        decay = tl.load(FACTORS + FROM_START * CHUNK + CHUNK - 1)
    return decay


@jit
def _carry_state(
    Q: Pointer, K: Pointer, V: Pointer, FACTORS: Pointer, SCORES: Pointer, INVERSE: Pointer, SKIP: Pointer,
    INITIAL: Pointer, OUT: Pointer, FINAL: Pointer, STATES: Pointer, WRITES: Pointer, q_batch: Stride, q_token: Stride,
    q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, v_batch: Stride, v_token: Stride, v_head: Stride,
    length: Count, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Stores whichever are given of the output, the last state, and each chunk's first state and writes."""
    row, batch, head, column = _locate(HEADS, VALUE, VALUES)
    chunks, values = tl.cdiv(length, CHUNK), VALUE - column
    Q += batch * q_batch + head // GROUP * q_head
    K += batch * k_batch + head // GROUP * k_head
    V += batch * v_batch + head * v_head + column
    if SKIP is not None:
        skip = tl.load(SKIP + head).to(tl.float32)
    state = _first_state(INITIAL, row, column, KEY, VALUE, KEYS, VALUES, PRECISE)
    for chunk in tl.range(0, bound(chunks), num_stages=STAGES):
        start, place, tokens = tl.cast(chunk, tl.int64) * CHUNK, row * chunks + chunk, length - chunk * CHUNK
        own, at = FACTORS + place * (FACTOR_ROWS * CHUNK), ((batch * length + start) * HEADS + head) * VALUE + column
        decay, beta = _whole_decay(own, CHUNK, PRECISE), factor(own, BETA, CHUNK)[None, :]
        k = split(load_tile(K + start * k_token, k_token, tokens, KEY, CHUNK, KEYS), PRECISE)
        before = split(state, PRECISE)
        if OUT is not None:
            q = split(load_tile(Q + start * q_token, q_token, tokens, KEY, CHUNK, KEYS), PRECISE)
            out = _read(before, q, factor(own, READ, CHUNK))
        if INVERSE is not None:
            erased = _read(before, k, factor(own, ERASE, CHUNK))
        if STATES is not None:
            store_terms(STATES, before, place, column, 0, VALUE, KEY)

        v = _load_values(V + start * v_token, v_token, tokens, values, VALUES, CHUNK, PRECISE)
        if INVERSE is None:
            writes = beta * v
        else:
            inverse = load_terms(INVERSE, place, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK, INVERSE_TERMS)
            writes = matmul(split(beta * (v - erased), PRECISE), transposed(inverse))
        if OUT is not None:
            scores = load_terms(SCORES, place, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK)
            out = matmul(split(writes, PRECISE), transposed(scores), out)
            if SKIP is not None:
                out += skip * v
        # The state is added afterwards, because a tensor core's own sums truncate, which would add up along a row.
        state = state * decay + matmul(split(writes * factor(own, WRITE, CHUNK)[None, :], PRECISE), k)
        if WRITES is not None:
            store_terms(WRITES, transposed(split(writes, PRECISE)), place, 0, column, CHUNK, VALUE)
        if OUT is not None:
            store_tile(OUT + at, tl.trans(out), HEADS * VALUE, tokens, values)
    _store_last_state(FINAL, state, row, column, KEY, VALUE)


@Kernel
def scan_forward(
    Q: Pointer, K: Pointer, V: Pointer, FACTORS: Pointer, SCORES: Pointer, INVERSE: Pointer, SKIP: Pointer,
    INITIAL: Pointer, OUT: Pointer, FINAL: Pointer, q_batch: Stride, q_token: Stride, q_head: Stride, k_batch: Stride,
    k_token: Stride, k_head: Stride, v_batch: Stride, v_token: Stride, v_head: Stride, length: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    _carry_state(
        Q, K, V, FACTORS, SCORES, INVERSE, SKIP, INITIAL, OUT, FINAL, None, None, q_batch, q_token, q_head, k_batch,
        k_token, k_head, v_batch, v_token, v_head, length, HEADS, GROUP, KEY, VALUE, KEYS, VALUES, CHUNK, PRECISE,
        STAGES,
    )  # fmt: skip


@jit
def _carry_gradient(
    Q: Pointer, K: Pointer, D_OUT: Pointer, FACTORS: Pointer, SCORES: Pointer, INVERSE: Pointer, SKIP: Pointer,
    D_FINAL: Pointer, D_V: Pointer, D_INITIAL: Pointer, D_STATES: Pointer, D_RESIDUALS: Pointer, q_batch: Stride,
    q_token: Stride, q_head: Stride, k_batch: Stride, k_token: Stride, k_head: Stride, length: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """D_STATES gets the gradient of each chunk's last state, and D_RESIDUALS that of what the inverse multiplies."""
    row, batch, head, column = _locate(HEADS, VALUE, VALUES)
    chunks, values = tl.cdiv(length, CHUNK), VALUE - column
    Q += batch * q_batch + head // GROUP * q_head
    K += batch * k_batch + head // GROUP * k_head
    if SKIP is not None:
        skip = tl.load(SKIP + head).to(tl.float32)
    d_state = _first_state(D_FINAL, row, column, KEY, VALUE, KEYS, VALUES, PRECISE)
    for done in tl.range(0, bound(chunks), num_stages=STAGES):
        chunk = chunks - 1 - done
        start, place, tokens = tl.cast(chunk, tl.int64) * CHUNK, row * chunks + chunk, length - chunk * CHUNK
        own, at = FACTORS + place * (FACTOR_ROWS * CHUNK), ((batch * length + start) * HEADS + head) * VALUE + column
        decay, beta = _whole_decay(own, CHUNK, PRECISE), factor(own, BETA, CHUNK)[None, :]
        k = split(load_tile(K + start * k_token, k_token, tokens, KEY, CHUNK, KEYS), PRECISE)
        after = split(d_state, PRECISE)
        d_residual = _read(after, k, factor(own, WRITE, CHUNK))
        store_terms(D_STATES, after, place, column, 0, VALUE, KEY)

        scores = load_terms(SCORES, place, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK)
        d_out = _load_values(D_OUT + at, HEADS * VALUE, tokens, values, VALUES, CHUNK, PRECISE)
        d_residual = matmul(split(d_out.to(D_OUT.dtype.element_ty), PRECISE), scores, d_residual)
        if INVERSE is not None:
            inverse = load_terms(INVERSE, place, 0, 0, CHUNK, CHUNK, CHUNK, CHUNK, INVERSE_TERMS)
            d_residual = matmul(split(d_residual, PRECISE), inverse)
        d_v = beta * d_residual
        q = split(load_tile(Q + start * q_token, q_token, tokens, KEY, CHUNK, KEYS), PRECISE)
        update = matmul(split(d_out * factor(own, READ, CHUNK)[None, :], PRECISE), q)
        if INVERSE is not None:
            update = matmul(split(d_v * -factor(own, ERASE, CHUNK)[None, :], PRECISE), k, update)
            store_terms(D_RESIDUALS, transposed(split(d_residual, PRECISE)), place, 0, column, CHUNK, VALUE)
        d_state = d_state * decay + update
        if SKIP is not None:
            d_v += skip * d_out
        store_tile(D_V + at, tl.trans(d_v), HEADS * VALUE, tokens, values)
    _store_last_state(D_INITIAL, d_state, row, column, KEY, VALUE)


@Kernel
def scan_backward(
    Q: Pointer, K: Pointer, V: Pointer, FACTORS: Pointer, SCORES: Pointer, INVERSE: Pointer, SKIP: Pointer,
    INITIAL: Pointer, D_OUT: Pointer, D_FINAL: Pointer, D_V: Pointer, D_INITIAL: Pointer, STATES: Pointer,
    D_STATES: Pointer, WRITES: Pointer, D_RESIDUALS: Pointer, q_batch: Stride, q_token: Stride, q_head: Stride,
    k_batch: Stride, k_token: Stride, k_head: Stride, v_batch: Stride, v_token: Stride, v_head: Stride, length: Count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, PRECISE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Half of the programs carry the gradient, and half recompute the states. Neither half alone fills a GPU."""
    if tl.program_id(1) == 0:
        _carry_gradient(
            Q, K, D_OUT, FACTORS, SCORES, INVERSE, SKIP, D_FINAL, D_V, D_INITIAL, D_STATES, D_RESIDUALS, q_batch,
            q_token, q_head, k_batch, k_token, k_head, length, HEADS, GROUP, KEY, VALUE, KEYS, VALUES, CHUNK, PRECISE,
            STAGES,
        )  # fmt: skip
    else:
        _carry_state(
            Q, K, V, FACTORS, None, INVERSE, None, INITIAL, None, None, STATES, WRITES, q_batch, q_token, q_head,
            k_batch, k_token, k_head, v_batch, v_token, v_head, length, HEADS, GROUP, KEY, VALUE, KEYS, VALUES, CHUNK,
            PRECISE, STAGES,
        )  # fmt: skip
