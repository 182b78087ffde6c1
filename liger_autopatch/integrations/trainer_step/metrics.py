"""Computes a TRL trainer's metrics after backward has been launched, instead of before.

Between its loss and its `return`, TRL's loss method reads some numbers for the log. Each read waits for the GPU, which
then idles until backward starts. Here those lines become a closure. It runs before `training_step` returns, on a stream
that waits only for the forward pass, while the GPU is busy with backward.
"""

from __future__ import annotations

import ast
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType

import torch

from liger_autopatch.core.dispatch.rewriting import NotRecognised, placed_at
from .inserting import ANCHOR

# Logging code may assign to these attributes of the trainer, and call only these methods of it.
_LOGS = ("self._metrics", "self._total_train_tokens")
_CALLS = ("self._metrics", "self.accelerator.gather", "self.accelerator.reduce")
# Deferring a line that reads these would run the model later, or keep large tensors alive through backward.
_HEAVY = frozenset({"model", "logits", "shift_logits"})


class _Pending(threading.local):
    log: Callable[[], None] | None = None


_pending = _Pending()


def _names(nodes: Iterable[ast.AST], context: type | tuple[type, ...] = (ast.Load, ast.Store)) -> set[str]:
    parts = [part for node in nodes for part in ast.walk(node)]
    return {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def _only_logs(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        return not name.endswith(("_", "backward")) and (not name.startswith("self.") or name.startswith(_CALLS))
    if isinstance(node, ast.AugAssign):  # On a tensor it would write in place.
        return ast.unparse(node.target).startswith(_LOGS)
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return ast.unparse(node).startswith(_LOGS)
    is_heavy = getattr(node, "id", None) in _HEAVY or getattr(node, "attr", None) in _HEAVY
    return not is_heavy and not (isinstance(node, ast.Name) and node.id == "super")


def defer_logging(method: ast.FunctionDef) -> None:
    """Rewrites a loss method, if the lines after its last assignment to `loss` do nothing but log."""
    body = method.body
    start = 1 + max((at for at, line in enumerate(body) if "loss" in _names([line], ast.Store)), default=len(body))
    end = next((at for at in range(start, len(body)) if _names([body[at]]) & {"return_outputs", "loss"}), start)
    before, logging, after = body[:start], body[start:end], body[end:]
    stored = _names(logging, ast.Store)
    outside_functions = [line for line in logging if not isinstance(line, ast.FunctionDef)]
    returns = any(isinstance(part, ast.Return) for line in outside_functions for part in ast.walk(line))
    block = ast.Module(logging, [])
    is_log = "self._metrics" in ast.unparse(block) and all(map(_only_logs, ast.walk(block)))
    if not is_log or returns or stored & _names(after):
        raise NotRecognised("its metrics cannot be told apart from the rest of its code")
    shared = sorted(stored & (_names(before, ast.Store) | {argument.arg for argument in method.args.args}))
    closure = placed_at(logging[0], f"def log_metrics(): {'nonlocal ' + ', '.join(shared) if shared else 'pass'}")
    assert isinstance(closure, ast.FunctionDef)
    closure.body += logging
    deferring = f"{ANCHOR}.shortcuts.logs_later(self) and {ANCHOR}.metrics.defer(log_metrics, self.args.device)"
    call = f"if not ({deferring}): log_metrics()"
    method.body = [*before, closure, placed_at(logging[0], call), *after]


def _is_for_backward(frame: FrameType | None) -> bool:
    """Whether only TRL's code lies between here and `training_step`, so that nobody can read the metrics too early."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("trl."):
        if frame.f_locals.get("return_outputs"):
            return False
        frame = frame.f_back
    return frame is not None and ANCHOR in frame.f_code.co_names and frame.f_code.co_name == "training_step"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _beside_backward(log: Callable[[], None], stream: torch.cuda.Stream) -> None:
    try:
        with torch.cuda.stream(stream):
            log()
    finally:
        stream.synchronize()  # The closure's tensors belong to the main stream, and are about to be freed.


def defer(log: Callable[[], None], device: torch.device) -> bool:
    """Returns False if the caller must log at once."""
    if torch.is_autocast_enabled(device.type) or not _is_for_backward(sys._getframe(1)):
        return False
    finish()
    if device.type == "cuda":
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        log = functools.partial(_beside_backward, log, stream)
    _pending.log = log
    return True


def backward(run: Callable[..., None], loss: torch.Tensor, options: dict[str, object]) -> bool:
    """In the place of Trainer's call of backward. Returns False if no metrics are waiting."""
    if _pending.log is None:
        return False
    try:
        run(loss, **options)
    finally:
        finish()
    return True


def finish() -> None:
    log, _pending.log = _pending.log, None
    if log is not None:
        log()
