"""The marks that DDP, FSDP and DeepSpeed leave on a model's outputs and in its autograd graph."""

from __future__ import annotations

import functools
import re

import torch

_PACKAGES = ("torch.distributed", "deepspeed")
_PASSING_NODES = re.compile(r"(_DDPSink|RegisterPostBackwardFunction|(Pre|Post)BackwardFunction\w*)Backward")


def is_sharding_code(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return (getattr(function, "__module__", None) or "").startswith(_PACKAGES)


def only_passes_gradients(node_name: str) -> bool:
    """Whether this autograd node is there only to learn when backward reaches it."""
    return _PASSING_NODES.fullmatch(node_name) is not None


def may_release_weights() -> bool:
    """A sharded weight is taken away as soon as its module, or the unit around it, returns."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()
