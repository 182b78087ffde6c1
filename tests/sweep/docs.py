"""Writes the sweep's results into docs/models.md, below its marker."""

from pathlib import Path

from liger_autopatch.config import KERNELS
from tests.sweep.coverage import REQUIRED_PERCENT, coverages
from tests.sweep.outcome import NO_STOCK, SAME

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- `python -m tests.sweep --write-docs` writes everything below this line. -->"


def write_docs(outcomes, setting, page=PAGE):
    introduction, marker, _ = page.read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        raise ValueError(f"{page} lacks the line {MARKER}")
    page.write_text(f"{introduction}{MARKER}\n\n{_results(outcomes, setting)}\n", encoding="utf-8")


def _results(outcomes, setting):
    ran = [outcome for outcome in outcomes if outcome.status != NO_STOCK]
    same = sum(outcome.status == SAME for outcome in ran)
    totals = list(coverages(outcomes))
    sections = [
        "## Coverage",
        f"Measured with {setting}. Of {len(outcomes)} causal-LM types, {len(ran)} run unpatched as tiny models, "
        f"and {same} of those match stock.",
        _table(["What", "On a kernel", "Required"], [[c.kind, c, _required(c.kind)] for c in totals]),
        "## Left on stock code",
        _table(["What", "Where", "Why"], [[c.kind, *miss] for c in totals for miss in c.misses.items()]),
        "## Model types",
        _table(["Type", "Against stock", "Kernels that ran"], [_model_row(outcome) for outcome in ran]),
        "## Not compared",
        "These do not run as tiny models from token ids alone, even unpatched. They are patched like any other.",
        _table(["Type", "Stock's error"], [[o.model_type, o.detail] for o in outcomes if o.status == NO_STOCK]),
    ]
    return "\n\n".join(sections)


def _required(kind):
    return f"{REQUIRED_PERCENT[kind]}%" if REQUIRED_PERCENT[kind] else ""


def _model_row(outcome):
    verdict = f"{outcome.status} {outcome.detail}".strip() if outcome.status == SAME else outcome.status
    return [outcome.model_type, verdict, ", ".join(name for name in KERNELS if name in outcome.kernels)]


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(value):
    text = " ".join(str(value).split())
    for special in "\\|<*`[":
        text = text.replace(special, "\\" + special)
    return text
