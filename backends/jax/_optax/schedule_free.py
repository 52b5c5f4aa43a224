"""optax's schedule-free optimizers train on one set of weights, and are evaluated on another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from hookcore.backends.jax._optimizer import Named, OptimizerState
from hookcore.backends.jax._weights import JaxWeights, copy_all


@jax.jit
def _evaluated_weights(weights: Named, state: Named) -> Named:
    return {
        name: ((weights[name] - (1 - b1) * z) / b1).astype(weights[name].dtype)
        for name, (z, b1) in state.items()
    }


@jax.jit
def _to_train(weights: Named, state: Named) -> Named:
    return {name: b1 * weights[name] + (1 - b1) * z for name, (z, b1) in state.items()}


class ScheduleFree:
    """With any other optimizer this does nothing."""

    def __init__(self, optimizer: OptimizerState, weights: JaxWeights) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._is_training = False
        self._left: Named = {}
        """Between two calls of `fit`, the weights that training had reached."""

    @property
    def is_in_model(self) -> bool:
        """Whether the model has the weights to evaluate."""
        return bool(self._left) or (self._is_training and self._weights.is_evaluating)

    def _state(self) -> dict[str, tuple[Any, Any]]:
        anatomy, leaves = self._optimizer.anatomy, self._optimizer.leaves
        return {anatomy.owners[z]: (leaves[z], leaves[b1]) for z, b1 in anatomy.averages.items()}

    def evaluation_weights(self) -> Named:
        if not (self._is_training and self._optimizer.is_used and self._optimizer.anatomy.averages):
            return {}
        self._optimizer.follow()
        flags = self._weights.trainable()
        state = {name: it for name, it in self._state().items() if flags[name]}
        return _evaluated_weights(self._weights.tensors(), state)  # type: ignore[no-any-return]

    @contextmanager
    def training(self) -> Iterator[None]:
        if self._left:
            self._go_back()
        self._is_training = True
        try:
            yield
        finally:
            averaged, self._is_training = self.evaluation_weights(), False
            if averaged:
                live = self._weights.tensors()
                self._left = dict(
                    zip(averaged, copy_all([live[it] for it in averaged]), strict=True)
                )
                self._weights.load(averaged)

    def _go_back(self) -> None:
        self._optimizer.follow()
        live, left, self._left = self._weights.tensors(), self._left, {}
        state = {
            k: it for k, it in self._state().items() if k in left and left[k].shape == it[0].shape
        }
        given, computed = _evaluated_weights(left, state), _to_train(live, state)
        # The way there and back would round the weights that nobody has changed since.
        self._weights.load(
            {
                name: jnp.where(live[name] == given[name], left[name], computed[name])
                for name in state
            }
        )
