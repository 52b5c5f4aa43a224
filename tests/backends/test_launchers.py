"""An unchanged script under the frameworks' own launchers, and PyTorch's other engines."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._ranks import Ranks, free_ports, on_ranks

SCRIPT = Path(__file__).with_name("launched.py")


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    import launched

    return launched


def launch(module, *arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_torchrun_restarts_after_a_worker_is_killed(launched, tmp_path):
    address = [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
    ]
    options = ["--nproc-per-node=2", "--max-restarts=1", *address]
    launch("torch.distributed.run", *options, SCRIPT, "torch", tmp_path, "kill")
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["world size"], result["resumed at"]) == (2, 4)
    close(result["weights"], launched.train(load_kit("torch"), 0, None, 8)["weights"])


def test_paddles_launcher(launched, tmp_path):
    options = ["--nproc_per_node", 2, "--log_dir", tmp_path / "logs"]
    launch("paddle.distributed.launch", *options, SCRIPT, "paddle", tmp_path, POD_IP="127.0.0.1")
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["world size"] == 2
    close(result["weights"], launched.train(load_kit("paddle"), 0, None, 8)["weights"])


def group(backend):
    return pytest.mark.xdist_group(f"ranks-{backend}")


@pytest.mark.parametrize(
    ("backend", "engine"),
    [
        pytest.param(backend, engine, marks=group(backend))
        for backend, engine in [
            ("torch", "ddp"),
            ("torch", "fully_shard"),
            ("paddle", "data_parallel"),
            ("jax", "sharded"),
        ]
    ],
)
def test_a_model_that_the_user_has_wrapped_or_sharded(launched, backend, engine, tmp_path):
    kit, train = load_kit(backend), launched.train
    alone = train(kit, 0, None, 8)
    unbroken = on_ranks(kit, train, tmp_path / "unbroken", 4, engine)
    equal(unbroken[1], unbroken[0])
    close(unbroken[0]["weights"], alone["weights"])
    close(unbroken[0]["history"], alone["history"])

    on_ranks(kit, train, tmp_path / "two", 4, engine, 2)
    resumed = on_ranks(kit, train, tmp_path / "two", 4, engine)[0]
    equal(resumed["weights"], unbroken[0]["weights"])

    train(kit, 0, tmp_path / "moved", 8, None, 2)
    on_ranks(kit, train, tmp_path / "moved", 4, engine, 4, "was 1 and is 2")
    moved = train(kit, 0, tmp_path / "moved", 8, None, 6, "was 2 and is 1")
    close(moved["weights"], alone["weights"])
    close(moved["history"]["val/loss"][-1], alone["history"]["val/loss"][-1])


@group("torch")
def test_accumulation_sends_gradients_once_for_each_update_unless_they_are_sharded(launched):
    """Shards are scattered after each batch, or every rank would hold the whole gradient."""
    found = on_ranks(load_kit("torch"), launched.count_reductions)
    assert found == [{"ddp": 3, "fully_shard": 12}] * 2


@group("paddle")
def test_paddle_keeps_gradients_local_until_the_windows_end(launched):
    assert on_ranks(load_kit("paddle"), launched.gradients_within_a_window) == [[1, 2], [3, 2]]


@pytest.mark.parametrize(
    "backend", [pytest.param(it, marks=group(it)) for it in ("torch", "paddle")]
)
def test_a_metric_that_only_one_rank_has_reaches_both(launched, backend):
    wanted = {"train/loss": [2], "train/rare": [7]}
    assert on_ranks(load_kit(backend), launched.metrics_of_one_rank) == [wanted] * 2


@group("torch")
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a test starve a thread.")
@pytest.mark.parametrize("script_joins", [False, True])
def test_torch_ranks_keep_their_exit_code_when_gloo_is_slow(launched, script_joins):
    with closing(Ranks(load_kit("torch"))) as ranks:
        ranks.send(launched.exit_while_gloo_frees_a_message, [script_joins], True)
        ranks.await_exits(143)
