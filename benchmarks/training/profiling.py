"""Where one step's GPU time goes."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from liger_autopatch.cli.gpu_time import FLOOR_GROUPS, Event, group_of, kernels_in, traced


@dataclass(frozen=True)
class Profile:
    milliseconds: Counter[str] = field(default_factory=Counter)  # by floor group, or by kernel name for the rest
    launches: Counter[str] = field(default_factory=Counter)

    @property
    def busy_ms(self) -> float:
        return sum(self.milliseconds.values())

    def idle(self, step_seconds: float) -> dict[str, float]:
        """How long the GPU had nothing to run, in a step that did this work in that time."""
        idle_ms = max(0.0, 1000 * step_seconds - self.busy_ms)
        return {"idle_ms": idle_ms, "idle_share": idle_ms / (1000 * step_seconds)}

    @property
    def floor_ms(self) -> float:
        return sum(self.milliseconds[group] for group in FLOOR_GROUPS)

    def text(self, top: int = 30) -> str:
        busy = self.busy_ms
        groups = [*FLOOR_GROUPS, *[name for name, _ in self.milliseconds.most_common() if name not in FLOOR_GROUPS]]
        lines = [
            f"GPU busy {busy:.2f} ms in {self.launches.total()} launches, of which {busy - self.floor_ms:.2f} ms are "
            "outside matmul, attention and optimizer"
        ]
        lines += [f"{self.milliseconds[name]:9.3f} ms {self.launches[name]:6} x  {name}" for name in groups[:top]]
        if rest := groups[top:]:
            lines.append(f"{sum(self.milliseconds[name] for name in rest):9.3f} ms in {len(rest)} other kernels")
        return "\n".join(lines)


@dataclass(frozen=True)
class Cell:
    """All that was measured of one workload with one provider."""

    metrics: dict[str, float]
    seconds: Sequence[float]
    calls: dict[str, int]  # the number of calls of each of our kernels
    reasons: list[str]  # why a call took the stock path
    profile: Profile | None
    notes: list[str]

    def __post_init__(self) -> None:
        if broken := [f"{name} is {value}" for name, value in self.metrics.items() if not math.isfinite(value)]:
            raise ValueError(", ".join(broken))

    def text(self) -> str:
        lines = [
            "step {time_ms:.2f} ms; the CPU has enqueued it after {host_ms:.2f} ms, its waits for the GPU included; "
            "working memory {working_gib:.2f} GiB, of which graphs {graph_gib:.2f}".format(**self.metrics),
            "steps in ms: " + " ".join(f"{1000 * seconds:.0f}" for seconds in self.seconds),
        ]
        if self.calls:
            lines.append("kernel calls: " + ", ".join(f"{kernel} {calls}" for kernel, calls in self.calls.items()))
        lines += [f"stock path: {reason}" for reason in self.reasons]
        return "\n".join([*lines, self.profile.text() if self.profile else "no profile"])


def summarise(events: list[Event], by_name: bool = False) -> Profile:
    """With `by_name`, the kernels of the floor's groups are kept apart too."""
    kernels = kernels_in(events)
    if not kernels:
        raise ValueError("the profiler recorded no kernel")
    profile = Profile()
    groups = {name: group_of(name) for name in {event["name"] for event in kernels}}
    if by_name:
        groups = {name: name[:150] if group in FLOOR_GROUPS else group for name, group in groups.items()}
    for event in kernels:
        profile.milliseconds[groups[event["name"]]] += event["dur"] / 1000
        profile.launches[groups[event["name"]]] += 1
    return profile


@contextlib.contextmanager
def profiled(steps: int = 1, by_name: bool = False) -> Iterator[Profile]:
    """The profile is filled in when the block ends, with the mean of the `steps` steps that it took."""
    import torch

    profile = Profile()
    with traced(torch.cuda.is_available()) as events:
        yield profile
    found = summarise(events, by_name)
    profile.milliseconds.update({name: total / steps for name, total in found.milliseconds.items()})
    profile.launches.update({name: round(total / steps) for name, total in found.launches.items()})
