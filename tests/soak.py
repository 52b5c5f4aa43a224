"""Hits seeded runs with faults at random moments. Each must end as the unbroken run does.

python tests/soak.py [--faults 200] [--seed N] [torch paddle jax]

A failure keeps its folder and prints the seed that repeats its faults, though not their timing.
"""

import argparse
import csv
import json
import os
import random
import resource
import runpy
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
SIGNALS = ["SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"]
FAULTS = [*SIGNALS, "full disk", "lost mirror"]
EPOCHS, FAULTS_IN_A_RUN = 10, 10


class Samples:
    def __init__(self, is_noisy):
        from hookcore.conformance._fixtures import samples

        (self.x, self.y), self.is_noisy = samples(44), is_noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (random.random() if self.is_noisy else 0), self.y[index]


def strike(fault, folder):
    (folder / "struck").touch()
    if fault == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    elif fault == "lost mirror":  # with all that it held, and the run is killed while it is away
        while (folder / "mirror").is_dir():
            shutil.rmtree(folder / "mirror", ignore_errors=True)
        (folder / "mirror").touch()
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.kill(os.getpid(), getattr(signal, fault))


def attempt(kit, rank, folder, workers, trouble):
    from hookcore import ArrayLoader, hooks, schedules
    from hookcore.conformance._fixtures import On, mlp_trainer, samples

    warnings.filterwarnings("ignore", ".*mirror")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    listed = [
        hooks.BackwardHook(accumulate=2, clip_norm=1.0),
        hooks.LrHook(factor=schedules.cosine(), warmup=3),
        hooks.ModelEmaHook(0.8),
        hooks.ReduceLrOnPlateauHook("val/loss", "min", 0.9, patience=1),
        hooks.EvalHook(4),
        hooks.CheckpointHook(3, 2, "val/loss", "min", remote=folder / "mirror", remote_timeout=1),
        hooks.LogHook(2),
        hooks.CsvLogHook(1),
        On(after_iter=lambda _: time.sleep(0.002)),
    ]
    if trouble:
        timer = threading.Timer(trouble["seconds"], strike, [trouble["fault"], folder])
        timer.daemon, count = True, iter(range(10**6))

        def arm(trainer):
            if next(count) == trouble["steps"] and rank == trouble["rank"]:
                timer.start()

        listed.append(On(before_run=arm, after_train_iter=arm))
    trainer = mlp_trainer(kit, *listed, dropout=0.2, batchnorm=True, work_dir=folder / "run")
    size = 4 // trainer.world_size
    if kit.loader_is_seeded:
        data = kit.loader(Samples(is_noisy=True), size, shuffle=True, workers=workers)
    else:
        data = ArrayLoader(samples(44), size, shuffle=True)
    history = trainer.fit(data, ArrayLoader(samples(12, seed=2), 2), max_epochs=EPOCHS)
    weights = {name: it.tobytes().hex() for name, it in trainer.get_weights().items()}
    if trainer.is_main and not trouble:
        (folder / "end.json").write_text(json.dumps([weights, history, history.steps]))


def launch(kit, world_size, folder, workers, trouble):
    """As a launcher would: once a rank has failed, the others get a moment and are then killed."""
    from hookcore.conformance._ranks import Ranks

    folder.mkdir(exist_ok=True)
    if (folder / "mirror").is_file():
        (folder / "mirror").unlink()
    with closing(Ranks(kit, world_size)) as ranks:
        ranks.send(sys.modules["soak"].attempt, (folder, workers, trouble), True)
        deadline, codes = time.monotonic() + 180, {}
        while len(codes) < world_size and time.monotonic() < deadline:
            for rank, process in enumerate(ranks._processes):
                try:
                    codes[rank] = process.wait(0.02)
                except Exception:
                    continue
                if codes[rank] not in (0, 143):
                    deadline = min(deadline, time.monotonic() + 0.5)
        was_struck = (folder / "struck").exists()
        (folder / "struck").unlink(missing_ok=True)
        if not codes or (any(codes.values()) and not was_struck):
            raise ranks._failure(f"Without a fault, or after {trouble}, the ranks gave {codes}.")
        return was_struck


def outcome(folder):
    from hookcore.conformance._fixtures import logged_rows

    with (folder / "run/metrics.csv").open() as file:
        table = [
            {k: it for k, it in row.items() if "time/" not in k} for row in csv.DictReader(file)
        ]
    return [json.loads((folder / "end.json").read_text()), logged_rows(folder / "run"), table]


def soak(backend, faults, seed, root):
    from hookcore.conformance import load_kit
    from hookcore.conformance._expect import equal

    kit, unbroken, counts = load_kit(backend), {}, Counter()
    while counts.total() < faults:
        draw, folder = random.Random(seed), root / f"{backend}-{seed}"
        setting = world_size, workers = [(1, 0), (2, 0), (1, 2 * kit.loader_is_seeded)][seed % 3]
        try:
            if setting not in unbroken:
                launch(kit, world_size, root / f"{backend}-unbroken-{seed}", workers, None)
                unbroken[setting] = outcome(root / f"{backend}-unbroken-{seed}")
            for _ in range(FAULTS_IN_A_RUN):
                trouble = {
                    "fault": draw.choice(FAULTS),
                    "rank": draw.randrange(world_size),
                    "steps": draw.randrange(8),
                    "seconds": draw.uniform(0, 0.03),
                }
                was_struck = launch(kit, world_size, folder, workers, trouble)
                counts[f"{trouble['fault']} on {world_size}"] += was_struck
            launch(kit, world_size, folder, workers, None)
            equal(outcome(folder), unbroken[setting], "the weights, history and logs")
        except AssertionError as failure:
            sys.exit(f"{failure}\nFailed: {backend} --seed {seed}. Its folder is {folder}.")
        shutil.rmtree(folder)
        seed += 1
    print(
        f"{backend}: {counts.total()} faults, all exact: {dict(sorted(counts.items()))}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["torch", "paddle", "jax"])
    parser.add_argument("--faults", type=int, default=200, help="at least, on each backend")
    parser.add_argument("--seed", type=int, default=0)
    options, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="hookcore-soak-"))
    os.environ.update(
        OMP_NUM_THREADS="1",
        JAX_COMPILATION_CACHE_DIR=str(root / "compiled"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    with runpy.run_path(str(HERE / "warm_ranks.py"))["forking"]():
        for backend in options.backends:
            soak(backend, options.faults, options.seed, root)
    shutil.rmtree(root)


if __name__ == "__main__":
    sys.path.append(sys.path.pop(0))  # the folders in tests/ are named like packages
    import soak as importable  # the ranks find `attempt` by this name

    importable.main()
