"""Proves from a model's bytecode that nothing happens between the calls of its layers.

That holds in a loop such as `for layer in self.layers: hidden = layer(hidden, mask=masks[kind])`. Each result then goes
only to the next layer, or out of the loop, and no code of the script's can change a layer that is still to come.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType

from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.install import DISPATCHER_FILE
from liger_autopatch.core.tracing.bytecode import instructions
from . import branches

# This code may stand between the loop and a layer. It passes arguments and results on, and may checkpoint the call.
_PASS_THROUGH = (
    "liger_autopatch.", "torch.nn.modules.module", "torch.utils.checkpoint", *_torch.DISABLING_MODULES,
    "torch.autograd.function", "transformers.modeling_layers", "transformers.utils.deprecation",
)  # fmt: skip
# Instructions whose names begin like this only look values up, choose among them, and arrange them as arguments.
_LOOKING_UP = (
    "LOAD_", "STORE_FAST", "UNPACK_SEQUENCE", "BINARY_SUBSCR", "BUILD_", "MAP_ADD", "DICT_", "PUSH_NULL", "KW_NAMES",
    "PRECALL", "COMPARE_OP", "IS_OP", "TO_BOOL", "POP_JUMP", "JUMP_FORWARD", "NOT_TAKEN",
)  # fmt: skip


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load or store two variables."""
    return () if "FAST" not in step.opname else step.argval if isinstance(step.argval, tuple) else (step.argval,)


@functools.lru_cache(maxsize=256)
def _is_plain_loop(code: CodeType, offset: int) -> bool:
    """Whether the call at this offset is all that its loop does, and no other statement there reads its result."""
    steps = instructions(code)
    call = max(at for at, step in enumerate(steps) if step.offset <= offset)
    start = max([at for at in range(call) if steps[at].opname == "FOR_ITER"], default=None)
    if start is None or not steps[call].opname.startswith("CALL") or steps[call + 1].opname != "STORE_FAST":
        return False
    body, store, jump = steps[start + 1 : call], steps[call + 1], steps[call + 2]
    if not jump.opname.startswith("JUMP") or not steps[start - 1].offset < jump.argval <= steps[start].offset:
        return False
    if steps[start].argval > steps[call + 3].offset:  # The loop goes on after the call, with an `else` branch.
        return False
    last_store = max(at for at, step in enumerate(body) if step.opname.startswith("STORE"))
    is_read_elsewhere = any(store.argval in _variables(step) for step in body[: last_store + 1])
    return not is_read_elsewhere and all(step.opname.startswith(_LOOKING_UP) or step.argrepr == "[]" for step in body)


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and (
        frame.f_globals.get("__name__", "").startswith(_PASS_THROUGH)
        or frame.f_code.co_filename.startswith(DISPATCHER_FILE)
    ):
        frame = frame.f_back
    return frame


def _model_frame(layer: nn.Module) -> FrameType | None:
    frame = _caller() if _torch.is_unhooked(layer) else None
    return frame if frame and frame.f_globals.get("__name__", "").startswith("transformers.models.") else None


def is_called_by_model(layer: nn.Module) -> bool:
    """Whether it has no hooks, and the code of one of transformers' models is calling it."""
    return _model_frame(layer) is not None


def _rest_of_stack(frame: FrameType, layer: nn.Module) -> list[nn.Module]:
    for child in getattr(frame.f_locals.get("self"), "_modules", {}).values():
        if type(child) is nn.ModuleList and layer in (layers := list(child._modules.values())):
            return layers[layers.index(layer) :]
    return []


def layers_from(layer: nn.Module) -> list[nn.Module]:
    """This layer and those after it, if it has no hooks and such a loop of transformers' is calling it. Else none."""
    frame = _model_frame(layer)
    return _rest_of_stack(frame, layer) if frame and _is_plain_loop(frame.f_code, frame.f_lasti) else []


def layers_in_a_row(layer: nn.Module, most: int) -> list[nn.Module]:
    """Like `layers_from`, but it also takes a loop with branches, and then stops at the next one that is taken."""
    if (frame := _model_frame(layer)) is None:
        return []
    count = most if _is_plain_loop(frame.f_code, frame.f_lasti) else branches.calls_in_a_row(frame, most)
    return _rest_of_stack(frame, layer)[:count] if count else []
