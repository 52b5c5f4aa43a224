"""Any model, container, optimizer, schedule, window and stop: resumed, it is the plain loop."""

import collections
import dataclasses
import tempfile

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hookcore._data.batches import map_batch
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import layers, samples
from hookcore.hooks import BackwardHook, LrHook

Named = collections.namedtuple("Named", "x y")
Fields = dataclasses.make_dataclass("Fields", ["x", "y"])
CONTAINERS = {
    "tuple": (lambda x, y: (x, y), lambda it: it),
    "named": (Named, lambda it: it),
    "dataclass": (Fields, lambda it: (it.x, it.y)),
    "nested": (lambda x, y: {"in": {"x": x}, "y": [y]}, lambda it: (it["in"]["x"], it["y"][0])),
}
CURVES = {"none": lambda t: 1.0, "factor": lambda t: 1 / (1 + t), "native": lambda t: 0.5**t}


def plain_loop(kit, model, loss_fn, windows, kind, curve):
    """The framework's forward and backward passes, and the optimizers' textbook rules."""
    reader = kit.trainer(model, None, None)
    weights, moments = reader.get_weights(), collections.defaultdict(lambda: (0.0, 0.0))
    for t, window in enumerate(windows):
        # The gradient is what one step of SGD at the rate 1 takes off, on a window's samples.
        kit.plain_loop(model, kit.optimizer(model, "sgd", 1.0), loss_fn, [window])
        stepped, rate = kit.trainer(model, None, None).get_weights(), 0.05 * curve(t)
        for name, w in weights.items():
            gradient, (first, second) = w - stepped[name], moments[name]
            if kind == "adamw":
                first, second = moments[name] = (
                    0.9 * first + 0.1 * gradient,
                    0.999 * second + 0.001 * gradient**2,
                )
                size = np.sqrt(second / (1 - 0.999 ** (t + 1))) + 1e-8
                gradient = first / (1 - 0.9 ** (t + 1)) / size + 0.01 * w
            elif kind == "momentum":
                gradient, _ = moments[name] = 0.9 * first + gradient, 0.0
            weights[name] = (w - rate * gradient).astype("f4")
        (setter := kit.trainer(model, None, None)).set_weights(weights)
        model = setter.model
    return weights


@settings(max_examples=12)
@given(
    widths=st.sampled_from([(4, 2), (4, 3, 2), (4, 3, 3, 2)]),
    container=st.sampled_from(list(CONTAINERS)),
    kind=st.sampled_from(["sgd", "momentum", "adamw"]),
    schedule=st.sampled_from(list(CURVES)),
    accumulate=st.integers(1, 3),
    stop=st.integers(1, 3),
)
def test_a_resumed_run_is_the_plain_loop(kit, widths, container, kind, schedule, accumulate, stop):
    wrap, unwrap = CONTAINERS[container]
    x, y = samples(11)

    def run(work_dir, limit):
        model = kit.mlp(layers(*widths))
        optimizer = kit.optimizer(model, kind, 0.05)
        rate = {
            "none": LrHook,
            "factor": lambda: LrHook(factor=CURVES["factor"]),
            "native": lambda: LrHook(scheduler=kit.halving_scheduler(optimizer, 0.05)),
        }[schedule]()
        hooks = [BackwardHook(accumulate), rate]
        trainer = kit.trainer(
            model,
            optimizer,
            lambda it, batch: error(it, unwrap(batch)),
            hooks=hooks,
            work_dir=work_dir,
        )
        trainer.fit(
            [wrap(x[at : at + 3], y[at : at + 3]) for at in range(0, 11, 3)], max_iters=limit
        )
        return trainer.get_weights()

    def error(model, pair):
        return ((model(pair[0]) - pair[1]) ** 2).mean()

    with tempfile.TemporaryDirectory() as folder:
        run(folder, stop)
        resumed = run(folder, 4)
    equal(resumed, run(None, 4))
    size = 3 * accumulate
    windows = [map_batch(lambda it, at=at: it[at : at + size], (x, y)) for at in range(0, 11, size)]
    wanted = plain_loop(
        kit, kit.mlp(layers(*widths)), error, (windows * 4)[:4], kind, CURVES[schedule]
    )
    close(resumed, wanted, tolerance=2e-4)
