"""Batches from arrays in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, whole_number
from hookcore._contracts.protocols import Layout, Source
from hookcore._data.batches import fingerprint, leaves, map_batch
from hookcore._data.checksums import checksum_of

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Engine


class ArrayLoader:
    """A data loader over in-memory arrays, which gives the same batches on every backend.

    The order depends only on `seed` and the epoch. With several processes, each rank gets
    `batch_size` samples of every combined batch.

    Args:
        arrays: An array, or arrays of one length nested in tuples, lists and dicts.
        batch_size: The number of samples in a batch; the last batch may have fewer.
        shuffle: Shuffle the samples differently in each epoch.
        seed: The seed for shuffling.
        drop_last: Leave out a short last batch.
    """

    def __init__(
        self,
        arrays: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.arrays = map_batch(_as_array, arrays)
        self.batch_size = whole_number("ArrayLoader's batch_size", batch_size)
        self.shuffle = shuffle
        self.seed = whole_number("ArrayLoader's seed", seed, minimum=0)
        self.drop_last = drop_last
        lengths = [int(array.shape[0]) for array in leaves(self.arrays)]
        if len(set(lengths)) != 1:
            raise ConfigError(f"ArrayLoader needs arrays of one length, and got lengths {lengths}.")
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which decides the shuffle order of the next pass over the data. Without
        it, each pass counts as the next epoch."""
        self._epoch = epoch

    def __len__(self) -> int:
        return _count(self, self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        self._epoch += 1
        return map(partial(_take, self), _indices(self, self._epoch - 1, self.batch_size, 0))


def _samples(loader: ArrayLoader) -> int:
    return int(next(leaves(loader.arrays)).shape[0])


def _count(loader: ArrayLoader, size: int) -> int:
    return _samples(loader) // size if loader.drop_last else -(-_samples(loader) // size)


def _shuffle_seed(loader: ArrayLoader) -> int | None:
    return loader.seed if loader.shuffle else None


def _order(loader: ArrayLoader, epoch: int, seed: int | None) -> Any:
    import numpy as np

    order = np.arange(_samples(loader))
    if seed is not None:  # RandomState, because NumPy promises never to change its stream
        np.random.RandomState([seed % 2**32, seed >> 32 & 2**32 - 1, epoch]).shuffle(order)
    return order


def _indices(loader: ArrayLoader, epoch: int, size: int, first: int, stride: int = 1) -> Any:
    order = _order(loader, epoch, _shuffle_seed(loader))
    return (order[at * size : (at + 1) * size] for at in range(first, _count(loader, size), stride))


def _take(loader: ArrayLoader, indices: Any) -> Any:
    return map_batch(lambda array: array[indices], loader.arrays)


def _as_array(leaf: Any) -> Any:
    if hasattr(leaf, "iloc"):  # pandas would index by label
        return leaf.to_numpy()
    if not len(getattr(leaf, "shape", ())):
        raise ConfigError(
            f"ArrayLoader takes arrays with a first axis, but found a {type(leaf).__name__}. "
            "Convert lists of values with numpy.asarray."
        )
    return leaf


def share_of(indices: Sequence[Any], rank: int, world_size: int) -> Sequence[Any]:
    """This rank's part of a combined training batch.

    If there are fewer samples than ranks, every rank takes them all. See `RepeatedLast`.
    """
    each, extra = divmod(len(indices), world_size)
    start = rank * each + min(rank, extra)
    return indices[start : start + each + (rank < extra)] if each else indices


class ArraySource(Source):
    kind = "ArraySource"
    exact, may_draw = True, False

    def __init__(self, loader: ArrayLoader, engine: Engine, training: bool, shard: bool) -> None:
        self._loader, self._tensors, self._training = loader, engine.tensors, training
        self._rank, self._world_size = 0, 1
        self._epochs_seed: int | None = None
        self._is_whole = engine.data_ranks.world_size == 1
        # Ranks that loaded different arrays have divided the data themselves.
        if (
            shard
            and len(set(engine.data_ranks.all_gather((_samples(loader), self._contents())))) == 1
        ):
            self._rank, self._world_size = engine.data_ranks.rank, engine.data_ranks.world_size
            loader.seed, self._is_whole = engine.data_ranks.broadcast(loader.seed), True

    def length(self) -> int:
        if self._training:
            return _count(self._loader, self._loader.batch_size * self._world_size)
        return len(range(self._rank, len(self._loader), self._world_size))

    def open(self, epoch: int) -> Iterator[Any]:
        return self.reopen(epoch, 0, None)

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        loader = self._loader
        if not self._training:  # whole batches in turn, so that they are one process's batches
            indices = _indices(loader, epoch, loader.batch_size, self._rank, self._world_size)
            return map(partial(_take, loader), indices)
        width = loader.batch_size * self._world_size
        units = self.order(epoch, None, state)[position * width : self.length() * width]
        return self.read(epoch, position, units, None)

    def layout(self) -> Layout | None:
        loader = self._loader
        layout = Layout(
            _samples(loader), loader.batch_size, self._world_size, True, loader.drop_last
        )
        return layout if self._is_whole else None

    def state(self) -> Any:
        return {"seed": self._epochs_seed}

    def state_between_passes(self) -> Any:
        return None

    def order(self, epoch: int, origin: Any, state: Any) -> Any:
        """An epoch ends in the order in which it began, even if the script now has another seed."""
        self._epochs_seed = state["seed"] if state else _shuffle_seed(self._loader)
        return _order(self._loader, epoch, self._epochs_seed)

    def checksums(self) -> dict[str, str]:
        found = (checksum_of(it, self._tensors) for it in leaves(self._loader.arrays))
        return {f"array {at + 1}": it for at, it in enumerate(found) if it}

    def read(self, epoch: int, position: int, units: Any, state: Any) -> Iterator[Any]:
        rank, world_size = self._rank, self._world_size
        width = self._loader.batch_size * world_size
        indices = (units[at : at + width] for at in range(0, len(units), width))
        if world_size > 1:
            self.repeats_last_batch = 0 < len(units) % width < world_size
            indices = (share_of(combined, rank, world_size) for combined in indices)
        return map(partial(_take, self._loader), indices)

    def signature(self) -> dict[str, Any]:
        loader = self._loader
        return {
            "number of samples": _samples(loader),
            "batch size": loader.batch_size,
            "shuffle seed": _shuffle_seed(loader),
            "checksum of some samples": self._contents(),
        }

    def _contents(self) -> int | None:
        import numpy as np

        samples = _samples(self._loader)
        some = np.linspace(0, samples - 1, min(samples, 16), dtype=np.int64)
        return fingerprint(_take(self._loader, some), self._tensors)
