"""The processes in which scenarios run on two ranks."""

import os
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from hookcore.conformance import load_kit
from hookcore.conformance._ranks import Ranks


def particulars(kit, rank):
    import torch

    return os.getpid(), random.random(), np.random.random(), torch.initial_seed()


@pytest.mark.xdist_group("ranks-torch")
def test_forked_ranks_share_no_random_state_and_are_gone_when_closed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    from test_ranks import particulars  # under a name that the ranks can import

    found = []
    for _ in range(2):
        with closing(Ranks(load_kit("torch"))) as ranks:
            ranks.send(particulars, [], False)
            found += ranks.results()
    assert [len(set(it)) for it in zip(*found, strict=True)] == [4] * 4
    for pid, *_ in found:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_command_starts_its_own_ranks():
    """The other tests fork theirs."""
    command = [sys.executable, "-m", "hookcore.conformance", "--backend", "paddle"]
    command += ["-k", "ranks.hooks_can_talk"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.stdout.endswith("1 passed, 0 failed, 0 refused\n"), result.stderr
