"""linen, Haiku, Equinox and nnx as people write them, and the batches that they are given."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.jax import Trainer
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step, ones, rows
from hookcore.hooks import BackwardHook, CheckpointHook, FreezeHook, ModelEmaHook

PAIR = np.array([[9.0], [11.0]], "f4")


def line(params, x):
    return (x * params["w"]).mean()


def trainer_of(loss_fn=line, *hooks, optimizer=None, **options):
    return Trainer({"w": jnp.ones(1)}, optimizer or optax.sgd(0.1), loss_fn, hooks=hooks, **options)


# State that no gradient trains


def linen_norm():
    layer = linen.BatchNorm(momentum=0.9)
    variables = layer.init(jax.random.key(0), PAIR, use_running_average=False)

    def loss_fn(params, x, state, train):
        given = {"params": params, "batch_stats": state}
        out, new = layer.apply(given, x, not train, mutable=["batch_stats"])
        return {"loss": out.mean(), "state": new["batch_stats"]}

    return variables["params"], variables["batch_stats"], loss_fn


def test_linen_statistics_follow_each_batch_of_a_window_and_are_averaged_and_resumed(tmp_path):
    def run(limit):
        params, state, loss_fn = linen_norm()
        hooks = [BackwardHook(2), ema := ModelEmaHook(0.5, buffers="average", evaluate=False)]
        optimizer = optax.adamw(0.1, weight_decay=0.5)
        trainer = Trainer(params, optimizer, loss_fn, state=state, hooks=hooks, work_dir=tmp_path)
        trainer.fit([PAIR] * 4, max_iters=limit)
        return trainer, ema

    close(run(1)[0].state, {"mean": [1.9], "var": [1]})
    trainer, ema = run(2)
    close(trainer.get_weights("state"), {"state.mean": [3.439], "state.var": [1]})
    close(ema.weights()["state.mean"], [(1.9 / 2 + 3.439) / 2])
    assert list(trainer.parameters()) == ["bias", "scale"]
    trainer.state = {"mean": np.array([8.0]), "var": np.array([4.0])}
    wanted = trainer.model["scale"] + trainer.model["bias"]
    close(trainer.evaluate([PAIR]), {"val/loss": wanted[0]}, tolerance=1e-5)
    close(trainer.state["mean"], [8])


def test_statistics_among_the_parameters_are_refused_unless_they_stay_fixed():
    params, state, loss_fn = linen_norm()
    variables, adamw = {"params": params, "batch_stats": state}, optax.adamw(0.1)

    def whole(variables, x):
        return loss_fn(variables["params"], x, variables["batch_stats"], False)["loss"]

    refused = Trainer(variables, adamw, whole)
    with pytest.raises(ConfigError, match=r"batch_stats.mean.*state=.*trains="):
        refused.fit([PAIR], max_epochs=1)
    equal(refused.get_weights("params.bias"), {"params.bias": np.zeros(1, "f4")})
    nested = {"net": {"params": params, "cache": state}}
    with pytest.raises(ConfigError, match=r"net.cache.mean"):
        Trainer(nested, adamw, lambda it, x: it["net"]["params"]["bias"][0]).fit(
            [PAIR], max_iters=1
        )
    labels = {"params": "on", "batch_stats": "off"}
    for trainer in (
        Trainer(variables, adamw, whole, trains="params"),
        Trainer(variables, adamw, whole, hooks=[FreezeHook("batch_stats")]),
        Trainer(
            variables, optax.partition({"on": adamw, "off": optax.set_to_zero()}, labels), whole
        ),
    ):
        trainer.fit([PAIR], max_epochs=1)
        close(trainer.model["batch_stats"], state)
        close(trainer.model["params"]["bias"], [-0.1], tolerance=1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "state", "message"),
    [
        (lambda p, x, state: line(p, x), None, r"Trainer\(state="),
        (lambda p, x, state: line(p, x), {"n": 0.0}, "must return"),
        (lambda p, x, state: {"loss": line(p, x), "state": {"a": state}}, {"n": 0.0}, "state.a.n"),
        (lambda p, x, state: {"loss": line(p, x), "state": {"n": 0.5}}, {"n": 0}, "cut off"),
    ],
)
def test_state_that_would_be_lost_is_refused(loss_fn, state, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(loss_fn, state=state).fit(ones(1), max_epochs=1)


def test_haiku_equals_its_plain_loop_and_resumes(tmp_path):
    net = hk.transform_with_state(
        lambda x, train: hk.nets.MLP([1])(hk.BatchNorm(True, True, 0.9)(x, train))
    )
    first = params, state = net.init(jax.random.key(0), PAIR, True)

    def loss_fn(params, x, state, train):
        out, state = net.apply(params, state, None, x, train)
        return {"loss": ((out - x) ** 2).mean(), "state": state}

    @jax.jit
    def step(params, state):
        objective = lambda it: tuple(loss_fn(it, PAIR, state, True).values())  # noqa: E731
        gradient, state = jax.grad(objective, has_aux=True)(params)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, gradient), state

    for limit in (1, 2):
        trainer = Trainer(first[0], optax.sgd(0.01), loss_fn, state=first[1], work_dir=tmp_path)
        trainer.fit([PAIR] * 2, max_iters=limit)
        params, state = step(params, state)
    jax.tree.map(close, [trainer.model, trainer.state], [params, state])


class Stateful(eqx.Module):
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(1, "batch", momentum=0.9, mode="ema")
        self.drop = eqx.nn.Dropout(0.5)


def test_equinox_carries_its_state_and_evaluates_in_inference_mode():
    def loss_fn(model, x, state, key):
        out, state = jax.vmap(model.norm, (0, None), (0, None), "batch")(x, state)
        kept = (model.drop(jnp.ones(1000), key=key) ** 2).mean()
        return {"loss": out.mean(), "kept": kept, "state": state}

    model, state = eqx.nn.make_with_state(Stateful)()
    model = eqx.nn.inference_mode(model)  # as after loading
    seen = On(after_val_iter=lambda it: it.model.drop.inference)
    trainer = Trainer(model, optax.sgd(0.0), loss_fn, state=state, hooks=[seen], seed=0)
    history = trainer.fit([PAIR], [PAIR + 2], max_epochs=1)
    close([history["val/kept"], history["val/loss"]], [[1], [2]], tolerance=1e-4)
    assert 1.8 < history["train/kept"][0] < 2.2
    assert seen.seen == [True] and not trainer.model.drop.inference


def test_dropout_in_any_tree_is_off_in_evaluation_and_a_modules_float_is_not_trained():
    class Scaled(eqx.Module):
        w: jax.Array
        scale: float

    tree = {"w": jnp.ones(1), "drop": eqx.nn.Dropout(0.5)}
    squared = lambda it, x, key: (it["drop"](x, key=key) ** 2).mean()  # noqa: E731
    close(Trainer(tree, None, squared).evaluate([np.ones(1000)]), {"val/loss": 1})
    scaled = Trainer(Scaled(jnp.ones(1), 2.0), optax.sgd(0.1), lambda it, x: it.w[0] * it.scale)
    scaled.fit(ones(2), max_epochs=1)
    close([scaled.model.w[0], scaled.model.scale], [0.6, 2])


# nnx


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.w = nnx.Param(jnp.ones(1))

    def __call__(self, x):
        return (self.drop(self.norm(x)) * self.w[...]).mean()


def called(model, x):
    return model(x)


def test_a_loaded_model_wakes_but_for_frozen_statistics_and_a_hooks_choice_is_resumed(tmp_path):
    model = Net()
    model.eval()
    Trainer(model, optax.sgd(0.1), called, trains="w").fit([PAIR], max_epochs=1)
    equal([model.norm.mean[0], model.drop.deterministic], [0, False])
    with pytest.raises(ConfigError, match="whole model is in evaluation mode"):
        Trainer(model.norm, optax.sgd(0.1), lambda it, x: it(x).mean()).fit([PAIR], max_epochs=1)
    Trainer(model.norm, optax.sgd(0.1), lambda it, x, train: it(x).mean()).fit([PAIR], max_iters=1)
    equal(model.norm.mean[0], 0)
    for limit in (2, 3):
        hooks = [at_step(1, lambda it: it.model.norm.eval())]
        trainer = Trainer(Net(), optax.sgd(0.1), called, hooks=hooks, work_dir=tmp_path)
        trainer.fit([PAIR] * 3, [PAIR], max_iters=limit)
    close(trainer.model.norm.mean[0], 1)
    assert not trainer.model.drop.deterministic


def test_evaluation_mode_is_not_refused_where_it_is_the_only_one_or_a_hooks_choice():
    model = nnx.Sequential(nnx.PReLU(), nnx.Dropout(0.5, deterministic=True))
    mean = lambda it, x: it(x).mean()  # noqa: E731
    close(Trainer(model, optax.sgd(0.1), mean).fit([PAIR], max_epochs=1)["train/loss"], [10])
    with pytest.raises(ConfigError, match=r"layers\.1 would stay"):
        Trainer(model, optax.sgd(0.1), lambda it, x, key: mean(it, x)).fit([PAIR], max_epochs=1)
    hooks = [at_step(1, lambda it: it.model.eval())]
    trainer = Trainer(Net().norm, optax.sgd(0.1), mean, hooks=hooks)
    for limit in (2, 3):
        trainer.fit([PAIR] * 3, max_iters=limit)
    close(trainer.model.mean[0], 1)


def test_a_model_that_manages_its_own_modes():
    class Folding(nnx.Module):
        """It folds one weight into the other while it is evaluated, as some adapters do."""

        def __init__(self):
            self.w, self.extra = nnx.Param(jnp.ones(1)), nnx.Param(jnp.ones(1))
            self.is_folded = False

        def train(self):
            self.w[...] -= self.extra[...] * self.is_folded
            self.is_folded = False

        def eval(self):
            self.w[...] += self.extra[...] * (not self.is_folded)
            self.is_folded = True

        def __call__(self, x):
            return self.w[0] + self.extra[0] * (not self.is_folded)

    trainer = Trainer(Folding(), optax.sgd(0.1), called, hooks=[ModelEmaHook(0.5)])
    close(trainer.fit(ones(1), ones(1), max_epochs=2)["val/loss"], [1.9, 1.75])
    close(trainer.get_weights(), {"extra": [0.8], "w": [0.8]})
    trainer.model.eval()
    close([Trainer(trainer.model, None, called).evaluate(ones(1))["val/loss"]], [1.6])
    close([trainer.model(None), trainer.model.is_folded], [1.6, True])


def test_what_the_forward_pass_writes_is_kept_and_what_it_adds_must_not_be_needed():
    def loss_fn(model, x):
        model.teacher[...] = model.w[...]
        model.late = nnx.BatchStat(jnp.zeros(1))
        return model.w[0]

    model = nnx.Dict(w=nnx.Param(jnp.ones(1)), teacher=nnx.Param(jnp.zeros(1)))
    Trainer(model, optax.sgd(0.1), loss_fn, trains="w").fit(ones(3), max_epochs=1)
    close([model.w[0], model.teacher[0]], [0.7, 0.8])

    def counting(model, x):
        model.calls = nnx.BatchStat(1 + (model.calls[...] if hasattr(model, "calls") else 0.0))
        return model.w[0]

    with pytest.raises(ConfigError, match="adds calls"):
        Trainer(model, optax.sgd(0.1), counting).fit(ones(3), max_epochs=1)
    close(model.w[0], 0.7)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_buffers_that_come_and_grow_are_resumed(tmp_path):
    def loss_fn(model, x):
        model.queue.set_value(jnp.concatenate([model.queue[...], x[0]]))
        return model.w[0] * (model.gain[0] if hasattr(model, "gain") else 1)

    add = at_step(1, lambda it: setattr(it.model, "gain", nnx.BatchStat(jnp.full(1, 2.0))))
    for limit in (2, 3):
        model = nnx.Dict(w=nnx.Param(jnp.ones(1)), queue=nnx.BatchStat(jnp.zeros(0)))
        hooks = [add, ema := ModelEmaHook(0.5)]
        trainer = Trainer(model, optax.sgd(0.1), loss_fn, hooks=hooks, work_dir=tmp_path)
        trainer.fit(rows(1, 2, 3), max_iters=limit)
    close(trainer.get_weights(), {"gain": [2], "queue": [1, 2, 3], "w": [0.5]})
    close(ema.weights()["queue"], [1, 2, 3])


def test_a_parameter_that_a_hook_adds_starts_with_fresh_moments_and_is_resumed(tmp_path):
    def grow(trainer):
        if trainer.step >= 2:
            trainer.model.setdefault("a", jnp.ones(1))

    for limit in (3, 4):
        total = lambda params, x: sum(it[0] for it in params.values())  # noqa: E731
        hook = On(after_train_iter=grow, after_resume=grow)
        trainer = trainer_of(total, hook, optimizer=optax.adam(0.1), work_dir=tmp_path)
        trainer.fit(ones(4), max_iters=limit)
    close(trainer.model, {"a": [0.8], "w": [0.6]}, tolerance=1e-5)


def test_a_tied_parameter_answers_to_both_names(tmp_path):
    shared = nnx.Param(jnp.ones(1))
    model = nnx.Dict(a=nnx.Dict(w=shared), b=nnx.Dict(w=shared), c=nnx.Param(jnp.ones(1)))
    hooks = [CheckpointHook(save_frozen=False)]
    loss_fn = lambda it, x: it.a.w[0] + it.b.w[0] + it.c[0]  # noqa: E731
    trainer = Trainer(model, optax.sgd(0.1), loss_fn, hooks=hooks, work_dir=tmp_path)
    trainer.set_trainable("b", False)
    trainer.fit(ones(1), max_epochs=1)
    close(trainer.get_weights(), {"a.w": [1], "c": [0.9]})


def test_the_average_has_no_copy_of_a_frozen_weight_and_blends_complex_ones():
    params = {"base": jnp.ones(3, jnp.bfloat16), "z": jnp.ones(1, jnp.complex64)}
    loss_fn = lambda it, x: it["z"][0].real * it["base"][0]  # noqa: E731
    ema = ModelEmaHook(0.5)
    trainer = Trainer(params, optax.sgd(0.1, 0.9), loss_fn, trains="z", hooks=[ema])
    base = trainer.model["base"]
    trainer.fit(ones(1), max_epochs=1)
    assert ema.weights()["base"] is trainer.model["base"] is base
    assert list(ema.state_dict()["averaged weights"]) == ["z"]
    assert np.allclose(ema.weights()["z"], 0.95)
    assert [it.shape for it in jax.tree.leaves(trainer.opt_state)] == [(1,)]


def test_a_loop_of_ones_own_gets_edited_gradients_and_a_frozen_weight_is_put_back():
    double = On(before_update=lambda it: it.map_gradients(lambda name, gradient: gradient * 2))
    trainer = Trainer({"w": jnp.ones(1), "v": jnp.ones(1)}, optax.sgd(0.1), None, hooks=[double])
    trainer.set_trainable("v", False)

    def own_loop(trainer):
        with trainer.drive(train_data=ones(1), max_epochs=1, before_update=True) as run:
            while run.begin_epoch():
                while run.next_iter():
                    run.before_update(gradients := jax.tree.map(jnp.ones_like, trainer.model))
                    trainer.model = jax.tree.map(jnp.subtract, trainer.model, gradients)
                    run.end_iter(0.0)
                run.end_epoch()

    own_loop(trainer)
    close(trainer.model, {"v": [1], "w": [-1]})
    with pytest.raises(UnsupportedError, match="tuple"):
        own_loop(Trainer((jnp.ones(1),), optax.sgd(0.1), None, hooks=[double]))


@functools.partial(jax.jit, donate_argnums=0)
def minus_one(params):
    return jax.tree.map(lambda it: it - 1, params)


def in_place(trainer):
    nnx.update(trainer.model, minus_one(nnx.state(trainer.model)))


def by_weights(trainer):
    trainer.set_weights(minus_one(trainer.get_weights()))


def after_an_update(trainer):
    trainer.update()
    in_place(trainer)


@pytest.mark.parametrize(
    "step_fn",
    [lambda it: setattr(it, "model", minus_one(it.model)), in_place, by_weights, after_an_update],
)
def test_a_step_fn_leaves_frozen_weights_and_a_hook_may_edit_them(step_fn):
    model = nnx.Dict(v=nnx.Param(jnp.zeros(1)), w=nnx.Param(jnp.zeros(1)))
    edit = at_step(2, lambda it: it.model.v.__setitem__(0, it.model.v[0] + 10))
    trainer = Trainer(
        model,
        optax.sgd(0.0),
        lambda it, x: it.w[0],
        step_fn=lambda trainer: step_fn(trainer) or 0.0,
        hooks=[FreezeHook("v", until=3), edit],
    )
    trainer.fit(ones(4), max_epochs=1)
    close(trainer.get_weights(), {"v": [9], "w": [-4]})
