"""An import hook that calls the patcher after each watched module, one that may hold model code, is imported.

With `LIGER_KERNELS` set, every Python program imports this file as it starts. So it imports only what the interpreter
has already loaded: `typing` alone would spend the whole start-up budget.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_WATCHED = frozenset(
    {
        "transformers.activations",
        "transformers.integrations.flash_attention",
        "transformers.integrations.sdpa_attention",
        "transformers.loss.loss_utils",
        "transformers.masking_utils",
        "transformers.modeling_layers",
        "transformers.modeling_utils",
        "transformers.trainer",
        "peft.tuners.lora.layer",
        "peft.tuners.lora.bnb",
        "peft.tuners.lora.gptq",
        "peft.tuners.trainable_tokens.layer",
    }
)
_REMOTE_CODE_LOADER = "transformers.dynamic_module_utils"


def is_watched(module_name: str) -> bool:
    """Whether a module of this name can hold code that the patcher changes."""
    if module_name.startswith("transformers.models."):
        return module_name.rpartition(".")[2].startswith("modeling_")
    return module_name in _WATCHED or module_name.startswith("transformers_modules.")


def start() -> None:
    """Activate the kernels that the environment selects, as soon as transformers is imported."""
    if _finder in sys.meta_path and _finder.follows_environment:
        return
    _finder.follows_environment = True
    _finder.register()
    if "transformers" in sys.modules:
        _activate_from_environment(sys.modules["transformers"])


def install() -> None:
    """Hand every watched module that is imported from now on to the patcher."""
    _finder.patches = True
    _finder.follows_environment = False  # A later import of transformers must not undo the program's own choice.
    _finder.register()
    if _REMOTE_CODE_LOADER in sys.modules:
        _watch_remote_code(sys.modules[_REMOTE_CODE_LOADER])


def uninstall() -> None:
    """Undo `start` and `install`. Modules that are already patched stay so."""
    _finder.patches = _finder.follows_environment = False
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


def _activate_from_environment(_transformers: ModuleType) -> None:
    from .config import Settings, parse_selection

    try:
        if not parse_selection(os.environ.get("LIGER_KERNELS", "")):
            return
    except ValueError:
        pass  # The next line raises it again, with the variable's name.
    Settings.from_environment()  # Refuse a bad value before the patcher spends seconds importing torch.

    from . import patcher

    install()
    patcher.start_from_environment()


def _patch(module: ModuleType) -> None:
    if _finder.patches:
        from . import patcher

        patcher.patch_module(module)


def _watch_remote_code(loader_module: ModuleType) -> None:
    """transformers runs a remote model's main file by its path, which no finder sees."""
    import wrapt

    function = getattr(loader_module, "get_class_in_module", None)
    if function is not None and getattr(function, "_self_wrapper", None) is not _load_remote_class:
        wrapt.wrap_function_wrapper(loader_module, "get_class_in_module", _load_remote_class)


def _load_remote_class(load: Callable[..., Any], _instance: object, args: tuple, kwargs: dict) -> Any:
    loaded = load(*args, **kwargs)
    name = getattr(loaded, "__module__", "")
    if is_watched(name) and name in sys.modules:
        _patch(sys.modules[name])
    return loaded


class _NotifyingLoader:
    """Stands in for a loader until its module runs, then calls back.

    It is no wrapt proxy, because a program that only asks `find_spec` about transformers must not pay to import wrapt.
    """

    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


class _ImportWatcher:
    def __init__(self) -> None:
        self.follows_environment = False
        self.patches = False
        # Another tool's finder may delegate to all the others, as this one does, and so come back here.
        self._searching: set[tuple[int, str]] = set()

    def register(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        callback = self._callback_for(name)
        search = (get_ident(), name)
        if callback is None or search in self._searching:
            return None
        self._searching.add(search)
        try:
            specs = (other.find_spec(name, path, target) for other in sys.meta_path if hasattr(other, "find_spec"))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, callback)  # type: ignore[assignment]
        return spec

    def _callback_for(self, name: str) -> Callable[[ModuleType], None] | None:
        if name == "transformers" and self.follows_environment:
            return _activate_from_environment
        if name == _REMOTE_CODE_LOADER and self.patches:
            return _watch_remote_code
        return _patch if self.patches and is_watched(name) else None


_finder = _ImportWatcher()
