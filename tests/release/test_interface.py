"""The release's functions and kernel names still work. Anything may be added to them."""

import importlib
import json

import pytest

import liger_autopatch as la
from tests.release import FIXTURES
from tests.release.interface import breaks, parameters
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.models import tiny_batch, tiny_model

SIGNATURES = json.loads((FIXTURES / "interface.json").read_text("utf-8"))
_KERNELS, _ALIASES, _ = (part.splitlines()[1:] for part in (FIXTURES / "kernel_list.txt").read_text().split("\n\n"))
KERNELS = [line.split()[0] for line in _KERNELS]
ALIASES = {line.split()[0]: set(line.replace(",", "").split()[1:]) for line in _ALIASES}
DEFAULT_FLAGS = {"rope", "rms_norm", "layer_norm", "swiglu", "geglu", "fused_linear_cross_entropy"}


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_released_function_takes_the_same_arguments(path):
    module_name, _, name = path.rpartition(".")
    module = importlib.import_module(module_name)
    assert name in module.__all__
    assert breaks(SIGNATURES[path], parameters(getattr(module, name))) == []


@pytest.mark.parametrize(
    ("function", "problems"),
    [
        (lambda x, eps=1, more=None, *, scale=2, flag=False: None, []),
        (lambda x, eps=1: None, ["scale is gone"]),
        (lambda x, more=None, eps=1, *, scale=2: None, ["eps has moved"]),
        (lambda x, *, eps=1, scale=2: None, ["eps was POSITIONAL_OR_KEYWORD and is KEYWORD_ONLY"]),
        (lambda x, eps=1, *, scale=3: None, ["the default of scale was 2 and is 3"]),
        (lambda x, eps=1, *, scale=2, more: None, ["more is new and has no default"]),
    ],
)
def test_the_comparison_of_signatures_allows_only_additions(function, problems):
    assert breaks(parameters(lambda x, eps=1, *, scale=2: None), parameters(function)) == problems


@pytest.mark.parametrize("name", ["NormVariant", "RopeVariant"])
def test_a_variants_fields_can_be_read_back(name):
    variant = getattr(importlib.import_module("liger_autopatch.kernels"), name)()
    for field, _, default in SIGNATURES[f"liger_autopatch.kernels.{name}"]:
        assert repr(getattr(variant, field)) == default


def selected_by(selection):
    return set(la.apply(tiny_model("llama", num_hidden_layers=1), selection).as_dict()["selected"])


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        *((name, {name}) for name in KERNELS),
        *ALIASES.items(),
        *((word, set(KERNELS)) for word in ("all", "1", "true", "yes", "on")),
        *((word, set()) for word in ("", "0", "false", "no", "off", "none")),
        *((text, set(KERNELS) - {"rope"}) for text in ("all,-rope", "-rope", "-rope,all")),
        *((text, {"rms_norm", "rope"}) for text in ("rms_norm;rope", "rms_norm rope", "'RMS-Norm',,rope")),
        (["rms_norm", "rope"], {"rms_norm", "rope"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_released_selection_selects_the_same_kernels(selection, expected):
    assert selected_by(selection) & set(KERNELS) == expected


@pytest.mark.parametrize("flag", KERNELS)
def test_each_kernel_is_a_flag_with_its_released_default(flag):
    report = la.apply_liger_kernel_to_llama(model=tiny_model("llama"), **{flag: flag not in DEFAULT_FLAGS})
    assert set(report.as_dict()["selected"]) == DEFAULT_FLAGS ^ {flag}


def test_the_documented_session_does_what_it_did():
    model = tiny_model("llama")

    def norms_so_far():
        model(**tiny_batch(model))
        return kernel_calls(la.report())["rms_norm"]

    activate_afresh("rms_norm")
    assert norms_so_far() == 5
    with la.disabled():
        assert norms_so_far() == 5
    assert "LlamaRMSNorm" in str(la.report())
    la.deactivate()
    assert norms_so_far() == 5
    assert la.apply(model, "rms_norm") and norms_so_far() == 10
    assert not la.apply(model, "none") and norms_so_far() == 10
    la.apply_liger_kernel("llama", rope=False)
    assert norms_so_far() == 15
