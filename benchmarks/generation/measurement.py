"""What a decoding cell sends back. The scheduling process reads it, so this file does not import torch."""

from dataclasses import dataclass

from benchmarks.training.profiling import Profile

NOT_DECODED = "the kernel decode did not run"


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    first_call: tuple[float, float]  # These are its start and end, on the clock of `time.monotonic`.
    steady_first_call_s: float  # A call with as many tokens would take this long at the timed call's pace.
    floor_ms: float
    reasons: list[str]  # Each says why some call took the stock path.
    notes: list[str]
    profile: Profile | None

    def text(self) -> str:
        lines = [f"a token takes {self.metrics['time_ms']:.3f} ms, and its floor is {self.floor_ms:.3f} ms"]
        lines += [*self.notes, *(f"stock path: {reason}" for reason in self.reasons)]
        if profile := self.profile:
            lines.append(
                f"GPU busy {profile.busy_ms:.3f} ms a token in {profile.launches.total()} launches, "
                f"and idle {self.metrics['idle_ms']:.3f} ms"
            )
            lines += [
                f"{1000 * ms:9.1f} us {profile.launches[name]:5} x  {name}"
                for name, ms in profile.milliseconds.most_common()
            ]
        return "\n".join(lines)
