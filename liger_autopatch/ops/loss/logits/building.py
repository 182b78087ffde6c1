"""Tells the report that a head's full logits were built: for what, from which line, and what to write instead."""

from __future__ import annotations

import os
import sysconfig
import traceback
import types

from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.lazy import COMPILED

KEPT, CAPTURED, GRADIENT = "keeping them", "a CUDA graph", "their own gradient"
ALWAYS_READ, OWN_HEAD = "the same reads as in earlier calls", "a head that runs stock code"
_REDUCE = "reduce over the vocabulary first, as cross_entropy, log_softmax with gather, logsumexp, argmax and topk do"
_UNDER_TRAINER = f"{_REDUCE}; under Trainer, do so in preprocess_logits_for_metrics"
_ARITHMETIC = f"{_REDUCE}; for a loss with a teacher's logits, keep distillation in LIGER_KERNELS"
_ADVICE = {
    ALWAYS_READ: "change those reads",
    OWN_HEAD: "see the reason beside its loss: a head must be a plain nn.Linear or LoRA layer, on a GPU",
    COMPILED: "take the loss outside torch.compile",
    KEPT: "keep a reduction, or a few columns, in place of whole rows",
    CAPTURED: "let only the loss outlive the capture",
    GRADIENT: "leave out create_graph, and any hook or retain_grad on the logits",
    **dict.fromkeys(("sort", "argsort", "kthvalue"), "use topk"),
    **dict.fromkeys(("multinomial", "exponential_"), "sample from a call with logits_to_keep=1, or from topk's values"),
    "masked_select": "index the positions, as in logits[mask]",
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), "multiply, and sum over the last dimension"),
    "mse_loss": "write (a - b).square().mean(-1)",
    **dict.fromkeys(("_to_copy", "cat", "copy_", "numpy", "__array__", "tolist"), _UNDER_TRAINER),
    **dict.fromkeys(("add", "sub", "mul", "div", "xlogy"), _ARITHMETIC),
}
_UNSEEN = ("torch", __name__.partition(".")[0], "contextlib")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def _is_script(frame: types.FrameType) -> bool:
    path = frame.f_code.co_filename
    is_library = path.startswith(("<frozen", "<liger", sysconfig.get_path("stdlib") + os.sep))
    return not is_library and not any(folder in path.split(os.sep) for folder in _LIBRARY_FOLDERS)


def _places() -> tuple[str | None, str | None]:
    """The calling lines in the script and in a library, if any. Backward on a GPU runs in a thread with neither."""
    library = None
    for frame, line in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _UNSEEN:
            place = f"{frame.f_code.co_filename}:{line}"
            if _is_script(frame):
                return place, library
            library = library or place
    return None, library


def note_built(health: Health, reader: str) -> None:
    health.count_full_logits(reader, *_places(), _ADVICE.get(reader, _REDUCE))
