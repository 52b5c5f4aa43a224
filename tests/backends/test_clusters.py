"""Parallel schemes, late ranks, sharded resumes, and a restart at another size."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from hookcore.conformance import load_kit
from hookcore.conformance._expect import close
from hookcore.conformance._ranks import Ranks, free_ports, on_ranks

HERE = Path(__file__).parent
on_torch = pytest.mark.xdist_group("ranks-torch")


@pytest.fixture
def clustered(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    import clustered

    return clustered


@on_torch
def test_the_old_sharding_wrapper_is_refused(clustered):
    assert "fully_shard" in on_ranks(load_kit("torch"), clustered.in_the_old_wrapper)[0]


@pytest.mark.xdist_group("ranks-paddle")
def test_paddles_tensor_parallelism_is_refused(clustered):
    assert "tensor parallelism" in on_ranks(load_kit("paddle"), clustered.split_by_paddle)[0]


@pytest.mark.parametrize(
    ("backend", "stage"), [("torch", "after_train_iter"), ("paddle", "before_train_iter")]
)
def test_a_rank_waits_as_long_as_the_user_has_said(clustered, backend, stage):
    with closing(Ranks(load_kit(backend))) as ranks:
        ranks.send(clustered.wait_for_a_late_rank, [stage], False)
        _, (seconds, error) = ranks.next_result()
    assert seconds >= 4
    assert "4000ms" in error or "4 s" in error


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_a_transfer_may_take_longer_than_the_ranks_wait_for_a_message(clustered, backend, tmp_path):
    with closing(Ranks(load_kit(backend))) as ranks:
        ranks.send(clustered.fit_with_a_slow_mirror, [tmp_path], False)
        assert ranks.results() == [None, None]
    assert os.listdir(tmp_path / "mirror") == ["step-00000001"]


@on_torch
def test_each_rank_reads_only_its_shards(clustered, tmp_path):
    half_of_weight_moments_and_average, count = 4 * 64 * 64 // 2, 1
    wanted = 1, half_of_weight_moments_and_average + count
    assert (
        on_ranks(load_kit("torch"), clustered.resume_in_shards, tmp_path / "lr[0] ::x")
        == [wanted] * 2
    )


# torchrun hangs if a machine joins after the first round, so both must start together.
AT_A_WORD = "import torch.distributed.run as it; print(flush=True); input(); it.main()"


def test_torchrun_goes_on_with_fewer_machines(tmp_path, monkeypatch):
    """Two agents stand for two machines. One is lost, and the other restarts alone."""
    monkeypatch.syspath_prepend(HERE)
    import elastic

    endpoint = f"127.0.0.1:{free_ports(1)[0]}"

    def agent(is_host):
        settings = (
            f"is_host={is_host},last_call_timeout=6,keep_alive_interval=1,keep_alive_max_attempt=6"
        )
        options = ["--nnodes=1:2", "--nproc-per-node=1", "--local-addr=127.0.0.1", "--rdzv-id=run"]
        options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-conf={settings}"]
        command = ["-c", AT_A_WORD, *options, f"--max-restarts={9 * is_host}"]
        script = [elastic.__file__, tmp_path, str(is_host)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        return subprocess.Popen([sys.executable, *command, *script], env=environment, **pipes)

    agents = [agent(1), agent(0)]
    try:
        assert [it.stdout.readline() for it in agents] == [b"\n"] * 2
        for it in agents:
            with it.stdin:
                it.stdin.write(b"\n")
        assert agents[0].wait(240) == 0
    finally:
        for it in agents:
            it.terminate()
            it.wait(60)
            it.stdout.close()
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["world size"], result["resumed at"]) == (1, 3)
    close(result["weights"], elastic.train(None, True)["weights"], tolerance=1e-5)
