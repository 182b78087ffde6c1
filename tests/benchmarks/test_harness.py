import fcntl
import sys
import time

import pytest

from benchmarks.harness.jobs import Job
from benchmarks.harness.pool import Pool
from benchmarks.harness.schedule import Scheduler


@pytest.fixture(scope="module")
def pool():
    with Pool(["tests.benchmarks.jobs"], ["rope"], tiny=True) as pool:
        yield pool


def job(name, *arguments, **options):
    return Job(f"tests.benchmarks.jobs:{name}", tuple(map(str, arguments)), **options)


def outcomes(pool, *jobs, timeout=60, **options):
    finished = list(Scheduler(pool, timeout, **options).run(jobs))
    assert len(finished) == len(jobs)
    assert not pool.running()
    return [next(outcome for done, outcome in finished if done is each) for each in jobs]


def test_jobs_prepare_together_then_take_turns_in_processes_of_their_own(pool, tmp_path):
    log = tmp_path / "log"
    results = outcomes(pool, *(job("stages", log, name) for name in "abc"), wave=2)
    lines = log.read_text().splitlines()
    assert sorted(lines[:2]) == ["prepare a", "prepare b"]
    assert lines[2:] == ["warm a", "measure a", "warm b", "measure b", "prepare c", "warm c", "measure c"]
    assert len({outcome.value for outcome in results}) == 3


def test_a_turn_holds_the_lock_and_gives_it_back(pool, tmp_path):
    lock = tmp_path / "lock"
    assert outcomes(pool, job("lock_states", lock), lock=lock)[0].value == [False, True, True]
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_only_our_jobs_see_the_variable(pool):
    stock, ours = outcomes(pool, job("variable", "LIGER_KERNELS"), job("variable", "LIGER_KERNELS", selection="rope"))
    assert (stock.status, stock.value, ours.value) == ("ok", None, "rope")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("selection", [None, "rope"])
def test_background_work_is_paused_while_a_job_measures_and_while_ours_warms_up(pool, tmp_path, selection):
    files = tmp_path / "flag", tmp_path / "pid"
    background, timed = outcomes(
        pool, job("prepare_until", *files, background=True), job("states_of_neighbour", *files, selection=selection)
    )
    assert timed.value == (selection is not None, True)
    assert background.status == "ok"


def test_each_failure_is_recorded_as_what_it_is_and_spares_the_other_jobs(pool):
    died, failed, too_large, fine = outcomes(pool, job("die"), job("fail"), job("out_of_memory"), job("variable", "X"))
    assert (died.status, died.note) == ("error", "the process died")
    assert (failed.status, failed.note) == ("error", "KeyError: 'lost'")
    assert (too_large.status, fine.status) == ("oom", "ok")


def test_a_job_that_hangs_is_ended(pool):
    assert outcomes(pool, job("hang"), timeout=0.3)[0].status == "timeout"


def test_a_job_that_ran_out_of_memory_beside_others_is_run_again_alone(pool, tmp_path):
    assert outcomes(pool, job("out_of_memory", tmp_path / "flag"), job("variable", "X"))[0].value == "fitted"


def test_jobs_past_the_deadline_are_skipped(pool):
    results = outcomes(pool, job("hang"), job("hang", background=True), job("hang"), deadline=time.monotonic() + 0.3)
    assert [outcome.status for outcome in results] == ["skipped"] * 3


def test_jobs_still_run_when_an_import_has_made_forking_unsafe(tmp_path, monkeypatch):
    (tmp_path / "spoils_cuda.py").write_text(
        "import torch\ntorch.cuda.is_available = lambda: True\ntorch.cuda.init = lambda: 1 / 0\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Pool(["spoils_cuda"], tiny=True) as spoilt:
        assert outcomes(spoilt, Job("benchmarks.harness.device:name"))[0].value == "cpu"
