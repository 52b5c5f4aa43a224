"""Kill a training process with SIGKILL, start it again, and end with identical weights.

python examples/kill_and_resume.py torch paddle jax
"""

import argparse
import logging
import multiprocessing
import signal
import sys
import tempfile
import time

from digits import BACKENDS, load_data, make_trainer

from hookcore import Hook
from hookcore.hooks import CheckpointHook


class WaitToBeKilled(Hook):
    """Holds the run in mid-epoch, which is otherwise over before anyone could kill it."""

    def __init__(self, ready):
        super().__init__()
        self.ready = ready

    def after_train_iter(self, trainer):
        if trainer.step == 130:
            self.ready.set()
            time.sleep(600)


def train(backend, work_dir=None, ready=None):
    logging.disable(logging.INFO)
    hooks = [CheckpointHook(every=50)] if work_dir else []
    trainer = make_trainer(backend, work_dir, hooks + ([WaitToBeKilled(ready)] if ready else []))
    trainer.fit(*load_data(), max_epochs=4)  # resumes by itself if work_dir has a checkpoint
    return trainer


def bits(trainer):
    return {name: weight.tobytes() for name, weight in trainer.get_weights().items()}


def survives_a_kill(backend, work_dir):
    processes = multiprocessing.get_context("spawn")
    ready = processes.Event()
    child = processes.Process(target=train, args=(backend, work_dir, ready), daemon=True)
    child.start()
    unbroken = train(backend)
    while child.is_alive() and not ready.wait(0.1):
        pass
    child.kill()
    child.join()
    if not ready.is_set() or child.exitcode != -signal.SIGKILL:
        sys.exit(f"{backend}: the child ended by itself, with code {child.exitcode}.")
    print(f"{backend}: killed process {child.pid} with SIGKILL at step 130")

    resumed = train(backend, work_dir)
    is_same = bits(resumed) == bits(unbroken)
    print(
        f"{backend}: resumed at step {resumed.resume_step} and finished at {resumed.step}; the "
        f"weights are {'identical to' if is_same else 'NOT'} those of an unbroken run"
    )
    return is_same and resumed.resume_step is not None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=BACKENDS)
    for name in parser.parse_args().backends:
        with tempfile.TemporaryDirectory() as folder:
            if not survives_a_kill(name, folder):
                sys.exit(1)
