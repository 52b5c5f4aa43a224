"""The layers of nnx and linen, against a plain loop.

One of each kind always runs; HOOKCORE_SWEEP=1 runs them all.
"""

import os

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
from hookcore.conformance._fixtures import On
from hookcore.hooks import ModelEmaHook

BATCHES = list(np.random.default_rng(0).normal(1, 2, size=(4, 6, 5, 4)).astype("f4"))
IS_SWEEP = bool(os.environ.get("HOOKCORE_SWEEP"))
SGD = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.05, 0.9))


def rnn(cell):
    return lambda it: nnx.RNN(cell(4, 4, rngs=it))


NNX = {
    "Linear": lambda it: nnx.Linear(4, 4, rngs=it),
    "LinearGeneral": lambda it: nnx.LinearGeneral(4, (2, 2), rngs=it),
    "Einsum": lambda it: nnx.Einsum("bti,io->bto", (4, 4), (4,), rngs=it),
    "Conv": lambda it: nnx.Conv(4, 4, 3, rngs=it),
    "ConvTranspose": lambda it: nnx.ConvTranspose(4, 4, 3, rngs=it),
    "Embed": lambda it: nnx.Sequential(lambda x: (x > 0).astype(int), nnx.Embed(2, 4, rngs=it)),
    "PReLU": lambda it: nnx.PReLU(),
    "Dropout": lambda it: nnx.Dropout(0.3, rngs=it),
    "LoRA": lambda it: nnx.LoRA(4, 2, 4, base_module=nnx.Linear(4, 4, rngs=it), rngs=it),
    "LoRALinear": lambda it: nnx.LoRALinear(4, 4, lora_rank=2, rngs=it),
    "BatchNorm": lambda it: nnx.BatchNorm(4, momentum=0.8, rngs=it),
    "LayerNorm": lambda it: nnx.LayerNorm(4, rngs=it),
    "RMSNorm": lambda it: nnx.RMSNorm(4, rngs=it),
    "GroupNorm": lambda it: nnx.GroupNorm(4, 2, rngs=it),
    "InstanceNorm": lambda it: nnx.InstanceNorm(4, rngs=it),
    "SpectralNorm": lambda it: nnx.SpectralNorm(nnx.Linear(4, 4, rngs=it), rngs=it),
    "WeightNorm": lambda it: nnx.WeightNorm(nnx.Linear(4, 4, rngs=it), rngs=it),
    "MultiHeadAttention": lambda it: nnx.MultiHeadAttention(
        2, 4, dropout_rate=0.2, deterministic=False, decode=False, normalize_qk=True, rngs=it
    ),
    "LSTMCell": rnn(nnx.LSTMCell),
    "OptimizedLSTMCell": rnn(nnx.OptimizedLSTMCell),
    "GRUCell": rnn(nnx.GRUCell),
    "SimpleCell": rnn(nnx.SimpleCell),
    "Bidirectional": lambda it: nnx.Bidirectional(rnn(nnx.GRUCell)(it), rnn(nnx.LSTMCell)(it)),
}
LINEN = {
    "Dense": lambda: linen.Dense(4),
    "DenseGeneral": lambda: linen.DenseGeneral((2, 2)),
    "Einsum": lambda: linen.Einsum((4, 4), "bti,io->bto"),
    "Conv": lambda: linen.Conv(4, 3),
    "ConvLocal": lambda: linen.ConvLocal(4, (3,)),
    "ConvTranspose": lambda: linen.ConvTranspose(4, (3,)),
    "Embed": lambda: linen.Sequential([lambda x: (x > 0).astype(int), linen.Embed(2, 4)]),
    "PReLU": linen.PReLU,
    "BatchNorm": lambda: linen.BatchNorm(momentum=0.8),
    "LayerNorm": linen.LayerNorm,
    "RMSNorm": linen.RMSNorm,
    "GroupNorm": lambda: linen.GroupNorm(2),
    "InstanceNorm": linen.InstanceNorm,
    "SpectralNorm": lambda: linen.SpectralNorm(linen.Dense(4)),
    "WeightNorm": lambda: linen.WeightNorm(linen.Dense(4)),
    "MultiHeadAttention": lambda: linen.MultiHeadAttention(2),
    "Partitioned": lambda: linen.Dense(
        4, kernel_init=linen.with_partitioning(linen.initializers.normal(), (None, None))
    ),
    **{
        cell.__name__: lambda cell=cell: linen.RNN(cell(4))
        for cell in (linen.LSTMCell, linen.OptimizedLSTMCell, linen.GRUCell, linen.MGUCell)
    },
    "SimpleCell": lambda: linen.RNN(linen.SimpleCell(4)),
    "ConvLSTMCell": lambda: linen.Sequential(
        [lambda x: x[..., None], linen.RNN(linen.ConvLSTMCell(2, (3,)))]
    ),
    "Bidirectional": lambda: linen.Bidirectional(*(linen.RNN(linen.GRUCell(4)) for _ in "ab")),
}


def score(output):
    return ((output - jnp.cos(jnp.arange(output.size)).reshape(output.shape)) ** 2).mean()


def averaged(average, live, is_copied):
    def blend(path, old, new):
        is_float = not jnp.issubdtype(new.dtype, jax.dtypes.prng_key) and new.dtype.kind == "f"
        return (old + new) / 2 if is_float and not is_copied(path) else new

    return jax.tree.map_with_path(blend, average, live)


def check(build, tmp_path, *, losses, score_of_weights, score_of_average):
    def fitted(limit, **options):
        each = On(after_train_iter=lambda it: float(it.outputs["loss"]))
        trainer = build(SGD, hooks=[ModelEmaHook(0.5, buffers="average"), each], **options)
        return trainer, each.seen, trainer.fit(BATCHES, BATCHES[:1], max_iters=limit)

    unbroken, seen, history = fitted(4)
    close([*seen, history["val/loss"][-1]], [*losses, score_of_average], tolerance=1e-4)
    fitted(2, work_dir=tmp_path)
    resumed, seen_again, again = fitted(4, work_dir=tmp_path)
    equal([seen_again, again["val/loss"][-1]], [seen[2:], history["val/loss"][-1]])
    equal(resumed.get_weights(), unbroken.get_weights())
    resumed.save_weights(tmp_path / "weights.safetensors")
    (twin := build(None)).load_weights(tmp_path / "weights.safetensors")
    close(twin.evaluate(BATCHES[:1])["val/loss"], score_of_weights, tolerance=1e-4)


@pytest.mark.parametrize("name", NNX if IS_SWEEP else ["SpectralNorm", "WeightNorm", "SimpleCell"])
def test_nnx(name, tmp_path):
    def built():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), NNX[name](rngs))

    def loss_fn(model, x):
        return score(model(x))

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(loss_fn)(model, x)
        optimizer.update(model, gradients)
        return loss

    def evaluated(state):
        nnx.update(twin := built(), state)
        twin.eval()
        return nnx.jit(loss_fn)(twin, BATCHES[0])

    model, losses = built(), []
    optimizer, average = nnx.Optimizer(model, SGD, wrt=nnx.Param), nnx.state(built())
    for x in BATCHES:
        losses.append(step(model, optimizer, x))
        average = averaged(average, nnx.state(model), lambda path: "batch_stats" in str(path))
    check(
        lambda optimizer, **options: Trainer(built(), optimizer, loss_fn, **options),
        tmp_path,
        losses=losses,
        score_of_weights=evaluated(nnx.state(model)),
        score_of_average=evaluated(average),
    )


@pytest.mark.parametrize("name", LINEN if IS_SWEEP else ["SpectralNorm"])
def test_linen(name, tmp_path):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            modes = {
                "BatchNorm": {"use_running_average": not train},
                "SpectralNorm": {"update_stats": train},
            }
            return LINEN[name]()(linen.Dense(4)(x), **modes.get(name, {}))

    def loss_fn(params, x, state, train):
        output, state = Net().apply({"params": params, **state}, x, train, mutable=list(state))
        return {"loss": score(output), "state": state}

    @jax.jit
    def step(params, state, moments, x):
        objective = lambda it: tuple(loss_fn(it, x, state, True).values())  # noqa: E731
        (loss, state), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = SGD.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments, loss

    state = Net().init(jax.random.key(0), BATCHES[0], False)
    first = average = params, state = state.pop("params"), state
    moments, losses = SGD.init(params), []
    for x in BATCHES:
        params, state, moments, loss = step(params, state, moments, x)
        losses.append(loss)
        average = averaged(average, (params, state), lambda path: "kernel/u" in str(path))
    check(
        lambda optimizer, **more: Trainer(first[0], optimizer, loss_fn, state=first[1], **more),
        tmp_path,
        losses=losses,
        score_of_weights=loss_fn(params, BATCHES[0], state, False)["loss"],
        score_of_average=loss_fn(average[0], BATCHES[0], average[1], False)["loss"],
    )


def equinox_spectral():
    layer = eqx.nn.Linear(4, 4, key=jax.random.key(0))
    make = eqx.nn.make_with_state(eqx.nn.SpectralNorm)
    model, state = make(layer, "weight", key=jax.random.key(1))
    return model, state, lambda model, x, state: model(x[0, 0], state)


def haiku_spectral():
    net = hk.transform_with_state(
        lambda x: (
            x @ hk.SpectralNorm()(hk.get_parameter("w", (4, 4), init=hk.initializers.Orthogonal()))
        )
    )
    params, state = net.init(jax.random.key(0), BATCHES[0])
    return params, state, lambda params, x, state: net.apply(params, state, None, x)


def with_state(apply):
    def loss_fn(params, x, state):
        output, state = apply(params, x, state)
        return {"loss": score(output), "state": state}

    return loss_fn


@pytest.mark.parametrize("build", [equinox_spectral, haiku_spectral])
def test_power_iteration_is_copied_into_the_average(build):
    (model, state, apply), ema = build(), ModelEmaHook(0.5, buffers="average")
    trainer = Trainer(model, SGD, with_state(apply), state=state, hooks=[ema])
    before = trainer.get_weights("state")
    trainer.fit(BATCHES, max_epochs=1)
    for name, vector in trainer.get_weights("state").items():
        equal(np.asarray(ema.weights()[name]), vector)
        assert (vector != before[name]).any()


def test_state_among_the_parameters_is_refused():
    model, state, apply = equinox_spectral()
    trainer = Trainer((model, state), SGD, lambda it, x: score(apply(it[0], x, it[1])[0]))
    with pytest.raises(ConfigError, match="state="):
        trainer.fit(BATCHES, max_epochs=1)
    fp8 = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    trainer = Trainer(
        fp8.init(jax.random.key(0), BATCHES[0]), SGD, lambda *it: fp8.apply(*it).sum()
    )
    with pytest.raises(UnsupportedError, match="fp8"):
        trainer.fit(BATCHES, max_epochs=1)


def test_a_layer_that_writes_its_weight_does_not_round_it_in_half_precision():
    def loss_fn(model, x):
        model.w[...] = jnp.clip(model.w[...], -2, 2)
        return model.w[0]

    model = nnx.Dict(w=nnx.Param(jnp.ones(1)))
    Trainer(model, optax.sgd(1e-4), loss_fn, precision="bf16").fit(BATCHES, max_epochs=1)
    close(model.w[...], [0.9996])


def test_modules_in_a_dict_keep_their_statistics_and_their_modes():
    def loss_fn(parts, x):
        return (parts["drop"](parts["norm"](x)) ** 2).mean()

    parts = {"norm": NNX["BatchNorm"](nnx.Rngs(0)), "drop": NNX["Dropout"](nnx.Rngs(0))}
    trainer = Trainer(parts, optax.sgd(0.0), loss_fn)
    history, x = trainer.fit(BATCHES[:1], BATCHES[:1], max_epochs=1), BATCHES[0]
    mean, variance = 0.2 * x.mean((0, 1)), 0.8 + 0.2 * x.var((0, 1))
    close(trainer.model["norm"].mean[...], mean, tolerance=1e-5)
    close(history["val/loss"], [((x - mean) ** 2 / variance).mean()], tolerance=1e-4)
    assert not trainer.model["drop"].deterministic


# Recomputed statistics

MEAN = np.mean(BATCHES, (0, 1, 2))


def recomputed(model, loss_fn, **options):
    trainer = Trainer(model, optax.sgd(0.0), loss_fn, **options)
    trainer.recompute_statistics(BATCHES)
    return trainer


def test_haikus_statistics_are_plain_means_however_few_the_steps():
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, True))
    params, state = net.init(jax.random.key(0), BATCHES[0])
    loss_fn = with_state(lambda params, x, state: net.apply(params, state, None, x))
    found = recomputed(params, loss_fn, state=state).state["batch_norm/~/mean_ema"]
    debiased = found["hidden"] / (1 - 0.9 ** found["counter"])
    close([found["average"].ravel(), debiased.ravel()], [MEAN, MEAN], tolerance=1e-5)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinoxs_statistics_are_plain_means_however_few_the_steps(mode):
    def apply(model, x, state):
        return jax.vmap(model, (0, None), (0, None), "batch")(x.reshape(-1, 4), state)

    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", momentum=0.9, mode=mode)
    trainer = recomputed(model, with_state(apply), state=state)
    output, _ = apply(eqx.nn.inference_mode(trainer.model), MEAN, trainer.state)
    close(output, np.zeros((1, 4)), tolerance=1e-5)


def test_statistics_are_known_by_their_rule_whatever_their_names_and_types():
    def loss_fn(params, x, state):
        level = 0.9 * state["level"] + 0.1 * x.mean((0, 1))
        half = 0.5 * state["half"] + 0.5 * x.mean((0, 1))
        new = {"level": level, "half": half, "total": state["total"] + level.sum() * 0 + 1}
        return {"loss": params.sum(), "state": new | {"inverse": 1 / level}}

    state = {"level": jnp.ones(4), "half": jnp.ones(4, jnp.bfloat16), "inverse": jnp.ones(4)}
    state = recomputed(jnp.ones(1), loss_fn, state=state | {"total": 0.0}).state
    close([*state["level"], state["total"]], [*MEAN, 4], tolerance=1e-5)
    close(np.float32(state["half"]), MEAN, tolerance=1e-2)


def test_a_count_beside_a_statistic_is_refused_and_one_elsewhere_is_not():
    def loss_fn(params, x, state):
        moved = lambda it: it + 1 if it.dtype == np.int32 else 0.9 * it + 0.1 * x.mean()  # noqa: E731
        return {"loss": params.sum(), "state": jax.tree.map(moved, state)}

    with pytest.raises(UnsupportedError, match=r"corrected by the count state\.steps"):
        recomputed(jnp.ones(1), loss_fn, state={"mean": 0.0, "steps": 0})
    apart = recomputed(jnp.ones(1), loss_fn, state={"norm": {"mean": 0.0}, "steps": 0})
    close(apart.state["norm"]["mean"], MEAN.mean(), tolerance=1e-5)
