"""Run by test_jax.py with four CPU devices, which must be chosen before JAX starts."""

import sys

import jax
from jax.sharding import NamedSharding, PartitionSpec

from hookcore import ArrayLoader
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, layers, samples, squared_error
from hookcore.hooks import BackwardHook, ModelEmaHook

kit = load_kit("jax")


def train(*hooks, sharding=None, max_epochs=2, **options):
    model = kit.mlp(layers(4, 8, 2), dropout=0.2, batchnorm=True)
    kernel = model.layers[1].kernel
    if sharding is not None:
        kernel.set_value(jax.device_put(kernel[...], sharding))
    hooks = [BackwardHook(accumulate=2, clip_norm=1), ModelEmaHook(0.5), *hooks]
    optimizer = kit.optimizer(model, "momentum", 0.01)
    trainer = kit.trainer(model, optimizer, squared_error, hooks=hooks, seed=0, **options)
    history = trainer.fit(
        ArrayLoader(samples(27), 8), ArrayLoader(samples(7), 4), max_epochs=max_epochs
    )
    return {**history, **trainer.get_weights()}, kernel, trainer


wanted, _, _ = train(device="cpu:1")
shards = On(after_train_iter=lambda it: it.batch[0].addressable_shards[0].data.shape[0])
close(train(shards)[0], wanted, tolerance=1e-5)
equal(shards.seen[:2], [2, 3], "the rows on a device; a batch that does not divide is copied")
print("data-parallel")

by_column = NamedSharding(jax.make_mesh((2, 2), ("data", "model")), PartitionSpec(None, "model"))
unbroken, kernel, trainer = train(sharding=by_column)
close(unbroken, wanted, tolerance=1e-5)
momentum = trainer.opt_state.inner_state[0].trace["layers"][1]["kernel"]
equal([it.addressable_shards[0].data.shape for it in (kernel[...], momentum)], [(4, 4)] * 2)
print("sharded")

train(sharding=by_column, max_epochs=1, work_dir=sys.argv[1])
resumed, kernel, _ = train(sharding=by_column, work_dir=sys.argv[1])
equal([resumed, kernel[...].addressable_shards[0].data.shape], [unbroken, (4, 4)])
print("resumed")

fused, kernel, trainer = train(sharding=by_column, fuse=2)
close(fused, wanted, tolerance=1e-5)
equal(kernel[...].addressable_shards[0].data.shape, (4, 4))
print("fused")


def memory_for(rows):
    model = kit.mlp(layers(4, 4096, 2))
    hooks = [BackwardHook(micro_batch="auto")]
    trainer = kit.trainer(model, kit.optimizer(model, "sgd", 0.0), squared_error, hooks=hooks)
    trainer.fit([samples(rows)], max_epochs=1)
    return trainer._state.optimizers.main()._bytes_for([samples(rows)])


assert memory_for(255) < 2 * memory_for(256), "each device computes all of an uneven batch"
