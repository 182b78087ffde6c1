"""Finds transformers' loop of one attention call for each segment, and teaches its function to take a mask instead.

The loop reads the segments' lengths on the CPU, so it cannot be recorded. The function gains a branch for boundaries
that have four dimensions, on which stock code would fail. Every other call runs as before.
"""

from __future__ import annotations

import ast
import re
import types

from liger_autopatch.core.dispatch.rewriting import NotRecognised, Rewrites, placed_at
from liger_autopatch.core.tracing.bytecode import uses_of

rewrites = Rewrites()
BOUNDARIES = "cu_seqlens"
_SPLITTING = (
    rf"lengths = {BOUNDARIES}\[1:\] - {BOUNDARIES}\[:-1\]\n"
    r"splits = \[torch\.split\(tensor, lengths\.tolist\(\), dim=2\) for tensor in (?P<whole>\(\w+, \w+, \w+\))\]\n"
)
# Its other arguments are only the module's settings, and so are the same for each segment.
_CALL = (
    r"attention_interface\(self, (q, k, v|query, key, value), attention_mask=None, "
    r"(\w+=(self\.\w+|0\.0|if|not|else| )+, )*is_causal=False, \*\*kwargs\)"
)
_EACH = r"for \(?(q, k, v|query, key, value)\)? in zip\(\*splits\)"
_LOOPS = [
    re.compile(_SPLITTING + f"(?P<loop>{loop})")
    for loop in (
        rf"attn_outputs = \[{_CALL}\[0\] {_EACH}\]\nattn_output = torch\.cat\(attn_outputs, dim=1\)",
        rf"attn_output = torch\.cat\(\[{_CALL}\[0\] {_EACH}\], dim=1\)",
        rf"\(?attn_outputs, attn_weights\)? = \(\[\], \[\]\)\n{_EACH}:\n +\(?attn_output, attn_weight\)? = {_CALL}\n"
        r" +attn_outputs\.append\(attn_output\)\n +attn_weights\.append\(attn_weight\)\n"
        r"attn_output = torch\.cat\(attn_outputs, dim=1\)",
    )
]


def may_loop(function: types.FunctionType) -> bool:
    code = function.__code__
    return BOUNDARIES in code.co_varnames[: code.co_argcount] and {"split", "tolist"} <= set(uses_of(code).names)


def _add_branch(method: ast.FunctionDef) -> None:
    for node in ast.walk(method):
        block = node.orelse if isinstance(node, ast.If) else []
        text = "\n".join(map(ast.unparse, block))
        if found := next(filter(None, (loop.fullmatch(text) for loop in _LOOPS)), None):
            masked = found["loop"].replace("attention_mask=None", f"attention_mask={BOUNDARIES}")
            lines = [f"splits = [(tensor,) for tensor in {found['whole']}]", *masked.splitlines()]
            branch = placed_at(block[0], "\n    ".join([f"if {BOUNDARIES}.ndim == 4:", *lines]))
            assert isinstance(branch, ast.If)
            branch.orelse, block[:] = block.copy(), [branch]
            return
    raise NotRecognised("its loop is not transformers' usual one")


def why_no_mask(function: types.FunctionType) -> str | None:
    """Makes the function take a mask, or returns why it cannot."""
    try:
        rewrites.rewrite(function, "transformers", _add_branch)
    except NotRecognised as reason:
        return f"its attention is called once for each image or segment: {reason}"
    return None
