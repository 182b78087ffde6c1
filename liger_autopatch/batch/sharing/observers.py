"""Looks for code that could tell a shared token from its copies.

Between the layers, a source holds the sum of its copies' gradients. The weights' gradients are then stock's, but a
row's own gradient is not, so nobody may be able to read it, or to send it to a tensor of that row's own.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from liger_autopatch.core.runtime import Declined
from liger_autopatch.integrations import bodies, sharding
from liger_autopatch.integrations.patchers import function_of, package_of
from liger_autopatch.layer.plan import is_layer


class Surroundings(NamedTuple):
    """What a model has besides its layers."""

    first_layers: set[int]  # the id of the first layer in each stack
    embeddings: int  # the number of embedding tables


def _only_requires_gradients(hook: object) -> bool:
    """transformers and PEFT hook the embedding for checkpointing, and keep no reference to its result."""
    name = getattr(function_of(hook), "__name__", "")
    return name.startswith("make_inputs_require_grad") and bodies.is_library(package_of(hook))


def _require_library_code(module: nn.Module) -> None:
    for forward in (type(module).forward, vars(module).get("forward")):
        if forward is not None and not all(
            bodies.is_library(package_of(x)) for x in (forward, inspect.unwrap(forward))
        ):
            raise Declined(f"its {type(module).__name__} runs custom code, which may treat the rows differently")


def require_unobserved(model: nn.Module, with_gradients: bool) -> Surroundings:
    """Without gradients, hooks outside the layers do no harm, since the layers' inputs are compared by value."""
    modules, first_layers = [model], set()
    for module in modules:
        _require_library_code(module)
        for at, child in enumerate(module.children()):
            inner = sharding.unwrapped(child)
            is_stacked = isinstance(module, nn.ModuleList) and is_layer(inner)
            for part in dict.fromkeys((inner, child)) if with_gradients or is_stacked else ():
                if bodies.is_watched(part, _only_requires_gradients):
                    name, under = type(inner).__name__, bodies.watching_parallelism(part)
                    raise Declined(f"a hook or a compiler on its {name} may treat the rows differently{under}")
            if not is_stacked:
                modules.append(child)
            elif not at:
                first_layers.add(id(inner))
    return Surroundings(first_layers, sum(isinstance(module, nn.Embedding) for module in modules))


def require_unreturned(model: nn.Module, arguments: Mapping[str, object], may_show_gradients: bool) -> None:
    """Declines if the script gets tensors from inside the model whose values or gradients sharing would change."""
    collected, config = bodies.collected_outputs(), getattr(model, "config", None)

    def is_returned(name: str) -> bool:
        asked = arguments.get(f"output_{name}")
        return name in collected or bool(getattr(config, f"output_{name}", False) if asked is None else asked)

    if is_returned("attentions") or not collected.keys() <= {"hidden_states", bodies.ROUTER_LOGITS}:
        raise Declined("the script gets results from inside its layers, such as attention weights")
    for name in ("hidden_states", bodies.ROUTER_LOGITS) if may_show_gradients else ():
        if is_returned(name):
            raise Declined(f"the script gets its {name.replace('_', ' ')}, and could ask for each row's own gradient")
