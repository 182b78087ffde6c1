"""The activation functions. To add one, give it an entry in FUNCTIONS and a branch in `value_and_derivative`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_autopatch.core.arithmetic import sigmoid
from liger_autopatch.core.runtime import Tile, jit, tl, watch_functional


class ActivationFunction(NamedTuple):
    reference: Callable[[Tensor], Tensor]  # the formula in PyTorch
    # The torch operations with which a model may compute it, other than those in `graph.SMOOTH`. Each is recognised
    # only where it is applied directly to the activation's input.
    operations: tuple[str, ...] = ()
    gated_kernel: str = "activation"  # the name under which its gated form is selected and reported
    has_derivative_jump: bool = False  # Validation must then avoid inputs that rounding could move across the jump.
    is_recognised: bool = True  # If false, patterns do not look for it in a model.


# A reference looks its function up on each call, so that it follows a later replacement in `torch.nn.functional`.
FUNCTIONS = {
    "silu": ActivationFunction(lambda x: F.silu(x), ("silu",), "swiglu"),
    "gelu": ActivationFunction(lambda x: F.gelu(x, approximate="none"), ("gelu",), "geglu"),
    "gelu_tanh": ActivationFunction(lambda x: F.gelu(x, approximate="tanh"), ("gelu",), "geglu"),
    "relu": ActivationFunction(lambda x: F.relu(x), ("relu",), has_derivative_jump=True),
    "relu2": ActivationFunction(lambda x: F.relu(x).square(), ("relu",)),
    "sigmoid": ActivationFunction(lambda x: torch.sigmoid(x), is_recognised=False),
}
OPERATIONS = frozenset(name for function in FUNCTIONS.values() for name in function.operations)
watch_functional(OPERATIONS)


@jit
def value_and_derivative(x: Tile, FUNCTION: tl.constexpr, SLOPE: tl.constexpr, PRECISE: tl.constexpr) -> Tile:
    """The function and its derivative at an fp32 `x`. PRECISE means that the caller's tensors are fp32 too."""
    if FUNCTION == "silu":
        s, ds = sigmoid(SLOPE * x, PRECISE)
        value, derivative = x * s, s + SLOPE * x * ds
    elif FUNCTION == "gelu_tanh":  # This uses (1 + tanh(u)) / 2 = sigmoid(2u).
        s, ds = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x), PRECISE)
        value, derivative = x * s, s + x * ds * (1.5957691216057308 + 0.21406444881780073 * x * x)
    elif FUNCTION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, derivative = x * cdf, cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "sigmoid":
        value, derivative = sigmoid(x, PRECISE)
    elif FUNCTION == "relu":
        value, derivative = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    else:
        tl.static_assert(FUNCTION == "relu2", "this activation has no branch in value_and_derivative")
        positive = tl.where(x < 0, 0.0, x)
        value, derivative = positive * positive, 2.0 * positive
    return value, derivative
