"""What is particular to each framework's tensors and optimizers survives a checkpoint."""

import random

import numpy as np
import pytest
from safetensors import safe_open

from hookcore import ArrayLoader, CheckpointError, Hook, HookcoreWarning, UpdateOptions
from hookcore._cli import main
from hookcore.conformance import load_kit
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    On,
    layers,
    mean_output,
    mlp_trainer,
    ones,
    samples,
    squared_error,
    w_of,
)
from hookcore.hooks import ModelEmaHook

TOKENS = [np.array([1, 2, 3, 4]), np.array([5, 6, 7, 1])]


def batches():
    return ArrayLoader(samples(16), 4, shuffle=True)


def resumed_and_unbroken(build, data, folder):
    """`build(work_dir)` makes a trainer. One stops after 3 of 6 steps and is built anew."""
    unbroken = build(None)
    unbroken.fit(data, max_iters=6)
    build(folder).fit(data, max_iters=3)
    resumed = build(folder)
    resumed.fit(data, max_iters=6)
    assert resumed.resume_step == 3
    equal(resumed.get_weights(), unbroken.get_weights(), "the weights")
    return resumed, unbroken


def check_export(build, trained, folder, **types):
    """The exported file keeps each type, and loads strictly into a new model."""
    out = folder / "out.safetensors"
    assert main(["export", str(folder), str(out)]) == 0
    with safe_open(out, "numpy") as file:
        assert {name: file.get_slice(name).get_dtype() for name in types} == types
    fresh = build(None)
    fresh.load_weights(out)
    equal(fresh.get_weights(), trained.get_weights(), "the exported weights")


def test_torch_tied_strided_empty_and_bf16_weights(tmp_path):
    import torch
    from torch import nn

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
            self.out.weight = self.embed.weight
            self.strided = nn.Parameter(torch.randn(4, 4).t())
            self.brain = nn.Parameter(torch.randn(4).bfloat16())
            self.scalar, self.empty = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(0, 3))
            self.register_buffer("mask", torch.tensor([True, False]))
            self.register_buffer("spread", torch.ones(1).expand(1, 1))

        def forward(self, x):
            hidden = self.embed(x) @ self.strided * self.brain.float() * self.scalar
            return self.out(hidden).square().mean() + self.empty.sum()

    def build(work_dir):
        torch.manual_seed(0)
        model = Odd()
        optimizer, hooks = torch.optim.AdamW(model.parameters(), 0.05), [ModelEmaHook(0.5)]
        return load_kit("torch").trainer(
            model, optimizer, lambda model, x: model(x), work_dir=work_dir, hooks=hooks
        )

    resumed, _ = resumed_and_unbroken(build, TOKENS, tmp_path)
    model = resumed.model
    assert model.out.weight is model.embed.weight
    assert not model.strided.is_contiguous()
    assert resumed.optimizer.state[model.brain]["exp_avg"].dtype == torch.bfloat16
    check_export(build, resumed, tmp_path, brain="BF16", mask="BOOL", empty="F32")


def test_paddle_tied_strided_empty_and_bf16_weights(tmp_path):
    import paddle
    from paddle import nn

    class Odd(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(10, 4), nn.Embedding(10, 4)
            self.out.weight = self.embed.weight
            self.scalar = self.create_parameter([], is_bias=True)
            self.register_buffer("strided", paddle.randn([4, 4]).T)
            self.register_buffer("brain", paddle.randn([4]).astype("bfloat16"))
            self.register_buffer("lone", paddle.randn([]).astype("bfloat16"))
            self.register_buffer("empty", paddle.zeros([0, 3]))
            self.register_buffer("mask", paddle.to_tensor([True, False]))

        def forward(self, x):
            hidden = self.embed(x) @ self.strided * self.brain.astype("float32") + self.scalar
            return (hidden * self.out(x + 1)).square().mean()

    seeds = iter([0, 0, 1, 2])  # the resumed model starts from other values

    def build(work_dir):
        paddle.seed(next(seeds))
        model = Odd()
        optimizer = paddle.optimizer.AdamW(0.05, parameters=model.parameters())
        return load_kit("paddle").trainer(
            model, optimizer, lambda model, x: model(x), work_dir=work_dir, hooks=[ModelEmaHook()]
        )

    resumed, _ = resumed_and_unbroken(build, TOKENS, tmp_path)
    assert resumed.model.out.weight is resumed.model.embed.weight
    assert resumed.model.brain.dtype == paddle.bfloat16
    check_export(build, resumed, tmp_path, brain="BF16", lone="BF16", mask="BOOL", empty="F32")


def test_jax_tied_empty_and_bf16_weights(tmp_path):
    import jax.numpy as jnp
    import optax
    from flax import nnx

    class Odd(nnx.Module):
        def __init__(self):
            self.embed, self.out = (nnx.Embed(10, 4, rngs=nnx.Rngs(0)) for _ in range(2))
            self.out.embedding = self.embed.embedding
            self.brain = nnx.Param(jnp.linspace(1, 2, 4, dtype=jnp.bfloat16))
            self.scalar, self.empty = nnx.Param(jnp.ones(())), nnx.Param(jnp.ones((0, 3)))
            self.mask = nnx.Variable(jnp.array([True, False]))

        def __call__(self, x):
            hidden = self.embed(x) * self.brain[...] * self.scalar[...]
            return jnp.square(self.out.attend(hidden)).mean()

    def build(work_dir):
        return load_kit("jax").trainer(
            Odd(), optax.adamw(0.05), lambda model, x: model(x), work_dir=work_dir
        )

    resumed, _ = resumed_and_unbroken(build, TOKENS, tmp_path)
    assert resumed.model.out.embedding is resumed.model.embed.embedding
    assert resumed.model.brain.dtype == jnp.bfloat16
    check_export(build, resumed, tmp_path, brain="BF16", mask="BOOL", empty="F32")


def test_jax_typed_keys_keep_their_kind_and_their_place(tmp_path):
    import jax
    import optax
    from flax import nnx

    class Keyed(Hook):
        def __init__(self):
            super().__init__()
            self.key = jax.random.key(7, impl="rbg")

        def after_train_iter(self, trainer):
            self.key = jax.random.split(self.key)[0]

        def state_dict(self):
            return {"key": self.key}

        def load_state_dict(self, state):
            self.key = state["key"]

    def loss_fn(model, batch, key):
        return squared_error(model, (batch[0] + jax.random.normal(key, (4, 4)), batch[1]))

    def build(work_dir):
        rngs = nnx.Rngs(0, dropout=jax.random.key(1, impl="rbg"))
        model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
        noisy = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(2)), optax.sgd(0.1))
        options = {"work_dir": work_dir, "hooks": [Keyed()], "seed": 0}
        return load_kit("jax").trainer(model, noisy, loss_fn, **options)

    def keys(trainer):
        stream = trainer.model.layers[0].rngs
        own = next(it.key for it in trainer.hooks if isinstance(it, Keyed))
        typed = [
            (str(it.dtype), np.array(jax.random.key_data(it))) for it in (own, stream.key[...])
        ]
        return [*typed, int(stream.count[...])]

    resumed, unbroken = resumed_and_unbroken(build, batches(), tmp_path)
    equal(keys(resumed), keys(unbroken), "the keys")
    assert [keys(resumed)[0][0], keys(resumed)[2]] == ["key<rbg>", 6]


def two_groups(name, model):
    if name == "jax":
        import jax
        import optax

        rules = {
            1: optax.inject_hyperparams(optax.adamw)(0.01, weight_decay=0.0),
            2: optax.inject_hyperparams(optax.adamw)(0.05, weight_decay=0.1),
        }
        return optax.partition(rules, lambda tree: jax.tree.map(np.ndim, tree))
    biases, matrices = ([it for it in model.parameters() if it.ndim == n] for n in (1, 2))
    if name == "torch":
        import torch

        groups = [{"params": biases, "lr": 0.01, "weight_decay": 0.0}, {"params": matrices}]
        return torch.optim.AdamW(groups, 0.05, weight_decay=0.1)
    import paddle

    groups = [{"params": biases, "learning_rate": 0.2, "weight_decay": 0.0}, {"params": matrices}]
    return paddle.optimizer.AdamW(0.05, parameters=groups, weight_decay=0.1)


def test_parameter_groups(kit, tmp_path):
    def build(work_dir):
        model = kit.mlp(layers(4, 8, 2))
        return kit.trainer(model, two_groups(kit.name, model), squared_error, work_dir=work_dir)

    resumed, unbroken = resumed_and_unbroken(build, batches(), tmp_path)
    assert resumed.get_base_lrs() == unbroken.get_base_lrs()


@pytest.mark.parametrize("name", ["torch", "jax"])  # Paddle has no fp16 on a CPU
def test_the_loss_scale_and_its_count(name, tmp_path):
    class Scaling(Hook):
        priority = 100

        def after_init(self, trainer):
            trainer.configure_update(UpdateOptions(loss_scale=4.0, loss_scale_growth=2))

    def build(work_dir):
        return mlp_trainer(load_kit(name), Scaling(), precision="fp16", work_dir=work_dir)

    resumed, unbroken = resumed_and_unbroken(build, batches(), tmp_path)
    assert resumed.loss_scale == unbroken.loss_scale == 32.0


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_moments_follow_names_when_layers_are_built_in_another_order(name, tmp_path):
    kit = load_kit(name)
    orders = iter(["ab", "ab", "ba"])

    def loss_fn(model, batch):
        return squared_error(model["a"], batch) + 3 * squared_error(model["b"], batch)

    def build(work_dir):
        model = kit.group(**{it: kit.mlp(layers(4, 2, seed=ord(it))) for it in next(orders)})
        return kit.trainer(model, kit.optimizer(model, "adamw", 0.1), loss_fn, work_dir=work_dir)

    resumed_and_unbroken(build, batches(), tmp_path)


@pytest.mark.parametrize(
    "kind", ["SGD", "Momentum", "Adam", "Adamax", "Adagrad", "Adadelta", "RMSProp", "Lamb", "NAdam"]
)
def test_paddle_optimizers_of_a_model_that_is_rebuilt_in_the_same_process(kind, tmp_path):
    import paddle

    def build(work_dir):
        kit = load_kit("paddle")
        model = kit.mlp(layers(4, 8, 2))
        optimizer = getattr(paddle.optimizer, kind)(0.05, parameters=model.parameters())
        return kit.trainer(model, optimizer, squared_error, work_dir=work_dir)

    resumed_and_unbroken(build, batches(), tmp_path)


def test_paddle_optimizer_with_other_options_leaves_the_model_untouched(tmp_path):
    import paddle

    kit = load_kit("paddle")
    mlp_trainer(kit, work_dir=tmp_path).fit(batches(), max_iters=2)
    model = kit.mlp(layers(4, 8, 2))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), amsgrad=True)
    trainer = kit.trainer(model, optimizer, squared_error, work_dir=tmp_path, seed=0)
    before = trainer.get_weights()
    with pytest.raises(CheckpointError, match=r"another optimizer.*moment2_max"):
        trainer.fit(batches(), max_iters=4)
    equal(trainer.get_weights(), before)


def test_a_model_of_another_type_resumes_with_a_warning(any_kit, tmp_path):
    mlp_trainer(any_kit, work_dir=tmp_path).fit(batches(), max_iters=2)
    model = any_kit.mlp(layers(4, 8, 2)).double()
    optimizer = any_kit.optimizer(model, "adamw", 0.01)
    with pytest.warns(HookcoreWarning, match="data type of 0.bias"):
        any_kit.trainer(model, optimizer, squared_error, work_dir=tmp_path, seed=0).fit(
            batches(), max_iters=2
        )


def test_weights_come_from_every_other_backend(kit, tmp_path):
    trainer = kit.trainer(kit.dot([0.0, 0.0]), None, None)
    for value, name in enumerate(["torch", "paddle", "jax"], 1):
        other, path = load_kit(name), tmp_path / f"{name}.safetensors"
        source = other.trainer(other.dot([value, 0.5]), None, None)
        native = source.copy_weights()["w"]
        narrow = native.bfloat16() if name == "torch" else native.astype("bfloat16")
        for weights in (None, {"w": narrow}):
            trainer.set_weights({"w": np.zeros(2, "f4")})
            source.save_weights(path, weights)
            trainer.load_weights(path)
            equal(trainer.get_weights(), {"w": np.array([value, 0.5], "f4")})


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_generators_of_the_model_and_the_loss_go_on(backend, tmp_path):
    kit = load_kit(backend)

    def build():
        model, generator = kit.dot([0.0]), np.random.default_rng(0)
        model.noise = random.Random(1)

        def loss_fn(model, batch):
            return model(batch).mean() * (generator.random() + model.noise.random())

        return kit.trainer(model, kit.optimizer(model, "sgd", 0.1), loss_fn, work_dir=tmp_path)

    (trainer := build()).dry_run(ones(6))
    trainer.fit(ones(6), max_iters=3)
    (trainer := build()).fit(ones(6), max_iters=6)
    plain = random.Random(1)
    draws = np.random.default_rng(0).random(6).sum() + sum(plain.random() for _ in range(6))
    assert w_of(trainer) == pytest.approx(-0.1 * draws)


def test_what_a_hook_sets_as_the_run_starts_is_the_scripts(tmp_path):
    kit = load_kit("torch")
    for limit, scale in enumerate((2.0, 3.0), 1):
        model = kit.dot([0.0])
        model.scale = 1.0
        hooks = [On(before_run=lambda it, scale=scale: setattr(it.model, "scale", scale))]
        optimizer = kit.optimizer(model, "sgd", 0.1)
        trainer = kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=tmp_path)
        trainer.fit(ones(1), max_epochs=limit)
        assert model.scale == scale


def test_a_float_that_the_model_saves_itself_is_the_checkpoints(tmp_path):
    import torch

    class Calibrated(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self._gain

        def get_extra_state(self):
            return self._gain

        def set_extra_state(self, state):
            self._gain = state

    for limit, gain in enumerate((2.0, 3.0), 1):
        model = Calibrated(1, 1, bias=False)
        model._gain = gain
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = load_kit("torch").trainer(model, optimizer, mean_output, work_dir=tmp_path)
        trainer.fit(ones(1), max_epochs=limit)
    assert model.weight.item() == pytest.approx(-0.1 * 2.0 * 2)
