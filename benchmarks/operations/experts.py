"""A mixture of gated experts. Eager sorts the tokens and uses grouped matmuls, as transformers does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.operations.case import Case, Providers, liger, random
from benchmarks.operations.timing import gpu_ms
from liger_autopatch import kernels


def sort_by_expert(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order of the routed rows, and where each expert's rows end."""
    sorted_index, order = index.flatten().sort()
    ends = torch.searchsorted(sorted_index, torch.arange(experts, device=index.device), right=True)
    return order, ends.int()


def eager_moe(hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    order, ends = sort_by_expert(index, len(down))
    gate, up = torch._grouped_mm(hidden[order // index.shape[1]], gate_up.mT, ends).chunk(2, dim=-1)
    routed = torch._grouped_mm(F.silu(gate) * up, down.mT, ends) * weights.flatten()[order, None]
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return routed[inverse].view(*index.shape, -1).sum(1)


def liger_moe(hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return liger("ops").LigerFusedMoEFunction.apply(hidden, gate_up, down, index.int(), weights)


def moe(tokens: int, width: int, mlp: int, experts: int, top_k: int) -> Case:
    hidden = random(tokens, width)
    scores, index = torch.randn(tokens, experts, device=hidden.device).topk(top_k)
    weights = scores.softmax(-1).bfloat16().requires_grad_()
    gate_up, down = random(experts, 2 * mlp, width, scale=0.02), random(experts, width, mlp, scale=0.02)

    def grouped_products() -> tuple[float, float]:
        ends = sort_by_expert(index, experts)[1]
        x, inner, projected = (random(tokens * top_k, size, trained=False) for size in (width, mlp, 2 * mlp))
        forward = [(x, gate_up.mT), (inner, down.mT)]
        backward = [(x, down), (x.T, inner), (projected, gate_up), (projected.T, x)]
        return (
            gpu_ms(lambda: [torch._grouped_mm(*pair, ends) for pair in forward]),
            gpu_ms(lambda: [torch._grouped_mm(*pair, ends) for pair in backward]),
        )

    providers: Providers = {"eager": eager_moe, "liger": liger_moe, "ours": kernels.moe}
    return Case((hidden, index, weights, gate_up, down), providers, grouped_products)
