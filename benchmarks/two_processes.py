"""The transformer on two processes over loopback, against a plain DistributedDataParallel loop."""

import os
import socket

import torch
from timing import show
from transformer import TOKENS, measure, torch_parts, torch_plain, with_hookcore

from hookcore.backends.torch import Trainer


def rank_main(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model, optimizer, loss_fn = torch_parts()
    plain = torch_plain(torch.nn.parallel.DistributedDataParallel(model), optimizer, loss_fn)
    tokens = torch.tensor(TOKENS).roll(rank, 1)
    results = measure(
        (tokens[:, :-1], tokens[:, 1:]), plain, with_hookcore(Trainer, *torch_parts())
    )
    if rank == 0:
        show("The transformer on two processes", results, "ms", digits=3)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(rank_main, (port,), nprocs=2)
