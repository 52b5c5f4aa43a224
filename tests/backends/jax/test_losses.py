"""What a loss function reads on JAX: Python values, batches of any form, and precisions."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hookcore import ConfigError, HookcoreWarning
from hookcore.backends.jax import Trainer
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, ones, rows
from hookcore.hooks import BackwardHook, ModelEmaHook

PAIR = np.array([[9.0], [11.0]], "f4")


def line(params, x):
    return (x * params["w"]).mean()


def trainer_of(loss_fn=line, *hooks, optimizer=None, **options):
    return Trainer({"w": jnp.ones(1)}, optimizer or optax.sgd(0.1), loss_fn, hooks=hooks, **options)


# What the loss function reads

SETTINGS = types.SimpleNamespace(kl=0.0)


@jax.jit
def times_the_setting(w):
    return SETTINGS.kl * w


@pytest.mark.parametrize("holder", ["dict", "global", "jitted", "array", "trainer"])
def test_a_python_value_that_changes_reaches_the_compiled_loss(holder):
    settings, array = {"kl": 0.0}, np.zeros(1)
    loss_fn = {
        "dict": lambda p, x: settings["kl"] * p["w"][0],
        "global": lambda p, x: SETTINGS.kl * p["w"][0],
        "jitted": lambda p, x: times_the_setting(p["w"][0]),
        "array": lambda p, x: array[0] * p["w"][0],
        "trainer": lambda p, x: trainer.iter * p["w"][0],
    }[holder]

    def anneal(trainer):
        settings["kl"] = SETTINGS.kl = array[0] = float(trainer.iter)

    trainer = trainer_of(loss_fn, On(before_train_iter=anneal))
    with pytest.warns(HookcoreWarning, match="compiled again.*set_value"):
        history = trainer.fit(ones(2), ones(1), max_epochs=2)
    close([trainer.model["w"][0], *history["val/loss"]], [0.4, 0.9, 1.2])


def test_new_values_and_freezing_by_turns_compile_nothing():
    traces, unread = {"count": 0}, {"key 0": 0, "key 1": 0}

    def loss_fn(params, x, values):
        traces["count"] += 1
        return values["kl"] * (params["a"][0] + params["b"][0]) + unread["key 0"]

    def steer(trainer):
        unread["key 1"] += 1
        trainer.set_value("kl", trainer.iter)
        trainer.set_trainable("a", trainer.iter % 2)

    params, hooks = {"a": jnp.zeros(1), "b": jnp.zeros(1)}, [On(before_train_iter=steer)]
    trainer = Trainer(params, optax.sgd(1.0), loss_fn, hooks=hooks)
    trainer.fit(ones(3), ones(1), max_epochs=2)
    close(trainer.model, {"a": [-9], "b": [-15]})
    assert traces["count"] == 3  # frozen, thawed and evaluating


# Batches and numbers


@dataclasses.dataclass(frozen=True)
class Fields:
    x: object
    name: str = "a text"


class Plain:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("kind", [Fields, Plain, lambda x: types.SimpleNamespace(x=x)])
def test_objects_go_through_jit_and_are_weighted_by_their_samples(kind):
    batches = [kind(np.zeros((3, 1), "f4")), kind(np.full((1, 1), 4, "f4"))]
    trainer = trainer_of(lambda p, it: line(p, it.x), BackwardHook(2))
    close(trainer.evaluate(batches), {"val/loss": 1})
    trainer.fit(batches, max_epochs=1)
    close(trainer.model["w"], [0.9])
    close(trainer.predict(batches, lambda p, it: Fields(it.x + 1))[1].x, [[5]])


def test_ragged_lists_and_stated_sizes_are_counted_and_a_doubt_is_voiced():
    def detection(count, value):
        images = [np.full((3, 2 + at, 4), value, "f4") for at in range(count)]
        return images, [{"boxes": np.zeros((1 + at, 4))} for at in range(count)]

    trainer = trainer_of(lambda p, it: it[0][0].mean())
    close(trainer.evaluate([detection(3, 0), detection(1, 4)]), {"val/loss": 1})
    graphs = [
        types.SimpleNamespace(x=np.full((5, 1), x), num_graphs=n) for x, n in ((0, 3), (4, 1))
    ]
    close(trainer_of(lambda p, it: it.x.mean()).evaluate(graphs), {"val/loss": 1})


@pytest.mark.parametrize(("accumulate", "watched"), [(1, False), (1, True), (2, False)])
def test_a_mean_of_nothing_changes_nothing(accumulate, watched):
    def loss_fn(params, mask, state):
        loss = (params["w"] * mask).sum() / mask.sum()
        return {"loss": loss, "weight": mask.sum(), "state": state + loss}

    hooks = [BackwardHook(accumulate), *[On(before_update=lambda it: None)] * watched]
    trainer = trainer_of(loss_fn, *hooks, optimizer=optax.sgd(0.1, 0.9), state=0.0)
    trainer.fit(rows(1, 0, 0, 0), max_epochs=1)
    close([trainer.model["w"][0], trainer.state], [0.9, 1])


def test_half_precision_rounds_the_models_inputs_and_not_the_targets():
    seen = {}

    def loss_fn(params, batch):
        x, y, t = batch
        seen.update(product=(product := x @ params["w"]).dtype)
        time = t.astype(jnp.float32)
        steered = (time.astype(x.dtype) * params["w"]).mean()
        widened = (y.astype(jnp.float32) - product).mean()
        return {"loss": (y - product).mean(), "widened": widened, "t": time[0], "other": steered}

    batch = np.zeros((2, 1), "f4"), np.full(2, 1001, "f4"), np.full(2, 999, "f4")
    history = trainer_of(loss_fn, precision="bf16").fit([batch], [batch], max_epochs=1)
    names = ("train/loss", "val/loss", "val/widened", "val/t")
    equal([history[it][0] for it in names], [1001, 1001, 1001, 999])
    assert seen["product"] == jnp.bfloat16


def test_half_precision_asks_for_a_cast_rather_than_round_the_targets():
    def error(cast):
        def loss_fn(params, batch):
            x, y = batch
            return jax.lax.sub(y, cast(x @ params["w"])).mean()

        batch = np.full((2, 1), 1000, "f4"), np.full(2, 1001, "f4")
        return trainer_of(loss_fn, precision="bf16").evaluate([batch])["val/loss"]

    with pytest.raises(ConfigError, match=r"output\.astype\(jnp\.float32\)"):
        error(lambda it: it)
    assert error(lambda it: it.astype(jnp.float32)) == 1


def test_targets_in_a_loop_or_times_a_constant_are_not_rounded():
    def loss_fn(params, batch):
        x, y = batch
        body = lambda it: (it[0] + 1, it[1] * params["w"], it[2])  # noqa: E731
        _, output, looped = jax.lax.while_loop(lambda it: it[0] < 2, body, (0, x, y))
        assert output.dtype == jnp.bfloat16
        return (looped - output).mean() + (y @ np.ones(1, "f4") - 1000).mean()

    batch = np.full((2, 1), 1000, "f4"), np.full((2, 1), 1001, "f4")
    assert trainer_of(loss_fn, precision="bf16").evaluate([batch]) == {"val/loss": 2}


def test_float64_stays_float64():
    with jax.enable_x64():
        data = [np.full((2, 1), 1 + 1e-10)]
        trainer = trainer_of(optimizer=optax.inject_hyperparams(optax.sgd)(0.1))
        assert trainer.evaluate(data) == {"val/loss": 1 + 1e-10}
        trainer.fit(data, max_epochs=1)
        assert abs(trainer.model["w"][0] - 0.89999999999) < 1e-15


def test_large_numbers_do_not_overflow_in_a_window_or_a_norm():
    trainer = trainer_of(lambda p, x: {"loss": line(p, x), "big": 1e37}, BackwardHook(2))
    assert trainer.fit(rows(1, 1, size=64), max_epochs=1)["train/big"] == pytest.approx([1e37])
    trainer.set_weights({"w": np.array([1e30])})
    assert trainer.norms("weights") == pytest.approx({"w": 1e30})


@pytest.mark.parametrize("given", [True, False])
def test_a_mesh_with_explicit_axes(given):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))
    loss_fn = lambda params, x: (x @ params["w"]).mean()  # noqa: E731
    early = trainer_of(loss_fn, device=mesh)
    with jax.set_mesh(mesh):
        inside = trainer_of(loss_fn, ModelEmaHook(), device=mesh if given else "auto")
        for trainer in (inside, early):
            trainer.fit(rows(1, 1, 1, 1, size=2), ones(1), max_epochs=1)
            close(trainer.get_weights(), {"w": [0.6]})
