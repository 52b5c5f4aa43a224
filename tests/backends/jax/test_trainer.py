import json
import os
import subprocess
import sys
import zlib
from collections import UserDict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from hookcore import ArrayLoader, ConfigError, schedules
from hookcore._cli import main
from hookcore.backends.jax import Trainer, _private
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash,
    dot_trainer,
    layers,
    mean_output,
    ones,
    rows,
    samples,
    squared_error,
)
from hookcore.hooks import (
    BackwardHook,
    FingerprintHook,
    LrHook,
    ModelEmaHook,
    ReduceLrOnPlateauHook,
)

kit = load_kit("jax")


def tree_loss(params, x):
    return (x * params["w"]).mean()


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.01), optax.inject_hyperparams(optax.adam)(0.01)]
)
def test_an_iteration_is_one_donating_call_with_no_walk_or_compilation(
    optimizer, accumulate, monkeypatch
):
    events, held = [], []

    def listen(name, *arguments, **details):
        events.append(name)

    def watch(trainer):
        program = trainer._optimizers.main()._program
        update = program.update
        program.update = lambda *it: (events.append("call"), update(*it))[1]
        for name in ("split", "merge", "update", "state"):
            monkeypatch.setattr(nnx, name, lambda *_, name=name: events.append(name))
        held.extend(trainer._engine.weights.leaves)
        jax.monitoring.register_event_duration_secs_listener(listen)

    def stop_watching(trainer):
        jax.monitoring.unregister_event_duration_listener(listen)
        monkeypatch.undo()

    model = kit.mlp(layers(4, 8, 2), dropout=0.5, batchnorm=True)
    hooks = [BackwardHook(accumulate, clip_norm=1), LrHook(factor=schedules.cosine(), warmup=4)]
    hooks += [at_step(1, watch), at_step(7, stop_watching)]
    Trainer(model, optimizer, squared_error, hooks=hooks).fit([samples(4)] * 24, max_iters=7)
    assert events == ["call"] * 6
    assert held[0].is_deleted()


def test_a_pytree_with_other_leaves_and_a_fresh_key_for_each_batch():
    def loss_fn(params, x, key):
        loss = params["activation"](x * params["w"]).mean() * params["count"]
        return {"loss": loss, "noise": jax.random.uniform(key)}

    def run():
        params = {"w": np.zeros(1), "count": np.array(2), "activation": jnp.sin}
        noise = On(after_train_iter=lambda trainer: float(trainer.outputs["noise"]))
        trainer = Trainer(params, optax.sgd(0.1), loss_fn, hooks=[noise], seed=0)
        trainer.fit(ones(3), max_iters=1)
        close(trainer.model["w"], [-0.2])
        trainer.fit(ones(3), max_epochs=1)
        assert params["w"] == 0 and trainer.model["count"] == 2 and trainer.lr is None
        return noise.seen

    first = run()
    assert first == run() and len(set(first)) == 3


def test_the_users_module_holds_the_weights_when_fit_raises():
    model = kit.dot([0.0])
    with pytest.raises(Crash):
        Trainer(model, optax.sgd(0.1), mean_output, hooks=[at_step(3, crash)]).fit(
            ones(5), max_epochs=1
        )
    close(model.w[...], [-0.3])


def test_changes_to_the_model_take_effect_and_kept_arrays_stay_valid():
    def edit(trainer):
        trainer.model.w[...] = trainer.model.w[...] + 10

    kept = On(after_train_iter=lambda trainer: trainer.model.w.get_value())
    model = kit.dot([0.0])
    hooks = [at_step(1, edit, "before_update"), kept, ModelEmaHook(0.5)]
    trainer = Trainer(model, optax.sgd(1.0), mean_output, hooks=hooks)
    model.w[...] = jnp.array([100.0])
    trainer.fit(ones(3), max_epochs=1)
    close(kept.seen, [[99], [108], [107]])


@pytest.mark.parametrize("is_module", [True, False])
def test_a_weight_is_in_memory_once_while_nobody_reads_the_model(is_module):
    shape = (1237 + is_module,)  # that of no other array
    count = On(after_train_iter=lambda _: sum(it.shape == shape for it in jax.live_arrays()))
    model = nnx.Dict(w=nnx.Param(jnp.zeros(shape))) if is_module else {"w": np.zeros(shape)}
    trainer = Trainer(model, optax.sgd(0.1), lambda it, x: it["w"][0], hooks=[count])
    trainer.fit(ones(2), ones(1), max_epochs=2)
    assert count.seen == [1] * 4


def test_a_reference_to_the_module_reads_and_edits_the_current_weights():
    model = kit.dot([0.0])
    seen = On(after_train_iter=lambda _: (model(np.ones((1, 1)))[0], model.w[0]))
    hooks = [seen, at_step(2, lambda _: model.w.__setitem__(0, 10.0))]
    jitted = nnx.jit(mean_output)
    hooks += [compiled := On(before_train_iter=lambda _: jitted(model, np.ones((1, 1))))]
    Trainer(model, optax.sgd(1.0), mean_output, hooks=hooks).fit(ones(4), max_epochs=1)
    close(seen.seen, [[-1, -1], [-2, -2], [9, 9], [8, 8]])
    close(compiled.seen, [0, -1, 10, 9])


@pytest.mark.parametrize("fuse", [1, 4])
def test_whatever_is_written_to_a_reference_to_the_module_takes_effect_at_once(fuse):
    model = nnx.Dict(w=nnx.Param(jnp.zeros(1)), scale=1.0, bare=jnp.ones(1))
    hooks = [
        at_step(1, lambda _: model.w.set_value(model.w[...] + 10)),
        at_step(3, lambda _: setattr(model, "scale", 2.0)),
        at_step(5, lambda _: setattr(model, "bare", jnp.full(1, 3.0))),
        at_step(7, lambda _: nnx.update(model, jax.tree.map(jnp.negative, nnx.state(model)))),
    ]
    loss_fn = lambda it, x: it.w[0] * it.scale * it.bare[0]  # noqa: E731
    Trainer(model, optax.sgd(1.0), loss_fn, hooks=hooks, fuse=fuse).fit(ones(8), max_epochs=1)
    close(model.w[...], [-(10 - 3 * 1 - 2 * 2 - 2 * 6) + 6])
    assert _private.raw_value_of(model.w) is model.w.get_raw_value()


@pytest.mark.parametrize("name", ["lr[0.1]", "a*b?", "100% {x} #1"])
def test_any_folder_name_resumes(name, tmp_path):
    for limit in (1, 2):
        model = {"w": jnp.zeros(1)}
        trainer = Trainer(model, optax.sgd(1.0, 0.5), tree_loss, work_dir=tmp_path / name)
        trainer.fit(ones(2), max_iters=limit)
    assert (trainer.resume_step, trainer.model["w"][0]) == (1, -2.5)


def test_a_pytree_can_be_edited_or_replaced():
    hooks = [
        at_step(1, lambda trainer: trainer.model.update(w=jnp.array([5.0]))),
        at_step(2, lambda trainer: setattr(trainer, "model", {"w": trainer.model["w"] * 2})),
    ]
    trainer = Trainer({"w": jnp.zeros(1)}, optax.sgd(1.0), tree_loss, hooks=hooks)
    trainer.fit(ones(3), max_epochs=1)
    close(trainer.model["w"], [7])
    with pytest.raises(ConfigError, match="variables have changed"):
        trainer.model = {"v": jnp.zeros(1)}


def test_a_factor_scales_the_updates_of_any_transformation():
    plateau = ReduceLrOnPlateauHook("train/loss", "max", factor=0.5, patience=1)
    for optimizer, lr in (
        (optax.sgd(1.0), None),
        (optax.sgd(lambda count: 1.0), 0.5),
        (optax.inject_hyperparams(optax.sgd)(lambda count: 1.0), 0.5),
        (optax.chain(optax.clip(9), optax.inject_hyperparams(optax.sgd)(1.0)), 0.5),
    ):
        trainer = Trainer(
            {"w": jnp.zeros(1)}, optimizer, tree_loss, hooks=[LrHook(warmup=2), plateau]
        )
        trainer.fit(ones(1), max_epochs=2)
        assert (trainer.model["w"][0], trainer.lr) == (-1.5, lr)


def test_a_line_search():
    def loss_fn(params, x):
        return ((x * params["w"] - 3) ** 2).mean()

    trainer = Trainer({"w": jnp.zeros(1)}, optax.lbfgs(), loss_fn)
    trainer.fit(ones(3), max_epochs=1)
    close(trainer.model["w"], [3], tolerance=1e-4)


def test_batches_with_texts_other_mappings_and_ragged_windows():
    batches = [
        UserDict(x=x, ids=["a"] * len(x), table=np.ones(9)) for x in rows(1) + rows(5, size=3)
    ]

    def loss_fn(params, batch):
        return {"loss": tree_loss(params, batch["x"]), "weight": len(batch["x"])}

    hooks = [BackwardHook(accumulate=2)]
    trainer = Trainer({"w": jnp.zeros(1)}, optax.sgd(1.0), loss_fn, hooks=hooks)
    trainer.fit(batches, batches, max_epochs=1)
    close(trainer.model["w"], [-4])


def test_a_mask_sees_the_parameters_as_nnx_shows_them_and_sown_values_are_dropped():
    class Sowing(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return super().__call__(x)

    model = Sowing(4, 2, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    frozen = jax.tree.map(lambda it: it.ndim == 2, nnx.as_pure(nnx.state(model, nnx.Param)))
    optimizer = optax.chain(optax.sgd(0.1), optax.masked(optax.set_to_zero(), frozen))
    Trainer(model, optimizer, squared_error).fit(ArrayLoader(samples(8), 4), max_epochs=1)
    equal(np.array(model.kernel[...]), before)
    assert model.bias[...].all()


def test_objects_that_do_not_belong_are_refused():
    model = kit.dot([0.0])
    with pytest.raises(ConfigError, match=r"optimizer\.tx"):
        Trainer(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), mean_output)
    with pytest.raises(ConfigError, match=r"hookcore\.backends\.torch"):
        Trainer(load_kit("torch").dot([0.0]), optax.sgd(0.1), mean_output)
    with pytest.raises(ConfigError, match="hyperparam_dtype"):
        Trainer(
            {"w": jnp.zeros(1, jnp.bfloat16)}, optax.inject_hyperparams(optax.adam)(0.1), tree_loss
        )
    with pytest.raises(ConfigError, match="inject_hyperparams"):
        Trainer(model, optax.sgd(0.1), mean_output, hooks=[LrHook(scheduler=lambda count: 0.1)])
    scheduled = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1, 0, 5))
    with pytest.raises(ConfigError, match="two owners"):
        Trainer(model, scheduled, mean_output, hooks=[LrHook(factor=schedules.cosine(5))])


def test_several_devices_in_one_process(tmp_path):
    script = Path(__file__).with_name("jax_devices.py")
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run(
        [sys.executable, script, tmp_path], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["data-parallel", "sharded", "resumed", "fused"]


def test_rows_are_read_alike_whatever_their_lengths_and_types():
    tensors = dot_trainer(load_kit("jax"))._engine.tensors
    pair, half = jnp.array([1.0, 2.5]), jnp.array([3.0, 4.0], jnp.bfloat16)
    for given, wanted in [
        ([pair, pair * 2], [[1, 2.5], [2, 5]]),
        ([pair[:1], jnp.arange(3.0)], [[1], [0, 1, 2]]),
        ([pair, jnp.array([1, 2])], [[1, 2.5], [1, 2]]),
        ([half, half], [[3, 4], [3, 4]]),
        ([pair, [7, pair[1]]], [[1, 2.5], [7, 2.5]]),
    ]:
        assert tensors.read(given) == wanted


def test_a_keys_words_are_its_key_data():
    keys = jax.random.split(jax.random.key(7, impl="rbg"), 3)
    assert bytes(_private.words_of(keys)) == np.asarray(jax.random.key_data(keys)).tobytes()


@pytest.mark.parametrize(
    ("loss_fn", "said"),
    [
        (lambda params, x, key: tree_loss(params, x) * jax.random.normal(key), "step 0: random"),
        (tree_loss, "The runs agree"),
    ],
)
def test_diff_names_another_seed_only_if_the_loss_takes_a_key(tmp_path, capsys, loss_fn, said):
    for seed in (0, 1):
        options = {"hooks": [FingerprintHook()], "work_dir": tmp_path / str(seed), "seed": seed}
        trainer = Trainer({"w": jnp.ones(1)}, optax.sgd(0.1), loss_fn, **options)
        trainer.fit(ones(3), max_epochs=1)
    main(["diff", str(tmp_path / "0"), str(tmp_path / "1")])
    assert capsys.readouterr().out.startswith(said)


@pytest.mark.parametrize("options", [{}, {"fuse": 4}, {"device": jax.make_mesh((1,), ("data",))}])
def test_the_digest_of_keys_is_the_same_on_a_mesh_and_fused(tmp_path, options):
    params = {"w": jnp.ones(1), "key": jax.random.key(5)}
    hooks = [FingerprintHook()]
    trainer = Trainer(params, optax.sgd(0.1), tree_loss, hooks=hooks, work_dir=tmp_path, **options)
    trainer.fit(ones(3), max_epochs=1)
    lines = (tmp_path / "fingerprints.jsonl").read_text().splitlines()
    wanted = zlib.crc32(np.array([0, 5], "u4"))
    assert [json.loads(it)["keys"] for it in lines] == [wanted] * 4


@pytest.mark.parametrize("fuse", [1, 4])
def test_diff_sees_a_second_injected_schedule(tmp_path, capsys, fuse):
    for name, later in (("a", 1.0), ("b", 0.5)):
        rates = {"v": lambda _: 0.1, "w": optax.piecewise_constant_schedule(0.1, {2: later})}
        each = {key: optax.inject_hyperparams(optax.sgd)(it) for key, it in rates.items()}
        optimizer = optax.multi_transform(each, {key: key for key in each})
        options = {"hooks": [FingerprintHook()], "work_dir": tmp_path / name, "fuse": fuse}
        trainer = Trainer({key: jnp.ones(1) for key in each}, optimizer, tree_loss, **options)
        trainer.fit(ones(4), max_epochs=1)
    main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert capsys.readouterr().out.startswith("step 3: lr")


@pytest.mark.parametrize(
    ("rate", "factor", "said"),
    [(5e-3, 0.5, "step 3: lr"), (1e-3, 1.0, "step 1: lr"), (5e-3, 1.0, "The runs agree")],
)
def test_diff_sees_a_plain_rate_and_a_factor_on_it(tmp_path, capsys, rate, factor, said):
    hook = at_step(2, lambda it: it.set_lr_factor(hook, factor))
    for name, optimizer, more in (("a", optax.adam(5e-3), []), ("b", optax.adam(rate), [hook])):
        options = {"hooks": [FingerprintHook(), *more], "work_dir": tmp_path / name, "seed": 0}
        Trainer({"w": jnp.ones(1)}, optimizer, tree_loss, **options).fit(ones(4), max_epochs=1)
    main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert capsys.readouterr().out.startswith(said)
