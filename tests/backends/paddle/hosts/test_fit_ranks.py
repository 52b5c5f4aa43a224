"""HookCallback on two processes, under Paddle's own launcher. This file is also their script."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hookcore.conformance._ranks import free_ports


def train(folder):
    import paddle

    from hookcore import Preempted
    from hookcore.backends.paddle import HookCallback
    from hookcore.conformance._fixtures import On, at_step

    class Points(paddle.io.Dataset):
        def __init__(self, count):
            self.x = np.random.default_rng(count).normal(size=(count, 3)).astype("f4")
            self.y = (self.x[:, :1] > 0).astype("int64")

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index], self.y[index]

    def run(name, *hooks, val_size=7):
        paddle.seed(0)
        network = paddle.nn.Sequential(paddle.nn.Dropout(0.2), paddle.nn.Linear(3, 2))
        model = paddle.Model(network)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=network.parameters())
        model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        callback = HookCallback(hooks, work_dir=folder / name, seed=1)
        val = Points(val_size)
        try:
            model.fit(Points(12), val, batch_size=2, epochs=2, verbose=0, callbacks=[callback])
        except Preempted:
            return callback.trainer.checkpoint_steps()
        network.eval()
        logits, labels = network(paddle.to_tensor(val.x)), paddle.to_tensor(val.y)
        return {
            "step": callback.trainer.step,
            "weights": [it.tolist() for it in network.parameters()],
            "history": callback.trainer.history,
            "loss": paddle.nn.functional.cross_entropy(logits, labels).item(),
            "acc": float((logits.numpy().argmax(1) == val.y[:, 0]).mean()),
        }

    def on_rank_1(step, action):
        return at_step(step, lambda it: action(it) if it.rank == 1 else None)

    losses = On(after_train_iter=lambda it: (it.outputs["loss"], it.metrics.latest("train/loss")))
    results = {
        "unbroken": run("unbroken", losses),
        "losses": losses.seen,
        "preempted": run("broken", on_rank_1(4, lambda _: signal.raise_signal(signal.SIGTERM))),
        "resumed": run("broken"),
        "stopped": run("stopped", on_rank_1(2, lambda it: it.request_stop()), val_size=5),
    }
    (folder / f"{paddle.distributed.get_rank()}.json").write_text(json.dumps(results))


def test_two_processes(tmp_path):
    master = f"127.0.0.1:{free_ports(1)[0]}"
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    command += ["--master", master, "--log_dir", "logs", __file__, str(tmp_path)]
    launcher = subprocess.Popen(
        command,
        cwd=tmp_path,
        env={**os.environ, "POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = launcher.communicate(timeout=200)
    finally:
        launcher.terminate()  # it then ends its own workers
        launcher.wait(40)
    assert launcher.returncode == 0, output
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for results in ranks:
        assert results["resumed"] == results["unbroken"] == ranks[0]["unbroken"]
        assert results["preempted"] == [3, 4]
        assert (results["unbroken"]["step"], results["stopped"]["step"]) == (6, 2)
        for run in (results["unbroken"], results["stopped"]):  # neither set divides evenly
            for name in ("loss", "acc"):
                assert run["history"][f"val/{name}"][-1] == pytest.approx(run[name], abs=1e-6)
    own, reported = np.array([it["losses"] for it in ranks]).transpose(2, 0, 1)
    assert (own[0] != own[1]).all()
    assert reported[0] == pytest.approx(own.mean(0))


if __name__ == "__main__":
    train(Path(sys.argv[1]))
