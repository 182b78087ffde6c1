"""Python's attribute lookup on an object from outside, with a guard on each place where it looked."""

from __future__ import annotations

import functools
import types

from torch import Tensor, nn

from .guards import attribute
from .library import has_base, home, is_transformers
from .proxies import GuardSource, source_of
from .recording import Abort
from .sandbox import Sandbox

MISSING = object()
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_SPECIAL_LOOKUPS = ("attribute_map", "_heterogeneity_spec")
_DESCRIPTIONS = ("__name__", "__qualname__", "__module__", "__doc__")


def class_member(kind: type, name: str, after: type | None = None) -> object:
    bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


def look_up(sandbox: Sandbox, source: GuardSource, name: str) -> object:
    """The sandbox's view of the attribute, or MISSING."""
    value, guards = source.value, sandbox.guards
    expression, label = attribute(source.variable, name), f"{source.label}.{name}"
    if name == "__class__":
        return sandbox.admit_constant(type(value))
    if name in ("__dict__", "__globals__", "__closure__"):
        raise Abort(f"it reads {label}, which cannot be watched")
    if isinstance(value, type) and (member := class_member(value, name)) is not MISSING:
        return bind(sandbox, source, value, name, member, on_class=True)
    is_config = has_base(value, "PretrainedConfig", "PreTrainedConfig")
    is_ordinary = is_config and _is_ordinary_setting(sandbox, source, name)
    if (is_config and not is_ordinary) or _is_read_directly(value, name):
        found = getattr(value, name, MISSING)
        if found is MISSING:
            guards.require(f"hasattr({source.variable}, {name!r})", False)
            return MISSING
        admitted = sandbox.admit(found, expression, label)
        if sandbox.recorder.limits and isinstance(value, types.ModuleType) and source_of(admitted):
            _require_torchs_own(value, name)
        return admitted
    kind = type(value)
    has_own_lookup = not isinstance(kind.__getattribute__, types.WrapperDescriptorType) or kind.__module__ == "_thread"
    if has_own_lookup and not is_ordinary:
        raise Abort(f"it uses {label}, whose state cannot be watched")
    member = class_member(kind, name)
    if hasattr(type(member), "__set__"):
        return bind(sandbox, source, kind, name, member)
    if hasattr(value, "__dict__"):
        state = guards.bind(f"{source.variable}.__dict__")
        path = source.path if isinstance(value, nn.Module) else None
        path = path if path is None or name in _REGISTRIES else (*path, name)
        if name in vars(value):
            return sandbox.admit(vars(value)[name], f"{state}[{name!r}]", label, path)
        guards.require(f"{name!r} in {state}", False)
    if member is not MISSING:
        return bind(sandbox, source, kind, name, member)
    fallback = class_member(kind, "__getattr__")
    if fallback is nn.Module.__getattr__:
        return _registered(sandbox, source, name)
    _require_not_in_class(sandbox, kind, name)
    if fallback is MISSING:
        return MISSING
    return bind(sandbox, source, kind, "__getattr__", fallback)(name)  # type: ignore[operator]


def _require_torchs_own(module: types.ModuleType, name: str) -> None:
    """A kernel's reference would call a replaced torch function too, and so wrongly agree with the recording."""
    value = getattr(module, name)
    if module.__name__.partition(".")[0] == "torch" and callable(value) and not str(home(value)).startswith("torch"):
        raise Abort(f"{module.__name__}.{name} has been replaced")


def _is_read_directly(value: object, name: str) -> bool:
    """Whether a lookup has no effect, so that a guard can repeat it."""
    is_description = name in _DESCRIPTIONS and not isinstance(value, nn.Module)
    return is_description or isinstance(value, (types.ModuleType, type, Tensor))


def _is_ordinary_setting(sandbox: Sandbox, source: GuardSource, name: str) -> bool:
    """A configuration's own lookup takes microseconds, and only matters for aliases and per-layer settings."""
    config, guards = source.value, sandbox.guards
    kind, own = type(config), vars(config)
    if not is_transformers(kind.__getattribute__) or not own.keys().isdisjoint(_SPECIAL_LOOKUPS):
        return False
    is_stored = name in own or isinstance(class_member(kind, name), property)
    if not is_stored or name in getattr(kind, "attribute_map", (name,)):
        return False
    state = guards.bind(f"{source.variable}.__dict__")
    guards.require(" or ".join(f"{special!r} in {state}" for special in _SPECIAL_LOOKUPS), False)
    guards.require(f"{name!r} in {guards.constant(kind)}.attribute_map", False)
    return True


def _registered(sandbox: Sandbox, source: GuardSource, name: str) -> object:
    """Looks up a parameter, buffer or child. `nn.Module` keeps a name in only one of the three."""
    guards, state = sandbox.guards, sandbox.guards.bind(f"{source.variable}.__dict__")
    path = None if source.path is None else (*source.path, name)
    for registry in _REGISTRIES:
        if name in (members := vars(source.value)[registry]):
            # ZeRO-3's table of parameters gathers a weight from all ranks when it is indexed, but not in `get`.
            item = f"[{name!r}]" if type(members) is dict else f".get({name!r})"
            return sandbox.admit(members.get(name), f"{state}[{registry!r}]{item}", f"{source.label}.{name}", path)
    guards.require(" or ".join(f"{name!r} in {state}[{registry!r}]" for registry in _REGISTRIES), False)
    _require_not_in_class(sandbox, type(source.value), name)
    return MISSING


def _require_not_in_class(sandbox: Sandbox, kind: type, name: str) -> None:
    """Looks in each class's `__dict__`, which is a live view. `hasattr` is slower, since it builds an exception."""
    views = (sandbox.guards.constant(_members_of(base)) for base in kind.__mro__[:-1])
    sandbox.guards.require(" or ".join(f"{name!r} in {view}" for view in views) or "False", False)


@functools.lru_cache(maxsize=256)
def _members_of(kind: type) -> object:
    return vars(kind)


def bind(
    sandbox: Sandbox, source: GuardSource, kind: type, name: str, member: object, on_class: bool = False,
    after: type | None = None,
) -> object:  # fmt: skip
    """A member of `kind` as seen from an instance, or from the class itself. `after` is the class of a `super()`."""
    guards, label = sandbox.guards, f"{kind.__name__}.{name}"
    owner = guards.constant(kind)
    if after is None and (isinstance(member, (types.FunctionType, property)) or not hasattr(member, "__get__")):
        expression = attribute(owner, name)
    elif after is not None and isinstance(member, types.FunctionType):
        expression = attribute(f"super({guards.constant(after)}, {owner})", name)
    else:
        expression = f"{guards.constant(class_member)}({owner}, {name!r}, {guards.constant(after)})"
    if not hasattr(type(member), "__get__"):
        return sandbox.admit(member, expression, label)
    guards.require_same(expression, member)
    if isinstance(member, staticmethod):
        return sandbox.admit_constant(member.__func__)
    if isinstance(member, classmethod):
        return sandbox.method(member.__func__, sandbox.admit_constant(kind))
    if isinstance(member, types.FunctionType):
        return sandbox.admit_constant(member) if on_class else sandbox.method(member, source.stand_in)
    if isinstance(member, property) and not on_class:
        return sandbox.method(member.fget, source.stand_in)()
    if isinstance(member, types.MemberDescriptorType) and not on_class:
        return sandbox.admit(getattr(source.value, name), attribute(source.variable, name), label)
    if isinstance(member, functools.cached_property):
        raise Abort(f"it writes to {source.label}.{name}")
    raise Abort(f"it uses {source.label}.{name}, whose state cannot be watched")


class Super:
    """`super()` for a proxy, which is not really an instance of its class."""

    def __init__(self, sandbox: Sandbox, source: GuardSource, after: type) -> None:
        self._state = sandbox, source, after

    def __getattribute__(self, name: str) -> object:
        sandbox, source, after = object.__getattribute__(self, "_state")
        kind = type(source.value)
        member = class_member(kind, name, after)
        if member is MISSING:
            raise Abort(f"it asks for {name}, which the bases of {after.__name__} lack")
        return bind(sandbox, source, kind, name, member, after=after)
