"""The transformer on two processes over loopback, against a plain DistributedDataParallel loop."""

import os
import socket

import torch
from timing import show
from transformer import TOKENS, measure, torch_parts, torch_plain, with_hookcore

from hookcore import PerRank
from hookcore.backends.torch import Trainer


class Indexed:
    """The batches as a dataset. Of a stream, the ranks must also agree whether it has ended."""

    def __init__(self, batches):
        self.length, self.batches = len(batches), iter(batches)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return next(self.batches)


def on_a_loader(loop):
    return lambda batches: loop(PerRank(torch.utils.data.DataLoader(Indexed(batches), None)))


def plain_loop():
    model, optimizer, loss_fn = torch_parts()
    return torch_plain(torch.nn.parallel.DistributedDataParallel(model), optimizer, loss_fn)


def with_a_message(loop):
    """What agreeing to stop and save at the same step costs through gloo, as between machines."""

    def agreeing(batches):
        for batch in batches:
            yield batch
            torch.distributed.all_reduce(torch.zeros(8, dtype=torch.float64))

    return lambda batches: loop(agreeing(batches))


def rank_main(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    tokens = torch.tensor(TOKENS).roll(rank, 1)
    loops = map(on_a_loader, (plain_loop(), with_hookcore(Trainer, *torch_parts())))
    others = {
        "plain loop and a message by gloo": on_a_loader(with_a_message(plain_loop())),
        "hookcore on a stream": with_hookcore(Trainer, *torch_parts()),
    }
    # In turns of one iteration, a loop that ends it without a message would leave its slower
    # rank's delay to the next loop.
    results = measure((tokens[:, :-1], tokens[:, 1:]), *loops, others, turn=10)
    if rank == 0:
        show("The transformer on two processes", results, "ms", digits=3)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(rank_main, (port,), nprocs=2)
