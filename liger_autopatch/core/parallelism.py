"""Names the kind of parallelism that has hooked or wrapped a module, so that no remedy says to remove its hooks."""

from __future__ import annotations

from torch import nn

from . import _torch

_TENSOR_PARALLEL = (
    "torch.distributed.tensor",
    "transformers.distributed.tensor_parallel",
    "transformers.integrations.tensor_parallel",
)
_PACKAGES = {
    " (under tensor parallel)": _TENSOR_PARALLEL,
    " (under expert parallel)": ("transformers.distributed.expert_parallel",),
    " (under DeepSpeed)": ("deepspeed.",),
    " (under FSDP)": ("torch.distributed.fsdp",),
}


class ForOriginal:
    """A hook or wrapper on a module's copy, which stands for those of the module itself."""

    original: nn.Module


def _homes(function: object) -> tuple[str, str]:
    """`functools.wraps` makes the two differ. Either the wrapper or the function inside it may be the library's."""
    function = getattr(function, "func", function)
    return getattr(function, "__module__", None) or "", getattr(function, "__globals__", {}).get("__name__", "")


def parallelism_of(module: object, ignored: tuple[str, ...] = ()) -> str:
    """The end of a reason about the module's hooks or its own `forward`. It is empty if they are all the script's.

    Hooks from the `ignored` packages are not what the reason is about.
    """
    state = vars(module)
    functions = [*(hook for table in _torch.hooks_in(state) for hook in table.values()), state.get("forward")]
    if stand_ins := [function for function in functions if isinstance(function, ForOriginal)]:
        return parallelism_of(stand_ins[0].original, ignored)
    homes = [home for both in map(_homes, functions) if not both[0].startswith(ignored) for home in both]
    return next((text for text, packages in _PACKAGES.items() if any(x.startswith(packages) for x in homes)), "")
