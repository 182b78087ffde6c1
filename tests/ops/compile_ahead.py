"""Compiles every kernel for real GPUs, with none present: `python -m tests.ops.compile_ahead sm_80 sm_90 gfx942`.

The interpreter accepts code that the compiler rejects. Here each operation runs on CPU tensors, and each launch is
compiled instead of executed. Prints `compiled TARGET KERNEL` for each variant. With `--tilings`, compiles only
attention, the chunked scan, the masked matmuls and the matmul for few rows, at every tiling. Launches are chosen as
under Triton 3.7, so that a newer Triton shows too that they avoid the instructions which race there.
"""

import contextlib
import itertools
import os
import sys
import warnings
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import numpy as np
import torch
import triton
from torch.torch_version import TorchVersion
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from liger_autopatch import kernels
from liger_autopatch.batch.layout import FlatRows, KeyCopies, KeyRanges
from liger_autopatch.core import runtime
from liger_autopatch.core.quantised import kernels as unpacking
from liger_autopatch.ops.activation import operation as activations
from liger_autopatch.ops.activation.functions import FUNCTIONS
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from liger_autopatch.ops.attention import decoding
from liger_autopatch.ops.attention import operation as attention
from liger_autopatch.ops.common import dropout
from liger_autopatch.ops.common import matmul as gemm
from liger_autopatch.ops.embedding import operation as embedding
from liger_autopatch.ops.linear import bit_masks, few_rows, masked
from liger_autopatch.ops.linear.operation import Projection
from liger_autopatch.ops.loss import log_probs, statistics
from liger_autopatch.ops.loss.launchers import Dense, Head, Logits, Term
from liger_autopatch.ops.moe import grouped_matmul as grouped_gemm
from liger_autopatch.ops.moe import operation as experts
from liger_autopatch.ops.norm import operation as norms
from liger_autopatch.ops.norm import residual as residual_norm
from liger_autopatch.ops.rope import norm_rope as norm_rotary
from liger_autopatch.ops.scan.chunked import tiling as scan
from tests.ops.accuracy import listed

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
SHARED_MEMORY = {name: size * 1024 for name, size in SHARED_KIB.items()}
TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
}


def compile_launch(name, seen, kernel, grid, pointers, strides, scalars, constants, warps, stages=1, boxes=()):
    types = [None if pointer is None else f"*{TYPES[pointer.dtype]}" for pointer in pointers]
    for at, box in boxes:
        types[at] = f"tensordesc<{types[at][1:]}{list(box)}>"
    types += [None if stride == 1 else "i32" for stride in strides]
    types += [{float: "fp32", int: "i32"}.get(type(scalar)) for scalar in scalars] + [None] * len(constants)
    values, names = (*pointers, *strides, *scalars, *constants), kernel.function.arg_names
    fixed = {name: value for name, value, kind in zip(names, values, types, strict=True) if kind is None}
    if (key := repr((kernel.name, types, fixed))) in seen:
        return
    seen.add(key)
    aligned = [str(kind).startswith("*") for kind in types[: len(pointers)]] + [stride % 16 == 0 for stride in strides]
    hints = {(index,): [["tt.divisibility", 16]] for index, is_aligned in enumerate(aligned) if is_aligned}
    signature = {name: kind or "constexpr" for name, kind in zip(names, types, strict=True)}
    source = ASTSource(kernel.function, signature, fixed, hints)
    binary = triton.compile(
        source, target=TARGETS[name], options={"num_warps": warps, "num_stages": stages, **runtime.OPTIONS}
    )
    assert binary.metadata.shared <= SHARED_MEMORY[name], f"{kernel.name} needs {binary.metadata.shared} shared bytes"
    if kernel.name.startswith("scan_") and "wgmma" in binary.asm.get("ptx", ""):
        assert scan.has_sound_wgmma(scan.describe_device(None)), f"{kernel.name} uses wgmma"
    assert "tcgen05" not in binary.asm.get("ptx", ""), (
        f"{kernel.name} uses tcgen05: see DeviceProperties.has_racy_matmuls"
    )
    print("compiled", name, kernel.name, flush=True)


def attend(dtype, size, options, sinks=None, bias=None, is_flat=False):
    q, k = (torch.zeros(2, heads, 5, size, dtype=dtype, requires_grad=True) for heads in (4, 2))
    ranges = KeyRanges(*torch.zeros(2, 2, 5, dtype=torch.int32), 5)
    ranges.rows = FlatRows(ranges.first, ranges.end) if is_flat else None
    bias = bias and torch.zeros(1, 4, 5, 5, dtype=bias, requires_grad=True)
    with contextlib.suppress(runtime.Declined):
        attention.run(options, q, k, k, ranges, sinks, bias).float().sum().backward()


def decode(dtype, size, rows=1, cached=None, mask=torch.bool, cap=None, sinks=None):
    q, k = (torch.zeros(rows, heads, 1, size, dtype=dtype) for heads in (4, 1))
    row, dtypes = torch.zeros(8, dtype=torch.int64), None if cached is False else (cached or dtype,) * 2
    decoding.run(attention.Options(0.1, cap), q, k, k, sinks, decoding.Table(row, dtypes, mask, bool(cap)), row.int())


def project_few_rows(dtype, rows, weights, rank, is_autocast):
    x, weight = torch.zeros(rows, 2048, dtype=dtype), torch.zeros(32, 2048, dtype=weights)
    adapter = (torch.zeros(rank, 2048), torch.zeros(32, rank), 2.0, x == 0) if rank else ()
    with torch.autocast("cpu", dtype, is_autocast):
        few_rows.run(x, [Projection(weight, weight[:, 0], *adapter)] * 2, torch.zeros(8, dtype=torch.int32))


def drop_adapters_input(dtype, rank, masks, is_added):
    like = torch.zeros(0, dtype=dtype)
    masks = masks if masked.can_share(masks, [rank] * len(masks), like, like) else masks[:1]
    ranks = rank * len(masks)
    x, a, low_rank = (torch.zeros(size, dtype=dtype) for size in ((3, 2048), (ranks, 2048), (3, ranks)))
    masked.low_rank(low_rank, x, masks, a, 1.0)
    masked.gradient_of_a(x, masks, low_rank)
    masked.add_gradient_of_x(x if is_added else None, low_rank, a.split(rank), masks)


def drop_at_every_tiling():
    masks = torch.zeros(3, 2048, dtype=torch.bool), torch.zeros(3, 64, dtype=torch.int32)
    for mask, (rank, count) in itertools.product(
        masks, ((16, 1), (16, 2), (16, 3), (32, 1), (32, 2), (32, 3), (64, 1))
    ):
        drop_adapters_input(torch.bfloat16, rank, [mask] * count, is_added=count == 1)


def attend_to_a_shared_prefix(dtype):
    q, k = (torch.zeros(1, heads, 5, 64, dtype=dtype, requires_grad=True) for heads in (4, 2))
    copies = KeyCopies.of(np.r_[:4, :2, 4], 5, q.device)
    ranges = KeyRanges(*torch.zeros(2, 1, 5, dtype=torch.int32), 5, copies=copies)
    with contextlib.suppress(runtime.Declined):
        attention.run(attention.Options(0.1), q, k, k, ranges).float().sum().backward()


def attend_at_every_tiling():
    """What is at stake is shared memory, which `compile_launch` checks."""
    kinds = [(torch.bfloat16, "highest"), (torch.float32, "highest"), (torch.float32, "high")]
    for (dtype, precision), size in itertools.product(kinds, (64, 128, 256, 512)):
        torch.set_float32_matmul_precision(precision)
        attend(dtype, size, attention.Options(0.1, 30.0, 0.1, attention.EmptyRows.MEAN))
        attend(dtype, size, attention.Options(0.1, dropout=0.1), bias=torch.float32, is_flat=True)
    for size in (64, 128, 256, 512):
        for dtype, cached in ((torch.bfloat16, None), (torch.bfloat16, torch.float32), (torch.float32, None)):
            decode(dtype, size, cached=cached)
    for rows, weights, rank in itertools.product((1, 32, 64), (torch.bfloat16, torch.float32), (0, 16, 64)):
        project_few_rows(torch.bfloat16, rows, weights, rank, is_autocast=True)


def scan_by_chunks(dtype, key, value, has_delta, has_extras=False):
    def leaf(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    k, v, step, own = leaf(1, 5, 1, key), leaf(1, 5, 2, value), leaf(1, 5, 2), leaf(2)
    state = leaf(1, 2, *((key, value) if has_delta else (value, key)), dtype=torch.float32)
    extras = {"initial_state": state, "return_state": True, "documents": torch.zeros(1, 5, dtype=torch.int32)}
    function, inputs = (
        (kernels.delta_rule, (k, k, v, step, step)) if has_delta else (kernels.ssm_scan, (v, step, own, k, k, own))
    )
    sum(y.float().sum() for y in listed(function(*inputs, **extras if has_extras else {}))).backward()


def scan_at_every_tiling():
    for dtype, size, has_delta in itertools.product(runtime.DTYPES, (16, 32, 64, 128, 256), (True, False)):
        scan_by_chunks(dtype, size, size, has_delta, has_extras=size == 128)
    scan.tiling_for.cache_clear()
    with mock.patch.object(scan, "has_sound_wgmma", lambda gpu: gpu.is_nvidia and gpu.major == 9):
        for dtype, has_delta in itertools.product((torch.bfloat16, torch.float16), (True, False)):
            scan_by_chunks(dtype, 128, 64, has_delta)


def launch_everything(dtype, thorough):
    """Every kernel, forward and backward; with `thorough`, every branch that a constant selects."""

    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def backward(*outputs):
        sum(y.float().sum() for y in outputs if y is not None).backward()

    plain = norms.Norm(norms.NormVariant(), 1e-6, dtype)
    cos, labels = torch.zeros(1, 5, 64, dtype=dtype), torch.tensor([0, 1, -100])
    backward(
        *residual_norm.run(
            plain, leaf(3, 256), leaf(3, 256), leaf(256), None, torch.bfloat16, norms.Copies(x=True), True
        )
    )
    backward(kernels.geglu(leaf(3, 256), leaf(3, 256)))
    backward(*kernels.rope(leaf(2, 4, 5, 64), leaf(2, 2, 5, 64), cos, cos))
    backward(kernels.fused_linear_cross_entropy(leaf(3, 16), leaf(300, 16), labels, softcap=30.0, label_smoothing=0.1))
    index = torch.zeros(3, 2, dtype=torch.int64)
    clamped = ActivationVariant("silu", GatePacking.INTERLEAVED, 1.702, 7.0, 7.0, 1.0)
    weights = (leaf(4, 64, 32), leaf(4, 32, 32))
    if dtype == torch.float16:
        return
    heads = (leaf(2, 4, 5, 64), leaf(2, 2, 5, 64), leaf(64), leaf(64), cos[None], cos[None])
    backward(*norm_rotary.run(plain, (dtype, dtype), *heads))
    backward(kernels.moe(leaf(3, 32), index, leaf(3, 2), *weights, variant=experts.ExpertsVariant(clamped)))
    attend(dtype, 64, attention.Options(0.1), leaf(4))
    decode(dtype, 64)
    if not thorough:
        return
    decode(dtype, 72, 3, torch.float32, dtype, 30.0, leaf(4).detach())
    decode(dtype, 32, cached=False, mask=None)
    project_few_rows(dtype, 3, dtype, 8, is_autocast=False)
    project_few_rows(dtype, 100, torch.float32, 8, is_autocast=True)
    backward(*norm_rotary.run(plain, (dtype,), leaf(2, 4, 5, 256), None, leaf(256), None, cos[None], cos[None]))
    scan_by_chunks(dtype, 32, 16, has_delta=True, has_extras=True)
    x, into, documents = leaf(1, 32, 5), leaf(1, 16, 5), torch.zeros(1, 5, dtype=torch.int32)
    backward(kernels.causal_conv(x, leaf(32, 2), leaf(32), activation="silu", documents=documents))
    backward(kernels.causal_conv(leaf(1, 5, 32).mT, leaf(32, 4), leaf(32), activation="silu", documents=documents))
    backward(*kernels.selective_scan(x, x, leaf(32, 16), into, into, return_state=True, documents=documents))
    adapters = experts.Adapter(leaf(4, 32, 16), leaf(4, 16, 64)), experts.Adapter(leaf(4, 32, 16), leaf(4, 16, 32))
    routed = experts.Inputs(index, leaf(3, 32), leaf(3, 2), *weights, None, None, *adapters)
    with contextlib.suppress(runtime.Declined):
        grouped_gemm.require_suitable(index.device)
        backward(experts.run(experts.ExpertsVariant(clamped), routed))
    sides = leaf(3, 16), leaf(5000, 16), leaf(3, 32), leaf(5000, 32)
    backward(kernels.fused_linear_kl_div(*sides), kernels.fused_linear_jsd(*sides, reduction="none"))
    backward(kernels.fused_linear_kl_div(*sides, reduction="none"), kernels.fused_linear_kl_div(*sides, reverse=True))
    attend(dtype, 72, attention.Options(0.1, 30.0, 0.1, attention.EmptyRows.MEAN))
    attend(dtype, 64, attention.Options(1.0, dropout=0.1), bias=torch.float32, is_flat=True)
    attend(dtype, 64, attention.Options(1.0), bias=dtype)
    attend(dtype, 128, attention.Options(1.0))
    attend(dtype, 100, attention.Options(1.0))
    attend_to_a_shared_prefix(dtype)
    backward(kernels.layer_norm(leaf(3, 20000), leaf(20000), leaf(20000)))
    for width in (100, 768):
        backward(kernels.layer_norm(leaf(3, width), leaf(width)))
    for first in (False, True):
        gated = norms.NormVariant(groups=2, gate_function="silu", gate_first=first)
        backward(norms.run(plain._replace(variant=gated), leaf(3, 256), None, None, leaf(3, 256)))
    for name in FUNCTIONS:
        kernels.activation(leaf(3, 256), name)
    backward(activations.run(ActivationVariant("silu", GatePacking.UP_FIRST), leaf(3, 256), None, dtype))
    for variant in (kernels.RopeVariant(True, True), kernels.RopeVariant(True, False, True, True, -1)):
        backward(*kernels.rope(leaf(2, 3, 5, 160), leaf(2, 1, 5, 160), cos, cos, variant=variant))
    packed, floats = torch.zeros(32, dtype=torch.uint8), torch.zeros(256)
    for scales in ((floats,), (packed, floats, floats, floats, 256)):
        unpacking.unpack(unpacking.Nibbles(packed, floats, 64, *scales), torch.Size((1, 64)), dtype)
    logits = Dense(leaf(3, 40001))
    backward(*statistics.run(Logits(logits, rows=torch.tensor([0, 2])), logits, labels[:2])[1:])
    for weight in (leaf(40001, 16), leaf(40001, 16).detach()):
        head = Head(None, (Term(leaf(3, 16), weight),))
        backward(*log_probs.run(Logits(head), head, torch.arange(3))[:2])
    embedded, sink = embedding.run(index, leaf(32, 64), None)
    torch.autograd.backward((embedded, sink), (torch.zeros_like(embedded), torch.zeros(32, 64, dtype=dtype)))
    for rank in (16, 64):
        gemm.low_rank_gemm(torch.zeros(3, rank), torch.zeros(3, 64, dtype=dtype), torch.zeros(64, rank))
    bits = bit_masks.draw(labels, labels, 0, 2048, 0.1)
    masked.apply(torch.zeros(3, 2048, dtype=dtype), bits)
    drop_adapters_input(dtype, 16, [bits] * 3, is_added=False)
    drop_adapters_input(dtype, 64, [torch.zeros(3, 2048, dtype=torch.bool)], is_added=True)
    for length in (4, 3):
        dropout.fill(torch.zeros(2, 4, 8, dtype=torch.bool)[:, :length], 0.1, 0, 0, dropout.Dealing(2048, 8, 8))


def main(names):
    warnings.filterwarnings("error", module="triton")  # Users would see it in every job.
    runtime.INTERPRETED = True  # This lets CPU tensors through. The kernels were defined for the compiler.
    runtime.TRITON_VERSION = TorchVersion("3.7")
    for name in [name for name in names if name != "--tilings"]:
        seen = set()
        is_nvidia = name.startswith("sm_")
        gpu = runtime.DeviceProperties(8, is_nvidia, int(name[3:-1]) if is_nvidia else 9, SHARED_MEMORY[name])
        for module in (runtime, attention.launchers, decoding, few_rows, gemm, grouped_gemm, masked, scan):
            module.describe_device = lambda device, gpu=gpu: gpu
        scan.tiling_for.cache_clear()
        attention.launchers._setup.cache_clear()
        runtime.Kernel.__call__ = lambda *args, name=name, seen=seen: compile_launch(name, seen, *args)
        if "--tilings" in names:
            attend_at_every_tiling()
            scan_at_every_tiling()
            drop_at_every_tiling()
            continue
        for dtype in (torch.bfloat16, torch.float32, torch.float16):
            launch_everything(dtype, thorough=dtype == torch.bfloat16)


if __name__ == "__main__":
    main(sys.argv[1:])
