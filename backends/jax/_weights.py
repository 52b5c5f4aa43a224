"""The model's arrays, which the step donates, and the model that user code sees."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from hookcore import ConfigError
from hookcore.backends.jax._placement import Placement
from hookcore.backends.jax._structure import Structure, is_float, is_key, split
from hookcore.engine import Average, Weights


@jax.jit
def copy_all(leaves: list[Any]) -> list[Any]:
    return [jnp.copy(leaf) for leaf in leaves]


class JaxWeights(Weights):
    """While `is_lent`, the user's model holds the truth; otherwise `leaves` does.

    Lending costs a walk over the model and, before the next update, one copy of its arrays,
    which keeps whatever user code has held on to valid. An iteration in which nobody reads
    `trainer.model` costs neither.
    """

    def __init__(self, model: Any, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self.structure, leaves = split(model)
        self._structures: dict[Hashable, Structure] = {self.structure.identity: self.structure}
        self.leaves = [placement.own(leaf) for leaf in placement.agreed(leaves)]
        self._local: list[Any] | None = None
        self.is_lent = False
        self.get_model()

    def get_model(self) -> Any:
        if not self.is_lent:
            self._model = self.structure.write(self._model, self.leaves)
            self._lent, self.is_lent = list(self.leaves), True
        self._may_have_changed = True
        return self._model

    def set_model(self, model: Any) -> None:
        before = self.get_model()
        self._model = model
        try:
            self.refresh()
        except ConfigError:
            self._model = before
            raise

    def latest_leaves(self) -> list[Any]:
        return self.leaves

    def refresh(self) -> None:
        """Take in what user code has done to the model."""
        if not self.is_lent:
            return
        structure, leaves = split(self._model)
        before = self.structure
        shapes = [jnp.shape(leaf) for leaf in leaves]
        if structure.names != before.names or shapes != [leaf.shape for leaf in self.leaves]:
            changed = sorted(set(structure.names) ^ set(before.names)) or "their shapes"
            raise ConfigError(
                f"The model's variables have changed ({changed}), so the optimizer no longer fits "
                "them. Remove what was added, as with nnx.pop, or build a new Trainer."
            )
        self.structure = self._structures.setdefault(structure.identity, structure)
        self.leaves = [
            current if leaf is lent else self._placement.own(leaf, current)
            for leaf, lent, current in zip(leaves, self._lent, self.leaves, strict=True)
        ]
        self._lent, self._may_have_changed = leaves, False

    def reclaim(self) -> None:
        """Make `leaves` safe to donate."""
        self.refresh()
        self.leaves, self.is_lent, self._lent = copy_all(self.leaves), False, []

    def for_forward_pass(self) -> list[Any]:
        if self._may_have_changed:
            self.refresh()
        return self.leaves if self._local is None else self._local

    def _named(self, indices: Any) -> dict[str, Any]:
        return {self.structure.names[at]: self.leaves[at] for at in indices}

    def tensors(self) -> dict[str, Any]:
        self.refresh()
        random = set(self.structure.random)
        return self._named(at for at in range(len(self.leaves)) if at not in random)

    def parameter_names(self) -> set[str]:
        return set(self._named(self.structure.parameters))

    def load(self, values: Mapping[str, Any]) -> None:
        self.refresh()
        self.leaves = [
            self._placement.own(values[name], leaf) if name in values else leaf
            for name, leaf in zip(self.structure.names, self.leaves, strict=True)
        ]
        if self.is_lent:
            self.is_lent = False
            self.get_model()

    def extra_state(self) -> dict[str, Any]:
        self.refresh()
        return self._named(self.structure.random)

    def load_extra_state(self, state: dict[str, Any]) -> None:
        self.load(state)

    def average(self, *, include_buffers: bool) -> Average:
        return _JaxAverage(self, self._placement, include_buffers)

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            yield
        finally:
            # They are gone only if the device failed, or Ctrl-C came twice, inside the step.
            if not any(leaf.is_deleted() for leaf in self.leaves if not is_key(leaf)):
                self.get_model()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        model = self.get_model()
        random = self.extra_state()
        flags = _switch_to_eval(model) if isinstance(model, nnx.Module) else []
        self._may_have_changed = True
        try:
            yield
        finally:
            for module, name, value in flags:
                setattr(module, name, value)
            if random:
                self.load(random)

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        # Forward passes change nothing. But each process evaluates its own batches by itself.
        if self._placement.ranks.world_size > 1:
            self.refresh()
            self._local = [self._placement.local_copy(leaf) for leaf in self.leaves]
        try:
            yield
        finally:
            self._local = None


def _switch_to_eval(model: nnx.Module) -> list[tuple[Any, str, Any]]:
    """Call `eval()`, and return the flags that it has changed, with their old values."""
    flags = [
        (module, name, value)
        for _, module in nnx.iter_modules(model)
        for name, value in vars(module).items()
        if value is None or isinstance(value, bool)
    ]
    model.eval()
    return [flag for flag in flags if getattr(flag[0], flag[1]) is not flag[2]]


class _JaxAverage(Average):
    def __init__(self, weights: JaxWeights, placement: Placement, include_buffers: bool) -> None:
        self._weights, self._placement = weights, placement
        live = weights.tensors()
        self._names = list(live)
        indices = [weights.structure.names.index(name) for name in live]
        parameters = weights.parameter_names()
        blended = [
            is_float(it) and (include_buffers or name in parameters) for name, it in live.items()
        ]
        self._averages = [
            jnp.array(leaf, jnp.promote_types(leaf.dtype, jnp.float32) if blends else leaf.dtype)
            for leaf, blends in zip(live.values(), blended, strict=True)
        ]

        def update(averages: list[Any], leaves: list[Any], share: Any) -> list[Any]:
            return [
                old + share * (leaves[at].astype(old.dtype) - old)
                if blends
                else jnp.copy(leaves[at])
                for old, at, blends in zip(averages, indices, blended, strict=True)
            ]

        self._update = jax.jit(update, donate_argnums=0)

    def update(self, decay: float) -> None:
        self._weights.refresh()
        self._averages = self._update(self._averages, self._weights.leaves, 1 - decay)

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._names, self._averages, strict=True))

    def load(self, values: Mapping[str, Any]) -> None:
        own = self._placement.own
        self._averages = [own(values[name], old) for name, old in self.tensors().items()]
