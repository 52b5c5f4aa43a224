"""What runs inside a loader's worker processes."""

from collections.abc import Callable
from typing import Any

from hookcore._data.generators import reseed
from hookcore._data.random_state import derive_seed, seed_host
from hookcore._data.workers import outlive_signals
from hookcore._eager.indexed import IndexedSource


class SeededBatches:
    """Stands in for a dataset in worker processes. The item for a seed and some indices is
    `load(indices)`, with everything so seeded.

    Give it to the loader as its `worker_init_fn` too: a public method for that would hide an
    attribute of the dataset.
    """

    def __init__(
        self, source: IndexedSource, load: Callable[[Any], Any], seed: Callable[[int], object]
    ) -> None:
        vars(self).update(
            _dataset=source.loader.dataset,
            _init=source.loader.worker_init_fn,
            _generators=list(source.augmentation.found),
            _batch_for=load,
            _seed_native=seed,
        )

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn reaches the dataset through get_worker_info(), and so through this.
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)

    def __call__(self, worker: int) -> None:
        outlive_signals()
        if self._init is not None:
            self._init(worker)

    def __getitem__(self, job: tuple[int, Any]) -> Any:
        seed, indices = job
        seed_host(seed)
        for index, generator in enumerate(self._generators):
            reseed(generator, derive_seed(seed, index))
        self._seed_native(seed)
        return self._batch_for(indices)
