"""Which kernels apply where.

A choice is made for the whole process, for the classes of one model type, or for live modules. A call gets what was
chosen for its own code, together with the kernels of the patched call around it. That is how functions and torch's own
layers get any.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from torch import nn

from liger_autopatch import reporting
from . import _torch

Kernels: TypeAlias = frozenset[str]
NOTHING: Kernels = frozenset()


@functools.cache
def _interned(kernels: Kernels) -> Kernels:
    """Dispatchers first compare selections by identity, so equal choices should be one object."""
    return kernels


@dataclass(slots=True)
class Site:
    """Where a patched function is defined."""

    package: str
    is_torch: bool  # It is one of torch's own layers, which call no other patched function.
    is_watched: bool = False  # Choices for the process and for model types apply to it.
    is_model: bool = False  # It is a whole model, so it inherits no kernels from an enclosing one.
    kernels: Kernels = NOTHING  # the union of those choices, cached at `version`
    version: int = -1


class Selection:
    def __init__(self) -> None:
        self.version = 0  # It rises with every change, so that what is derived from the choices can be cached.
        self.revision = 0  # It rises likewise, but not for `suspended` or for code that is newly patched.
        self.disabled = 0  # All threads share it, since backward and DataParallel run model code in their own.
        self.by_module: dict[int, Kernels] = {}
        self._by_package: dict[str, Kernels] = {}
        self._everywhere = NOTHING
        self._lock = threading.Lock()

    def _changed(self, kernels: Kernels) -> None:
        self.invalidate()
        reporting.selected.update(kernels)

    def choose(self, kernels: Kernels, package: str | None = None) -> None:
        """Selects kernels for every watched module, or for those of one package, in place of the last such choice."""
        kernels = _interned(kernels)
        if package is None:
            self._everywhere = kernels
            reporting.selected = set().union(*self._by_package.values(), *self.by_module.values())
        else:
            self._by_package[package] = kernels
        self._changed(kernels)

    def choose_for(self, module: nn.Module, kernels: Kernels) -> None:
        """Selects kernels for one module and its DataParallel replicas, for as long as it lives."""
        shared = _torch.shared_by_replicas(module)
        if not kernels:
            self.by_module.pop(id(shared), None)
        else:
            if id(shared) not in self.by_module:
                weakref.finalize(shared, self.by_module.pop, id(shared), None)
            self.by_module[id(shared)] = _interned(kernels)
        self._changed(kernels)

    def own_choice(self, module: nn.Module) -> Kernels | None:
        return self.by_module.get(id(_torch.shared_by_replicas(module)))

    def is_anything_chosen(self) -> bool:
        return bool(self._everywhere or self.by_module or any(self._by_package.values()))

    def is_chosen_for(self, module: nn.Module, kernels: Kernels) -> bool:
        """Whether any of these kernels is selected for the module. It need not have run yet."""
        by_type = self._by_package.get(type(module).__module__.rpartition(".")[0], NOTHING)
        return not kernels.isdisjoint(self._everywhere | by_type | (self.own_choice(module) or NOTHING))

    def extend_to_parts(self, model: nn.Module, site: Site) -> None:
        """Give a model type's choice to the parts of other types in a composite model, such as its vision tower."""
        for module in model.modules() if site.package in self._by_package else ():
            if not type(module).__module__.startswith((f"{site.package}.", "torch.")):
                self.choose_for(module, self._by_package[site.package])

    def invalidate(self) -> None:
        """Expires all that was cached from the choices, as is needed after a kernel fails."""
        self.version += 1
        self.revision += 1

    def watch(self, site: Site) -> None:
        """Let the choices for the process and for model types reach this site."""
        site.is_watched = True
        self.version += 1

    def clear(self) -> None:
        self._everywhere = NOTHING
        self._by_package.clear()
        self.by_module.clear()
        self._changed(NOTHING)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        with self._lock:
            self.disabled += 1
            self.version += 1
        try:
            yield
        finally:
            with self._lock:
                self.disabled -= 1
                self.version += 1

    def for_call(self, site: Site, module: nn.Module | None, enclosing: Kernels) -> Kernels:
        """The kernels of one call, which are usually the object `enclosing` itself. A function has no `module`."""
        if site.version != self.version:
            own = self._by_package.get(site.package)
            chosen = self._everywhere | own if own else self._everywhere
            site.kernels, site.version = chosen if site.is_watched else NOTHING, self.version
        kernels = site.kernels
        if self.by_module and module is not None:
            own = self.by_module.get(id(_torch.shared_by_replicas(module)))
            if own is not None:
                inherited = enclosing if site.is_torch else kernels
                return own | inherited if inherited and inherited is not own else own
        if site.is_model or enclosing is kernels or not enclosing:
            return kernels
        return kernels | enclosing if kernels else enclosing


selection = Selection()
