"""What HookCallback adds to Keras' iteration when no hook is due, on the job of small.py.

python bridges_keras.py jax|torch [cpu-time]

Keras also runs twice alone: the second shows what the method cannot tell apart. With `cpu-time`
it takes the process's CPU time, which a busy machine disturbs less.
"""

import os
import sys
import time
from functools import partial

os.environ["KERAS_BACKEND"] = sys.argv[1]

import keras
import timing
from small import X, Y
from timing import one_core, quiet, show, take_turns

from hookcore.backends.keras import HookCallback
from hookcore.hooks import EvalHook


class Listening(keras.callbacks.Callback):
    """Keras calls it after each step, and then starts no thread for its callbacks."""

    def on_train_batch_end(self, batch, logs=None):
        pass


def bridge():
    return HookCallback([EvalHook(10**9)])


def in_keras(batches, callbacks=()):
    dense, loss = keras.layers.Dense, keras.losses.SparseCategoricalCrossentropy(True)
    network = keras.Sequential([keras.Input((64,)), dense(64, "tanh"), dense(10)])
    network.compile(keras.optimizers.Adam(1e-4), loss)
    network.fit((it for it in batches), shuffle=False, verbose=0, callbacks=list(callbacks))


if __name__ == "__main__":
    quiet()
    one_core()
    if sys.argv[2:] == ["cpu-time"]:
        timing.perf_counter = time.process_time
    loops = {
        "Keras": in_keras,
        "Keras again": in_keras,
        "with HookCallback": partial(in_keras, callbacks=[bridge()]),
        "with an empty callback of its own": partial(in_keras, callbacks=[Listening()]),
        "with both": partial(in_keras, callbacks=[Listening(), bridge()]),
    }
    show(
        f"One iteration in Keras on {sys.argv[1]}", take_turns(loops, (X, Y), 16, 11, 16), digits=3
    )
