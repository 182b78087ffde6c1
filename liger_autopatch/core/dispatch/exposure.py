"""Which tensors the script could change between forward and backward.

Where stock saves only a copy of such a tensor, a kernel must not save the tensor itself.
"""

from __future__ import annotations

from torch import Tensor

from liger_autopatch.core.runtime import PLAIN_TYPES
from .scope import Args, ScopeVar, running

# Of all the tensors in a layer with no hook inside, the script can reach only these. Elsewhere it may reach any.
LAYER_ARGUMENTS = ScopeVar[Args | None](None)
IS_IN_GRAPH = ScopeVar(False)  # The layer runs on a CUDA graph's own copies of its arguments.


def is_reachable(x: Tensor) -> bool:
    if IS_IN_GRAPH.get():
        return False
    arguments = LAYER_ARGUMENTS.get()
    if arguments is None or x is arguments[1]:  # After the layer itself come its hidden states.
        return True
    addresses = [value.untyped_storage().data_ptr() for value in arguments if type(value) in PLAIN_TYPES]
    return x.untyped_storage().data_ptr() in addresses


def may_change(x: Tensor | None) -> bool:
    """Whether this tensor could be changed in place before backward. None stands for one that is about to be made."""
    layer = running.scope.layer
    return layer is None or layer.edits_in_place or (x is not None and is_reachable(x))
