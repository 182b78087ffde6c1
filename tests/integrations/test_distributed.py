"""Two processes under torchrun, over gloo, with only `LIGER_KERNELS` set. One launch serves many tests."""

import importlib.util
import re
import sys

import pytest
import torch

from tests.integrations.features import ON_TWO_RANKS, assert_as_in_the_table
from tests.integrations.parallel_jobs import JOBS
from tests.integrations.runs import BODY, LOGPROBS, LOSS
from tests.support.compare import kernel_calls
from tests.support.processes import REPOSITORY, run, search_path

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these run in Triton's interpreter")

IN_CI = ("ddp-static-graph-unlabelled-rank", "fsdp2-written-loss", "fsdp2-padded")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2")
ON_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
VARIABLES = {
    "LIGER_KERNELS": "all",
    # The start-up file is there only if the package is installed; this folder's sitecustomize does the same.
    "PYTHONPATH": search_path(REPOSITORY / "liger_autopatch" / "cli" / "bootstrap"),
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": 1,
}


def _launch_of(name):
    """ZeRO 3 has a launch of its own, since it replaces `F.linear` for good."""
    if name.startswith("zero"):
        return "deepspeed-3" if name.startswith("zero3") else "deepspeed"
    return "ci" if name in IN_CI else "torch"


def _cases(names):
    return [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in names]


def _assert_nothing_is_to_be_removed(report):
    """These jobs have no hooks or wrappers but those that their parallelism needs."""
    tallies = [tally for row in report["symbols"] + report["layers"] for tally in row["by_reason"]]
    assert not [tally for tally in tallies if "remove" in tally["remedy"]]


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    """A job's comparison on each rank. Its first use launches it, along with the other selected jobs of its kind."""
    folder, launches = tmp_path_factory.mktemp("ranks"), {}
    selected = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]

    def comparisons(name):
        kind = _launch_of(name)
        if kind.startswith("deepspeed") and not importlib.util.find_spec("deepspeed"):
            pytest.skip("needs deepspeed")
        if kind not in launches:
            jobs = [job for job in selected if _launch_of(job) == kind]
            command = (*TORCHRUN, *ON_LOOPBACK, "-m", "tests.integrations.ranks", folder, *jobs)
            launches[kind] = run(*command, cwd=REPOSITORY, **VARIABLES)
        for rank in range(2):
            path = folder / f"{name}.{rank}.pt"
            assert path.exists(), launches[kind].stderr[-4000:]
            outcome = torch.load(path, weights_only=False)
            assert not isinstance(outcome, str), outcome
            yield outcome

    return comparisons


@pytest.mark.parametrize(
    "name", _cases(name for name in JOBS if not re.search("^tp|-padded|-stock-rank|-ranks-differ|-features", name))
)
def test_data_parallel_training_keeps_the_loss_fused(ranks, name):
    kernels = {*BODY, LOGPROBS if name.endswith("-loss") else LOSS, *["lora"] * name.endswith("-lora")}
    for rank in ranks(name):
        rank.assert_same()
        rank.assert_ran(*kernels)
        assert len(rank.full_logits) == name.endswith("-late-logits")


@pytest.mark.parametrize("name", _cases(name for name in JOBS if "-padded" in name))
def test_each_rank_skips_its_own_padding(ranks, name):
    first, second = ranks(name)
    for rank in (first, second):
        rank.assert_same()
        rank.assert_ran(*BODY)
        rank.assert_fused(LOGPROBS if name.endswith("-loss") else LOSS)
    first.assert_skipped_padding()
    if name.endswith("-one-rank"):
        assert not kernel_calls(second.report)["unpad"]
    else:
        second.assert_skipped_padding()


@pytest.mark.parametrize("name", _cases(name for name in JOBS if name.endswith("-stock-rank")))
def test_zero_3_stays_in_step_if_one_rank_runs_stock_code(ranks, name):
    first, second = ranks(name)
    first.assert_same()
    second.assert_same()
    first.assert_ran("swiglu", "lora")
    assert all("TorchFunctionMode" in second.reasons(kernel) for kernel in ("swiglu", "lora"))


@pytest.mark.parametrize("name", _cases(name for name in JOBS if name.endswith("-ranks-differ")))
def test_zero_sums_the_same_weights_whatever_each_rank_runs(ranks, name):
    first, second = ranks(name)
    first.assert_same()
    second.assert_same()
    in_layers = {"zero3-biases-ranks-differ": "layer_norm", "zero3-experts-ranks-differ": "moe"}.get(name, "swiglu")
    first.assert_ran(in_layers, *[] if "-adapted-head" in name else [LOGPROBS if "-loss" in name else LOSS])
    assert not any(kernel_calls(second.report)[kernel] for kernel in (LOSS, LOGPROBS, "layer_norm"))


@pytest.mark.parametrize("name", _cases(["tp"]))
def test_tensor_parallel_with_a_whole_head(ranks, name):
    for rank in ranks(name):
        rank.assert_same()
        rank.assert_ran(*BODY, LOSS)


@pytest.mark.parametrize("name", _cases(["tp-split-head", "tp-transformers"]))
def test_tensor_parallel_with_a_split_head(ranks, name):
    """Each rank holds a part of the vocabulary, so the logits are gathered and the plain kernel takes the loss."""
    for rank in ranks(name):
        rank.assert_same()
        rank.assert_ran(*BODY, "cross_entropy")
        _assert_nothing_is_to_be_removed(rank.report)
        assert not kernel_calls(rank.report)[LOSS]
        assert rank.reasons(LOSS)


@pytest.mark.parametrize("name", _cases(ON_TWO_RANKS))
def test_a_row_of_the_table_says_what_runs(ranks, name):
    first, second = ranks(name)
    first.assert_same()
    second.assert_same()
    both = {part: first.report[part] + second.report[part] for part in ("symbols", "layers")}
    assert_as_in_the_table(ON_TWO_RANKS[name], both)
    _assert_nothing_is_to_be_removed(both)
