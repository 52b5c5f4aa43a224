"""An optax transformation's state as a flat list, and its learning rates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from hookcore import CheckpointError, ConfigError
from hookcore.backends.jax._placement import Placement
from hookcore.backends.jax._structure import Structure, is_key, path_name
from hookcore.backends.jax._weights import JaxWeights, copy_all
from hookcore.engine import check_same_tensors

_RATE_NAMES = ("learning_rate", "step_size", "lr")


def _as_float(rate: Any) -> float:
    """The shortest decimal that is this float32: 0.1, not 0.10000000149."""
    return float(str(np.float32(rate)))


class OptimizerState:
    def __init__(
        self,
        optimizer: Any,
        weights: JaxWeights,
        trains: tuple[str, ...] | None,
        placement: Placement,
    ) -> None:
        self._optimizer, self._placement = optimizer, placement
        weights.refresh()
        structure = weights.structure
        self.trained = [
            at for at in structure.parameters if structure.names[at].startswith(trains or "")
        ]
        if not self.trained:
            raise ConfigError(
                f"The optimizer would hold none of the model's parameters: no name starts with "
                f"{trains}. They are named like {structure.names[structure.parameters[0]]!r}."
            )
        state = optimizer.init(
            structure.subtree(self.trained, [weights.leaves[at] for at in self.trained])
        )
        self._tree: Any = jax.tree.structure(state)
        named = jax.tree.leaves_with_path(state)
        self._names = [path_name(path) for path, _ in named]
        # Copies, since one array in two places could not be donated.
        self.leaves = [placement.own(leaf) for _, leaf in named]
        self._find_rates()

    def _find_rates(self) -> None:
        """Look for `optax.inject_hyperparams`, at any depth."""
        numbered = self._tree.unflatten(range(len(self.leaves)))
        nodes = jax.tree.leaves(numbered, is_leaf=lambda node: hasattr(node, "hyperparams"))
        settable: list[int] = []
        self.scheduled: list[int] = []
        for node in (node for node in nodes if hasattr(node, "hyperparams")):
            for name, at in node.hyperparams.items():
                if name in _RATE_NAMES:
                    has_schedule = name in getattr(node, "hyperparams_states", ())
                    (self.scheduled if has_schedule else settable).append(at)
                elif (
                    name in ("b1", "b2")
                    and self.leaves[at].dtype.itemsize == 2
                    and self.leaves[at] == 1
                ):
                    raise ConfigError(
                        f"inject_hyperparams has rounded {name} to 1, which makes updates NaN. "
                        "Pass it hyperparam_dtype=jnp.float32."
                    )
        self._settable = [] if self.scheduled else settable
        self.rates = [_as_float(self.leaves[at]) for at in self._settable]

    def scheduled_rate(self) -> float | None:
        return _as_float(self.leaves[self.scheduled[0]]) if self.scheduled else None

    def update(
        self,
        structure: Structure,
        gradients: list[Any],
        leaves: list[Any],
        parameters: list[Any],
        rates: Any,
        **extra: Any,
    ) -> tuple[list[Any], list[Any]]:
        """Inside `jit`. `rates` has one for each settable group, or else one factor, or is None."""
        leaves = list(leaves)
        for group, at in enumerate(self._settable):
            leaves[at] = rates[group].astype(leaves[at].dtype)
        gradient_tree = structure.subtree(self.trained, gradients)
        takes_extra = isinstance(self._optimizer, optax.GradientTransformationExtraArgs)
        updates, state = self._optimizer.update(
            gradient_tree,
            self._tree.unflatten(leaves),
            structure.subtree(self.trained, parameters),
            **({"grad": gradient_tree, **extra} if takes_extra else {}),
        )
        updates = jax.tree.leaves(updates)
        if rates is not None and not self._settable:
            updates = [(it * rates[0]).astype(it.dtype) for it in updates]
        return updates, jax.tree.leaves(state)

    def tree(self) -> Any:
        return self._tree.unflatten(copy_all(self.leaves))

    def named(self) -> dict[str, Any]:
        return dict(zip(self._names, self.leaves, strict=True))

    def check(self, saved: dict[str, Any]) -> None:
        own = {
            name: jax.random.key_data(it) if is_key(it) else it for name, it in self.named().items()
        }
        check_same_tensors(saved, own, CheckpointError, "Its state has other parts")

    def load(self, saved: dict[str, Any]) -> None:
        self.leaves = [
            restored(saved[name], it, self._placement) for name, it in self.named().items()
        ]


def restored(stored: Any, like: Any, placement: Placement) -> Any:
    """A stored array, placed as `like` is. Its type is kept, which optax may have widened."""
    if is_key(like):
        return placement.own(jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like)))
    return placement.own(
        stored, jax.ShapeDtypeStruct(like.shape, stored.dtype, sharding=like.sharding)
    )


class ScheduleAsScheduler:
    """An optax schedule that sets the injected rate. It runs ahead in blocks, off the hot path."""

    _BLOCK = 1024

    def __init__(self, schedule: Callable[[Any], Any], set_rate: Callable[[float], None]) -> None:
        self._schedule, self._set_rate = schedule, set_rate
        self._block: tuple[int, Any] = (-1, None)
        self.load_state_dict({"count": 0})

    def step(self) -> None:
        self.load_state_dict({"count": self._count + 1})

    def state_dict(self) -> dict[str, int]:
        return {"count": self._count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._count = state["count"]
        block, within = divmod(self._count, self._BLOCK)
        if self._block[0] != block:
            counts = np.arange(self._BLOCK, dtype=np.int32) + block * self._BLOCK
            try:
                self._block = (block, np.asarray(jax.vmap(self._schedule)(counts)))
            except TypeError:  # plain Python, which cannot be traced
                self._block = (block, None)
        rates = self._block[1]
        self._set_rate(
            float(self._schedule(self._count)) if rates is None else _as_float(rates[within])
        )


class InjectedSchedule:
    """Stands for a schedule inside the optax state, which steps and resumes by itself."""

    def step(self) -> None:
        return None

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: Any) -> None:
        return None


class NnxState:
    """For `register_state`: an nnx module, optimizer or `Rngs`."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def state_dict(self) -> dict[str, Any]:
        named = jax.tree.flatten_with_path(nnx.state(self._node))[0]
        return {path_name(path).removesuffix(".value"): leaf for path, leaf in named}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        current = self.state_dict()
        message = f"The saved state does not fit this {type(self._node).__name__}"
        check_same_tensors(state, current, CheckpointError, message)
        leaves = [_placed_like(state[name], leaf) for name, leaf in current.items()]
        nnx.update(
            self._node, jax.tree.unflatten(jax.tree.structure(nnx.state(self._node)), leaves)
        )


def _placed_like(value: Any, like: Any) -> Any:
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value
