import os
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from hookcore.conformance._ranks import free_ports
from hookcore.conformance.kits.backends.torch_kit import TorchKit


def run_on_two_ranks(script, folder, *arguments, **variables):
    ports, ranks = free_ports(1), []
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for rank in range(2):
            own = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", **variables}
            environment = {**os.environ, **TorchKit().rank_environment(rank, 2, ports), **own}
            command = [sys.executable, Path(__file__).with_name(script), folder, *arguments]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [it.wait(200) for it in ranks]
    assert codes == [0, 0], (folder / "log").read_text()[-6000:]


def test_two_processes_in_both_hosts(tmp_path):
    run_on_two_ranks("on_ranks.py", tmp_path)


def test_lightnings_data_on_two_processes(tmp_path):
    run_on_two_ranks("with_uneven_data.py", tmp_path)


def test_all_hooks_work_under_lightnings_model_parallel_strategy(tmp_path):
    run_on_two_ranks("on_shards.py", tmp_path, "model-parallel")


@pytest.mark.skipif(not find_spec("deepspeed"), reason="`make test-deepspeed` installs DeepSpeed.")
@pytest.mark.parametrize("kind", ["lightning", "transformers-2", "transformers-3"])
def test_hooks_that_need_no_weights_work_under_deepspeed(kind, tmp_path):
    run_on_two_ranks("on_shards.py", tmp_path, kind, DS_ACCELERATOR="cpu")
