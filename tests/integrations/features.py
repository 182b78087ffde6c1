"""Reads the table of set-ups against features in docs/stacks.md, and fills in one of its rows from a report."""

from tests.integrations.runs import LOGPROBS, LOSS
from tests.support.compare import kernel_calls
from tests.support.processes import REPOSITORY

IN_LAYERS = ("rope", "swiglu", "residual_norm", "layer_norm")  # `rms_norm` also runs after the last layer.
LAYER_KERNELS = ("rms_norm", "layer_norm", "rope", "swiglu", "geglu", "moe")
ABSENT = "n/a"  # The job has nothing for the feature to act on, so it must not run.


def _read_table():
    page = (REPOSITORY / "docs" / "stacks.md").read_text("utf-8")
    lines = [line for line in page.splitlines() if line.startswith("|")]
    (_, *features), _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {name.replace("`", ""): dict(zip(features, cells, strict=True)) for name, *cells in rows}


TABLE = _read_table()
# Each of these rows is held by another file's test, since it needs two ranks or an environment of its own.
ON_TWO_RANKS = {
    "ddp-features": "DDP",
    "fsdp1-features": "FSDP 1",
    "fsdp2-features": "FSDP 2",
    "zero2-features": "DeepSpeed ZeRO 2",
    "zero3-features": "DeepSpeed ZeRO 3",
    "tp-features": "Tensor parallel",
}
RECIPES = {"llamafactory": "LLaMA-Factory", "swift": "ms-swift"}


def _cell(is_there, has_gaps=False):
    return "no" if not is_there else "in part" if has_gaps else "yes"


def features_in(report):
    calls, rows = kernel_calls(report), report["symbols"]
    skipped, uncomputed = (sum(row[name] for row in rows) for name in ("skipped_tokens", "uncomputed_tokens"))
    planned, unplanned = (sum(row[name] for row in report["layers"]) for name in ("planned_calls", "unplanned_calls"))
    trls_head = any(
        row["kernel_calls"] for row in rows if row["kernel"] == "trainer" and "entropy" in str(row["formula"])
    )
    declined = {row["kernel"] for row in rows if row["stock_calls"]}
    is_backward_only = bool(skipped and not uncomputed)
    return {
        "Layer kernels": _cell(any(calls[kernel] for kernel in IN_LAYERS), declined.intersection(LAYER_KERNELS)),
        "LoRA": _cell(calls["lora"], "lora" in declined),
        "Attention": _cell(calls["attention"]),
        "Fused loss": _cell(calls[LOSS] or calls[LOGPROBS] or calls["distillation"] or trls_head, LOSS in declined),
        "Skipped padding": "backward" if is_backward_only else _cell(skipped),
        "Plans": _cell(planned, unplanned),
        "Replay": _cell(calls["replay"], is_backward_only),
    }


def assert_as_in_the_table(setup, report):
    __tracebackhide__ = True
    stated = {feature: "no" if cell == ABSENT else cell for feature, cell in TABLE[setup].items()}
    reasons = "\n".join(f"{row['kernel']}: {row['reason']}" for row in report["symbols"] if row["reason"])
    assert features_in(report) == stated, reasons
