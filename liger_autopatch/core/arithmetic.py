"""Triton helpers that kernels share. All arithmetic is in fp32; `PRECISE` avoids the fast approximations."""

from __future__ import annotations

from .runtime import INTERPRETED, MISSING_TRITON, Pointer, Tile, jit, tl

if not MISSING_TRITON:
    from triton.language.extra import libdevice

IN_INTERPRETER = tl.constexpr(INTERPRETED)
LOG2_E = tl.constexpr(1.4426950408889634)


@jit
def _itself(x: Tile) -> Tile:
    return x


# This wraps a run-time loop bound, because with recent numpy older Triton interpreters take only a Python integer.
bound = (lambda x: int(x.handle.data.item())) if INTERPRETED else _itself


@jit
def rounded(x: Tile, DTYPE: tl.constexpr) -> Tile:
    """`x` rounded to the nearest value of DTYPE, still as fp32."""
    if IN_INTERPRETER and tl.bfloat16 == DTYPE:  # The interpreter's own conversion truncates.
        bits = x.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        result = tl.where(x != x, float("nan"), nearest)
    else:
        result = x.to(DTYPE).to(tl.float32)
    return result


@jit
def narrowed(x: Tile, DTYPE: tl.constexpr) -> Tile:
    """`x` as an operand of a matmul in DTYPE. The interpreter multiplies in fp32, so there it is only rounded."""
    if IN_INTERPRETER:
        result = rounded(x.to(tl.float32), DTYPE)
    else:
        result = x.to(DTYPE)
    return result


@jit
def load(pointers: Pointer, mask: Tile) -> Tile:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@jit
def store(pointers: Pointer, x: Tile, mask: Tile) -> None:
    if IN_INTERPRETER:
        x = rounded(x, pointers.dtype.element_ty)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask=mask)


@jit
def exp(x: Tile, PRECISE: tl.constexpr) -> Tile:
    if IN_INTERPRETER:
        result = tl.exp(x)
    elif PRECISE:
        result = libdevice.exp(x)
    else:  # `tl.exp` would spend three more instructions on results below 1e-38.
        result = tl.exp2(x * LOG2_E)
    return result


@jit
def divide(numerator: Tile, denominator: Tile, PRECISE: tl.constexpr) -> Tile:
    if PRECISE and not IN_INTERPRETER:
        result = tl.div_rn(numerator, denominator)
    else:
        result = numerator / denominator
    return result


@jit
def sigmoid(x: Tile, PRECISE: tl.constexpr) -> Tile:
    """The value `s` and the derivative `s * (1 - s)`."""
    if PRECISE:  # This avoids 1 - s, which cancels for a large x.
        decay = exp(-tl.abs(x), PRECISE)
        upper = divide(tl.full(x.shape, 1.0, tl.float32), 1.0 + decay, PRECISE)
        value, slope = tl.where(x < 0, decay * upper, upper), decay * upper * upper
    else:
        root = tl.rsqrt(1.0 + exp(-x, PRECISE))  # A division would take three more instructions.
        value = root * root
        slope = value * (1.0 - value)
    return value, slope


@jit
def tanh(x: Tile, PRECISE: tl.constexpr) -> Tile:
    if PRECISE:
        decay = exp(-2.0 * tl.abs(x), PRECISE)
        # 1 - decay cancels near zero. There, Lambert's continued fraction is exact to 1e-8.
        square = x * x
        near_zero = square < 0.64
        gap = divide(square * (315.0 + 14.0 * square), 945.0 + square * (420.0 + 15.0 * square), PRECISE)
        far = 1.0 - divide(2.0 * decay, 1.0 + decay, PRECISE)
        result = tl.where(near_zero, x - x * gap, tl.where(x < 0, -far, far))
    else:
        result = 1.0 - 2.0 / (1.0 + tl.exp2(x * 2.8853900817779268))  # The constant is 2 / ln 2.
    return result
