"""Imports a backend once, and then forks a real process for each job on its standard input."""

import importlib
import json
import multiprocessing
import os
import resource
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np

from hookcore import ArrayLoader
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, at_step, mlp_trainer, samples
from hookcore.hooks import CheckpointHook, WatchdogHook

SLOW_IMPORTS = {"torch": "torch._dynamo", "jax": "orbax.checkpoint"}


class Dataset:
    x, y = samples(24)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(event, text, count):
    """Die just before the `count`th file operation of this kind on a path with `text` in it."""
    left = iter(range(count - 1))

    def audit(name, arguments):
        if name == event and text in str(arguments[:2]) and next(left, None) is None:
            die()

    sys.addaudithook(audit)


def hold(path):
    Path(path).touch()
    time.sleep(120)


class LateDataset(Dataset):
    """Its worker begins only once the file `gate` is gone, in which it leaves its id."""

    def __init__(self, gate):
        self.gate = Path(gate)
        os.register_at_fork(after_in_child=self.wait)

    def __setstate__(self, state):  # in a worker that is spawned, or a fork server's
        vars(self).update(state)
        self.wait()

    def wait(self):
        self.gate.with_suffix(".new").write_text(str(os.getpid()))
        self.gate.with_suffix(".new").rename(self.gate)
        while self.gate.exists():
            time.sleep(0.01)


def train(kit, work_dir, *, steps=12, every=2, workers=0, remote=None, **trouble):
    hooks = [CheckpointHook(every, keep=1, remote=remote)] if work_dir else []
    if "die_at" in trouble:
        hooks.append(On(before_run=lambda _: die_at(*trouble["die_at"])))
    if "die_after" in trouble:
        step, seconds = trouble["die_after"]
        hooks.append(at_step(step, lambda _: threading.Timer(seconds, die).start()))
    if "signal_group" in trouble:  # the group is this job's own: see `run`
        step, number = trouble["signal_group"]
        hooks.append(at_step(step, lambda _: os.killpg(os.getpgrp(), number), "before_train_iter"))
    if "watchdog" in trouble:
        hooks.append(WatchdogHook(trouble["watchdog"], abort=True))
    if "hold" in trouble:
        hooks.append(at_step(1, lambda _: hold(trouble["hold"])))
    if "largest_file" in trouble:
        limit = (trouble["largest_file"],) * 2
        hooks.append(On(before_run=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limit)))
    trainer = mlp_trainer(kit, *hooks, dropout=0.2, work_dir=work_dir, default_hooks=False)
    if trouble.get("stream"):
        import torch

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return zip(Dataset.x, Dataset.y, strict=True)

        data = torch.utils.data.DataLoader(Stream(), 4, num_workers=1)
    elif "start_method" in trouble:
        multiprocessing.set_start_method(trouble["start_method"], force=True)
        dataset = LateDataset(trouble["gate"]) if "gate" in trouble else Dataset()
        data = kit.loader(dataset, 4, shuffle=True, workers=1)
    elif workers:
        data = kit.loader(Dataset(), 4, shuffle=True, workers=workers)
    else:
        data = ArrayLoader(samples(24), 4, shuffle=True)
    trainer.fit(data, max_iters=steps)
    if "die_after" in trouble:
        time.sleep(120)  # a quick machine has finished before its time came
    weights = {name: np.asarray(it).tobytes().hex() for name, it in trainer.get_weights().items()}
    return {"weights": weights, "resumed at": trainer.resume_step}


def on_two_ranks(kit, work_dir, remote, **job):
    """PyTorch only. Rank 1 is slow to write, so that it is the one that commits."""
    import torch.distributed

    from hookcore._checkpoint import contents
    from hookcore._checkpoint import remote as remotes

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    other = os.fork()
    rank, meeting = int(other == 0), f"file://{work_dir}-meeting"
    torch.distributed.init_process_group("gloo", meeting, world_size=2, rank=rank)
    if rank == 0:
        try:
            return train(kit, work_dir, remote=remote, **job)
        finally:
            os.waitpid(other, 0)
    write = contents.Snapshot.write
    contents.Snapshot.write = lambda self: (time.sleep(0.2), write(self))
    remotes.Remote._connected = die  # rank 1 has no business with the mirror
    try:
        train(kit, work_dir, remote=remote, **job)
    finally:
        Path(f"{work_dir}-seen by rank 1").write_text(" ".join(os.listdir(remote)))
        os._exit(0)


def run(kit, job, answers):
    os.setsid()
    signal.alarm(200)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print(json.dumps({"pid": os.getpid()}), file=answers, flush=True)
    try:
        result = (on_two_ranks if job.pop("two_ranks", False) else train)(kit, **job)
    except (Exception, KeyboardInterrupt):
        result = {"error": traceback.format_exc()}
    print(json.dumps(result), file=answers, flush=True)
    os._exit(int("error" in result))  # `Preempted` ends the process in Python's own way


def serve(backend):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    kit = load_kit(backend)
    importlib.import_module(SLOW_IMPORTS.get(backend, "os"))
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            run(kit, json.loads(line), answers)
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # which keeps its id taken
        code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        print(json.dumps({"code": code}), file=answers, flush=True)
        # The job's loader workers outlive it until the test has looked, and no longer.
        select.select([sys.stdin], [], [])
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    serve(sys.argv[1])
