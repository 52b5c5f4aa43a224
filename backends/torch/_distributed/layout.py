"""How a model lies on the ranks: which of them work on the same samples, and who averages what."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from hookcore import UnsupportedError
from hookcore.backends.torch import _private
from hookcore.backends.torch._distributed.sharding import is_sharded
from hookcore.engine import Communicator, DataRanks

_WAY_ON = (
    "Make one mesh of all ranks, give its axis for tensor parallelism to parallelize_module, and "
    "all its others to fully_shard."
)


class Layout:
    """Read from the parameters. The axes that `fully_shard` was given divide the samples, and
    any other axis of a parameter's mesh divides the work on one sample. All ranks build it."""

    def __init__(self, model: torch.nn.Module, ranks: Communicator) -> None:
        self._spans_the_data: dict[Any, bool] = {}
        self._averaged_over: dict[int, set[int]] = {}
        for module in model.modules():
            if hasattr(module, "set_requires_gradient_sync"):
                meshes = _private.averaging_meshes(module).items()
                self._averaged_over |= {key: _ranks_in(mesh) for key, mesh in meshes}
        blocks = {self._partners(it) for it in model.parameters() if is_sharded(it)}
        spans = set(map(frozenset, self._averaged_over.values()))
        self._of_each = _data_ranks(ranks.all_gather((blocks, spans)))
        is_shared = len(set(self._of_each)) < ranks.world_size
        self.shared_samples = DataRanks(ranks, self._of_each) if is_shared else None

    def _partners(self, parameter: Any) -> frozenset[int]:
        """The ranks that compute with it on the same samples as this one."""
        mesh, averaged = parameter.device_mesh, self._averaged_over.get(id(parameter), set())
        if (here := mesh.get_coordinate()) is None:
            return frozenset()
        grid, block = mesh.mesh, []
        for axis, at in enumerate(here):
            line = grid[(*here[:axis], slice(None), *here[axis + 1 :])]
            block.append(at if averaged.issuperset(line.tolist()) else slice(None))
        return frozenset(grid[tuple(block)].flatten().tolist())

    def is_averaged(self, parameter: Any) -> bool:
        """Whether its gradient needs nothing more, since its mesh reaches every data rank."""
        if not is_sharded(parameter):
            return False
        if (mesh := parameter.device_mesh) not in self._spans_the_data:
            reached = {self._of_each[it] for it in _ranks_in(mesh)}
            self._spans_the_data[mesh] = reached == set(self._of_each)
        return self._spans_the_data[mesh]

    @cached_property
    def copies(self) -> Any:
        """The group of the ranks that hold the same parts as this one, for other samples."""
        places = [self._of_each[:rank].count(it) for rank, it in enumerate(self._of_each)]
        groups = [[rank for rank, it in enumerate(places) if it == at] for at in set(places)]
        return dist.new_subgroups_by_enumeration(groups, _private.timeout_of(dist.group.WORLD))[0]


def _ranks_in(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _data_ranks(everyone: list[tuple[set[frozenset[int]], set[frozenset[int]]]]) -> list[int]:
    """Each rank's, from the ranks with which it computes and those over which it averages."""
    partners = [frozenset([rank]).union(*blocks) for rank, (blocks, _) in enumerate(everyone)]
    for rank, (blocks, _) in enumerate(everyone):
        is_even = len(partners[rank]) == len(partners[0])
        if not (
            is_even and all(blocks) and all(partners[it] == partners[rank] for it in partners[rank])
        ):
            raise UnsupportedError(
                f"The parameters' meshes do not divide the ranks into equal groups. {_WAY_ON}"
            )
    groups = list(dict.fromkeys(partners))
    of_each = list(map(groups.index, partners))
    for span in (it for _, spans in everyone for it in spans):
        if len({of_each[it] for it in span}) < len(groups):
            raise UnsupportedError(
                f"fully_shard averages over the ranks {sorted(span)} alone, and no parameter "
                f"shows what the others do. Pipelines are not supported. {_WAY_ON}"
            )
    return of_each
