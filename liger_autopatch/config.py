"""Kernel names, and the `LIGER_*` environment variables as frozen settings."""

from __future__ import annotations

import difflib
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

KERNELS: dict[str, str] = {
    "rms_norm": "RMS normalisation: plain, gated and per head",
    "layer_norm": "layer normalisation, with or without weight and bias",
    "rope": "rotary position embedding of queries and keys",
    "swiglu": "silu(gate) * up, in gated MLPs",
    "geglu": "gelu(gate) * up, in gated MLPs",
    "activation": "activations that take several operations, such as gelu_new and squared ReLU",
    "cross_entropy": "cross entropy with no fp32 copy of the logits",
    "fused_linear_cross_entropy": "output head and loss together, without the full logits",
    "fused_logprobs": "the same for a loss written in the script, when no labels are passed",
    "moe": "the experts of a mixture-of-experts layer",
    "lora": "PEFT's LoRA, on linear layers and on experts",
    "residual_norm": "the residual add together with the norm after it",
    "qk_norm_rope": "per-head query and key norms together with rope",
    "shared_input": "projections of one input share its cast, saved copy and gradient",
    "tied_embedding": "the head's gradient is added straight into the tied embedding's",
    "attention": "masked, eager or flash attention, computed from the mask's structure",
    "unpad": "layers skip a batch's padding wherever no result depends on it",
    "shared_prefix": "rows that begin with the same tokens compute them once",
    "vision": "a tower's patch embedding as a matmul, and fewer waits for the GPU around images",
    "replay": "layers run as CUDA graphs where the GPU waits for Python",
    "decode": "a model's one-token calls run as CUDA graphs, on a preallocated cache",
    "delta_rule": "the gated delta rule of linear-attention layers",
    "ssm_scan": "the scans of state-space layers",
    "causal_conv": "the short causal convolution before a scan",
    "distillation": "losses over a student's and a teacher's logits, without either",
    "tiled_mlp": "a gated MLP in slices of tokens, for very long batches",
    "trainer": "Trainer's and TRL's own work in a step, and TRL's output head",
}

ALIASES: dict[str, tuple[str, ...]] = {
    "mlp": ("swiglu", "geglu"),
    "flce": ("fused_linear_cross_entropy",),
    # fms-hf-tuning's names
    "fast_loss": ("cross_entropy", "fused_linear_cross_entropy"),
    "fast_rms_layernorm": ("rms_norm",),
    "fast_rope_embeddings": ("rope",),
    "fused_lora": ("lora",),
}

LOG_LEVELS = ("quiet", "summary", "debug")

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off", "none")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_MEANINGS: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in KERNELS},
    **ALIASES,
    **dict.fromkeys(("all", *_ON), tuple(KERNELS)),
    **dict.fromkeys(_OFF, ()),
}
# torchrun's RANK comes first, because under Slurm or MPI the others number its launchers, not its workers.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")


def parse_selection(text: str | Iterable[str]) -> frozenset[str]:
    """The kernels that `text` names. An exclusion wins wherever it stands; exclusions alone start from `all`."""
    parts = [text] if isinstance(text, str) else list(text) if isinstance(text, Iterable) else [text]
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"kernels are selected by name, as in 'all' or ['rms_norm', 'rope'], not by {text!r}")
    items = re.findall(rf"[^\s,;{_QUOTES}]+", ",".join(parts))
    included = [item for item in items if not item.startswith("-")]
    excluded = [item[1:] for item in items if item.startswith("-")]
    if "" in excluded:
        raise ValueError("a '-' stands alone; write it directly before the kernel to leave out, as in 'all,-rope'")
    if excluded and not included:
        included = ["all"]
    return _expand(included) - _expand(excluded)


def _expand(items: list[str]) -> frozenset[str]:
    kernels: set[str] = set()
    for item in items:
        name = item.lower().replace("-", "_")
        if name not in _MEANINGS:
            close = difflib.get_close_matches(name, ["all", *KERNELS, *ALIASES], n=1)
            hint = f"; did you mean {close[0]!r}?" if close else "."
            raise ValueError(f"unknown kernel {item!r}{hint} The names are: all, {', '.join(KERNELS)}")
        kernels.update(_MEANINGS[name])
    return frozenset(kernels)


def writable_report_path(path: str) -> str:
    """`path` made absolute, so that a later `chdir` cannot move it. Creates and truncates nothing."""
    absolute = os.path.abspath(os.path.expanduser(path))
    folder = os.path.dirname(absolute)
    problem = None
    if os.path.isdir(absolute) or path.endswith(("/", os.sep)):
        problem = "it names a folder; add a file name, such as report.json"
    elif absolute.endswith(".py"):
        problem = "it names a Python script; give the report a name of its own, such as report.json"
    elif os.path.exists(absolute):
        problem = None if os.access(absolute, os.W_OK) else "the file is read-only"
    elif not os.path.isdir(folder):
        problem = f"there is no folder {folder!r}; create it first"
    else:
        try:
            # os.access says yes to root even where no file can be created.
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            problem = f"no file can be created in {folder!r} ({error.strerror})"
    if problem:
        raise ValueError(f"cannot write the report to {path!r}: {problem}")
    return absolute


@dataclass(frozen=True)
class Settings:
    kernels: frozenset[str] = frozenset()
    report_path: str | None = None
    log: str = "summary"
    strict: bool = False
    verify: int = 0

    @classmethod
    def from_environment(cls) -> Settings:
        """Read the `LIGER_*` variables. A bad value is a ValueError that names its variable."""
        readers = {
            "kernels": ("LIGER_KERNELS", parse_selection),
            "report_path": ("LIGER_REPORT", writable_report_path),
            "log": ("LIGER_LOG", _parse_log_level),
            "strict": ("LIGER_STRICT", _parse_switch),
            "verify": ("LIGER_VERIFY", _parse_count),
        }
        fields: dict = {}
        for field, (variable, read) in readers.items():
            if text := os.environ.get(variable, "").strip().strip(_QUOTES):
                try:
                    fields[field] = read(text)
                except ValueError as error:
                    raise ValueError(f"{variable}: {error}") from None
        return cls(**fields)


def _parse_log_level(text: str) -> str:
    if text.lower() not in LOG_LEVELS:
        raise ValueError(f"{text!r} is not one of {', '.join(LOG_LEVELS)}")
    return text.lower()


def _parse_switch(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError(f"{text!r} is neither on nor off; use 1 or 0")
    return text.lower() in _ON


def _parse_count(text: str) -> int:
    if text.lower() in _OFF:
        return 0
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a number of calls; use a whole number, such as 3")
    return int(text)


def rank() -> int:
    """This process's rank in a distributed job, or 0."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    for variable in _RANK_VARIABLES:
        if (text := os.environ.get(variable, "")).isdecimal():
            return int(text)
    return 0
