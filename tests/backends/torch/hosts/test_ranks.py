import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from hookcore.conformance._ranks import free_ports
from hookcore.conformance.kits.backends.torch_kit import TorchKit


def test_two_processes_in_both_hosts(tmp_path):
    ports, ranks = free_ports(1), []
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        for rank in range(2):
            own = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
            environment = {**os.environ, **TorchKit().rank_environment(rank, 2, ports), **own}
            command = [sys.executable, Path(__file__).with_name("on_ranks.py"), tmp_path]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [it.wait(200) for it in ranks]
    assert codes == [0, 0], (tmp_path / "log").read_text()[-6000:]
