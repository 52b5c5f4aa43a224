"""Two processes of two devices each: odd meshes, a model in shards, and a process that is late."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from hookcore.conformance import load_kit
from hookcore.conformance._ranks import free_ports, on_ranks


def launch(folder, *, delay, flags="", ranks=(0, 1)):
    """The exit code and output of these ranks. Rank 0 comes `delay` seconds late."""
    script, ports, processes = Path(__file__).with_name("jax_processes.py"), free_ports(1), []
    with ExitStack() as running:
        for rank in (0, 1):
            environment = os.environ | load_kit("jax").rank_environment(rank, 2, ports)
            process = subprocess.Popen(
                [sys.executable, script, folder / "lr[0.1]", str(delay)],
                env=environment | {"JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": flags},
                stdout=running.enter_context((folder / f"{rank}.txt").open("w")),
                stderr=subprocess.STDOUT,
            )
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        return [(processes[it].wait(200), (folder / f"{it}.txt").read_text()) for it in ranks]


def test_a_late_process_is_awaited_and_a_sharded_model_is_never_whole(tmp_path):
    for code, output in launch(tmp_path, delay=33):  # Gloo by itself waits for 30 seconds
        assert code == 0, output
        assert {"scattered", "explicit", "sharded", "resumed"} <= set(output.splitlines())


def test_the_users_time_out_ends_the_wait(tmp_path):
    flags = "--xla_cpu_collective_timeout_seconds=2"
    [(code, output)] = launch(tmp_path, delay=100, flags=flags, ranks=[1])
    assert code == 1 and "built a Trainer within 2 seconds" in output


@pytest.mark.xdist_group("ranks-jax")
@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        ("numbered_otherwise_than_on_the_cpu", ([0, 1], 0)),
        ("without_a_cpu_backend", [0, 1]),
        ("broadcast_in_pieces", (True, 4096)),
    ],
)
def test_messages(monkeypatch, case, wanted):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import jax_messages

    assert on_ranks(load_kit("jax"), getattr(jax_messages, case)) == [wanted] * 2
