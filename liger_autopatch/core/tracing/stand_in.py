"""A module's stand-in for a probe. It has the same class but none of the user's tensors or hooks, and notes reads."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.trees import leaves_of
from .graph import Args, Kwargs, Path
from .guards import FUNCTIONS, PLAIN, attribute, is_unhooked, parameter
from .outside import Reads
from .recorder import Recorder
from .sizes import Abort

ChildResult = Callable[[nn.Module, Tensor, int], Any]  # from the child, its input and its number of arguments
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential, nn.ParameterDict)


def follow(module: Any, path: Path) -> Any:
    for name in path:
        child = module._modules.get(name)
        module = parameter(module, name) if child is None else child
    return module


def _is_transparent(module: nn.Module) -> bool:
    """A child with no state and no hooks is only a function, and is recorded as its operations."""
    stateless = not (module._parameters or module._buffers or module._modules or hasattr(module, "weight"))
    return (stateless or type(module) in _CONTAINERS) and is_unhooked(module)


class _Watched:
    """Stands for a configuration or any other object whose attributes may be read, and nothing else."""

    _source: tuple[Doubles, object, str]

    def __init__(self, doubles: Doubles, value: object, expression: str) -> None:
        object.__setattr__(self, "_source", (doubles, value, expression))

    def __getattr__(self, name: str) -> object:
        doubles, value, expression = self._source
        if not hasattr(value, name):
            doubles.reads.add(f"hasattr({expression}, {name!r})")
            raise AttributeError(name)
        return doubles.of_value(getattr(value, name), attribute(expression, name), None)

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise Abort(f"it uses a {type(self._source[1]).__name__}, whose behaviour is unknown")

    __call__ = __setattr__ = __getitem__ = __setitem__ = __bool__ = __eq__ = __iter__ = __contains__ = _refuse


class _Attributes(Mapping[str, object]):
    """Takes the place of `_parameters`, the first place `nn.Module` looks for what its `__dict__` lacks."""

    def __init__(
        self, doubles: Doubles, module: nn.Module, expression: str, path: Path, names: Collection[str]
    ) -> None:
        self.doubles, self.module, self.expression, self.path, self.names = doubles, module, expression, path, names
        self.made: dict[str, object] = {}

    def __contains__(self, name: object) -> bool:
        if name not in self.names:
            self.doubles.reads.add(f"hasattr({self.expression}, {name!r})")
        return name in self.names

    def __getitem__(self, name: str) -> object:
        if name not in self.made:
            if name not in self.names:
                raise KeyError(name)
            if name in self.module._modules:
                value, expression = self.module._modules[name], f"{self.expression}._modules[{name!r}]"
            elif name in self.module._parameters:
                value, expression = getattr(self.module, name), f"parameter({self.expression}, {name!r})"
            else:
                value, expression = getattr(self.module, name), attribute(self.expression, name)
            self.made[name] = self.doubles.of_value(value, expression, (*self.path, name))
        return self.made[name]

    def __iter__(self) -> Iterator[str]:
        self.doubles.reads.add(f"tuple({self.expression}._modules)")
        return iter(self.names)

    def __len__(self) -> int:
        return len(list(iter(self)))


class Doubles:
    def __init__(self, recorder: Recorder, reads: Reads, device: torch.device, child_result: ChildResult) -> None:
        self.recorder, self.reads, self.device, self.child_result = recorder, reads, device, child_result
        self._modules: dict[int, tuple[nn.Module, set[str]]] = {}

    def of_module(self, module: nn.Module, expression: str, path: Path) -> nn.Module:
        if id(module) in self._modules:
            return self._modules[id(module)][0]
        double = object.__new__(type(module))
        state = double.__dict__
        self._modules[id(module)] = (double, set())
        own = {*module._parameters, *module._buffers, *module._modules}
        own.update(name for name in vars(module) if name not in _MODULE_STATE)
        state["_parameters"] = attributes = _Attributes(self, module, expression, path, own)
        state["_modules"] = _Attributes(self, module, expression, path, module._modules)
        state["_buffers"] = {}
        self.reads.add(f"type({expression})")
        self.reads.add_module(module, expression)
        for name in own:  # Python would find the class's attribute before asking `_parameters`
            if hasattr(type(module), name) and not isinstance(getattr(type(module), name), property):
                state[name] = attributes[name]
        # `nn.Module.__call__` runs this in place of its hooks and forward.
        state[_torch.COMPILED_CALL] = lambda *args, **kwargs: self._call(module, expression, path, args, kwargs)
        self._modules[id(module)][1].update(state)
        return double

    def _call(self, module: nn.Module, expression: str, path: Path, args: Args, kwargs: Kwargs) -> object:
        if not any(True for _ in module.parameters()):
            self.reads.add(f"is_unhooked({expression})")
        if _is_transparent(module):
            self.reads.add(f"type({expression}).forward")
            self.reads.add_code(type(module).forward, module, expression)
            return type(module).forward(self._modules[id(module)][0], *args, **kwargs)
        x = next((leaf for leaf in leaves_of((args, tuple(kwargs.values()))) if isinstance(leaf, Tensor)), None)
        if x is None:
            raise Abort(f"it calls {'.'.join(path)} without a tensor")
        for width in ("out_features", "nf"):
            if hasattr(module, width):
                self.reads.add(f"{expression}.{width}")
        with _torch.disable_torch_function():
            result = self.child_result(module, x, len(args) + len(kwargs))
        self.recorder.add("call", path, result if isinstance(result, Tensor) else result[0], args, kwargs)
        return result

    def of_value(self, value: object, expression: str, path: Path | None) -> object:
        if isinstance(value, nn.Module) and path is not None:
            return self.of_module(value, expression, path)
        with _torch.disable_torch_function():
            self.reads.add_value(expression, value)
            if isinstance(value, Tensor) and path is not None:
                zeros = torch.zeros((), dtype=value.dtype, device=self.device).expand(value.shape)
                return self.recorder.add("parameter", path, zeros)
        if isinstance(value, types.MethodType) and id(value.__self__) in self._modules:
            return types.MethodType(value.__func__, self._modules[id(value.__self__)][0])
        return (
            self._frozen(value, expression)
            if isinstance(value, (*PLAIN, *FUNCTIONS, dict, list, tuple, set))
            else _Watched(self, value, expression)
        )

    def _frozen(self, value: object, expression: str) -> object:
        if isinstance(value, dict):
            return types.MappingProxyType({key: self._frozen(item, expression) for key, item in value.items()})
        if isinstance(value, (list, tuple, set)):
            return tuple(self._frozen(item, expression) for item in value)
        if isinstance(value, (type, *FUNCTIONS)):
            self.reads.add_callable(value, expression.rpartition(".")[2])
        return value if isinstance(value, (*PLAIN, *FUNCTIONS)) else _Opaque(self, value, "")

    def were_written(self) -> bool:
        return any(set(vars(double)) != names for double, names in self._modules.values())


class _Opaque(_Watched):
    """An object inside a list or dict, of which only the type is guarded."""

    __getattr__ = _Watched._refuse


_MODULE_STATE = frozenset(vars(nn.Module())) - {"training"} | {"forward", _torch.COMPILED_CALL}
