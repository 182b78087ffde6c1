"""Keeps the verdicts of `first_use.py` in Triton's cache, so that later processes need not check again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from liger_autopatch.core import runtime

if TYPE_CHECKING:
    from triton.runtime.cache import CacheManager

PASSED = ""  # Any other verdict is the reason for a failure.
_END = "\n(end of verdict)"  # A file that lacks it is damaged.


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _source() -> str:
    """A digest of the kernels, their launchers and their references."""
    package = Path(__file__).parents[2]
    return _digest(*[file.read_bytes() for part in ("core", "ops") for file in sorted((package / part).rglob("*.py"))])


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _folder(device: torch.device) -> CacheManager:
    """Triton's manager of one folder in its cache. It writes by renaming, so ranks may write at the same time."""
    from triton.runtime.cache import get_cache_manager

    assemblers = [os.environ.get(f"TRITON_PTXAS{kind}_PATH") for kind in ("", "_BLACKWELL")]
    versions = str(runtime.TRITON_VERSION), str(torch.__version__)
    return get_cache_manager(_digest(gpu_name(device), *versions, *assemblers, _source()))


def _file_name(key: str, has_failed: bool) -> str:
    """The two verdicts have a file each, so that one rank's pass cannot overwrite another's failure."""
    return f"liger-autopatch-{_digest(key)}.{'failed' if has_failed else 'passed'}"


def load(device: torch.device, key: str) -> str | None:
    """Returns None if no stored verdict can be read."""
    for has_failed in (True, False):
        with contextlib.suppress(OSError, UnicodeError):
            path = _folder(device).get_file(_file_name(key, has_failed))
            if path is not None and (text := Path(path).read_text("ascii")).endswith(_END):
                return text.removesuffix(_END)
    return None


def store(device: torch.device, key: str, verdict: str) -> None:
    """If the cache cannot be written, the next process checks again."""
    with contextlib.suppress(OSError):
        _folder(device).put((verdict + _END).encode("ascii", "replace"), _file_name(key, verdict != PASSED))
