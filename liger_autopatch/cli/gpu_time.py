"""Where one step's GPU time goes, from torch's profiler."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeAlias

Event: TypeAlias = dict[str, Any]
# No fusion removes this work, so it is a floor for the step's time. Names that start with `triton_` are excluded,
# because Inductor names a pointwise kernel after its neighbours.
FLOOR_GROUPS = {
    "attention": re.compile(r"^(?!triton_).*(flash|fmha|sdpa|cudnn|scaled_dot_product|attention)", re.IGNORECASE),
    "matmul": re.compile(r"^(?!triton_).*(nvjet|gemm|gemv|cutlass|cublas|splitk)|^aten::\w*(mm|linear)$", re.I),
    "optimizer": re.compile(r"adam", re.IGNORECASE),
}
OURS = "ours"
_NOISE = re.compile(
    r"void |at::native::|at::|c10::|std::|\(anonymous namespace\)::|::operator\(\)| const|\{.*?\}|\(.*?\)"
)
_TITLES = {"matmul": "matmuls", "attention": "attention", OURS: "our kernels", "optimizer": "optimizer"}
_LARGEST = 5  # Only this many stock operations are listed by name.


def group_of(kernel: str) -> str:
    for group, pattern in FLOOR_GROUPS.items():
        if pattern.search(kernel):
            return group
    return _NOISE.sub("", kernel)[:150]


def kernels_in(events: list[Event]) -> list[Event]:
    """The GPU kernels in a Chrome trace. Without a GPU, the outermost ATen operations stand in for kernels."""
    kernels = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    if not kernels:
        operations = [event for event in events if event.get("cat") == "cpu_op" and event["name"].startswith("aten::")]
        for event in sorted(operations, key=lambda event: event["ts"]):
            if not kernels or event["ts"] >= kernels[-1]["ts"] + kernels[-1]["dur"]:
                kernels.append(event)
    return kernels


@contextlib.contextmanager
def traced(on_gpu: bool) -> Iterator[list[Event]]:
    """The list is filled with the trace's events when the block ends."""
    import torch

    events: list[Event] = []
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CUDA if on_gpu else activities.CPU]) as trace:
        yield events
        if on_gpu:
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        trace.export_chrome_trace(str(path))
        events += json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]


def milliseconds_by_group(events: list[Event], ours: Collection[str]) -> dict[str, float]:
    found: dict[str, float] = Counter()  # type: ignore[assignment]
    for event in kernels_in(events):
        group = group_of(event["name"])
        found[OURS if event["name"] in ours and group not in FLOOR_GROUPS else group] += event["dur"] / 1000
    return dict(found)


def describe(milliseconds: dict[str, float], step_ms: float, on_gpu: bool) -> str:
    """`step_ms` is the time of a step that the profiler did not slow down."""
    stock = sorted(((ms, name) for name, ms in milliseconds.items() if name not in _TITLES), reverse=True)
    idle = max(step_ms - sum(milliseconds.values()), 0.0)
    rows = [(idle, "GPU idle: it waits for Python, data or other ranks" if on_gpu else "outside torch's operations")]
    rows += [(milliseconds.get(group, 0.0), title) for group, title in _TITLES.items()]
    rows += [(ms, f"stock: {name[:90]}") for ms, name in stock[:_LARGEST]]
    if rest := stock[_LARGEST:]:
        rows.append((sum(ms for ms, _ in rest), f"stock: {len(rest)} other operations"))
    total = sum(ms for ms, _ in rows)
    lines = [f"{ms:10.1f} ms {ms / total:4.0%}  {title}" for ms, title in rows]
    return "\n".join(["Where a patched step's time goes:", *lines])
