"""A recording is a folder with one JSON file for each model type. Worker processes add those that it lacks."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import REPOSITORY, clean_environment


def read(folder, model_type):
    path = folder / f"{model_type}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else None


def write(folder, model_type, record):
    draft = folder / f"{model_type}.draft"
    draft.write_text(json.dumps(record, indent=1), "utf-8")
    draft.replace(folder / f"{model_type}.json")


def claim(folder, origin):
    """Bits compare only between runs with the same libraries and hardware, so a folder says what it holds."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "origin.txt"
    if path.exists() and (found := path.read_text("utf-8")) != origin:
        raise ValueError(f"{folder} holds a recording of {found}, not of {origin}; delete it or name another folder")
    path.write_text(origin, "utf-8")


def commit_of(revision):
    command = ["git", "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}"]
    if commit := subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout.strip():
        return commit
    raise ValueError(f"this checkout has no commit {revision!r}; in a shallow clone, run `git fetch --unshallow`")


def record_commit(commit, folder, model_types, workers):
    with tempfile.TemporaryDirectory() as root:
        archive = Path(root, "package.tar")
        subprocess.run(["git", "archive", "--output", archive, commit, "liger_autopatch"], cwd=REPOSITORY, check=True)
        with tarfile.open(archive) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(root)
        record_package(Path(root), folder, model_types, workers)


def record_package(root, folder, model_types, workers):
    """Records with the `liger_autopatch` under `root`, and with this checkout's tests."""
    for marker in folder.glob("*.started"):  # left by an interrupted run
        marker.unlink()
    missing = [model_type for model_type in model_types if read(folder, model_type) is None]
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda first: _run_worker(root, folder, missing[first::workers]), range(workers)))


def _run_worker(root, folder, model_types):
    """A type that brings its process down is recorded as that, and a new process takes the rest."""
    variables = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1, "LIGER_LOG": "quiet"}
    environment = clean_environment(PYTHONPATH=os.pathsep.join([str(root), str(REPOSITORY)]), **variables)
    while model_types:
        command = [sys.executable, "-m", "tests.release.worker", folder, *model_types]
        status = subprocess.run(command, cwd=root, env=environment).returncode
        if not (folder / f"{model_types[0]}.started").exists() and read(folder, model_types[0]) is None:
            raise RuntimeError(f"the package in {root} cannot be recorded; the error is above")
        for model_type in model_types:
            if (marker := folder / f"{model_type}.started").exists():
                write(folder, model_type, {"its process": {"error": f"exit status {status}", "traceback": ""}})
                marker.unlink()
        model_types = [model_type for model_type in model_types if read(folder, model_type) is None]
