"""Backward repeats a checkpointed region and expects it to save the same tensors, so it must make the same choices.

Hooks and modes may come and go between the two runs. The first run's answers are kept with the region.
"""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

from torch._C._autograd import _top_saved_tensors_default_hooks

T = TypeVar("T")
_ANSWERS = "liger_autopatch_answers"


def _find_answers(pack: Any) -> tuple[dict[Any, Any] | None, bool]:
    """The region's answers, and whether this is its repetition. torch's two pack hooks both close over its frame."""
    pack = inspect.unwrap(pack)
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return getattr(cells["target_frame_ref"].cell_contents(), _ANSWERS, None), True
    return (vars(cells["frame"].cell_contents).setdefault(_ANSWERS, {}) if "frame" in cells else None), False


def as_at_first(question: Any, answer: T) -> T:
    """`answer`, or while a region is being repeated, the one that it got the first time."""
    hooks = _top_saved_tensors_default_hooks(True)
    if hooks is None or not inspect.isfunction(hooks[0]):
        return answer
    known = hooks[0].__dict__
    answers, is_repeat = known.get(_ANSWERS) or known.setdefault(_ANSWERS, _find_answers(hooks[0]))
    if answers is None:
        return answer
    if is_repeat:
        return answers.get(question, answer)
    answers[question] = answer
    return answer
