"""A small transformer on a 2D mesh, with tensor parallelism and `fully_shard`.

    torchrun --nproc-per-node 4 examples/mesh_transformer.py runs/mesh
    python examples/mesh_transformer.py runs/mesh 120  # one process goes on from that checkpoint

It learns to count modulo 32. The trainer reads the layout from the model.
"""

import os
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hookcore import ArrayLoader
from hookcore.backends.torch import Trainer
from hookcore.hooks import BackwardHook, ModelEmaHook

TOKENS, WIDTH, HEAD = 32, 32, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normal = self.first(x)
        # Each rank has some of the heads, so their number follows from the width that it sees.
        heads = (it(normal).unflatten(2, (-1, HEAD)) for it in (self.query, self.key, self.value))
        seen = F.scaled_dot_product_attention(*(it.transpose(1, 2) for it in heads), is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def spread(model, ranks):
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(kind, (ranks // 2, 2), mesh_dim_names=("data", "tensor"))
    for block in model[1:-1]:
        plan = {it: ColwiseParallel() for it in ("query", "key", "value", "up")}
        plan |= {it: RowwiseParallel() for it in ("mix", "down")}
        parallelize_module(block, mesh["tensor"], plan)
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])


def loss_fn(model, tokens):
    logits, wanted = model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
    accuracy = (logits.argmax(1) == wanted).float().mean()
    return {"loss": F.cross_entropy(logits, wanted), "acc": accuracy}


def main(work_dir, iters=60):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), Block(), Block(), nn.Linear(WIDTH, TOKENS))
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        spread(model, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    hooks = [BackwardHook(clip_norm=1.0, global_batch=16), ModelEmaHook(0.5)]
    trainer = Trainer(model, optimizer, loss_fn, hooks=hooks, work_dir=work_dir, seed=0)
    text = (np.random.default_rng(0).integers(TOKENS, size=(1040, 1)) + np.arange(17)) % TOKENS
    train, val = ArrayLoader(text[:1024], 8, shuffle=True), ArrayLoader(text[1024:], 8)
    return trainer.fit(train, val, max_iters=int(iters))["val/acc"][-1]


if __name__ == "__main__":
    main(*sys.argv[1:])
