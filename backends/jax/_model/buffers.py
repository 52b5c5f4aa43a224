"""What the buffers of the libraries' layers are for, where that is more than a running mean."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from hookcore.backends.jax._model.structure import Structure, children_of, equinox_kind


def sibling(name: str, last: str) -> str:
    """The name with another last part. linen also divides the parts by slashes."""
    return name[: 1 + max(name.rfind("."), name.rfind("/"))] + last


def power_iteration(structure: Structure) -> set[str]:
    """The estimates of spectral normalisation. A mean of them is no singular vector."""
    found: set[str] = set()
    for name in structure.names:  # linen's and Haiku's, whose layers are hidden in the loss
        vectors = {sibling(name, "u"), sibling(name, "u0")} & structure.index.keys()
        if vectors and name == sibling(name, "sigma"):
            found |= {name, *vectors}
    for layer, state in _numbered_layers(structure):
        if isinstance(layer, nnx.SpectralNorm):
            found.update(structure.names[at] for at in jax.tree.leaves(layer.batch_stats))
        elif state is not None and equinox_kind(layer) == "SpectralNorm":
            found.update(structure.names[at] for at in state.get(layer.uv_index))
    return found.difference(structure.names[at] for at in structure.parameters)


def debiasing_counts(structure: Structure) -> dict[int, int]:
    """For each statistic that is used as `it / (1 - momentum**count)`, the count. By index."""
    found = {
        at: structure.index[sibling(name, "counter")]
        for name, at in structure.index.items()
        if name == sibling(name, "hidden")
        and {sibling(name, "counter"), sibling(name, "average")} <= structure.index.keys()
    }  # Haiku's
    for layer, state in _numbered_layers(structure):
        if state is not None and equinox_kind(layer) == "BatchNorm" and layer.mode == "batch":
            count = state.get(layer.batch_counter)
            found |= dict.fromkeys(state.get(layer.batch_state_index), count)
    return found


def _numbered_layers(structure: Structure) -> Iterator[tuple[Any, Any]]:
    """Normalising layers and Equinox's state, with each array's index in its place."""
    numbers = list(range(len(structure.names)))
    states = jax.tree.leaves(structure.state_of(numbers), is_leaf=lambda it: bool(equinox_kind(it)))
    state = next((it for it in states if equinox_kind(it) == "State"), None)
    waiting = [structure.merge(numbers)]
    while waiting:
        root = waiting.pop()
        if isinstance(root, nnx.SpectralNorm) or equinox_kind(root):
            yield root, state
        waiting += children_of(root)
