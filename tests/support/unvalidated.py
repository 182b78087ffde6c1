"""Presents the machine as a GPU that has not been validated, and records which kernel variants are checked."""

import contextlib
import dataclasses
import functools
import inspect
import os
from unittest import mock

from liger_autopatch.core import runtime
from liger_autopatch.core.validation import first_use, verdicts
from liger_autopatch.ops.linear import bit_masks


@dataclasses.dataclass
class Checks:
    faults: list = dataclasses.field(default_factory=list)  # for each comparison: the operation, and its fault or None
    checked: set = dataclasses.field(default_factory=set)  # the variants that comparisons launched
    used: set = dataclasses.field(default_factory=set)  # those that all other code launched
    is_comparing: bool = False

    def assert_all_passed(self):
        __tracebackhide__ = True
        assert self.faults and not [fault for fault in self.faults if fault[1]]
        assert not {verdict for verdict in first_use._known.values() if verdict}
        assert self.used, "no kernel ran"
        assert self.used <= self.checked, f"no check launched {self.used - self.checked}"


def new_process():
    first_use._known.clear()
    first_use.is_validated.cache_clear()


def _variant(kernel, pointers, strides, constants, warps, stages=1, boxes=()):
    """All that Triton specialises on."""
    types = tuple(x if x is None else (x.dtype, x.data_ptr() % 16 == 0) for x in pointers)
    return kernel.name, types, tuple((stride == 1, stride % 16 == 0) for stride in strides), constants, warps, stages


@contextlib.contextmanager
def unvalidated(cache):
    """Verdicts go to the folder `cache`. Compiled kernels stay in Triton's usual cache."""
    checks, launch, find_fault, folder = Checks(), runtime.Kernel.__call__, first_use.find_fault, verdicts._folder

    def launching(kernel, grid, pointers, strides, scalars, *rest):
        launch(kernel, grid, pointers, strides, scalars, *rest)
        if all(grid):
            (checks.checked if checks.is_comparing else checks.used).add(_variant(kernel, pointers, strides, *rest))

    def comparing(subject, *rest):
        with mock.patch.object(checks, "is_comparing", True):
            checks.faults.append((subject.name, fault := find_fault(subject, *rest)))
        return fault

    @functools.cache
    def comparing_bits(device, can_draw=bit_masks.can_draw.__wrapped__):
        with mock.patch.object(checks, "is_comparing", True):
            return can_draw(device)

    def own_folder(device):
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache)):
            return folder(device)

    with (
        mock.patch.object(first_use, "VALIDATED", set()),
        mock.patch.object(first_use, "find_fault", comparing),
        mock.patch.object(bit_masks, "can_draw", comparing_bits),
        mock.patch.object(verdicts, "_folder", own_folder),
        mock.patch.object(runtime.Kernel, "__call__", launching),
    ):
        new_process()
        try:
            yield checks
        finally:
            new_process()


def spoil(monkeypatch, name, is_due=lambda strides: True):
    """Makes a norm's kernel wrong, as a miscompilation might: the last row of its result is doubled."""
    launch, written = runtime.Kernel.__call__, {"norm_forward": "Y", "norm_backward": "GRAD_X"}[name]

    def wrong(kernel, grid, pointers, strides, *rest):
        launch(kernel, grid, pointers, strides, *rest)
        if kernel.name == name and is_due(strides):
            pointers[list(inspect.signature(kernel.function.fn).parameters).index(written)].data[..., -1, :] *= 2

    monkeypatch.setattr(runtime.Kernel, "__call__", wrong)
