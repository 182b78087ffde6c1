"""Sizes past a launch grid's limit, and past 32-bit offsets."""

import functools

import pytest
import torch

from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from liger_autopatch.ops.attention import operation as attention_operation
from liger_autopatch.ops.moe import grouped_matmul as grouped_gemm
from tests.ops.accuracy import check, listed
from tests.ops.activation import cases as activations
from tests.ops.attention import cases as attention
from tests.ops.catalogue import each_operation
from tests.ops.linear import cases as projections
from tests.ops.loss import cases as losses
from tests.ops.moe import cases as experts
from tests.ops.norm import cases as norms
from tests.ops.rope import cases as rotary
from tests.ops.tensors import BF16, FP32

pytestmark = pytest.mark.gpu

# Each case, and its inputs with a row for each token. Widths are such that the first of them dominates the memory.
PAST_INT32 = {
    "rms_norm": (norms.rms_norm(BF16), ["x"]),
    "activation": (activations.ungated(BF16), ["gate"]),
    "packed swiglu": (activations.of_variant(BF16, ActivationVariant("silu", GatePacking.GATE_FIRST)), ["gate"]),
    "rope": (rotary.rope(BF16, heads=(40, 1)), ["q", "k", "cos", "sin"]),
    "norm_rope": (rotary.norm_rope(BF16, width=128, heads=(20, 1)), ["q", "k", "cos", "sin"]),
    "cross_entropy": (losses.cross_entropy(BF16, reduction="none"), ["logits", "target"]),
    "lora": (projections.lora(BF16, width=1040, adapter_dtype=FP32).freezing("weight"), ["x"]),
    "moe": (experts.moe(BF16, width=1040), ["x", "index", "routing"]),
}


def behind_zeros(function, names, elements, **tensors):
    """`function` on rows that come after `elements` zeros, which add nothing to any gradient."""
    first = tensors[names[0]]
    padding = elements // first[0].numel() + 1
    for name in names:
        x = tensors[name]
        tensors[name] = torch.cat([x.new_zeros(()).expand(padding, *x.shape[1:]), x])
        if x.requires_grad:
            x.register_hook(torch.clone)  # A view would keep the whole gradient alive.
    return [y[padding:].clone() for y in listed(function(**tensors))]


def attention_behind_zeros(q, k, v):
    """Causal attention as the last document of a row whose other tokens fill 2^31 elements of each tensor."""
    padding = 2**31 // q[:, :, 0].numel() + 1
    ranges = attention.ranges_of(
        lambda row, query, keys: (query.clamp(max=padding), query + 1), 1, *[padding + q.shape[2]] * 2, q.device
    )

    def run(**tensors):
        by_head = [x[None].transpose(1, 2) for x in tensors.values()]
        return attention_operation.run(attention_operation.Options(q.shape[3] ** -0.5), *by_head, ranges)[0]

    by_token = {name: x[0].transpose(0, 1) for name, x in {"q": q, "k": k, "v": v}.items()}
    return behind_zeros(run, list(by_token), 2**31, **by_token)[0][None]


@each_operation
def test_more_than_65535_tokens(build):
    check(build(BF16, rows=(3, 23_333)))


def test_a_batch_of_more_than_65535_sequences():
    check(rotary.rope(BF16, rows=(70_001, 1)))


def test_more_than_two_to_the_31_elements(monkeypatch):
    """This is one test, so that parallel workers do not hold 13 GiB each."""
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    monkeypatch.setattr(grouped_gemm, "PREFER_TORCH", False)
    failures = {}
    for name, (case, rows) in PAST_INT32.items():
        elements = 2**31 // (experts.CHOSEN if name == "moe" else 1)  # MoE copies a token for each chosen expert.
        try:
            check(case.but(ours=functools.partial(behind_zeros, case.ours, rows, elements)))
        except AssertionError as error:
            failures[name] = str(error)
        torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] > 48 * 2**30:  # It needs eight tensors of 4 GiB.
        check(attention.attention(BF16, (1, 300), None, attention.causal, (8, 8), 128).but(ours=attention_behind_zeros))
        torch.cuda.empty_cache()
    assert not failures, failures
