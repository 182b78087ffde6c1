"""Spares Triton's interpreter two chores that take half of its time and change no result."""

import contextlib
import dataclasses
from unittest import mock

from tests.support.compare import DEVICE


@contextlib.contextmanager
def quicker_interpreter():
    if DEVICE.type != "cpu":
        yield
        return
    from triton.runtime import interpreter

    stock_patch, stock_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def launch(*args, **kwargs):
        patched_modules.clear()
        return stock_launch(*args, **kwargs)

    def patch_once(function):
        """Stock patches all of `triton.language` again at every call of a helper."""
        if id(function.__globals__) in patched_modules:
            return None
        patched_modules.add(id(function.__globals__))
        return stock_patch(function)

    # Each integer operation is repeated in int64, for an assertion that only debug mode makes.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        mock.patch.object(interpreter.interpreter_builder, "options", options),
    ):
        yield
