"""Compiles every epilogue tiling for sm_90 and prints what it needs, as JSON. Runs without the interpreter."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.epilogues import products
from benchmarks.epilogues.experiments import TILINGS


def descriptor(*block):
    return f"tensordesc<bf16[{', '.join(map(str, block))}]>"


def compile_tiling(name, tiling):
    constants = {"ROWS": tiling.rows, "COLUMNS": tiling.columns, "DEPTH": tiling.depth, "PROGRAMS": 132}
    out = descriptor(tiling.rows, tiling.columns)
    if name == "gated":
        kernel = products.gated_kernel
        constants["STACKED"] = tiling.stacked
        others = [descriptor(1 + tiling.stacked, tiling.columns, tiling.depth), out, out, out]
    else:
        kernel = products.softmax_kernel
        others = [descriptor(tiling.columns, tiling.depth), out, "*fp32"]
    types = [descriptor(tiling.rows, tiling.depth), *others, "i32", "i32", "i32", *["constexpr"] * len(constants)]
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind in ("i32", "*fp32")}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


if __name__ == "__main__":
    compiled = {f"{name} {tiling}": compile_tiling(name, tiling) for name in TILINGS for tiling in TILINGS[name]}
    print(json.dumps({name: [kernel.metadata.shared, kernel.asm["ptx"]] for name, kernel in compiled.items()}))
