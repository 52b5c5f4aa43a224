"""What the scenarios cannot see of `fuse`: calls, compilations, bits and memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hookcore import ArrayLoader, ConfigError, HookcoreWarning
from hookcore.backends.jax import Trainer
from hookcore.backends.jax._fuse import loop as _loop
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, layers, rows, samples
from hookcore.hooks import BackwardHook, LogHook, LrHook, ModelEmaHook

kit = load_kit("jax")


def dot(*hooks, loss_fn=lambda w, x: (w * x).mean(), **options):
    return Trainer(np.zeros(1), optax.sgd(1.0), loss_fn, hooks=hooks, **{"fuse": 4, **options})


def calls(trainer):
    found = re.findall(r"(\d+) calls of ([\d.]+) iterations: (.*)", trainer.describe())
    return {why: (int(count), float(each)) for count, each, why in found}


def test_no_bit_depends_on_where_the_queue_is_cut():
    def loss_fn(model, batch, key, values):
        x = batch[0] + values["noise"] * jax.random.normal(key, batch[0].shape)
        return ((model(x) - batch[1]) ** 2).mean()

    def train(fuse, cuts):
        def look(trainer):
            return trainer.step in cuts and trainer.norms("weights")

        ema = ModelEmaHook(0.9, warmup=True, buffers="average")
        hooks = [
            On(before_train_iter=lambda it: it.set_value("noise", 1 / (1 + it.step))),
            On(0, after_train_iter=look),  # between an update and its average
            On(before_train_iter=lambda it: it.step + 2 in cuts and it.batch),
            LrHook(warmup=9),
            BackwardHook(accumulate=2, clip_norm=0.5),
            ema,
        ]
        model = kit.mlp(layers(4, 32, 2), dropout=0.2, batchnorm=True)
        trainer = Trainer(model, optax.adamw(0.01), loss_fn, hooks=hooks, seed=0, fuse=fuse)
        history = trainer.fit(ArrayLoader(samples(192), 8), max_epochs=2)
        return [dict(history), trainer.get_weights(), trainer.to_numpy(ema.weights())]

    uncut = train(5, ())
    equal(train(5, (1, 2, 6, 13, 20)), uncut)
    equal(train(7, range(99)), uncut)


def test_it_compiles_once_and_ema_and_schedules_leave_the_queue_alone(monkeypatch):
    compiled, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda it: compiled.append(1) or compile(it))
    trainer = dot(ModelEmaHook(0.5), LrHook(factor=lambda t: 0.5**t), LogHook(None))
    trainer.fit(rows(*[1] * 20), max_iters=14)
    assert calls(trainer)["the queue was full"] == (3, 4.0)
    assert "14 iterations in 4 calls" in trainer.describe()
    trainer.fit(rows(*[1] * 20), max_iters=17)
    assert len(compiled) == 1
    close(trainer.model, [-2 + 0.5**16])


@pytest.mark.parametrize(
    ("stage", "why"),
    [
        ("after_train_iter", "Nosy in after_train_iter needed a result"),
        ("before_update", "a hook has before_update (Nosy)"),
    ],
)
def test_describe_names_the_hook_that_empties_the_queue(stage, why):
    nosy = type("Nosy", (On,), {})(**{stage: lambda it: float(it.outputs["loss"])})
    trainer = dot(nosy)
    trainer.fit(rows(1, 2, 3), max_epochs=1)
    assert nosy.seen == [0, -2, -9]
    assert calls(trainer) == {why: (3, 1.0)}


def test_an_error_in_tracing_comes_in_its_own_iteration():
    trainer = dot(loss_fn=lambda w, x: (x @ w).mean())
    with pytest.raises(TypeError, match="dot_general"):
        trainer.fit([*rows(1, 2), np.ones((1, 2), "f4"), *rows(3)], max_epochs=1)
    assert (trainer.step, trainer.model[0]) == (2, -3)


def test_a_callback_runs_in_its_own_iteration():
    seen = []

    def loss_fn(w, x):
        jax.debug.callback(lambda it: seen.append(float(it)), x.sum())
        return (w * x).mean()

    counts = On(after_train_iter=lambda it: jax.effects_barrier() or len(seen))
    dot(counts, loss_fn=loss_fn).fit(rows(1, 2, 3), max_epochs=1)
    assert (seen, counts.seen) == ([1, 2, 3], [1, 2, 3])


def test_a_changed_python_value_reaches_only_later_iterations():
    scale = {"by": 1.0}
    change = On(after_train_iter=lambda it: it.step == 2 and scale.update(by=10.0))
    trainer = dot(change, loss_fn=lambda w, x: scale["by"] * (w * x).mean())
    trainer.fit(rows(1, 2, 3), max_epochs=1)
    assert trainer.model[0] == -33


def test_batches_keep_their_types():
    def loss_fn(w, batch):
        x, number, key = batch
        assert (jnp.ones((), jnp.bfloat16) * number).dtype == jnp.bfloat16
        return (w * x).mean() * number + 0 * jax.random.normal(key)

    trainer = dot(loss_fn=loss_fn)
    kinds = np.ones((1, 1)), jnp.ones((1, 1)), np.ones((1, 1), jnp.bfloat16)
    trainer.fit([(x, 0.5 * at, jax.random.key(at)) for x in kinds for at in (1, 2)], max_epochs=1)
    assert trainer.model[0] == -4.5


def test_large_batches_shorten_the_queue(monkeypatch):
    monkeypatch.setattr(_loop, "MOST_BYTES", 3 * 400)
    trainer = dot(fuse=50)
    trainer.fit(rows(*[1] * 6, size=100), max_epochs=1)
    assert calls(trainer) == {"the queue was full": (2, 3.0)}


def test_a_resume_says_that_fuse_has_changed(tmp_path):
    dot(work_dir=tmp_path).fit(rows(1, 2), max_epochs=1)
    with pytest.warns(HookcoreWarning, match="fuse was on and is off"):
        dot(work_dir=tmp_path, fuse=None).fit(rows(1, 2), max_epochs=2)


@pytest.mark.parametrize("fuse", [0, 2.5, "8"])
def test_fuse_is_a_whole_number(fuse):
    with pytest.raises(ConfigError, match="fuse"):
        dot(fuse=fuse)
