"""Skips the `.contiguous()` with which models such as Whisper copy their heads just before attention.

SDPA and flash attention read heads in any layout. With head-major inputs, attention's result and each gradient must be
copied too. A layer's plan shows which projections are read only by attention, through such a copy, and `shared_input`
returns their results as `UncopiedHeads`.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.graph import Node, Path
from liger_autopatch.core.tracing.library import stock_of
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.integrations.attention import is_sdpa
from .tokens import is_flash

_ON_THE_WAY = ("mul", "view", "reshape", "transpose")


def _passed_on(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: method(*args, **kwargs).as_subclass(UncopiedHeads)


class UncopiedHeads(Tensor):
    """A tensor that ignores `.contiguous()`. The methods below keep this class, and all others return plain tensors."""

    __torch_function__ = _torch.no_torch_function
    __mul__ = _passed_on(Tensor.__mul__)
    view = _passed_on(Tensor.view)
    reshape = _passed_on(Tensor.reshape)
    transpose = _passed_on(Tensor.transpose)

    def contiguous(self, *args: object, **kwargs: object) -> Tensor:  # type: ignore[override]
        return self.as_subclass(Tensor)


def _is_copied_for_attention(recording: Recording, node: Node, owner: Path, kept: list[object]) -> bool:
    """Follows a projection's result through the module that called it. Each step must be its only reader."""
    while node not in kept and len(users := recording.users(node)) == 1 and (user := users[0]).owner == owner:
        if node.op == "contiguous":
            return user.op == "attention" and node in user.args[1:4] and _reads_any_layout(user)
        if user.op not in (*_ON_THE_WAY, "contiguous") or user.inputs != [node]:
            break
        node = user
    return False


def _reads_any_layout(attention: Node) -> bool:
    return is_sdpa(stock_of(attention.target)) or is_flash(attention)


def copied_for_attention(recording: Recording) -> set[Path]:
    """The layer's submodules whose results are copied only for attention to read."""
    if recording.written is not None:
        return set()
    kept = [*leaves_of(recording.output), *(recording.store.values if recording.store else ())]
    results = {call.owner: call.result for call in recording.calls}  # A module's `forward` returns after its helpers.
    return {
        path for path, node in results.items() if node and _is_copied_for_attention(recording, node, path[:-1], kept)
    }
