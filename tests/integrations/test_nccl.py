"""Two ranks that replay their layers: over NCCL on one GPU, or without a GPU over gloo, with emulated graphs.

NCCL refuses two ranks on one GPU unless they claim other hosts, and they then talk over loopback.
"""

import socket
import subprocess
import sys
import time

import pytest
import torch

from tests.integrations.nccl_jobs import JOBS
from tests.integrations.runs import BODY
from tests.integrations.test_distributed import VARIABLES
from tests.support.compare import kernel_calls
from tests.support.processes import REPOSITORY, clean_environment

ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "MASTER_ADDR": "127.0.0.1"}
JOB_SECONDS = 120  # The first job's time includes starting Python and compiling the kernels.


class Launch:
    """Two ranks that run jobs in order. A failure stops both, since the other would wait for it in a collective."""

    def __init__(self, folder, arguments):
        self.folder, self.failure, self.processes = folder, None, []
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = VARIABLES | ON_LOOPBACK | {"MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2, "LOCAL_RANK": 0}
        for rank in range(2):
            variables = clean_environment(**shared, RANK=rank, NCCL_HOSTID=f"rank{rank}", PYTHONFAULTHANDLER=1)
            # A pipe would stay open for as long as any of a rank's data loaders lived.
            with open(folder / f"{rank}.log", "w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                command = [sys.executable, *map(str, arguments)]
                self.processes.append(subprocess.Popen(command, cwd=REPOSITORY, env=variables, **streams))

    def outcomes(self, name, seconds=JOB_SECONDS):
        """Waits for both ranks' comparisons."""
        if self.failure is not None:
            pytest.fail(f"{name} was not run, because {self.failure}", pytrace=False)
        found, deadline = {}, time.monotonic() + seconds
        while len(found) < 2:
            for rank in {0, 1} - found.keys():
                code, path = self.processes[rank].poll(), self.folder / f"{name}.{rank}.pt"
                if path.exists():
                    found[rank] = torch.load(path, weights_only=False)
                    if isinstance(found[rank], str):
                        self._fail(f"{name} raised on rank {rank}", found[rank])
                elif code is not None:
                    self._fail(f"rank {rank} exited with {code} during {name}")
            if len(found) < 2 and time.monotonic() > deadline:
                self._fail(f"{name} did not finish in {seconds} s")
            time.sleep(0.1)
        return found[0], found[1]

    def finish(self):
        try:
            codes = [process.wait(JOB_SECONDS) for process in self.processes]
        except subprocess.TimeoutExpired:
            self._fail("the ranks did not exit")
        if any(codes):
            self._fail(f"the ranks exited with {codes}")

    def stop(self):
        """On SIGTERM a rank of `nccl_jobs` prints where its threads are."""
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()

    def _fail(self, failure, details=""):
        self.failure = failure
        self.stop()
        logs = [f"rank {rank}:\n{(self.folder / f'{rank}.log').read_text()[-8000:]}" for rank in range(2)]
        pytest.fail("\n".join([failure, details, *logs]), pytrace=False)


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    """One launch runs all the selected jobs, and no others. Each test waits only for its own."""
    folder = tmp_path_factory.mktemp("ranks")
    tests = [item for item in request.session.items if item.path == request.path and "launched" in item.fixturenames]
    names = [item.callspec.params["name"] for item in tests]
    launch = Launch(folder, ["-m", "tests.integrations.nccl_jobs", folder, *names])
    try:
        yield launch
        if launch.failure is None and (folder / f"{names[-1]}.0.pt").exists():
            launch.finish()
    finally:
        launch.stop()


def test_each_name_selects_only_its_own_job():
    assert not [(name, other) for name in JOBS for other in JOBS if name != other and name in other]


@pytest.mark.parametrize(
    ("code", "message"), [("import time; time.sleep(60)", "did not finish"), ("raise SystemExit(3)", "exited with 3")]
)
def test_a_stuck_or_dead_rank_stops_the_launch(tmp_path, code, message):
    launch = Launch(tmp_path, ["-S", "-c", code])
    with pytest.raises(pytest.fail.Exception, match=message):
        launch.outcomes("first", 0 if "sleep" in code else JOB_SECONDS)
    with pytest.raises(pytest.fail.Exception, match="second was not run"):
        launch.outcomes("second")
    assert None not in [process.poll() for process in launch.processes]


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_two_ranks_with_their_own_padding_train_as_in_stock(launched, name):
    for rank, outcome in enumerate(launched.outcomes(name)):
        outcome.assert_same()
        assert "collectives" not in outcome.ours or outcome.ours["collectives"].all()
        outcome.assert_ran(*BODY, *["lora"] * ("lora" in name))
        outcome.assert_fused()
        outcome.assert_skipped_padding()
        stays_eager = name.endswith("-one-rank") and rank == 1
        assert bool(kernel_calls(outcome.report)["replay"]) != stays_eager, outcome.reasons("replay")
