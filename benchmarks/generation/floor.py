"""The fewest bytes that one token of every row must read: the weights, and the cache."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.training.workloads import Workload

BF16_BYTES = 2


def compute_bytes(tensor: torch.Tensor) -> int:
    """Every workload multiplies in bf16, so an fp32 tensor could be cast once and then read at half the size."""
    return tensor.numel() * min(tensor.element_size(), BF16_BYTES)


def share_of_experts(workload: Workload) -> float:
    """The expected share of a layer's experts that some row chooses, if the router has no favourites."""
    return 1 - (1 - workload.shape.experts_per_token / workload.shape.experts) ** workload.batch


def weight_bytes(model: Any, workload: Workload) -> float:
    total = 0.0
    for name, parameter in model.named_parameters():
        if parameter is model.get_input_embeddings().weight and not workload.shape.tied:
            continue  # Only a row of it is read for each token.
        total += compute_bytes(parameter) * (share_of_experts(workload) if ".experts." in name else 1)
        if quantisation := getattr(parameter, "quant_state", None):
            total += quantisation.absmax.nbytes
    return total


def cache_bytes(cache: Any, contexts: Sequence[int]) -> int:
    """`contexts` has each row's number of real tokens. `cache` only supplies the sizes, so it may have other rows."""
    total = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            window = getattr(layer, "sliding_window", None) or max(contexts)
            position = compute_bytes(layer.keys[0, :, 0]) + compute_bytes(layer.values[0, :, 0])
            total += position * sum(min(context, window) for context in contexts)
        for name in ("conv_states", "recurrent_states"):
            held = getattr(layer, name, None)
            states = held.values() if isinstance(held, dict) else [held]
            total += len(contexts) * sum(state[0].nbytes for state in states if state is not None)
    return total
