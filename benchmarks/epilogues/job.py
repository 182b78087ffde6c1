"""Checks and times one tiling against cuBLAS and our separate kernel, as a job in a process of its own."""

from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from benchmarks.epilogues.experiments import Tiling
from benchmarks.epilogues.products import gated_product, softmax_product
from benchmarks.harness import device
from benchmarks.operations.timing import gpu_ms
from liger_autopatch import kernels
from liger_autopatch.kernels import softmax_rows

Shape = tuple[int, int, int]
Variants = dict[str, Callable[[], Sequence[Tensor]]]
LARGEST_ERROR = 2**-7  # two roundings to bf16
LARGEST_LOSS_ERROR = 1e-3


def operands(tokens: int, hidden: int, *widths: int) -> tuple[Tensor, Tensor]:
    dtype = torch.bfloat16 if device.on_gpu() else torch.float32  # the interpreter cannot multiply bf16
    x = torch.randn(tokens, hidden, device=device.name(), dtype=dtype)
    return x, torch.randn(*widths, hidden, device=x.device, dtype=dtype).mul_(hidden**-0.5)


def gated(shape: Shape, tiling: Tiling) -> Variants:
    x, weights = operands(*shape[:2], 2, shape[2])

    def product() -> tuple[Tensor, Tensor]:
        return x @ weights[0].T, x @ weights[1].T

    def separate() -> tuple[Tensor, ...]:
        gate, up = product()
        return gate, up, kernels.swiglu(gate, up)

    return {"cublas": product, "separate": separate, "fused": lambda: gated_product(x, weights, tiling)}


def softmax(shape: Shape, tiling: Tiling) -> Variants:
    x, weight = operands(*shape)
    target = torch.randint(len(weight), (len(x),), device=x.device)

    statistics = x.new_empty(len(x), 5, dtype=torch.float32)

    def separate() -> tuple[Tensor, Tensor]:
        # The kernel alone: the public loss also waits for the host to check the labels.
        logits = x @ weight.T
        softmax_rows.launch(logits, softmax_rows.Transform(), target, statistics, moments=False)
        return logits, statistics[:, 0] + statistics[:, 1] - statistics[:, 2]

    def fused() -> tuple[Tensor, Tensor]:
        logits, log_sum = softmax_product(x, weight, tiling)
        return logits, log_sum - logits.gather(1, target[:, None])[:, 0]

    return {"cublas": lambda: (x @ weight.T,), "separate": separate, "fused": fused}


def check(variants: Variants) -> None:
    # Fused first: the allocator could hand it memory that still holds the other's correct results.
    for result, expected in zip(variants["fused"](), variants["separate"](), strict=True):
        norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in (result - expected, expected)]
        error = (norms[0] / norms[1]).item()
        if not error <= (LARGEST_LOSS_ERROR if result.dim() == 1 else LARGEST_ERROR):
            raise ValueError(f"the fused result differs from the separate one by {error:.2g}")


@torch.no_grad()
def run(name: str, shapes: Sequence[Shape], tiling: Tiling) -> Generator[None, None, dict[Shape, dict[str, float]]]:
    experiment = {"gated": gated, "softmax": softmax}[name]
    for shape in shapes:
        check(experiment(shape, tiling))
        device.release_memory()
    yield
    yield
    return {
        shape: {variant: gpu_ms(function) for variant, function in experiment(shape, tiling).items()}
        for shape in shapes
    }
