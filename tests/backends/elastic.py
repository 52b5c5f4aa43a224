"""One script for any world size. The machine that does not host the meeting dies in step 5."""

import json
import os
import signal
import sys
from pathlib import Path

from torch.utils.data import DataLoader

from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import at_step, mlp_trainer, samples
from hookcore.hooks import BackwardHook, CheckpointHook


def train(work_dir, survives):
    machine = os.getppid(), os.getpid()  # the agent, and this worker
    dies = at_step(4, lambda _: survives or [os.kill(it, signal.SIGKILL) for it in machine])
    hooks = [BackwardHook(global_batch=8), dies]
    hooks += [CheckpointHook(3, background=False)] if work_dir else []
    trainer = mlp_trainer(load_kit("torch"), *hooks, kind="momentum", work_dir=work_dir)
    trainer.fit(DataLoader(list(zip(*samples(44), strict=True)), 4, shuffle=True), max_epochs=2)
    return {
        "weights": {name: it.tolist() for name, it in trainer.get_weights().items()},
        "world size": trainer.world_size,
        "resumed at": trainer.resume_step,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "result.json").write_text(json.dumps(train(folder, sys.argv[2] == "1")))
