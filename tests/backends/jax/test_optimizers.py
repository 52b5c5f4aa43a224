"""optax's trees of transformations: their rates, options and state, and what they train."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from hookcore import ConfigError
from hookcore.backends.jax import Trainer, _private
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step, ones, rows
from hookcore.hooks import BackwardHook, LrHook

inject = optax.inject_hyperparams


def total(params, x):
    return sum((x * it).mean() for it in jax.tree.leaves(params))


def bowl(params, x):
    return sum(((it - x) ** 2).mean() for it in jax.tree.leaves(params))


def pair(optimizer, *hooks, loss_fn=total, **options):
    return Trainer({"a": jnp.ones(1), "b": jnp.ones(1)}, optimizer, loss_fn, hooks=hooks, **options)


def values(trainer):
    return [it[0] for it in trainer.get_weights().values()]


def each(first, second):
    return optax.multi_transform({"a": first, "b": second}, {"a": "a", "b": "b"})


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        (each(inject(optax.sgd)(0.1), optax.sgd(0.1)), [0.1]),
        (optax.chain(inject(optax.scale)(step_size=1.0), inject(optax.sgd)(0.1)), [0.1]),
        (optax.apply_if_finite(each(inject(optax.sgd)(0.1), inject(optax.sgd)(0.1)), 1), [0.1] * 2),
        (inject(lambda lr: each(optax.sgd(lr), optax.sgd(0.1)))(0.1), [0.1]),
    ],
)
def test_a_factor_acts_once_on_each_parameter(optimizer, rates):
    trainer = pair(optimizer, LrHook(factor=lambda t: 0.5))
    trainer.fit(ones(1), max_epochs=1)
    close([*values(trainer), trainer.lr, *trainer.get_base_lrs()], [0.95, 0.95, 0.05, *rates])


HALVING = optax.exponential_decay(0.4, 1, 0.5)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(HALVING),
        optax.chain(optax.scale_by_schedule(lambda t: 0.5**t), optax.sgd(0.4)),
        each(optax.sgd(9.0), optax.sgd(HALVING)),
    ],
)
def test_the_rate_of_a_plain_schedule_is_reported(optimizer):
    seen = On(after_train_iter=lambda it: it.lr)
    pair(optimizer, seen).fit(ones(3), max_epochs=1)
    close(seen.seen, [0.4, 0.2, 0.1])


@pytest.mark.parametrize(
    ("before", "now", "message", "second_step"),
    [
        (optax.sgd(0.1), optax.sgd(0.01), "learning_rate was 0.1 and is 0.01", 0.01),
        (optax.sgd(lambda t: 0.1), optax.sgd(lambda t: 0.2), r"constants was .*0\.1", 0.2),
        (
            inject(optax.adamw)(0.1, weight_decay=0.0),
            inject(optax.adamw)(0.1, weight_decay=0.5),
            "weight_decay was 0.0 and is 0.5",
            0.145,
        ),
    ],
)
def test_another_option_is_named_at_a_resume_and_takes_effect(
    before, now, message, second_step, tmp_path, caplog
):
    pair(before, work_dir=tmp_path).fit(ones(2), max_iters=1)
    (trainer := pair(now, work_dir=tmp_path)).fit(ones(2), max_iters=2)
    assert re.search(message, caplog.text)
    close(values(trainer)[0], 0.9 - second_step, tolerance=1e-5)


def test_options_are_read_from_optaxs_closures():
    def build():
        decayed = optax.adamw(
            optax.cosine_decay_schedule(0.1, 50), weight_decay=0.3, mask={"a": True}
        )
        return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(2.0), decayed), 4)

    options = _private.options_of(build())
    wanted = {"max_norm": 2.0, "b1": 0.9, "weight_decay": 0.3, "init_value": 0.1, "decay_steps": 50}
    assert wanted.items() <= options.items() and options == _private.options_of(build())
    assert "value_fn" in _private.extra_arguments(optax.lbfgs())


def moved(model, trains):
    trainer = Trainer(model, optax.sgd(0.1), total, trains=trains)
    return [name for name, it in trainer.parameters().items() if it.trainable]


def test_trains_takes_segments_patterns_filters_and_masks():
    layers = {"layers": [{"w": 1.0}] * 12}
    trainer = Trainer(layers, optax.sgd(0.1), total, trains="layers.1")
    trainer.fit(ones(1), max_epochs=1)
    close([it["w"] for it in trainer.model["layers"]], [1, 0.9] + [1] * 10)
    with pytest.raises(ConfigError, match="No optimizer holds"):
        trainer.set_trainable("layers.10", True)
    lora = nnx.LoRALinear(1, 1, lora_rank=1, rngs=nnx.Rngs(0))
    equal(moved(lora, nnx.LoRAParam), ["lora.lora_a", "lora.lora_b"])
    equal(moved(lora, ["bias", nnx.PathContains("lora_b")]), ["bias", "lora.lora_b"])
    tree = {"head": {"w": 1.0}, "head_norm": {"w": np.ones(1)}}
    equal(moved(tree, "hea*"), ["head.w", "head_norm.w"])
    equal(moved(tree, "head."), ["head.w"])
    equal(moved(tree, "*_norm"), ["head_norm.w"])
    equal(moved(tree, {"head": False, "head_norm": True}), ["head_norm.w"])
    equal(moved(tree, lambda path, leaf: leaf.ndim == 0), ["head.w"])
    equal(moved(tree, "head"), ["head.w"])
    equal(moved(tree | {"f": jnp.sin}, {"head_norm": True, "f": True}), ["head_norm.w"])
    equal(moved(lora, jax.tree.map(lambda it: it.ndim == 1, nnx.state(lora))), ["bias"])
    for idle in ("hea", ["head", "haed"], ["head", nnx.LoRAParam], {"head": True, "haed": True}):
        with pytest.raises(ConfigError, match="chooses no parameter"):
            moved(tree, idle)
    with pytest.raises(ConfigError, match="trains takes"):
        moved(tree, 3)


def test_a_hook_may_remove_all_that_an_item_of_trains_has_chosen():
    trainer = pair(optax.sgd(0.1), at_step(1, lambda it: it.model.pop("b")), trains=["a", "b"])
    trainer.fit(ones(2), max_epochs=1)
    close(trainer.get_weights(), {"a": [0.8]})


def test_several_optimizers_share_one_backward_pass_and_resume(tmp_path):
    optimizers = [optax.sgd(0.1, 0.9), inject(optax.adam)(0.2)]
    for limit in (1, 2):
        half = LrHook(factor=lambda t: 0.5)
        trainer = pair(optimizers, half, trains=["b", None], work_dir=tmp_path)
        trainer.fit(ones(2), max_iters=limit)
    close(values(trainer), [0.8, 1 - 0.05 * 2.9], tolerance=1e-5)
    schedules = LrHook(scheduler=[HALVING, lambda t: 0.1])
    trainer = pair([inject(optax.sgd)(9.0)] * 2, schedules, trains=["b", "a"])
    trainer.fit(ones(2), max_epochs=1)
    close(values(trainer), [0.8, 0.4])
    with pytest.raises(ConfigError, match="list of 2"):
        pair(optimizers)
    with pytest.raises(ConfigError, match="Two of the optimizers hold a"):
        pair(optimizers, trains=["a", "*"])


def plain_loop(optimizer, batches, weight=1.0):
    params = jnp.full(1, weight)
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, x):
        value, grad = jax.value_and_grad(bowl)(params, x)
        extra = {"value": value, "grad": grad, "value_fn": lambda it: bowl(it, x)}
        updates, state = optimizer.update(grad, state, params, **extra)
        return params + updates, state

    for x in batches:
        params, state = step(params, state, x)
    return params, state


def test_a_thawed_parameter_goes_on_as_if_it_had_never_seen_the_updates_between(tmp_path):
    batches, adamw = rows(3, -1, 4, -1, 5, 9), optax.adamw(0.1, weight_decay=0.1)
    for limit in (3, 5, 6):
        hooks = [
            at_step(2, lambda it: it.set_trainable("a", False), "before_update"),
            at_step(4, lambda it: it.set_trainable("a", True)),
        ]
        trainer = pair(adamw, *hooks, loss_fn=bowl, work_dir=tmp_path)
        trainer.fit(batches, max_iters=limit)
    wanted = [plain_loop(adamw, it)[0][0] for it in (batches[:2] + batches[4:], batches)]
    close(values(trainer), wanted)


def test_schedule_free_is_evaluated_and_left_at_its_average_and_goes_on_exactly(tmp_path):
    optimizer, batches = optax.contrib.schedule_free_sgd(0.1), rows(3, -1, 4, 2)

    def built(**options):
        trainer = Trainer({"w": jnp.zeros(1)}, optimizer, bowl, **options)
        trainer.set_weights({"w": np.ones(1)})  # after the optimizer has made its state
        return trainer

    params, state = plain_loop(optimizer, batches)
    wanted = optax.contrib.schedule_free_eval_params(state, params)
    unbroken, twice = built(), built()
    close(unbroken.fit(batches, rows(0), max_epochs=1)["val/loss"], wanted**2)
    close(unbroken.model["w"], wanted)
    close(optax.contrib.schedule_free_eval_params(unbroken.opt_state, unbroken.model)["w"], wanted)
    for limit in (3, 4):
        twice.fit(batches, max_iters=limit)
        (resumed := built(work_dir=tmp_path)).fit(batches, max_iters=limit)
    (loaded := built()).load_weights(tmp_path)
    equal([values(it) for it in (twice, resumed, loaded)], [values(unbroken)] * 3)


def test_a_line_search_sees_the_whole_window_when_a_hook_splits_the_update():
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))
    batches, hooks = rows(3) + rows(7, size=3), [BackwardHook(2), On(before_update=lambda it: 0)]
    trainer = Trainer(jnp.ones(1), optimizer, bowl, hooks=hooks)
    trainer.fit(batches, max_epochs=1)
    close(trainer.model, plain_loop(optimizer, [np.concatenate(batches)])[0], tolerance=1e-5)
