"""Finds the `generate` loop that a model call comes from, and whether any of the script's code runs in that loop.

Checking the guards of all layers takes longer than a graph does. Where only the libraries' own code runs between two
tokens, only another thread could change the model, so the guards are checked once for each call of `generate`. The
weights' memory is then held until that call ends, so that a graph never reads what such a thread has freed.
"""

from __future__ import annotations

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import UntypedStorage, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.isolation import collector_paused
from liger_autopatch.core.tracing.library import home, is_transformers
from liger_autopatch.integrations.bodies import is_library
from liger_autopatch.integrations.patchers import function_of
from liger_autopatch.integrations.sharding import is_sharding_code

_MODULE, _LOOPS = "transformers.generation.utils", ("_sample", "_beam_search")
_CALLED_BY_LOOP = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# The `forward` that these give a module adds autocast or TRL's head. accelerate's other wrappers may move weights.
_WRAPPING = ("accelerate.utils.operations", "torch.amp.autocast_mode", "trl.trainer.utils")
_OWN = __name__.partition(".")[0]


class ClosedLoop:
    """What one call of `generate` remembers between tokens, if it runs only library code."""

    def __init__(self) -> None:
        self.checked: dict[object, list[UntypedStorage]] = {}  # the runs whose guards held, with their weights' memory
        self.ahead: dict[nn.Module, Any] = {}  # what has been prepared for the next token, by a run's first layer
        self.models: dict[tuple[nn.Module, int], Any] = {}  # the graphs of whole calls, by the model and its cache's id


class Generation(NamedTuple):
    remaining: int = 0  # At most this many tokens are still to come. It is 0 where that is not known.
    loop: ClosedLoop | None = None  # It is None unless the loop runs only library code.


def _is_library_code(value: object) -> bool:
    """A library's decorator, such as `torch.no_grad`, may wrap a function of the script's."""
    function = function_of(value)
    wrapped = getattr(function, "__dict__", {}).get("__wrapped__")
    return is_library(str(home(function))) and (wrapped is None or _is_library_code(wrapped))


def _are_library_objects(objects: Iterable[object]) -> bool:
    """A processor of transformers' own may still hold a function of the script's."""
    for value in objects:
        held = [x for x in getattr(value, "__dict__", {}).values() if callable(x) and not isinstance(x, nn.Module)]
        if not all(map(_is_library_code, (value, *held))):
            return False
    return True


def _runs_library_code(module: nn.Module, is_known: Callable[[type[nn.Module]], bool]) -> bool:
    if _torch.is_unhooked(module):
        return is_known(type(module))
    own = vars(module)
    hooks = [hook for table in _torch.hooks_in(own) for hook in table.values()]
    forward = own.get("forward")
    is_plain = forward is None or (home(function_of(forward)) in _WRAPPING and _is_library_code(forward))
    return is_plain and is_known(type(module)) and all(map(is_transformers, hooks))


def _is_closed(variables: Kwargs) -> bool:
    """Whether the loop with these variables runs none of the script's code."""
    model, kinds = variables["self"], dict[type, bool]()

    def is_known(kind: type[nn.Module]) -> bool:
        if kind not in kinds:
            # FSDP 1's wrapper is torch's code, but at every token it frees weights and waits for the other ranks.
            is_sharding = is_sharding_code(kind.forward)
            kinds[kind] = _is_library_code(kind) and _is_library_code(kind.forward) and not is_sharding
        return kinds[kind]

    given = [*variables["logits_processor"], *variables["stopping_criteria"], variables.get("streamer")]
    given += [getattr(model, name) for name in _CALLED_BY_LOOP]
    is_plain = _are_library_objects([value for value in given if value is not None])
    return is_plain and all(_runs_library_code(module, is_known) for module in model.modules())


@contextlib.contextmanager
def refusing_script_code() -> Iterator[None]:
    """Declines before transformers calls a function of the script's, such as one that replaces a helper of its own."""
    if sys.getprofile() is not None:
        raise Declined("a Python profiler is running")
    refusals: list[Declined] = []

    def check(frame: types.FrameType, event: str, _: object) -> None:
        if event != "call" or is_library(module := frame.f_globals.get("__name__", "")):
            return
        caller = frame.f_back
        while caller is not None and not caller.f_globals.get("__name__", "").startswith(("transformers.", _OWN)):
            caller = caller.f_back
        if caller is not None and not caller.f_globals["__name__"].startswith(_OWN):
            refusals.append(Declined(f"it runs {frame.f_code.co_name} of {module}, which must run at every token"))
            raise refusals[0]

    with collector_paused():  # A finalizer would look like such a function.
        sys.setprofile(check)
        try:
            yield
        finally:
            sys.setprofile(None)
    if refusals:  # The model's code has caught the exception.
        raise refusals[0]


_loops: dict[int, ClosedLoop | None] = {}  # The key is the id of the list of stopping criteria that each call makes.


def current_generation() -> Generation:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and is_library(module := frame.f_globals.get("__name__", "")):
        if frame.f_code.co_name in _LOOPS and module == _MODULE:
            return _generation_of(frame.f_locals)
        frame = frame.f_back
    return Generation()


def _generation_of(variables: Kwargs) -> Generation:
    try:
        criteria, length = variables["stopping_criteria"], variables.get("cur_len") or variables["input_ids"].shape[-1]
        if id(criteria) not in _loops:
            weakref.finalize(criteria, _loops.pop, id(criteria), None)
            _loops[id(criteria)] = ClosedLoop() if _is_closed(variables) else None
        return Generation(variables["generation_config"].max_length - length, _loops[id(criteria)])
    except (LookupError, AttributeError, TypeError):  # This release's loop has other variables.
        return Generation()
