"""Lets a dry run stand for a call with images, video or audio, none of which fit into its short batch.

Only the code that runs from the first text layer on could read skipped padding, and it knows of the media only through
its local variables. So the dry run starts with text alone. At its first layer, each of the model's functions that is
still running is given the variables that it has at that point of the real call, cut down to the short batch.

Other media may send the code another way. So each later call compares the `outline` of those variables with the proven
ones, and a new outline gets a new dry run.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.batch.mask import recipe_of
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.install import DISPATCHER_FILE
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.library import has_base, is_atom
from liger_autopatch.core.trees import map_tensors, tensors_in
from .cpu_model import REAL

# This stands for a mask of the media's tokens. It also marks a padded position, so a result read through it differs.
_MARKED = torch.tensor([[0, 1, 0, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0]], device="cpu").bool()
_MODEL_CODE = ("transformers.models.", "peft.", "trl.")
_MOST_VALUES = 2**20  # A tensor with more values than this for each token goes to `meta`.
_UNKNOWN = object()  # Any use of this stand-in fails, and so ends the dry run.


class _Size(NamedTuple):
    """A shape, or a number that equals the batch's rows or its length. The short batch has other sizes."""

    value: int | torch.Size


class RunningFunction(NamedTuple):
    code: CodeType
    line: int
    variables: dict[str, object]  # stand-ins for its local variables


def _frames_inside(model: nn.Module) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code is _torch.MODULE_CALL_CODE and frame.f_locals["self"] is model):
        is_dispatcher = frame.f_code.co_filename.startswith(DISPATCHER_FILE)
        if frame.f_globals.get("__name__", "").startswith(_MODEL_CODE) and not is_dispatcher:
            yield frame
        frame = frame.f_back


def outline_of(value: object) -> Hashable:
    """What code usually branches on: types, flags, keys, and whether a thing is empty or zero. It reads no tensor."""
    if isinstance(value, Tensor):
        return value.ndim, value.dtype, not value.numel()
    if isinstance(value, dict):
        return frozenset((key, outline_of(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):  # Their length is often the number of images.
        return frozenset(map(outline_of, value))
    return type(value).__name__, isinstance(value, (int, float, str)) and bool(value)


def outline(model: nn.Module) -> Hashable:
    """The model's functions that lead to this point, with the outlines of their variables."""
    return tuple((frame.f_code, frame.f_lineno, outline_of(dict(frame.f_locals))) for frame in _frames_inside(model))


class _StandIns:
    """Tensors with a value for each token, or each marked token, become short and random. Others go to `meta`."""

    def __init__(self, shape: torch.Size, variables: list[dict[str, object]]) -> None:
        self.shape, self.generator = shape, torch.Generator().manual_seed(0)
        masks = {id(x): x for x in tensors_in(variables) if x.dtype == torch.bool and x.shape[:2] == shape}
        marks = [x for x in masks.values() if recipe_of(x) is None]  # A view of a deferred mask would lose its ranges.
        self.counts = {int(x.reshape(shape.numel(), -1).any(1).sum()) for x in marks}

    def of(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        if type(value) is torch.Size or (type(value) is int and value in self.shape):
            return _Size(value)
        if type(value) is dict:
            return {key: self.of(item) for key, item in value.items()}
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.of, value))
        if isinstance(value, dict) and has_base(value, "ModelOutput"):
            return type(value)(**{name: self.of(item) for name, item in value.items()})
        return value if is_atom(value) else _UNKNOWN

    def _of_tensor(self, x: Tensor) -> Tensor:
        is_per_token = x.shape[:2] == self.shape
        rest = x.shape[1 + is_per_token :]
        if is_per_token and x.dtype == torch.bool:
            return _MARKED.view(*REAL.shape, *[1] * len(rest)).expand(*REAL.shape, *rest)
        are_features = x.is_floating_point() and x.ndim > 1 and rest.numel() <= _MOST_VALUES
        if are_features and (is_per_token or len(x) in self.counts):
            tokens = REAL.shape if is_per_token else (int(_MARKED.sum()),)
            return torch.randn((*tokens, *rest), generator=self.generator, dtype=torch.float32, device="cpu")
        return torch.empty((*REAL.shape, *rest) if is_per_token else x.shape, dtype=x.dtype, device="meta")


def running_functions(model: nn.Module, shape: torch.Size) -> list[RunningFunction]:
    """The model's functions that lead to this point, innermost first. `shape` is the mask's. It waits for the GPU."""
    frames = list(_frames_inside(model))
    variables = [dict(frame.f_locals) for frame in frames]
    stand_ins = _StandIns(shape, variables)
    return [
        RunningFunction(frame.f_code, frame.f_lineno, {name: stand_ins.of(x) for name, x in own.items()})
        for frame, own in zip(frames, variables, strict=True)
    ]


def _merged(real: object, own: object) -> object:
    """The dry run's own value, as far as it is of the same kind as the real call's."""
    if isinstance(real, _Size):
        if type(own) is int and own not in REAL.shape:  # It counts something else, such as one image in each row.
            return real.value
        return _UNKNOWN if own is None else own
    if real is _UNKNOWN and own is not None:
        return own
    if isinstance(real, Tensor) and isinstance(own, Tensor) and real.ndim == own.ndim:
        is_mask = real.dtype == own.dtype == torch.bool and real.shape == own.shape and not real.is_meta
        return real.clone() if is_mask and not own.is_meta and not own.any() else own  # Text alone marks no token.
    if type(real) is dict and type(own) is dict:  # A layer may already hold it, so it is changed in place.
        own.update({key: _merged(item, own.get(key)) for key, item in real.items()})
        return own
    if isinstance(real, (list, tuple)) and isinstance(own, (list, tuple)) and len(real) == len(own):
        items = list(map(_merged, real, own))
        return own if all(a is b for a, b in zip(items, own, strict=True)) else type(real)(items)
    if has_base(real, "ModelOutput") and own is not None:
        return own
    return map_tensors(real, Tensor.clone)


def hand_over(functions: list[RunningFunction], copy: nn.Module) -> None:
    """Sets the variables of the functions that are running in `copy`, the dry run's model."""
    frames = list(_frames_inside(copy))
    if [(frame.f_code, frame.f_lineno) for frame in frames] != [function[:2] for function in functions]:
        raise Declined("it reaches its layers by another path when it is given images or audio")
    for frame, function in zip(frames, functions, strict=True):
        own = frame.f_locals
        for name, real in function.variables.items():
            own[name] = _merged(real, own.get(name))
        if sys.version_info < (3, 13):  # Until then `f_locals` was a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
