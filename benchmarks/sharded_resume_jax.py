"""A process's peak memory while it resumes a sharded JAX model of 200 MB with Adam, on two."""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from sharded_resume import megabytes

WIDTH, LAYERS = 2048, 12


def process(folder, address, rank):
    import jax

    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, int(rank), **options)

    import numpy as np
    import optax
    import orbax.checkpoint  # noqa: F401  # so that its code is part of the bare process
    from flax import nnx
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from timing import quiet

    from hookcore import Hook
    from hookcore.backends.jax import Trainer

    class Peak(Hook):
        def after_resume(self, trainer):
            trainer.synchronize()
            if before is not None:
                shard, peak = 3 * 4 * LAYERS * WIDTH**2 / 2 / 1e6, megabytes("VmHWM") - before
                print(f"  rank {trainer.rank}: {peak:.0f} MB, {peak / shard:.2f} times its shard")

    class Model(nnx.Module):
        def __init__(self, width, layers):
            rows = NamedSharding(Mesh(np.array(jax.devices()), ("fsdp",)), PartitionSpec("fsdp"))
            make = jax.jit(lambda: jax.numpy.full((width, width), 1 / width), out_shardings=rows)
            self.layers = nnx.List([nnx.Param(make()) for _ in range(layers)])

    def loss_fn(model, x):
        return sum((it[...] * x.mean()).mean() for it in model.layers)

    def fit(width, layers, work_dir):
        trainer = Trainer(
            Model(width, layers), optax.adam(1e-6), loss_fn, hooks=[Peak()], work_dir=work_dir
        )
        trainer.fit([np.ones((1, 1), np.float32)] * 2, max_iters=1)

    quiet()
    before = None
    fit(8, 1, Path(folder, "small"))  # the compiler and the readers take memory once
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    fit(WIDTH, LAYERS, Path(folder, "large"))


if __name__ == "__main__":
    if sys.argv[1:]:
        process(*sys.argv[1:])
    else:
        print(
            "\nPeak memory in a sharded resume on JAX, above that of the bare process", flush=True
        )
        with tempfile.TemporaryDirectory() as work_dir:
            for _ in range(2):
                with socket.create_server(("127.0.0.1", 0)) as free:
                    address = f"127.0.0.1:{free.getsockname()[1]}"
                command = [sys.executable, __file__, work_dir, address]
                ranks = [subprocess.Popen([*command, it]) for it in "01"]
                try:
                    if {it.wait(300) for it in ranks} != {0}:
                        sys.exit("A rank has failed.")
                finally:
                    for it in ranks:
                        it.kill()
