"""The GPU's clock and memory. On the CPU, where tiny runs only exercise the code, memory reads as zero."""

import functools
import gc
import importlib.metadata
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")
GIB = 2**30


@functools.cache
def on_gpu() -> bool:
    return torch.cuda.is_available()


def name() -> str:
    return "cuda" if on_gpu() else "cpu"


def synchronize() -> None:
    if on_gpu():
        torch.cuda.synchronize()


def timed(function: Callable[[], Result]) -> tuple[Result, float, float]:
    """The result, the seconds until the GPU had finished, and the seconds until the call returned."""
    synchronize()
    start = time.perf_counter()
    result = function()
    returned = time.perf_counter()
    synchronize()
    return result, time.perf_counter() - start, returned - start


def allocated_gib() -> float:
    return torch.cuda.memory_allocated() / GIB if on_gpu() else 0.0


def _graph_memory() -> tuple[int, int]:
    """Replay's buffers and activations, which torch counts as allocated, and its scratch, which torch does not."""
    module = sys.modules.get("liger_autopatch.graphs.pool")  # the other providers never import the package
    pools = dict(module.pools) if module else {}
    scratch = sum(map(module.scratch_bytes, pools)) if module else 0
    return sum(pool.bytes for pool in pools.values()) - scratch, scratch


def peak_gib() -> float:
    return (torch.cuda.max_memory_allocated() + _graph_memory()[1]) / GIB if on_gpu() else 0.0


def peak_with_all_graphs_gib() -> float:
    """Also counts the scratch of CUDA graphs that `replay` does not own, such as torch.compile's."""
    if not on_gpu():
        return 0.0
    private = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)]
    scratch = sum(segment["total_size"] - segment["allocated_size"] for segment in private)
    return (torch.cuda.max_memory_allocated() + scratch) / GIB


def memory_metrics(warm_up_peak_gib: float) -> dict[str, float]:
    """Read between steps, with the peak reset since the warm-up."""
    resident = allocated_gib() - _graph_memory()[0] / GIB  # graphs count as working memory
    return {
        "peak_gib": peak_gib(),
        "run_peak_gib": max(warm_up_peak_gib, peak_gib()),
        "graph_gib": sum(_graph_memory()) / GIB,
        "resident_gib": resident,
        "working_gib": peak_gib() - resident,
    }


def allocator_retries() -> int:
    return torch.cuda.memory_stats().get("num_alloc_retries", 0) if on_gpu() else 0


def reset_peak() -> None:
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()


def limit_memory(share: float) -> None:
    if on_gpu():
        torch.cuda.set_per_process_memory_fraction(share)


def empty_cache() -> None:
    if on_gpu():
        torch.cuda.empty_cache()


def release_memory() -> None:
    gc.collect()
    empty_cache()


def describe(tiny: bool) -> dict[str, str]:
    """The GPU and the library versions, as the results file's columns."""
    if not tiny and not on_gpu():
        raise ValueError("no GPU was found; --tiny exercises the benchmark on the CPU")
    columns = {"gpu": torch.cuda.get_device_name() if on_gpu() else "cpu"}
    for library in ("torch", "triton", "transformers", "liger_kernel", "liger_autopatch"):
        try:
            columns[library] = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:
            columns[library] = ""
    return columns
