"""A rank's peak memory while it resumes a fully_shard model of 400 MB with Adam, on two ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, LAYERS = 1024, 96


def megabytes(field):
    [line] = [it for it in Path("/proc/self/status").read_text().splitlines() if field in it]
    return int(line.split()[1]) * 1024 / 1e6


def rank(folder, attempt):
    import torch
    import torch.distributed.checkpoint
    from timing import quiet
    from torch.distributed import device_mesh, fsdp

    from hookcore import Hook
    from hookcore.backends.torch import Trainer

    class Peak(Hook):
        def after_resume(self, trainer):
            shard, peak = 3 * 4 * LAYERS * WIDTH**2 / 2 / 1e6, megabytes("VmHWM") - before
            print(f"  rank {trainer.rank}: {peak:.0f} MB, {peak / shard:.2f} times its shard")

    quiet()
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting-{attempt}", world_size=2, rank=int(os.environ["RANK"])
    )
    mesh = device_mesh.init_device_mesh("cpu", (2,))
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(LAYERS)]
    model = torch.nn.Sequential(*(fsdp.fully_shard(it, mesh=mesh) for it in layers))
    fsdp.fully_shard(model, mesh=mesh)
    torch.optim.Adam([torch.zeros(1)])  # which imports much
    before = megabytes("VmRSS")
    for parameter in model.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, 1 / WIDTH)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    trainer = Trainer(model, optimizer, lambda it, x: it(x).mean(), hooks=[Peak()], work_dir=folder)
    trainer.fit([torch.ones(1, WIDTH)] * 2, max_iters=1)


if __name__ == "__main__":
    if sys.argv[1:]:
        rank(*sys.argv[1:])
    else:
        print("\nPeak memory in a sharded resume, above that of the bare process", flush=True)
        with tempfile.TemporaryDirectory() as work_dir:
            for attempt in "12":
                command = [sys.executable, __file__, work_dir, attempt]
                own = [{**os.environ, "RANK": it, "GLOO_SOCKET_IFNAME": "lo"} for it in "01"]
                ranks = [subprocess.Popen(command, env=it) for it in own]
                if {it.wait(600) for it in ranks} != {0}:
                    sys.exit("A rank has failed.")
