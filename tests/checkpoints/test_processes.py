"""Real processes that are killed, signalled, short of disk, or in each other's way."""

import functools
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from hookcore import CheckpointError
from hookcore._checkpoint.lock import locked
from hookcore._checkpoint.store import Store
from hookcore._cli import main

KILLED = -signal.SIGKILL


class Children:
    def __init__(self, backend, cache):
        self.backend = backend
        self.workers = 0 if backend == "jax" else 2  # JAX has no loader of its own
        command = [sys.executable, Path(__file__).with_name("forking_child.py"), backend]
        compiles_once = {
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self.server = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | compiles_once,
        )
        self._unbroken = {}

    def start(self, work_dir, **job):
        job = json.dumps({"work_dir": work_dir, **job}, default=str)
        print(job, file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())["pid"]

    def wait(self):
        result = {}
        while "code" not in result:
            result.update(json.loads(self.server.stdout.readline()))
        return result

    def run(self, work_dir, **job):
        self.start(work_dir, **job)
        return self.wait()

    def finish(self, work_dir, *, workers=0, **job):
        """Run to the end, which must be that of an unbroken run, and return the resumed step."""
        if workers not in self._unbroken:
            self._unbroken[workers] = self.run(None, workers=workers)["weights"]
        result = self.run(work_dir, workers=workers, every=None, **job)
        assert result.get("weights") == self._unbroken[workers], result
        return result["resumed at"]


def on(backend):
    """On one worker, so that each backend's server starts once."""
    return pytest.param(backend, marks=pytest.mark.xdist_group(f"children-{backend}"))


@pytest.fixture(scope="module")
def children_of(tmp_path_factory):
    @functools.cache
    def started(backend):
        children = Children(backend, tmp_path_factory.mktemp("compiled"))
        servers.enter_context(children.server)
        return children

    with ExitStack() as servers:
        yield started


@pytest.fixture(params=[on("torch"), on("paddle"), on("jax")])
def children(request, children_of):
    return children_of(request.param)


def names_in(work_dir):
    return sorted(os.listdir(work_dir / "checkpoints"))


def test_sigkill_while_writing_committing_pruning_and_at_random_times(children, tmp_path):
    draw = random.Random(children.backend)
    moments = [  # and what shows that the kill fell there
        ({"die_at": ["open", ".partial-00000004", draw.randint(1, 4)]}, ".partial-00000004"),
        ({"die_at": ["os.rename", "checkpoints/step-00000004", 1]}, ".partial-00000004"),
        ({"die_at": ["os.remove", "state.json", 1]}, ".trash-"),
        ({"die_after": [6, draw.uniform(0, 0.01)], "steps": 7}, None),
        ({"die_after": [8, draw.uniform(0, 0.05)], "steps": 11}, None),
    ]
    for moment, leftover in moments:
        result = children.run(tmp_path, **moment)
        assert result["code"] == KILLED, result
        assert not leftover or any(name.startswith(leftover) for name in names_in(tmp_path))
        assert main(["verify", str(tmp_path)]) == 0
    assert children.finish(tmp_path) >= 4
    assert names_in(tmp_path) == ["step-00000012"]


def test_a_write_that_the_system_refuses_keeps_the_checkpoint_before(children, tmp_path):
    children.run(tmp_path, steps=2)
    result = children.run(tmp_path, largest_file=100)
    assert "the checkpoint of step 4" in result["error"]
    assert "File too large" in result["error"]
    assert names_in(tmp_path) == ["step-00000002"]
    assert main(["verify", str(tmp_path)]) == 0


def test_sigterm_to_the_whole_group_saves_mirrors_and_exits_with_143(children, tmp_path):
    job = {"workers": children.workers, "remote": tmp_path / "mirror"}
    result = children.run(tmp_path / "a", every=None, signal_group=[2, signal.SIGTERM], **job)
    assert result["code"] == 143, result
    assert names_in(tmp_path / "a") == ["step-00000003"]
    assert children.finish(tmp_path / "b", **job) == 3


def test_ctrl_c_in_a_terminal_saves_although_the_workers_get_it_too(children, tmp_path):
    workers = children.workers
    result = children.run(tmp_path, every=None, workers=workers, signal_group=[1, signal.SIGINT])
    assert result["error"].endswith("KeyboardInterrupt\n"), result
    assert names_in(tmp_path) == ["step-00000002"]


def test_a_live_process_holds_its_folder_and_a_dead_one_does_not(children, tmp_path):
    workers = 2 if children.backend == "torch" else 0  # which outlive their parent for a while
    pid = children.start(tmp_path, hold=tmp_path / "holding", workers=workers)
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / "holding").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        with pytest.raises(CheckpointError, match=f"in use .*process {pid}"), locked(tmp_path):
            pass
    finally:
        os.kill(pid, signal.SIGKILL)
        assert children.wait()["code"] == KILLED
    with locked(tmp_path):
        assert f"process {os.getpid()}" in children.run(tmp_path)["error"]
    assert Store(tmp_path / "checkpoints").steps() == []


@pytest.mark.parametrize("children", [on("torch")], indirect=True)
def test_rank_0_mirrors_what_rank_1_commits_and_both_wait_for_it(children, tmp_path):
    job = {"two_ranks": True, "remote": tmp_path / "mirror", "every": None}
    result = children.run(tmp_path / "a", signal_group=[2, signal.SIGTERM], **job)
    assert result["code"] == 143, result
    assert (tmp_path / "a-seen by rank 1").read_text() == "step-00000003"
    assert children.run(tmp_path / "b", steps=4, **job).get("resumed at") == 3
    assert (tmp_path / "b-seen by rank 1").read_text() == "step-00000004"


@pytest.mark.xdist_group("children-torch")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_the_workers_of_a_stream_outlive_a_signal_to_the_group(children_of, tmp_path, number):
    job = {"stream": True, "every": None, "signal_group": [3, int(number)]}
    result = children_of("torch").run(tmp_path, **job)
    assert (result["code"], names_in(tmp_path)) == (143, ["step-00000004"]), result


@pytest.mark.parametrize("backend", [on("torch"), on("paddle")])
def test_workers_end_with_a_run_that_is_killed(children_of, backend, tmp_path):
    children = children_of(backend)
    pid = children.start(tmp_path, workers=2, hold=tmp_path / "held")
    while not (tmp_path / "held").exists():
        time.sleep(0.01)
    workers = psutil.Process(pid).children()
    os.kill(pid, signal.SIGKILL)
    children.wait()
    assert len(workers) >= 2 and all_end(workers)


def all_end(workers):
    def is_running(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, workers))


@pytest.mark.xdist_group("children-torch")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_that_begins_after_its_run_was_killed_ends(children_of, method, tmp_path):
    children, gate = children_of("torch"), tmp_path / "gate"
    pid = children.start(None, start_method=method, gate=gate)
    while not gate.exists():
        time.sleep(0.01)
    workers = psutil.Process(pid).children(recursive=True)
    assert int(gate.read_text()) in [it.pid for it in workers]
    os.kill(pid, signal.SIGKILL)
    children.wait()
    gate.unlink()
    assert all_end(workers)


@pytest.mark.xdist_group("children-torch")
def test_a_fork_servers_worker_lives_as_long_as_its_run(children_of):
    result = children_of("torch").run(None, start_method="forkserver", steps=6)
    assert result["code"] == 0, result


@pytest.mark.xdist_group("children-torch")
def test_the_watchdog_ends_a_run_that_hangs(children_of, tmp_path):
    result = children_of("torch").run(tmp_path, watchdog=2, hold=tmp_path / "held")
    assert result == {"code": 1}
    assert " in hold" in (tmp_path / "watchdog-rank-0.txt").read_text()
