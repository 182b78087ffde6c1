"""What a pattern's code may not do, although a layer's may.

A layer's plan still calls the layer's children, whereas a pattern's kernel replaces the code. So a pattern's recording
must be a pure formula, made of operations that the pattern can check.
"""

from __future__ import annotations

from collections.abc import Callable, Set

from torch import Tensor

from .graph import Args, Kwargs, Node
from .isolation import CallerModes
from .recording import Abort
from .sizes import DEPENDS_ON_SHAPE
from .traces import node_of

_TAKE_SIZES = frozenset({"view", "reshape", "expand", "unflatten", "repeat", "getitem"})
_DTYPE_FACTS = frozenset({"dtype", "element_size", "itemsize", "result_type"})
SIZE_FACTS = frozenset({"shape", "size", "numel", "nelement", "len"})


class PatternLimits:
    def __init__(self, operations: Set[str], modes: CallerModes) -> None:
        self.operations, self.modes = operations, modes
        self.reads_dtypes = self.reads_sizes = False  # Those of parameters do not count, since they are guarded.
        self.changes_autocast = False

    def note_fact(self, name: str, args: Args) -> None:
        if any(node.op != "parameter" for node in map(node_of, args) if node):
            self.reads_dtypes |= name in _DTYPE_FACTS
            self.reads_sizes |= name in SIZE_FACTS

    def require_known(self, name: str, kwargs: Kwargs) -> None:
        if name not in self.operations or "out" in kwargs or (kwargs.get("inplace") and name != "dropout"):
            raise Abort(f"it also runs {name}")

    def simplify(self, name: str, function: Callable[..., object], args: Args) -> tuple[Callable[..., object], Args]:
        """Turns `x.type_as(y)` into `x.to(dtype)`, so that the result does not seem to depend on `y`."""
        if name == "cast" and len(args) > 1 and node_of(args[1]):
            self.reads_dtypes = True
            return Tensor.to, (args[0], args[1].dtype)
        return function, args

    def check(self, node: Node) -> None:
        """Refuses a node that a kernel or a rerun would not reproduce."""
        modes = CallerModes.current()
        if modes.grad != self.modes.grad:
            raise Abort("it switches gradients on or off")
        if node.sized and node.op not in _TAKE_SIZES:
            raise Abort(DEPENDS_ON_SHAPE)
        if node.op == "call" and any(leaf is ... for leaf in node.leaves()):
            raise Abort(f"it passes {'.'.join(node.target)} an object that is neither a tensor nor a constant")
        self.changes_autocast |= modes.autocast != self.modes.autocast


def is_idle_dropout(name: str, args: Args, kwargs: Kwargs) -> bool:
    options = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
    return name == "dropout" and (options.get("p", 0.5) == 0 or not options.get("training", options.get("train", True)))
