"""What test_clusters.py runs on several processes."""

import datetime
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from hookcore import UnsupportedError
from hookcore._checkpoint.remote import Remote
from hookcore.conformance._fixtures import at_step, dot_trainer, ones, samples, squared_error
from hookcore.hooks import CheckpointHook, ModelEmaHook


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))


def fit(kit, model, data):
    trainer = kit.trainer(model, torch.optim.SGD(model.parameters(), 0.1), squared_error)
    return trainer.fit(data, max_epochs=3)["train/loss"]


def in_the_old_wrapper(kit, rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    dot_trainer(kit)
    try:
        fit(kit, FullyShardedDataParallel(network(), device_id=torch.device("cpu")), [samples(4)])
    except UnsupportedError as refusal:
        return str(refusal)


def split_by_paddle(kit, rank):
    model = kit.dot([0.0])
    model.w.is_distributed = True  # as fleet's column- and row-parallel layers mark theirs
    try:
        kit.trainer(model, kit.optimizer(model, "sgd", 0.1), squared_error)
    except UnsupportedError as refusal:
        return str(refusal)


def wait_for_a_late_rank(kit, rank, stage):
    if kit.name == "torch":
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))
    os.environ["PADDLE_PG_TIMEOUT"] = "4000"
    late = at_step(1, lambda _: time.sleep(8 * (rank == 0)), stage)
    trainer, started = dot_trainer(kit, late), time.monotonic()
    try:
        trainer.fit(ones(8), max_epochs=1)
    except Exception as error:
        return time.monotonic() - started, str(error)


def resume_in_shards(kit, rank, folder):
    """The step, and how many numbers this rank has read."""
    from torch.distributed import device_mesh, fsdp
    from torch.distributed.checkpoint import hf_storage

    dot_trainer(kit)
    mesh, read = device_mesh.init_device_mesh("cpu", (2,)), []
    process = hf_storage.HuggingFaceStorageReader._process_read_request

    def counting(reader, file, request, planner):
        read.append(request.lengths.numel())
        process(reader, file, request, planner)

    hf_storage.HuggingFaceStorageReader._process_read_request = counting
    try:
        for limit in (1, 2):
            model = fsdp.fully_shard(nn.Linear(64, 64, bias=False), mesh=mesh)
            optimizer, hooks = torch.optim.Adam(model.parameters()), [ModelEmaHook()]
            loss_fn = lambda it, x: it(x).mean()  # noqa: E731
            trainer = kit.trainer(model, optimizer, loss_fn, hooks=hooks, work_dir=folder)
            trainer.fit([torch.ones(1, 64)] * 4, [torch.ones(1, 64)] * 2, max_iters=limit)
    finally:
        hf_storage.HuggingFaceStorageReader._process_read_request = process
    return trainer.resume_step, sum(read)


def fit_with_a_slow_mirror(kit, rank, folder):
    """The look at the mirror at the start, and the last upload, each outlast the time-out."""
    if kit.name == "torch":
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))
    os.environ["PADDLE_PG_TIMEOUT"] = "4000"
    for name in ("probe", "upload"):
        transfer = getattr(Remote, name)
        setattr(Remote, name, lambda *it, transfer=transfer: (time.sleep(5), transfer(*it)))
    hook = CheckpointHook(remote=folder / "mirror")
    dot_trainer(kit, hook, work_dir=folder / "run").fit(ones(2), max_epochs=1)
