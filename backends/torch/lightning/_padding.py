"""The sample that a `DistributedSampler` repeats, so that all ranks have as many."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from hookcore import BaseTrainer, UnsupportedError
from hookcore._data.batches import leaves
from hookcore._data.objects import attributes_of, reachable
from hookcore.hosts import length_of, without_padding

_WAY_OUT = "make the number of samples a multiple of the number of ranks"


class Padding:
    """Of one pass over `data`, which may hold its loader. All ranks make one."""

    def __init__(self, data: Any, trainer: BaseTrainer) -> None:
        self._readers = {key: it.name for it in trainer.hooks for key in it.reads_outputs}
        self._batch_size: int | None = None
        """In the sampler's items. None if there is no padding, or nobody knows where it is."""
        if trainer.world_size == 1:
            return
        parts = [data, *(it for _, it in reachable([data], lambda _: True, links=_iterables_in))]
        samplers = [it for it in parts if isinstance(it, DistributedSampler)]
        if not any(trainer.all_gather(any(len(it) > _share_of(it) for it in samplers))):
            return
        loaders = [it for it in parts if isinstance(it, DataLoader)]
        if len(loaders) == len(samplers) == 1 and length_of(data) in (None, length_of(loaders[0])):
            self._batch_size = _batch_size_of(loaders[0], samplers[0])
            self._real, self._all = _share_of(samplers[0]), len(samplers[0])
        if self._batch_size is None and self._readers:
            raise UnsupportedError(
                f"{next(iter(self._readers.values()))} must count each sample once, and it is not "
                f"known in which batch of this {type(data).__name__} the DistributedSampler's "
                f"repeated ones are. Use a DataLoader with batch_size, or {_WAY_OUT}."
            )

    def cut(self, outputs: dict[str, Any], index: int, samples: int) -> tuple[dict[str, Any], int]:
        """The outputs of the batch with that index, and its samples, without the repeated one."""
        if (most := self._batch_size) is None:
            return outputs, samples
        size, real = (min(most, it - index * most) for it in (self._all, self._real))
        read = self._readers.keys() & outputs.keys()
        for key in read if most > 1 else ():  # in each batch, so that all ranks raise at once
            if not _has_samples(outputs[key], size):
                raise UnsupportedError(
                    f"{self._readers[key]} must leave out the sample that the DistributedSampler "
                    f"repeats, and {key!r} does not have the batch's {size} samples on its first "
                    f"axis. Return it so, and flatten or mask it in the metric; or {_WAY_OUT}."
                )
        return (outputs, samples) if real >= size else (without_padding(outputs, size, real), real)


def _iterables_in(holder: Any) -> Iterator[tuple[str, Any]]:
    """The loaders and samplers that it holds, but no samples."""
    if isinstance(holder, list | tuple | Mapping):
        items = holder.values() if isinstance(holder, Mapping) else holder
        yield from (("", it) for it in items if isinstance(it, DataLoader))
    elif not isinstance(holder, Dataset | DistributedSampler):
        for name, it in attributes_of(holder).items():
            if hasattr(it, "__iter__") and not hasattr(it, "shape"):
                yield name, it


def _share_of(sampler: Any) -> int:
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def _batch_size_of(loader: Any, sampler: Any) -> int | None:
    """If the loader takes the sampler's items in their order. An item may be a whole batch."""
    batches = loader.batch_sampler
    if sampler is (loader.sampler if batches is None else batches):
        return 1
    is_plain = getattr(type(batches), "__iter__", None) is BatchSampler.__iter__
    return int(batches.batch_size) if is_plain and batches.sampler is sampler else None


def _has_samples(output: Any, size: int) -> bool:
    if type(output) in (list, tuple) and len(output) == size:
        return True
    return all(tuple(getattr(it, "shape", ()))[:1] == (size,) for it in leaves(output))
