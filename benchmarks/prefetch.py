"""An iteration with and without `prefetch`, on a loader that waits as long as the step computes."""

import statistics
import sys
from time import perf_counter, sleep

import numpy as np
from timing import interleave, quiet, show

from hookcore import Hook
from hookcore.conformance import load_kit

WIDTH, ITERATIONS, ROUNDS = 512, 100, 5
BATCH = np.ones((256, WIDTH), np.float32)


class Waiting:
    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        for _ in range(ITERATIONS):
            sleep(self.seconds)
            yield BATCH


class Timed(Hook):
    def before_train_epoch(self, trainer):
        self.started = perf_counter()

    def after_train_iter(self, trainer):
        trainer.synchronize()  # or JAX would compute while the loader waits, unasked

    def after_train_epoch(self, trainer):
        self.each = (perf_counter() - self.started) / ITERATIONS


if __name__ == "__main__":
    kit, timed = load_kit(sys.argv[1]), Timed()
    quiet()
    layer = (np.eye(WIDTH, dtype=np.float32), np.zeros(WIDTH, np.float32))
    model = kit.mlp([layer] * 3)
    optimizer = kit.optimizer(model, "sgd", 1e-6)
    trainer = kit.trainer(model, optimizer, lambda it, x: it(x).mean(), hooks=[timed])

    def iteration(seconds, prefetch):
        trainer.fit(Waiting(seconds), max_epochs=1, resume=False, prefetch=prefetch)
        return timed.each

    def without_waiting():
        steps.append(iteration(0, 0))
        return steps[-1]

    iteration(0, 0)
    steps = [iteration(0, 0)]  # the machine's speed drifts, and the wait follows it
    contenders = {
        "without prefetch": lambda: iteration(statistics.median(steps), 0),
        "prefetch=2": lambda: iteration(statistics.median(steps), 2),
        "a loader that does not wait": without_waiting,
    }
    show(f"A loader as slow as the step on {sys.argv[1]}", interleave(contenders, ROUNDS), "ms", 3)
