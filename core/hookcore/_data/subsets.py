"""Ranks whose scripts have split one dataset at random, each in its own way."""

from collections.abc import Iterable
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Engine
from hookcore._data.checksums import checksum_of
from hookcore._data.holdings import has_rows, is_column
from hookcore._data.spot_checks import dataset_checksum


def refuse_partial_overlap(parts: Iterable[Any], what: str, engine: Engine) -> None:
    """The ranks' subsets of one dataset must be the same, or else shares. All ranks call it."""
    import numpy as np

    parts, ranks = list(parts), engine.data_ranks
    subsets = [it for it in parts if _is_flat(getattr(it, "__dict__", {}).get("indices"))]
    own = [np.sort(np.asarray(it.indices)) for it in subsets]
    whole = dataset_checksum(
        [it for it in parts if not any(it is s for s in subsets)], engine.tensors
    )
    everyone = ranks.all_gather((whole, [checksum_of(it, engine.tensors) for it in own]))
    if len({(of, len(sums)) for of, sums in everyone}) > 1:  # they are of different datasets
        return
    for at, indices in enumerate(own):
        if len({sums[at] for _, sums in everyone}) == 1:
            continue
        common = len(np.intersect1d(indices, ranks.broadcast(indices))) * bool(ranks.rank)
        # Fewer than one for each rank is the padding that makes shares equal.
        if (most := int(ranks.maximum([common])[0])) >= ranks.world_size:
            raise ConfigError(
                f"The ranks have different subsets of one dataset as {what}, with {most} samples "
                "in common. If it was split at random, one rank trains on what another "
                "evaluates: seed the split the same way on all ranks. If this is intended, wrap "
                "it in hookcore.PerRank."
            )


def _is_flat(indices: Any) -> bool:
    """A sampler may keep its indices by class, or in buckets."""
    return is_column(indices) and not has_rows(indices)
