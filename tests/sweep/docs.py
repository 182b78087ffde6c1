"""Writes the sweep's results into docs/models.md, below its marker."""

import textwrap
from pathlib import Path

from liger_autopatch.config import KERNELS
from tests.sweep.coverage import REQUIRED_PERCENT, coverages
from tests.sweep.outcome import BATCHES, DECODE, DENSE, IMAGES, NO_STOCK, SAME, SEQ2SEQ

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- `python -m tests.sweep --write-docs` writes everything below this line. -->"
BATCHES_HEADING = "## Padded and packed batches"
DECODE_HEADING = "## Decoding"
IMAGES_HEADING = "## Images"
SEQ2SEQ_HEADING = "## Sequence to sequence"


def write_docs(outcomes, setting, page=PAGE, check=DENSE):
    """Rewrites the sections of that check, and keeps the others'."""
    introduction, marker, results = page.read_text(encoding="utf-8").partition(MARKER)
    if not marker:
        raise ValueError(f"{page} lacks the line {MARKER}")
    later = {
        BATCHES: (BATCHES_HEADING, _batch_results),
        DECODE: (DECODE_HEADING, _decode_results),
        IMAGES: (IMAGES_HEADING, _image_results),
        SEQ2SEQ: (SEQ2SEQ_HEADING, _seq2seq_results),
    }
    parts = []
    for other, (heading, write) in reversed(later.items()):
        results, found, text = results.partition(heading)
        parts.insert(0, write(outcomes, setting) if other == check else (found + text).strip())
    dense = _dense_results(outcomes, setting) if check == DENSE else results.strip()
    page.write_text("\n\n".join(filter(None, [introduction + MARKER, dense, *parts])) + "\n", encoding="utf-8")


def _batch_results(outcomes, setting):
    ran = [outcome for outcome in outcomes if outcome.status != NO_STOCK]
    same = sum(outcome.status == SAME for outcome in ran)
    totals = attention, padding, uncomputed, prefixes = list(coverages(outcomes, BATCHES))
    others = [outcome.model_type for outcome in ran if not outcome.misses]
    sections = [
        BATCHES_HEADING,
        f"Measured with {setting}. Of {len(outcomes)} causal-LM types, {len(ran)} train unpatched on such batches, and "
        f"{same} of those match stock. The counts are over those that use transformers' attention interface.",
        _table(["What", "Types", "Required"], [[c.kind, c, _required(c.kind)] for c in totals]),
        *_padding_sections(ran, padding, uncomputed),
        "### Compute a shared prefix in every row",
        _table(["Why", "Types"], _by_reason(prefixes.misses)),
        "### Keep stock attention",
        _table(["Why", "Types"], _by_reason(attention.misses)),
        "### Do not use the attention interface",
        _list(others),
        *_differing_section(ran),
    ]
    if partly := {o.model_type: o.detail for o in ran if o.status == SAME and o.detail}:
        sections += ["### Compared in part", _table(["Why", "Types"], _by_reason(partly))]
    failing = _list(outcome.model_type for outcome in outcomes if outcome.status == NO_STOCK)
    return "\n\n".join([*sections, "### Do not train on such batches, even unpatched", failing])


def _decode_results(outcomes, setting):
    ran = [outcome for outcome in outcomes if outcome.status != NO_STOCK]
    same, (total,) = sum(outcome.status == SAME for outcome in ran), coverages(outcomes, DECODE)
    sections = [
        DECODE_HEADING,
        f"Measured with {setting}. Of {len(outcomes)} causal-LM types, {len(ran)} generate unpatched from left-padded "
        f"prompts, and {same} of those match stock. Of those that use transformers' attention interface, {total} run "
        f"every layer from a graph; {_required(total.kind)} are required.",
        "### Keep stock code in some or all layers",
        _table(["Why", "Types"], _by_reason(total.misses)),
        "### Do not use the attention interface",
        "These still run every layer from a graph: " + _list(o.model_type for o in ran if not o.misses and o.kernels),
        "These do not: " + _list(o.model_type for o in ran if not o.misses and not o.kernels),
        "### Do not generate so, even unpatched",
        _list(outcome.model_type for outcome in outcomes if outcome.status == NO_STOCK),
    ]
    return "\n\n".join(sections)


def _image_results(outcomes, setting):
    return _padding_results(outcomes, setting, IMAGES, IMAGES_HEADING, "image-text", " with an image in each row")


def _seq2seq_results(outcomes, setting):
    return _padding_results(outcomes, setting, SEQ2SEQ, SEQ2SEQ_HEADING, "sequence-to-sequence")


def _padding_results(outcomes, setting, check, heading, kind, extras=""):
    ran = [outcome for outcome in outcomes if outcome.status != NO_STOCK]
    same = sum(outcome.status == SAME for outcome in ran)
    totals = padding, uncomputed, plans = list(coverages(outcomes, check))
    sections = [
        heading,
        f"Measured with {setting}. Of {len(outcomes)} {kind} types, {len(ran)} train unpatched on padded batches"
        f"{extras}, and {same} of those match stock.",
        _table(["What", "Types", "Required"], [[c.kind, c, _required(c.kind)] for c in totals]),
        *_padding_sections(ran, padding, uncomputed),
        "### Have layers without a plan",
        _table(["Why", "Types"], _by_reason(plans.misses)),
        *_differing_section(ran),
    ]
    failing = _list(outcome.model_type for outcome in outcomes if outcome.status == NO_STOCK)
    return "\n\n".join([*sections, "### Do not train on such batches, even unpatched", failing])


def _padding_sections(ran, padding, uncomputed):
    in_backward = {x: why for x, why in uncomputed.misses.items() if x not in padding.misses}
    return [
        "### Never compute their padding under Trainer",
        _list(o.model_type for o in ran if o.misses and o.model_type not in padding.misses | uncomputed.misses),
        "### Skip their padding in backward alone",
        _table(["Why", "Types"], _by_reason(in_backward)),
        "### Keep their padding",
        _table(["Why", "Types"], _by_reason(padding.misses)),
    ]


def _differing_section(ran):
    differing = {o.model_type: o.detail for o in ran if o.status != SAME}
    return ["### Miss the accuracy rule", _table(["Where", "Types"], _by_reason(differing))] if differing else []


def _list(names):
    return textwrap.fill(", ".join(names) or "None", 120) + "."


def _by_reason(reasons):
    types = {reason: [name for name in reasons if reasons[name] == reason] for reason in reasons.values()}
    return [[reason, ", ".join(names)] for reason, names in sorted(types.items(), key=lambda item: -len(item[1]))]


def _dense_results(outcomes, setting):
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
        ", ".join(outcome.model_type for outcome in outcomes if outcome.status == NO_STOCK) + ".",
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
