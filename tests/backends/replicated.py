"""What test_replicas.py runs: models that a plain data-parallel wrapper would get wrong."""

import gc
import importlib
from unittest import mock

import numpy as np
from launched import data_parallel, ddp, fully_shard

from hookcore import ArrayLoader, ConfigError, PerRank
from hookcore._io.sockets import SocketCommunicator
from hookcore.conformance._expect import close, raises, warns
from hookcore.conformance._fixtures import (
    On,
    at_step,
    dot_trainer,
    layers,
    samples,
    squared_error,
    w_of,
)
from hookcore.hooks import BackwardHook


def set_frozen(kit, parameter, frozen):
    if kit.name == "torch":
        parameter.requires_grad_(not frozen)
    else:
        parameter.stop_gradient = frozen


def two_parts(kit, rank):
    """Rank 1 starts from other weights, which rank 0's must replace."""
    return kit.group(a=kit.dot([1.0 + rank]), b=kit.dot([2.0 + rank]))


def both(model, x):
    return ((model.a(x) + model.b(x)) ** 2).mean()


def fit(kit, model, loss_fn=both, *hooks, optimizer=None):
    """Momentum shows a gradient of the wrong size, and a zero where there should be none."""
    optimizer = optimizer or kit.optimizer(model, "momentum", 0.01)
    trainer = kit.trainer(model, optimizer, loss_fn, hooks=hooks)
    data = ArrayLoader(np.arange(16, dtype="f4")[:, None] / 8, 4 // trainer.world_size)
    return {**trainer.fit(data, max_epochs=2), **trainer.get_weights()}


def unfrozen_by_a_hook(kit, rank):
    model = two_parts(kit, rank)
    set_frozen(kit, model.b.w, True)
    return fit(kit, model, both, at_step(2, lambda _: set_frozen(kit, model.b.w, False)))


def frozen_by_a_hook(kit, rank):
    model = two_parts(kit, rank)
    return fit(kit, model, both, at_step(2, lambda _: set_frozen(kit, model.b.w, True)))


def left_out_of_the_optimizer(kit, rank):
    model = two_parts(kit, rank)
    return fit(kit, model, optimizer=kit.optimizer(model.a, "momentum", 0.01))


def added_to_the_optimizer(kit, rank):
    model = two_parts(kit, rank)
    optimizer = kit.optimizer(model.a, "momentum", 0.01)
    add = at_step(2, lambda _: optimizer.add_param_group({"params": [model.b.w]}))
    return fit(kit, model, both, add, optimizer=optimizer)


def swapped_in_the_optimizer(kit, rank):
    model = two_parts(kit, rank)
    optimizer = kit.optimizer(model.a, "momentum", 0.01)
    swap = at_step(2, lambda _: optimizer.param_groups[0].update(params=[model.b.w]))
    return fit(kit, model, both, swap, optimizer=optimizer)


def an_earlier_trainer_collected_during_backward(kit, rank):
    """Its wrapper then takes its hooks off the parameters, whose hooks are being called."""
    from hookcore.backends.torch._distributed.replicas import TorchReplicas

    def on_gradient(self, parameter, call):
        def collect_and_call():
            if collect.seen:  # once in each epoch, and not while the wrapper is being built
                collect.seen.clear()
                gc.collect()
            call()

        return listen(self, parameter, collect_and_call)

    model, listen = two_parts(kit, rank), TorchReplicas.on_gradient
    collect = On(before_train_epoch=lambda trainer: True)
    gc.disable()
    try:
        fit(kit, model)
        with mock.patch.object(TorchReplicas, "on_gradient", on_gradient):
            return fit(kit, model, both, collect)
    finally:
        gc.enable()


def a_tensor_outside_the_model(kit, rank):
    model, scale = kit.dot([1.0]), kit.tensor(np.array([2.0 + rank], "f4"))
    set_frozen(kit, scale, False)
    optimizer = kit.optimizer(mock.Mock(parameters=lambda: [model.w, scale]), "adamw", 0.01)
    found = fit(kit, model, lambda it, x: ((it(x) * scale - 1) ** 2).mean(), optimizer=optimizer)
    return {**found, "scale": scale.item()}


def a_branch_that_one_batch_takes(kit, rank):
    def loss_fn(model, x):
        first = model.b(x[:1] + 1).sum() / len(x) if x.min() == 0 else 0
        return model.a(x).mean() + first

    return {it: fit(kit, two_parts(kit, rank), loss_fn, BackwardHook(it)) for it in (1, 2)}


def recomputed_activations(kit, rank):
    if kit.name == "torch":
        from torch.utils.checkpoint import checkpoint as recompute

        options = {"use_reentrant": True}
    else:
        from paddle.distributed.fleet.utils import recompute

        options = {"preserve_rng_state": False}

    def loss_fn(model, x):
        return recompute(model.b, model.a(x)[:, None], **options).mean()

    return fit(kit, two_parts(kit, rank), loss_fn)


def one_trainer_after_another(kit, rank):
    model = two_parts(kit, rank)
    for _ in range(4):
        found = fit(kit, model)
        gc.collect()
    return found


def two_losses_that_freeze_each_others_part(kit, rank):
    def training_only(trained, frozen):
        def loss_fn(model, x):
            set_frozen(kit, trained.w, False)
            set_frozen(kit, frozen.w, True)
            return both(model, x)

        return loss_fn

    model = two_parts(kit, rank)
    second = kit.optimizer(model.b, "momentum", 0.01), training_only(model.b, model.a)
    add = On(after_init=lambda trainer: trainer.add_optimizer("b", *second))
    first = kit.optimizer(model.a, "momentum", 0.01)
    return fit(kit, model, training_only(model.a, model.b), add, optimizer=first)


def more_metrics_than_travel_with_the_gradients(kit, rank):
    def loss_fn(model, x):
        return {"loss": both(model, x), **{f"m{it}": x.mean() / (it + 1) for it in range(130)}}

    return fit(kit, two_parts(kit, rank), loss_fn)


def a_sparse_embedding_that_some_batches_skip(kit, rank):
    import torch

    def loss_fn(model, x):
        found = model.table((x[x < 0.6] * 8).long()).sum() / len(x) if x.min() < 0.6 else 0
        return model.a(x).mean() + found

    table = torch.nn.Embedding.from_pretrained(torch.ones(16, 1), freeze=False, sparse=True)
    return fit(kit, kit.group(a=kit.dot([1.0]), table=table), loss_fn)


def a_sparse_paddle_embedding(kit, rank):
    import paddle

    with raises(ConfigError, "sparse=False"):
        fit(kit, paddle.nn.Embedding(16, 1, sparse=True))


def unclear_sizes(kit, rank):
    data = [(np.full((5, n, 1), rank + 1, "f4"), np.zeros(n, "f4")) for n in (3, 3 - rank)]
    trainer = dot_trainer(kit, loss_fn=lambda it, batch: it(batch[0][0]).mean(), w=[1.0])
    with raises(ConfigError, '"weight"'):
        trainer.fit(PerRank(data), max_epochs=1)
    close(w_of(trainer), 0.85)
    with raises(ConfigError, '"weight"'):
        trainer.evaluate(PerRank(data[1:]))


def converted_too_late(kit, rank):
    model = two_parts(kit, rank)
    with raises(ConfigError, "Convert the model first"):
        fit(kit, model, both, On(before_run=lambda _: model.double()))


def wrapped(kit, model):
    """In the user's own wrapper, if there are several ranks."""
    if kit.trainer(kit.dot([0.0]), None, None).world_size == 1:  # which joins the process group
        return model
    return ddp(model) if kit.name == "torch" else data_parallel(model)


def unfrozen_under_the_users_wrapper(kit, rank, when="by a hook"):
    model = kit.mlp(layers(1, 2, 1))
    frozen = next(iter(model.parameters()))
    set_frozen(kit, frozen, True)
    model = wrapped(kit, model)
    set_frozen(kit, frozen, when == "by a hook")
    thaw = at_step(2, lambda _: set_frozen(kit, frozen, False))
    return fit(kit, model, lambda it, x: it(x).mean(), thaw)


def unfrozen_between_the_users_wrapper_and_the_trainer(kit, rank):
    return unfrozen_under_the_users_wrapper(kit, rank, "at once")


def tensors_outside_the_users_wrapper(kit, rank, wrap=wrapped):
    """One is used by every batch, and one only by rank 0's first."""

    def loss_fn(model, x):
        first = rare.sum() ** 2 / len(x) if x.min() == 0 else 0
        return ((model(x) * scale - 1) ** 2).mean() + first

    model = wrap(kit, kit.mlp(layers(1, 2, 1)))
    scale, rare = (kit.tensor(np.array([it + rank], "f4")) for it in (2, 3))
    for it in (scale, rare):
        set_frozen(kit, it, False)
    held = mock.Mock(parameters=lambda: [*model.parameters(), scale, rare])
    optimizer = kit.optimizer(held, "momentum", 0.01)
    found = fit(kit, model, loss_fn, BackwardHook(2), optimizer=optimizer)
    return {**found, "outside": [scale.item(), rare.item()]}


def tensors_outside_a_sharded_model(kit, rank):
    def sharded(kit, model):
        is_alone = kit.trainer(kit.dot([0.0]), None, None).world_size == 1
        return model if is_alone else fully_shard(model)

    return tensors_outside_the_users_wrapper(kit, rank, sharded)


def what_the_users_wrapper_averages(kit, rank):
    """Each of these would otherwise be sent a second time."""
    if kit.name == "torch":
        from torch.nn import Embedding

        from hookcore.backends.torch._private import managed_by as averaged_by
    else:
        from paddle.nn import Embedding

        from hookcore.backends.paddle._private import averaged_by

    model = kit.group(a=kit.dot([1.0]), b=kit.dot([2.0]), table=Embedding(3, 1, sparse=True))
    set_frozen(kit, model.b.w, True)
    found = set(map(id, averaged_by(wrapped(kit, model))))
    return [id(it) in found for it in (model.a.w, model.b.w, model.table.weight)]


def messages_besides_the_gradients(kit, rank):
    """How many have been sent by the end of each iteration, starting from the fifth's. Ranks
    compare their weights after steps 1, 2, 4, 8 and so on."""
    distributed = __import__(kit.name).distributed
    names = [it for it in dir(distributed) if it.startswith(("all_", "broadcast", "barrier"))]
    spies = {it: mock.Mock(wraps=getattr(distributed, it)) for it in names}
    kind, method = SocketCommunicator, "_exchange"
    if kit.name == "torch":
        from hookcore.backends.torch._distributed.neighbours import Neighbours

        kind, method = Neighbours, "maximum_later"
    own = mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))
    with mock.patch.multiple(distributed, **spies), own as spy:
        count = On(after_train_iter=lambda _: sum(it.call_count for it in (spy, *spies.values())))
        fit(kit, two_parts(kit, rank), lambda it, x: {"loss": it.a(x).mean(), "x": x.mean()}, count)
    return [it - count.seen[4] for it in count.seen[4:7]]


def unbroken_and_resumed(kit, rank, folder):
    """With a second metric, and a layer that trains only in the second and third iterations."""

    def loss_fn(model, batch):
        return {"loss": squared_error(model, batch), "x": batch[0].mean()}

    def run(name, steps):
        model = kit.mlp(layers(4, 600, 600, 2))  # more than the wrapper's first bucket holds
        first = next(iter(model.parameters()))
        set_frozen(kit, first, True)
        thaw = On(before_train_iter=lambda it: set_frozen(kit, first, it.step not in (1, 2)))
        optimizer = kit.optimizer(model, "momentum", 0.01)
        trainer = kit.trainer(model, optimizer, loss_fn, hooks=[thaw], work_dir=folder / name)
        history = trainer.fit(ArrayLoader(samples(48), 4), max_iters=steps)
        return history, trainer.get_weights()

    for steps in (1, 2, 4, 5):
        run("resumed", steps)
    return run("unbroken", 8), run("resumed", 8)


def resumed_under_the_users_ddp(kit, rank, folder):
    from torch.nn.parallel import DistributedDataParallel

    model = DistributedDataParallel(kit.mlp(layers(4, 600, 600, 2)))
    optimizer = kit.optimizer(model, "momentum", 0.01)
    trainer = kit.trainer(model, optimizer, squared_error, work_dir=folder / "resumed")
    with warns("find_unused_parameters"):
        trainer.fit(ArrayLoader(samples(48), 4), max_iters=8)


def split_at_random(kit, rank):
    framework = importlib.import_module("torch" if kit.name == "torch" else "paddle")
    library = framework.utils.data if kit.name == "torch" else framework.io

    class Ones(library.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return np.ones(1, "f4")

    class Augmented(library.Dataset):
        def __init__(self, subset):
            self.subset, self.indices = subset, [[0], [1, 2]]

        def __len__(self):
            return len(self.subset)

        def __getitem__(self, index):
            return self.subset[index]

    def fit(seed, wrap=lambda it: it):
        order = np.random.default_rng(seed).permutation(40).tolist()
        loader = library.DataLoader(wrap(library.Subset(Ones(), order[:30])), batch_size=5)
        trainer = dot_trainer(kit)
        trainer.fit(loader, max_epochs=1)
        return trainer.step

    with raises(ConfigError, "different subsets of one dataset"):
        fit(rank)
    with raises(ConfigError, "different subsets of one dataset"):
        fit(rank, Augmented)
    close([fit(0), fit(0, Augmented)], [3, 3])
