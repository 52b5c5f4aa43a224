"""What the kits of Lightning and transformers share."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hookcore.conformance._kit import NotTested
from hookcore.conformance.kits.backends.torch_kit import TorchKit
from hookcore.conformance.kits.hosts.script import Script

# isort: split
import torch  # after the backend, whose error for a missing framework says how to install it

_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "transformers")


class TorchHostKit(TorchKit):
    host_owns = frozenset(
        ["update", "data", "checkpoints", "schedule", "modes", "signals", "seeding", "logs"]
    )
    has_boundary_before_epochs_end = False
    script: type[Script]

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> Any:
        if options.get("precision") == "fp16":
            raise NotTested("The host offers fp16 only on an accelerator.")
        return self.script(self, model, optimizer, loss_fn, **options)

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        local = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(world_size), "GROUP_RANK": "0"}
        return super().rank_environment(rank, world_size, ports) | local

    def join_ranks(self) -> int:
        torch.distributed.init_process_group("gloo")
        return int(os.environ["RANK"])


def adopt(module: torch.nn.Module, script: Script) -> None:
    """Give `module` the tensors and layers of the script's network, under the same names."""
    parts = {it: vars(script.network)[it] for it in ("_parameters", "_buffers", "_modules")}
    vars(module).update(parts, **script.methods_of_the_network())


def scheduler_of(script: Script) -> Any:
    """The scenario's, or else one that leaves the learning rate as it is."""
    if script.scheduler is None and script.given_optimizer is not None:
        script.scheduler = torch.optim.lr_scheduler.ExponentialLR(script.given_optimizer, 1.0)
    return script.scheduler


@contextmanager
def quietly() -> Iterator[None]:
    levels = {log: log.level for log in map(logging.getLogger, _LOGGERS)}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
