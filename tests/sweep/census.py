"""Lists the norms, gated MLPs, rope functions, experts and scans that a stock model calls.

These are the denominators of the sweep's coverage, so nothing here asks the patterns. It goes by names and shapes,
and errs on the side of counting: a lookalike that no kernel should take is still a miss.
"""

import functools
import inspect
import re
import sys
from dataclasses import dataclass

import torch

KERNELS_BY_KIND = {
    "RMSNorm classes": {"rms_norm"},
    "gated MLPs": {"swiglu", "geglu", "activation"},
    "rope functions": {"rope"},
    "experts classes": {"moe"},
    "scans and convolutions": {"delta_rule", "ssm_scan", "causal_conv"},
}
_SCAN = re.compile(r"\w*(_delta_rule|_delta_attention|_chunk_scan|_selective_scan|causal_conv1d_fn)")
_ROPE = re.compile(r"_?apply_\w*(rotary|rope)\w*")
# Their projections can have the shapes of a gated MLP's.
_TOKEN_MIXER = re.compile("Attention|Attn|Mixer|Mamba|DeltaNet|Conv|Recurrent(Block|Layer)|LSTMLayer|Indexer")


@dataclass(frozen=True, order=True)
class Symbol:
    kind: str
    module: str
    name: str


def called_symbols(model, batch):
    symbols, open_rope_frames = set(), []

    def note_module(module, _inputs):
        if kind := _kind(module):
            owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
            symbols.add(Symbol(kind, owner.__module__, owner.__name__))

    def note_function(frame, event, _argument):
        if event == "call" and _ROPE.fullmatch(frame.f_code.co_name):
            # A rope function's own helpers are not further rope functions.
            if not open_rope_frames:
                symbols.add(Symbol("rope functions", frame.f_globals["__name__"], frame.f_code.co_name))
            open_rope_frames.append(frame)
        elif event == "call" and _SCAN.fullmatch(frame.f_code.co_name):
            symbols.add(Symbol("scans and convolutions", frame.f_globals["__name__"], frame.f_code.co_name))
        elif event == "return" and open_rope_frames and frame is open_rope_frames[-1]:
            open_rope_frames.pop()

    with torch.nn.modules.module.register_module_forward_pre_hook(note_module):
        sys.setprofile(note_function)
        try:
            model(**batch)
        finally:
            sys.setprofile(None)
    return symbols


def called_classes(model, batch):
    classes = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: classes.add(type(module))):
        model(**batch)
    return classes


def _kind(module):
    name = type(module).__name__
    if re.search("RMS|Rms", name) or ("Norm" in name and _scales_without_centring(type(module))):
        return "RMSNorm classes"
    if not _TOKEN_MIXER.search(name) and _has_gate_and_up(module):
        return "gated MLPs"
    if "Expert" in name and any(weight.dim() == 3 for weight in module.parameters(recurse=False)):
        return "experts classes"
    return None


@functools.cache
def _scales_without_centring(norm_class):
    """Finds the RMSNorms that go by another name, as T5's does."""
    methods = filter(inspect.isfunction, vars(norm_class).values())
    code = re.sub(r"#.*", "", "".join(map(inspect.getsource, methods)))
    return "rsqrt" in code and code.count("mean(") == 1 and "var(" not in code


def _has_gate_and_up(module):
    shapes = [child.weight.shape for child in module.children() if isinstance(child, torch.nn.Linear)]
    for index, (hidden, width) in enumerate(shapes):
        others = shapes[:index] + shapes[index + 1 :]
        if others.count((width, hidden)) >= 2 or (2 * width, hidden) in others:
            return True
    return False
