"""Generates with one model type, with `decode` forced on, against stock."""

import traceback

import torch

import liger_autopatch as la
from liger_autopatch.graphs.decoding.runs import NEW
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, pooled_differences
from tests.support.decoding import entries, forced_decoding, forced_logits, generate, prompts
from tests.support.models import tiny_model
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.steps import MAX_BATCHES
from tests.sweep.batches import uses_attention_interface
from tests.sweep.census import Symbol
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import CRASHED, DECODED, DIFFERS, NO_STOCK, SAME, Outcome

# In the interpreter the other kernels would take hours, and the other checks cover them.
KERNELS = "all" if DEVICE.type == "cuda" else "decode"
FAULTS = ("its capture failed", "first replay", "could not be compiled")


def _trials(model, reference):
    """The prompt's own logits are left out, since no graph computes them."""
    for seed in range(MAX_BATCHES):
        with la.disabled():
            stock = forced_logits(model, prompts(seed=seed))
            with fp64_tolerated():
                exact = forced_logits(reference, prompts(seed=seed))
        yield [{"logits": logits[1:]} for logits in (forced_logits(model, prompts(seed=seed)), stock, exact)]


def _sampled(model):
    """No code of the script's runs in this loop, so its last tokens may be replayed whole."""
    torch.manual_seed(0)
    outputs = generate(
        model, prompts(seed=1), 8, do_sample=True, top_k=0, return_dict_in_generate=True, output_logits=True
    )
    return outputs.sequences.tolist(), torch.stack(outputs.logits).nan_to_num(neginf=0.0)


def _sampling_faults(model, tokens, logits):
    ours = _sampled(model)
    if ours[0] != tokens:
        return ["sampling in fp32 gives other tokens"]
    return ["sampling in fp32 gives other logits"] * bool((ours[1] - logits).norm() > 1e-4 * logits.norm())


def _why_missed():
    """None only if graphs served every layer, once they had been captured."""
    reasons = dict.fromkeys(reason for entry in entries() for reason in entry.reasons if reason != NEW)
    unserved = [entry for entry in entries() if entry.stock_calls and not entry.kernel_calls]
    if reasons or unserved:
        return "; ".join(reasons) or "its layers' arguments change with every token"
    return None if any(entry.kernel_calls for entry in entries()) else "no layer is given a cache and one token"


def sweep_decoded(model_type, dtype):
    la.deactivate()
    try:
        require_tiny(model_type)
        model, in_fp32 = tiny_model(model_type, dtype=dtype).eval(), tiny_model(model_type).eval()
        reference = precise_copy(model)
        forced_logits(model, prompts())
        with fp64_tolerated():
            forced_logits(reference, prompts())
        expected, has_interface = _sampled(in_fp32), uses_attention_interface(model, prompts())
    except Exception as error:
        return Outcome(model_type, NO_STOCK, " ".join(f"{type(error).__name__}: {error}".split())[:160])
    try:
        activate_afresh(KERNELS)
        with forced_decoding():
            lines = [f"{name}: {problem}" for name, problem in pooled_differences(_trials(model, reference)).items()]
            miss = _why_missed()
            lines += _sampling_faults(in_fp32, *expected)
        lines += [reason for entry in entries() for reason in entry.reasons if any(x in reason for x in FAULTS)]
    except Exception:
        return Outcome(model_type, CRASHED, traceback.format_exc(limit=-8))
    misses = {Symbol(DECODED, type(model).__module__, type(model).__name__): miss} if has_interface else {}
    return Outcome(model_type, DIFFERS if lines else SAME, "\n".join(lines), set() if miss else {"decode"}, misses)
