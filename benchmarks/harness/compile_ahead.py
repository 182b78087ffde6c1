"""torch.compile, with compiling split from running: compiling takes a minute of CPU time and needs no GPU time."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config

from benchmarks.harness import device


class _Compiled(Exception):
    """Stops a call between compiling its graph and running it."""


class AheadCompiler:
    def __init__(self) -> None:
        self.running = True
        # The C++ compiler would make a tiny run on the CPU take minutes.
        self.compile_graph = torch._dynamo.lookup_backend("inductor" if device.on_gpu() else "aot_eager")
        # Otherwise the backward graph is compiled when it first runs.
        if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
            torch._functorch.config.force_non_lazy_backward_lowering = True

    def wrap(self, function: Callable[..., Any]) -> Any:
        def backend(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
            compiled = self.compile_graph(graph, examples)

            def run(*inputs: Any) -> Any:
                if not self.running:
                    raise _Compiled
                return compiled(*inputs)

            return run

        return torch.compile(function, backend=backend, dynamic=False)

    def compile(self, call: Callable[[], object]) -> None:
        """Compiles the first graph that `call` reaches. Graphs after a break are compiled when they first run."""
        self.running = False
        with contextlib.suppress(_Compiled):
            call()
        self.running = True
