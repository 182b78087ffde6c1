"""Describes the public functions and classes. Run with a release's package, it prints `fixtures/interface.json`."""

import inspect
import json

import liger_autopatch
from liger_autopatch import kernels

NAMESPACES = {"liger_autopatch": liger_autopatch, "liger_autopatch.kernels": kernels}


def parameters(function):
    """Each as [name, kind, default]. A dataclass's are its fields."""
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe():
    return {
        f"{prefix}.{name}": parameters(getattr(module, name))
        for prefix, module in NAMESPACES.items()
        for name in module.__all__
    }


def breaks(old, new):
    """The ways in which a call written for the `old` parameters could fail, or mean something else, with the `new`."""
    problems, by_name = [], {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if name not in by_name:
            problems.append(f"{name} is gone")
            continue
        new_index, new_kind, new_default = by_name.pop(name)
        if new_kind != kind and (kind, new_kind) != ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"):
            problems.append(f"{name} was {kind} and is {new_kind}")
        elif kind == "POSITIONAL_OR_KEYWORD" and new_index != index:
            problems.append(f"{name} has moved")
        if default not in ("required", new_default):
            problems.append(f"the default of {name} was {default} and is {new_default}")
    added = [name for name, (_, kind, default) in by_name.items() if default == "required" and "VAR_" not in kind]
    return problems + [f"{name} is new and has no default" for name in added]


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items()) + "\n}")
