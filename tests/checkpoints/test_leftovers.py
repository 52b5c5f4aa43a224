"""What a killed or damaged run leaves behind, and requests that meet other features."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hookcore._checkpoint.jobs import is_started_again, this_job
from hookcore._cli import main
from hookcore._io import files
from hookcore.conformance._fixtures import On, at_step, dot_trainer, ones, rows
from hookcore.hooks import CheckpointHook, EvalHook, FingerprintHook, LogHook, RollbackHook


@pytest.mark.parametrize("command", ["stop", "eval", "save"])
def test_a_request_from_outside_outlasts_a_rollback(kit, tmp_path, command):
    def ask(trainer):
        if not asking.ident:
            asking.start()
            while not trainer._state.requests.attention:
                time.sleep(0.01)

    codes, evaluated = [], On(after_val_epoch=lambda it: it.step)
    asking = threading.Thread(target=lambda: codes.append(main([command, str(tmp_path)])))
    hooks = RollbackHook(), CheckpointHook(4, background=False), EvalHook(None), evaluated
    trainer = dot_trainer(kit, *hooks, at_step(6, ask, "before_train_iter"), work_dir=tmp_path)
    trainer.fit(rows(*[1] * 6, np.nan, *[1] * 5), ones(1), max_epochs=1)
    asking.join()
    assert (codes, evaluated.seen) == ([0], {"stop": [4], "eval": [4, 11], "save": [11]}[command])


KILLED_TRIAL = """
import os, sys
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, dot_trainer, ones
dies = On(after_checkpoint=lambda *_: os._exit(9))
dot_trainer(load_kit("torch"), dies, work_dir=sys.argv[1]).dry_run(ones(2))
"""


def test_the_next_start_removes_a_killed_trial(any_kit, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_TRIAL, tmp_path / "a"]).returncode == 9
    assert list(tmp_path.glob("a/.trial-*/*/checkpoints/step-*"))
    subprocess.run(["cp", "-r", tmp_path / "a", tmp_path / "b"], check=True)
    dot_trainer(any_kit, work_dir=tmp_path / "a").dry_run(ones(2))
    dot_trainer(any_kit, work_dir=tmp_path / "b").fit(ones(2), max_epochs=1)
    assert not list(tmp_path.glob("*/.trial-*"))


def damaged(content):
    yield from (
        b"",
        b"{}",
        b"[]",
        b"null",
        b"\xff\0",
        b"[" * 100_000,
        b'{"a":' * 900 + b"1" + b"}" * 900,
    )
    yield content[: len(content) // 2]
    for value in (b"null", b'"x"', b"[[]]", b"1e999"):
        for field in re.finditer(rb'": ("[^"]*"|\[[^\]]*\]|[-\d.]+)', content[:700]):
            yield content[: field.start(1)] + value + content[field.end(1) :]
    yield re.sub(rb'("update": "\S+ ).', rb"\1!", content)


@pytest.mark.parametrize(
    "name",
    [
        *("fingerprints.jsonl", "metrics.jsonl", "events.jsonl", "attempts.jsonl"),
        *("run-config.json", ".live"),
    ],
)
def test_a_damaged_small_file_gives_no_traceback(any_kit, tmp_path, name, monkeypatch):
    def fit(run, value, limit):
        alive = at_step(1, lambda it: live.append((it.work_dir / ".live").read_bytes()))
        hooks = FingerprintHook(), LogHook(1), alive
        trainer = dot_trainer(any_kit, *hooks, work_dir=tmp_path / run, config={"a": 1}, seed=0)
        trainer.fit(rows(1, value), max_epochs=limit)

    live, path = [], tmp_path / "a" / name
    fit("a", 1, 1), fit("b", 2, 1)
    monkeypatch.setattr("hookcore._checkpoint.live.time.sleep", bool)
    runs = [str(tmp_path / it) for it in "ab"]
    for at, content in enumerate(damaged(live[0] if name == ".live" else path.read_bytes())):
        path.write_bytes(content)
        assert main(["inspect", runs[0]]) == 0
        # It compares the steps that can still be read, and the runs part only at the last.
        assert main(["diff", *runs]) == 1 or name == "fingerprints.jsonl", content[:300]
        if at < 8:
            fit("a", 1, 1)


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    calls = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda descriptor, command: calls.append(command))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    for platform in ("linux", "darwin"):
        monkeypatch.setattr(files, "sys", SimpleNamespace(platform=platform))
        files.sync(tmp_path)
    assert calls == [51]


TWO_ATTEMPTS = """
import os, sys
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import dot_trainer, ones
trainer = dot_trainer(load_kit("torch"), work_dir=sys.argv[1])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
trainer.fit(ones(1), max_epochs=2 + attempt, resume="restart")
sys.exit(trainer.resume_step != 2)
"""


def test_torchrun_restarts_a_run_once(tmp_path):
    from hookcore.conformance._ranks import free_ports

    (tmp_path / "train.py").write_text(TWO_ATTEMPTS)
    options = ["--max-restarts=1", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    options += [f"--master-port={free_ports(1)[0]}", tmp_path / "train.py", tmp_path / "run"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options], check=True, timeout=200
    )
    assert not list(tmp_path.glob("run/previous-*"))


def test_the_outermost_launcher_says_which_job_it_is(monkeypatch):
    def job(slurm, requeues, torchrun, restarts):
        names = "SLURM_JOB_ID SLURM_RESTART_COUNT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT"
        for name, value in zip(names.split(), (slurm, requeues, torchrun, restarts), strict=True):
            monkeypatch.setenv(name, str(value))
        return json.loads(json.dumps(this_job()))

    first = job(7, 0, "a", 1)
    later = [(7, 1, "b", 0), (7, 0, "a", 2), (7, 0, "b", 2), (7, 0, "a", 0), (8, 1, "a", 2)]
    assert [is_started_again(job(*it), first) for it in later] == [True, True, False, False, False]


@pytest.mark.parametrize("is_late", [False, True])
def test_the_slurm_script_requeues_only_at_the_time_limit(tmp_path, is_late):
    """SLURM's commands are stood in for. As in SLURM, a crash gives srun the code 143."""
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    (tmp_path / "job.sh").write_text(re.search(r"#!/bin/bash\n.*?(?=```)", page, re.DOTALL)[0])
    waits = "touch running; until [ -e signalled ]; do sleep 0.05; done; echo saved >> calls"
    commands = {
        "srun": f"{waits if is_late else 'true'}; exit 143",
        "scancel": "touch signalled",
        "scontrol": "echo $1 >> calls",
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", "job.sh"], cwd=tmp_path, env=environment) as job:
        while is_late and not (tmp_path / "running").exists():
            time.sleep(0.02)
        if is_late:
            job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == (0 if is_late else 143)
    assert (tmp_path / "calls").read_text().split() == ["show", *["saved", "requeue"] * is_late]
