"""The optimizers and wrappers of optax and optax.contrib, against a plain loop.

Those that the trainer treats in a way of their own always run; HOOKCORE_SWEEP=1 runs them all.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.jax import Trainer
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import ones
from hookcore.hooks import LrHook, ModelEmaHook

inject = optax.inject_hyperparams
RANDOM = np.random.default_rng(0)
START = {"b": RANDOM.normal(size=3).astype("f4"), "w": RANDOM.normal(size=(4, 3)).astype("f4")}
BATCHES = [tuple(RANDOM.normal(size=(8, it)).astype("f4") for it in (4, 3)) for _ in range(5)]
MASK = {"b": False, "w": True}
PLAIN = (
    "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars "
    "lbfgs lion novograd optimistic_adam optimistic_adam_v2 optimistic_gradient_descent polyak_sgd "
    "radam rmsprop rprop sgd sign_sgd signum sm3 yogi"
)
CONTRIBUTED = (
    "acprop ademamix simplified_ademamix adopt cocob dadapt_adamw dog dowg galore madgrad momo "
    "momo_adam muon prodigy schedule_free_adamw schedule_free_sgd sophia"
)


def before_adam(first):
    return lambda rate: optax.chain(first, optax.adam(rate))


def after_adam(last):
    return lambda rate: optax.chain(optax.adam(rate), last)


def sam(rate, **options):
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.05))
    return contrib.sam(optax.sgd(rate), ascent, **options)


def even(step, **extra):
    return step % 2 == 0


PLATEAU = contrib.reduce_on_plateau(0.5, patience=1, rtol=0.9)
OPTIMIZERS = {
    **{name: getattr(optax, name) for name in PLAIN.split()},
    **{name: getattr(contrib, name) for name in CONTRIBUTED.split()},
    "noisy_sgd": lambda it: optax.noisy_sgd(it, key=0),
    "backtracking": after_adam(optax.scale_by_backtracking_linesearch(3, store_grad=True)),
    "zoom": after_adam(optax.scale_by_zoom_linesearch(3)),
    "lookahead": lambda it: optax.lookahead(optax.adam(it), 2, 0.5, reset_state=True),
    "lookahead in a chain": lambda it: optax.chain(
        optax.trace(0.5), optax.lookahead(optax.sgd(it), 2, 0.5)
    ),
    "MultiSteps": lambda it: optax.MultiSteps(optax.adam(it), 2),
    "MultiSteps with a value": lambda it: optax.MultiSteps(optax.polyak_sgd(it), 2),
    "apply_if_finite": lambda it: optax.apply_if_finite(optax.adam(it), 2),
    "conditionally_mask": lambda it: optax.conditionally_mask(optax.adam(it), even),
    "conditionally_transform": lambda it: optax.conditionally_transform(optax.adam(it), even),
    "flatten": lambda it: optax.flatten(optax.adam(it)),
    "masked": lambda it: optax.chain(optax.masked(optax.trace(0.9), MASK), optax.sgd(it)),
    "selective_transform": lambda it: optax.selective_transform(optax.adam(it), freeze_mask=MASK),
    "partition": lambda it: optax.partition({True: optax.adam(it), False: optax.sgd(it)}, MASK),
    "named_chain": lambda it: optax.named_chain(("a", optax.clip(1)), ("b", optax.adam(it))),
    "inject_hyperparams": inject(optax.adamw),
    "injected schedule": lambda it: inject(optax.adam)(optax.linear_schedule(it, 0, 9)),
    "schedule": lambda it: optax.adam(optax.linear_schedule(it, 0, 9)),
    "mechanize": lambda it: contrib.mechanize(optax.adam(it), s_init=0.1),
    "sam": sam,
    "opaque sam": lambda it: sam(it, opaque_mode=True),
    "schedule_free": lambda it: contrib.schedule_free(optax.rmsprop(it), it),
    "injected schedule_free": inject(contrib.schedule_free_sgd),
    "split_real_and_imaginary": lambda it: contrib.split_real_and_imaginary(optax.adam(it)),
    "reduce_on_plateau": after_adam(PLATEAU),
    "apply_every": after_adam(optax.apply_every(2)),
    "ema": after_adam(optax.ema(0.5)),
    "freeze": after_adam(optax.freeze(MASK)),
    "keep_params_nonnegative": after_adam(optax.keep_params_nonnegative()),
    "snapshot": before_adam(optax.snapshot("norm", optax.tree.norm)),
    "monitor": before_adam(optax.monitor({"norm": optax.measure_with_ema(optax.tree.norm, 0.9)})),
    "add_noise": before_adam(optax.add_noise(0.1, 0.5, key=0)),
    "centralize": before_adam(optax.centralize()),
    "zero_nans": before_adam(optax.zero_nans()),
    "adaptive_grad_clip": before_adam(optax.adaptive_grad_clip(0.1)),
    "clip_by_block_rms": before_adam(optax.clip_by_block_rms(0.1)),
    "clip_by_global_norm": before_adam(optax.clip_by_global_norm(0.1)),
    "normalize_by_update_norm": before_adam(optax.normalize_by_update_norm()),
    "distance_over_gradients": after_adam(optax.scale_by_distance_over_gradients()),
    "stateless": before_adam(optax.stateless_with_tree_map(lambda g, w: g + w)),
}
ALWAYS = (
    "lookahead",
    "lookahead in a chain",
    "MultiSteps with a value",
    "opaque sam",
    "monitor",
    "injected schedule_free",
)


def error(params, batch):
    return ((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2).mean()


def plain_loop(name):
    """The weights to evaluate, and the moving average of those that are trained."""
    optimizer, is_pair = OPTIMIZERS[name](0.05), name.startswith("lookahead")
    params = average = jax.tree.map(jnp.asarray, START)
    state = optimizer.init(params)
    params = optax.LookaheadParams.init_synced(params) if is_pair else params

    @jax.jit
    def step(params, state, batch):
        def value_fn(params):
            return error(params, batch)

        value, grad = jax.value_and_grad(value_fn)(params.fast if is_pair else params)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        extra |= {"obj_fn": value_fn} if name == "sophia" else {}
        if name == "opaque sam":
            extra = {"grad_fn": lambda it, _: jax.grad(value_fn)(it)}
        elif name == "sam" or type(optimizer) is optax.GradientTransformation:
            extra = {}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    for batch in BATCHES:
        params, state = step(params, state, batch)
        average = optax.incremental_update(params.fast if is_pair else params, average, 0.5)
    if "schedule_free" in name:
        params = contrib.schedule_free_eval_params(getattr(state, "inner_state", state), params)
    return params.fast if is_pair else params, average


@pytest.mark.parametrize("name", OPTIMIZERS if os.environ.get("HOOKCORE_SWEEP") else ALWAYS)
def test_it_trains_evaluates_averages_and_resumes_as_in_a_plain_loop(name, tmp_path):
    def fitted(limit, **options):
        ema = ModelEmaHook(0.5, evaluate=False)
        trainer = Trainer(START, OPTIMIZERS[name](0.05), error, hooks=[ema], **options)
        return trainer, ema, trainer.fit(BATCHES, BATCHES[:1], max_iters=limit)

    wanted, average = plain_loop(name)
    unbroken, ema, history = fitted(5)
    close(unbroken.get_weights(), wanted, tolerance=1e-4)
    close(ema.weights(), average, tolerance=1e-4)
    close(history["val/loss"][-1], error(wanted, BATCHES[0]), tolerance=1e-4)
    fitted(3, work_dir=tmp_path)
    resumed = fitted(5, work_dir=tmp_path)[0]
    equal([resumed.resume_step, resumed.get_weights()], [3, unbroken.get_weights()])
    resumed.save_weights(tmp_path / "weights.safetensors")
    (twin := Trainer(START, None, error)).load_weights(tmp_path / "weights.safetensors")
    close(twin.get_weights(), wanted, tolerance=1e-4)


def bowl(params, x):
    return ((params["w"] - x) ** 2).mean()


def test_lookahead_of_a_plain_model_and_of_a_pair():
    optimizer, zero = optax.lookahead(optax.sgd(0.25), 2, 0.5), {"w": jnp.zeros(1)}
    (plain := Trainer(zero, optimizer, bowl)).fit(ones(3), max_epochs=1)
    close([plain.model["w"], plain.opt_state.slow["w"]], [[0.6875], [0.375]])

    def loss_fn(pair, x, train):
        return bowl(pair.fast if train else pair.slow, x)

    pair = Trainer(optax.LookaheadParams.init_synced(zero), optimizer, loss_fn)
    close(pair.fit(ones(3), ones(1), max_epochs=1)["val/loss"], [0.625**2])
    close(pair.get_weights(), {"fast.w": [0.6875], "slow.w": [0.375]})


def test_dp_sgd_is_refused_since_it_would_take_a_weights_rows_for_samples():
    trainer = Trainer(START, contrib.dpsgd(0.1, 1.0, 1.0, 0), error)
    with pytest.raises(UnsupportedError, match="each sample"):
        trainer.fit(BATCHES, max_epochs=1)
    equal(trainer.get_weights(), START)


def with_factor(optimizer, factor):
    trainer = Trainer(START, optimizer, error, hooks=[LrHook(factor=lambda t: factor)])
    trainer.fit(BATCHES, max_epochs=1)
    return trainer.get_weights()


@pytest.mark.parametrize("name", ["schedule_free_sgd", "lookahead", "sam", "prodigy"])
def test_a_factor_is_refused_where_one_on_the_updates_is_none_on_the_rate(name):
    build = OPTIMIZERS[name]
    with pytest.raises(ConfigError, match="inject_hyperparams"):
        with_factor(build(0.1), 0.5)
    injected = inject(lambda learning_rate: build(learning_rate))(0.1)
    close(with_factor(injected, 0.5), plain_loop(name)[0], tolerance=1e-5)


def test_a_factor_of_one_or_on_other_parameters_is_not_refused():
    free = contrib.schedule_free_sgd
    close(with_factor(free(0.05), 1.0), plain_loop("schedule_free_sgd")[0], tolerance=1e-5)
    with_factor(optax.partition({True: inject(free)(0.1), False: optax.sgd(0.1)}, MASK), 0.5)
    with pytest.raises(ConfigError, match="schedule-free"):
        with_factor(optax.partition({True: free(0.1), False: inject(optax.sgd)(0.1)}, MASK), 0.5)
    scheduled = Trainer(START, inject(free)(lambda count: 0.1), error, hooks=[LrHook(warmup=2)])
    with pytest.raises(ConfigError, match="schedule-free"):
        scheduled.fit(BATCHES, max_epochs=1)
