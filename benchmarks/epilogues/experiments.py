"""The shapes and tilings that are tried."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    stacked: bool = False  # gate and up in one wide product, which needs both weights in one tensor

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.columns}x{self.depth}"
        return f"{tile}, {self.warps} warps, {self.stages} stages" + ", stacked" * self.stacked


# Tokens, hidden size and output width.
SHAPES: dict[str, tuple[tuple[int, int, int], ...]] = {
    "gated": ((8192, 1024, 3072), (8192, 2048, 8192), (4096, 4096, 14336)),
    "softmax": ((4096, 1024, 151936), (4096, 2048, 128256), (4096, 4096, 128256)),
}
TILINGS = {
    "gated": (
        Tiling(128, 128, 64, 8, 3),
        Tiling(128, 128, 64, 8, 4),
        Tiling(128, 128, 64, 8, 3, stacked=True),
        Tiling(128, 128, 64, 8, 4, stacked=True),
    ),
    "softmax": (Tiling(128, 256, 64, 8, 3), Tiling(256, 128, 64, 8, 3), Tiling(128, 128, 64, 4, 5)),
}
TINY_SHAPE = (40, 48, 72)
