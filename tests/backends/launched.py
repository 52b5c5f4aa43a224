"""What test_launchers.py runs on two processes, by a launcher or by name."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from hookcore import ArrayLoader, Preempted
from hookcore.conformance import load_kit
from hookcore.conformance._expect import warns
from hookcore.conformance._fixtures import (
    On,
    at_step,
    layers,
    mean_output,
    rows,
    samples,
    squared_error,
)
from hookcore.hooks import BackwardHook, CheckpointHook, ModelEmaHook, SafetensorsHook


def ddp(model):
    import torch

    return torch.nn.parallel.DistributedDataParallel(model)


def fully_shard(model):
    from torch.distributed import device_mesh, fsdp

    mesh = device_mesh.init_device_mesh("cpu", (2,))
    for layer in list(model.children())[:1]:
        fsdp.fully_shard(layer, mesh=mesh)
    return fsdp.fully_shard(model, mesh=mesh)


def data_parallel(model):
    import paddle

    return paddle.DataParallel(model)


def sharded(model):
    import jax
    import numpy as np

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    by_row = jax.NamedSharding(mesh, jax.P("data"))
    kernel = model.layers[0].kernel
    kernel.set_value(jax.device_put(np.asarray(kernel[...]), by_row))
    return model


def joined(kit):
    """A trainer joins the process group, which a model needs before it can be wrapped."""
    kit.trainer(kit.dot([0.0]), None, None)


def train(kit, rank, work_dir, batch_size, engine=None, steps=6, *warnings, hooks=()):
    joined(kit)
    model = kit.mlp(layers(4, 7, 2))  # 7 does not divide evenly into shards
    model = globals()[engine](model) if engine else model
    hooks = [BackwardHook(accumulate=2, clip_norm=0.5), ModelEmaHook(0.5), *hooks]
    if work_dir is not None:
        hooks += [CheckpointHook(4, background=not hooks[2:]), SafetensorsHook(None)]
    optimizer = kit.optimizer(model, "momentum", 0.05)
    trainer = kit.trainer(model, optimizer, squared_error, hooks=hooks, work_dir=work_dir)
    data = ArrayLoader(samples(48), batch_size, shuffle=True), ArrayLoader(samples(7), 3)
    with warns(*warnings):
        history = trainer.fit(*data, max_iters=steps)
    return {
        "weights": {name: it.tolist() for name, it in trainer.get_weights().items()},
        "history": dict(history),
        "world size": trainer.world_size,
        "resumed at": trainer.resume_step,
    }


def count_reductions(kit, rank):
    from unittest import mock

    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp

    def fit(model):
        optimizer, hooks = kit.optimizer(model, "sgd", 0.1), [BackwardHook(accumulate=4)]
        kit.trainer(model, optimizer, mean_output, hooks=hooks).fit(
            rows(*[rank] * 12), max_epochs=1
        )

    def counted(state, bucket):
        buckets.append(bucket.index())
        return allreduce_hook(state, bucket)

    joined(kit)
    model, buckets = ddp(kit.dot([0.0])), []
    model.register_comm_hook(None, counted)
    fit(model)
    with mock.patch.object(fsdp, "foreach_reduce", wraps=fsdp.foreach_reduce) as reduce:
        fit(fully_shard(kit.dot([0.0, 0.0])))
    return {"ddp": len(buckets), "fully_shard": reduce.call_count}


def gradients_within_a_window(kit, rank):
    """The gradient before the second batch, as a multiple of the weight it had, and at the end."""

    def loss_fn(model, batch):
        if model.w.grad is not None:
            look.seen.append(2 * model.w.grad.item())
        return model(batch).mean()

    model, look = kit.dot([0.0]), On(before_update=lambda it: it.gradients()["w"].item())
    hooks = [BackwardHook(accumulate=2), look]
    trainer = kit.trainer(model, kit.optimizer(model, "sgd", 0.1), loss_fn, hooks=hooks)
    trainer.fit(rows(*[1 + 2 * rank] * 2), max_epochs=1)
    return look.seen


def metrics_of_one_rank(kit, rank):
    """Rank 1 alone has the metric "rare", and only in its second batch."""

    def loss_fn(model, batch):
        return {"loss": model(batch).mean(), **({"rare": batch.mean()} if batch.mean() > 5 else {})}

    model = kit.dot([1.0])
    trainer = kit.trainer(model, kit.optimizer(model, "sgd", 0.0), loss_fn)
    return dict(trainer.fit(rows(1, 1 + 6 * rank, 1), max_epochs=1))


def exit_while_gloo_frees_a_message(kit, rank, script_joins):
    """What a busy machine does by chance: gloo's thread is left waiting for the GIL."""
    import torch

    from hookcore.backends.torch._private import gloo_threads

    if script_joins:
        torch.distributed.init_process_group("gloo")
    model = kit.dot([0.0])
    trainer = kit.trainer(model, kit.optimizer(model, "sgd", 0.1), mean_output)
    trainer.fit(rows(rank), max_epochs=1)
    core = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, core)
    assert gloo_threads()
    for thread in gloo_threads():
        os.sched_setaffinity(int(thread.name), core)
        with suppress(OSError):  # some containers forbid it; the race is then left to chance
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    trainer.barrier()
    sys.setswitchinterval(60)
    torch.distributed.all_reduce(torch.zeros(1), async_op=True)
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:  # unlike a sleep, this keeps the GIL
        pass
    raise Preempted


def die_once(trainer):
    if trainer.rank == 1 and trainer.resume_step is None:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    backend, work_dir, *kill = sys.argv[1:]
    result = train(load_kit(backend), None, work_dir, 4, hooks=[at_step(5, die_once)] * len(kill))
    if os.environ.get("RANK", os.environ.get("PADDLE_TRAINER_ID")) == "0":
        Path(work_dir, "result.json").write_text(json.dumps(result))
