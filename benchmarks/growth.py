"""What a save, an evaluation, a resume and a mirror's upload cost after ten times the run, what
hooks cost with ten times the tensors, and the report."""

import json
import random
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import perf_counter, process_time, sleep, thread_time

from timing import interleave, one_core, quiet, show

ROUNDS = 7


def make_trainer(work_dir, *hooks):
    import long_runs

    return long_runs.make_trainer(work_dir, *hooks)


def ones(count):
    import numpy as np

    return [np.ones((1, 1), np.float32)] * count


def saves(folder):
    """With one step and one evaluation in each epoch, so that the history is long."""
    from hookcore import Hook
    from hookcore.hooks import CheckpointHook, LogHook

    class Timed(Hook):
        def after_train_epoch(self, trainer):
            if trainer.resume_step is not None:
                trainer.request_checkpoint()

        def before_checkpoint(self, trainer, folder):
            self.started = process_time()

        def after_checkpoint(self, trainer, path):
            self.seconds.append(process_time() - self.started)

    def contender(epochs):
        timed = Timed()
        hooks = CheckpointHook(None, background=False), LogHook(None), timed
        trainer, timed.seconds = make_trainer(folder / f"saves-{epochs}", *hooks), []
        trainer.fit(ones(1), ones(1), max_epochs=epochs)

        def five_more():
            trainer.fit(ones(1), ones(1), max_epochs=trainer.finished_epochs + 5)
            return sorted(timed.seconds[-5:])[2]

        return five_more

    contenders = {f"after {it:,} evaluations": contender(it) for it in (500, 5000)}
    show("A save, in CPU time", interleave(contenders, ROUNDS), "ms")


def evaluations(folder):
    """Of 100 metrics, with a folder and no save."""
    from hookcore import Hook
    from hookcore.hooks import CheckpointHook, LogHook

    class Timed(Hook):
        def after_val_epoch(self, trainer):
            trainer.log({f"val/{it}": it for it in range(100)})
            self.readings.append(process_time())

    def contender(epochs):
        timed = Timed()
        hooks = CheckpointHook(None), LogHook(None), timed
        trainer, timed.readings = make_trainer(folder / f"evaluations-{epochs}", *hooks), []
        trainer.fit(ones(2), ones(1), max_epochs=epochs)

        def twenty_more():
            trainer.fit(ones(2), ones(1), max_epochs=trainer.finished_epochs + 21)
            return (timed.readings[-1] - timed.readings[-21]) / 20

        return twenty_more

    contenders = {f"after {it:,} evaluations": contender(it) for it in (500, 5000)}
    show("An epoch with its evaluation, in CPU time", interleave(contenders, ROUNDS), "ms")


def resumes(folder):
    from long_runs import FirstBatch, Interrupt

    from hookcore.hooks import CsvLogHook, LogHook

    def contender(steps):
        work_dir, data = folder / f"resumes-{steps}", ones(1000)
        make_trainer(work_dir, LogHook(1), CsvLogHook(1)).fit(data, max_iters=steps)

        def resume():
            trainer = make_trainer(work_dir, LogHook(1), CsvLogHook(1), Interrupt())
            started = process_time()
            try:
                trainer.fit(data, max_iters=steps + 1)
            except FirstBatch:
                return process_time() - started

        return resume

    contenders = {f"after {it:,} logged rows": contender(it) for it in (1500, 15_000)}
    show("A resume, in CPU time", interleave(contenders, ROUNDS), "ms")


def uploads(folder):
    from long_runs import FirstBatch, Interrupt

    from hookcore import Hook
    from hookcore.hooks import CheckpointHook

    class Timed(Hook):
        """Waits for each upload, and notes the CPU time of the threads that write and upload."""

        def __init__(self, mirror):
            super().__init__()
            self.mirror, self.readings = mirror, []

        def before_train_iter(self, trainer):
            while trainer.step and not list(
                self.mirror.glob(f"step-*0{trainer.step}/manifest.json")
            ):
                sleep(0.02)
            sleep(0.05)
            self.readings.append(process_time() - thread_time())

    def contenders(count, keep):
        own = folder / f"uploads-{count}-{keep}"
        timed = Timed(own / "mirror")

        def make(*hooks):
            saves = CheckpointHook(1, keep=keep, background=False, remote=str(own / "mirror"))
            return make_trainer(own / "run", saves, *hooks)

        def upload():
            trainer, steps[0] = make(timed), steps[0] + 3
            trainer.fit(ones(1000), max_iters=steps[0])
            return timed.readings[-1] - timed.readings[-2]

        def resume():
            trainer, started = make(Interrupt()), (thread_time(), process_time())
            with suppress(FirstBatch):
                trainer.fit(ones(1000), max_iters=10**6)
            return thread_time() - started[0], process_time() - started[1]

        steps = [count]
        make().fit(ones(1000), max_iters=count)
        return upload, resume

    for keep in (3, None):
        each = {f"after {it} checkpoints": contenders(it, keep) for it in (50, 500)}
        resumes = interleave({name: it[1] for name, it in each.items()}, ROUNDS)
        for at, whose in enumerate(("the training thread", "all threads")):
            times = {name: [it[at] for it in found] for name, found in resumes.items()}
            show(f"A resume with a mirror, keep={keep}, in CPU time of {whose}", times, "ms")
        times = interleave({name: it[0] for name, it in each.items()}, 5)
        show(f"A save's write and upload, keep={keep}, in CPU time", times, "ms")


def tensors(folder):
    import torch

    from hookcore.backends.torch import Trainer
    from hookcore.hooks import FreezeHook, LayerStatsHook

    def contender(count, *hooks):
        model = torch.nn.ModuleDict(
            {"body": torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(count // 2))}
        )
        model["head"] = torch.nn.Linear(1, 1)

        def loss_fn(model, x):
            return torch.stack([it.sum() for it in model.parameters()]).sum()

        def fit():
            optimizer, started = torch.optim.SGD(model.parameters(), 0.1), process_time()
            trainer = Trainer(model, optimizer, loss_fn, hooks=hooks, default_hooks=False)
            trainer.fit(ones(2), max_epochs=1)
            return process_time() - started

        return fit

    kinds = {
        "no hook": list,
        "FreezeHook": lambda: [FreezeHook("body", until=1)],
        "LayerStatsHook": lambda: [LayerStatsHook(1)],
    }
    for name, hooks in kinds.items():
        contenders = {f"{it:,} tensors": contender(it, *hooks()) for it in (500, 5000)}
        show(f"Two steps with {name}, in CPU time", interleave(contenders, ROUNDS), "ms")


def report(folder):
    def contender(count, names):
        run = folder / f"{count}-{len(names)}"
        run.mkdir()
        tails = [json.dumps({it: random.random() for it in names})[1:] for _ in range(1009)]
        with (run / "metrics.jsonl").open("w") as file:
            file.writelines(
                f'{{"step": {at}, "epoch": {at // 1000}, {tails[at % 1009]}\n'
                for at in range(1, count + 1)
            )

        def timed():
            started = perf_counter()
            command = [sys.executable, "-m", "hookcore", "report", run, "-o", run / "page.html"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return perf_counter() - started

        return timed

    wide = ("train/loss", "lr", "time/data", "time/step", "time/samples_per_second", "time/left")
    contenders = {
        f"{count:,} rows of {len(names) + 2} numbers": contender(count, names)
        for count, names in ((1000, wide), (10**6, wide[:1]), (10**6, wide))
    }
    show("`hookcore report`, with Python's start", interleave(contenders, ROUNDS), "s")


if __name__ == "__main__":
    if sys.argv[1] != "report":
        one_core()
    quiet()
    with tempfile.TemporaryDirectory() as temporary:
        globals()[sys.argv[1]](Path(temporary))
