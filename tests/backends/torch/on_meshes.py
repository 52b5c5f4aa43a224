"""What test_meshes.py runs on four ranks, and the plain loop that they must match."""

import copy
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, parallel

from hookcore import ArrayLoader, ConfigError, HookcoreWarning, PerRank, UnsupportedError
from hookcore.backends.torch import Trainer
from hookcore.conformance._fixtures import On, dot_trainer
from hookcore.hooks import BackwardHook, MetricHook, ModelEmaHook, PredictionWriterHook

_draw = np.random.default_rng(0)
X, Y = _draw.normal(size=(2, 46, 4, 8))
MASK = (_draw.random((46, 4)) < 0.7) | (np.arange(4) == 0)
GLOBAL_BATCH, CLIP, DECAY = 8, 0.3, 0.9
_meshes = {}


def network(dropout=0.0, seed=0):
    """The two that are split have one shape and different placements."""
    torch.manual_seed(seed)
    parts = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)
    return nn.Sequential(*parts, nn.Dropout(dropout), nn.Linear(8, 8)).double()


def mesh_of(*shape):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    return _meshes[shape]


def spread(model, layout):
    plan = {"2": parallel.ColwiseParallel(), "4": parallel.RowwiseParallel()}
    if layout == "sequence":
        plan["1"] = parallel.SequenceParallel(use_local_output=True)
        plan["2"] = parallel.ColwiseParallel(input_layouts=Shard(1))
        own = mesh_of(2, 2)["b"]
        model[0].register_forward_hook(
            lambda _, __, it: DTensor.from_local(it, own).redistribute(placements=[Shard(1)])
        )
    if layout == "tensor":
        parallel.parallelize_module(model, mesh_of(4), plan)
    elif layout in ("2d", "copies", "sequence"):
        parallel.parallelize_module(model, mesh_of(2, 2)["b"], plan)
    elif layout == "2d across":  # those that share samples are not neighbours
        parallel.parallelize_module(model, mesh_of(2, 2)["a"], plan)
    for module in (model[2], model):
        if layout == "2d":
            fully_shard(module, mesh=mesh_of(2, 2)["a"])
        elif layout == "hybrid":
            fully_shard(module, mesh=mesh_of(2, 2))
    return model


def loss_fn(model, batch):
    x, y, mask = batch
    errors = (model(x) - y).square().mean(-1)
    return {"loss": (errors * mask).sum() / mask.sum(), "weight": mask.sum(), "first": x[:, 0, 0]}


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, foreach=True)


def plain_loop(steps, dropout=0.0):
    """The weights, their average, and the average's loss on all the data."""
    model = network(dropout)
    optimizer, average, data = (
        adam(model),
        copy.deepcopy(model),
        list(map(torch.tensor, (X, Y, MASK))),
    )
    batches = list(zip(*(it.split(GLOBAL_BATCH) for it in data), strict=True))
    torch.manual_seed(0)
    for batch in (batches * 3)[:steps]:
        optimizer.zero_grad()
        loss_fn(model, batch)["loss"].backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > 0
        optimizer.step()
        for mean, it in zip(average.parameters(), model.parameters(), strict=True):
            mean.detach().lerp_(it.detach(), 1 - DECAY)
    weights = [{k: it.numpy() for k, it in each.state_dict().items()} for each in (model, average)]
    return *weights, loss_fn(average.eval(), data)["loss"].item()


def train(kit, rank, layout, steps, folder=None, dropout=0.0, seed=0):
    dot_trainer(kit)  # which joins the ranks
    model = spread(network(dropout, seed=rank * (layout == "copies")), layout)
    ema, count = ModelEmaHook(decay=DECAY, warmup=False), MetricHook(len, "first", name="count")
    backward = BackwardHook(clip_norm=CLIP, global_batch=None if dropout else GLOBAL_BATCH)
    hooks = [backward, ema, count]
    trainer = Trainer(model, adam(model), loss_fn, hooks=hooks, seed=seed, work_dir=folder)
    data, val = (
        ArrayLoader((X, Y, MASK), GLOBAL_BATCH if dropout else 2),
        ArrayLoader((X, Y, MASK), 10),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the world size was", HookcoreWarning)
        history = trainer.fit(data, val, max_iters=steps)
    return {
        "weights": trainer.get_weights(),
        "average": trainer.to_numpy(ema.weights()),
        "loss": history["val/loss"][-1],
        "count": history["val/count"][-1],
        "data rank": (trainer.data_rank, trainer.data_world_size),
        "resumed at": trainer.resume_step,
    }


def seen_from(kit, rank, layout, kind):
    """The samples that this rank trains on, and their count in the trainer's eyes."""
    dot_trainer(kit)
    torch.manual_seed(rank)
    np.random.seed(rank)
    numbers = np.arange(12.0)[:, None] * np.ones(8)
    data = {
        "arrays": ArrayLoader(numbers, 2, shuffle=True),
        "loader": torch.utils.data.DataLoader(numbers, 2, shuffle=True),
        "list": np.split(numbers, 6),
        "stream": iter(np.split(numbers, 6)),
    }[kind]
    model, seen = spread(network(), layout), On(after_train_iter=lambda it: it.batch[:, 0].tolist())
    torch.manual_seed(rank)
    Trainer(model, adam(model), lambda it, x: it(x).mean(), hooks=[seen]).fit(data, max_epochs=1)
    return [it for batch in seen.seen for it in batch]


def predicted(kit, rank, folder):
    dot_trainer(kit)
    trainer = Trainer(spread(network(), "2d"), None, None, hooks=[PredictionWriterHook(folder)])
    found = np.concatenate(trainer.predict(ArrayLoader(X, 10)))
    return found, sorted(it.name for it in Path(folder).glob("*.npz"))


def given_different_batches(kit, rank):
    dot_trainer(kit)
    model, data = spread(network(), "2d"), PerRank([(X[[rank]], Y[[rank]], MASK[[rank]])])
    trainer = Trainer(model, adam(model), loss_fn)
    for call in (lambda: trainer.fit(data, max_epochs=1), lambda: trainer.evaluate(data)):
        with pytest.raises(ConfigError, match=r"ranks 0 and 1 .* trainer\.data_rank"):
            call()


def refused(kit, rank, scheme):
    from torch.distributed.pipelining import PipelineStage

    dot_trainer(kit)
    torch.manual_seed(rank)
    model = nn.Linear(4, 4 + rank * (scheme == "unequal stages"))
    before = model.weight.detach().clone()
    _stage = scheme == "pipeline" and PipelineStage(model, rank, 4, torch.device("cpu"))
    model.weight.tensor_model_parallel = scheme == "megatron"
    if scheme == "half a mesh":
        fully_shard(model, mesh=mesh_of(2, 2)["a"])
    with pytest.raises(UnsupportedError, match="Megatron" if scheme == "megatron" else "ipelines"):
        Trainer(model, adam(model), None, step_fn=lambda _: None)
    assert scheme == "half a mesh" or model.weight.equal(before)


def in_parts_of_unequal_number(kit, rank):
    dot_trainer(kit)
    model, rows = spread(network(), "hybrid"), slice(*[0, 1, 2, 3, 8][rank : rank + 2])
    with pytest.raises(UnsupportedError, match="Give a number"):
        Trainer(model, adam(model), loss_fn, hooks=[BackwardHook(micro_batch="auto")])
    trainer = Trainer(
        model, adam(model), loss_fn, hooks=[BackwardHook(clip_norm=CLIP, micro_batch=2)]
    )
    data = PerRank([(X[rows], Y[rows], MASK[rows])])
    trainer.fit(data, data, max_epochs=1)
    return trainer.get_weights()


def the_example(kit, rank, folder, iters):
    example = Path(__file__).parents[3] / "examples" / "mesh_transformer.py"
    return runpy.run_path(str(example))["main"](folder, iters)


def with_a_sharded_head_outside_the_model(kit, rank):
    dot_trainer(kit)
    whole = network()
    body, head = (fully_shard(it, mesh=mesh_of(4)) for it in (whole[:-1], whole[-1]))
    hooks = [BackwardHook(clip_norm=CLIP)]
    trainer = Trainer(
        body, adam(whole), lambda it, batch: loss_fn(lambda x: head(it(x)), batch), hooks=hooks
    )
    trainer.fit(ArrayLoader((X, Y, MASK), 2), max_iters=2)
    return trainer.to_numpy(dict(whole.state_dict()))
