"""Calling the user's functions inside `jit`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hookcore import ConfigError
from hookcore.backends.jax._batches import traceable, unboxed
from hookcore.backends.jax._captured import Capture, Survey
from hookcore.backends.jax._modes import layers_of
from hookcore.backends.jax._precision import HALF, cast, model_inputs
from hookcore.backends.jax._structure import STATE, Structure
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.checks import abridge, warn
from hookcore.engine import Values, declared_arguments, make_row, named_outputs

_RECOMPILATIONS = 3
"""After this many, the user is told what they cost."""


class Numbers:
    """`trainer.values` as an argument of `jit`: the names are its structure, the rest one array."""

    def __init__(self) -> None:
        self.packed: dict[tuple[str, ...], Any] | None = None

    def set(self, values: Mapping[str, float]) -> None:
        self.packed = {tuple(values): np.array(list(values.values()), jnp.result_type(float))}


class UserFunction:
    """A function of a model and a batch, at a precision, with what it asks for by name."""

    def __init__(self, fn: Callable[..., Any], precision: str, *, train: bool) -> None:
        self._fn, self._half, self._train = fn, HALF.get(precision), train
        self.takes = set(declared_arguments(fn))
        try:
            self.takes |= {"key"} & inspect.signature(fn).parameters.keys()  # with a default too
        except (TypeError, ValueError):
            self.takes.discard("key")
        self.captures: list[Capture] = []
        """What the traces so far have taken for constants. The list stays the same object."""
        self._compiled: list[Any] = []
        self._recompilations = 0

    def is_stale(self) -> bool:
        """Whether a Python value has changed that the function reads. Then trace it anew."""
        if not any(map(Capture.has_changed, self.captures)):
            return False
        changed = {it.name for it in self.captures if it.has_changed()}
        self.captures.clear()
        for function in self._compiled:
            function.clear_cache()
        self._recompilations += 1
        if self._recompilations == _RECOMPILATIONS and self._train:
            warn(
                f"Compiling fixes the value of {abridge(changed)}, so the loss function is "
                "compiled again each time that it changes, which is slow. Use trainer.set_value, "
                "and give the function a parameter named values."
            )
        return True

    def __call__(
        self, structure: Structure, leaves: list[Any], batch: Any, key: Any, values: Any
    ) -> tuple[Any, dict[int, Any]]:
        """Return the result and, in training, the leaves that the call has changed."""
        if STATE in self.takes and structure.state is None:
            raise ConfigError(
                "The function takes 'state', and the trainer has none. Pass Trainer(state=...)."
            )
        named = {"key": key, "train": self._train, "values": Values()}
        for names, vector in (values or {}).items():
            named["values"].update(zip(names, vector, strict=True))
        tree: Any
        arrays, tree = jax.tree.flatten(batch)

        def forward(leaves: list[Any], arrays: list[Any]) -> tuple[Any, dict[int, Any]]:
            model, given = structure.merge(leaves), {**named, STATE: structure.state_of(leaves)}
            survey = Survey([self._fn, *set(map(type, layers_of(model)))])
            result = self._fn(
                model, unboxed(tree.unflatten(arrays)), **{it: given[it] for it in self.takes}
            )
            # What the function changes itself, such as a count of its calls, is not a setting.
            self.captures[:] = [it for it in survey.captures if not it.has_changed()]
            self._compiled = survey.compiled
            return result, self._changes(structure, model, leaves, result) if self._train else {}

        if self._half is None:
            return forward(leaves, arrays)
        parameters = set(structure.parameters)
        leaves = [cast(it, self._half) if at in parameters else it for at, it in enumerate(leaves)]
        return self._in_half(forward, leaves, arrays)  # type: ignore[no-any-return]

    def _in_half(self, forward: Callable[..., Any], leaves: list[Any], arrays: list[Any]) -> Any:
        rounded = [cast(it, self._half) for it in arrays]
        wide = {at for at, it in enumerate(arrays) if it.dtype != rounded[at].dtype}
        if not wide or not (targets := wide - model_inputs(forward, leaves, rounded, self._half)):
            return forward(leaves, rounded)
        try:
            return forward(
                leaves, [arrays[at] if at in targets else it for at, it in enumerate(rounded)]
            )
        except (TypeError, ValueError) as error:  # an operation that wants one type
            warn(
                f"The targets are rounded to {jnp.dtype(self._half)} like the model's inputs, "
                f"because the function fails if they are not: {error}"
            )
            return forward(leaves, rounded)

    def _changes(
        self, structure: Structure, model: Any, leaves: list[Any], result: Any
    ) -> dict[int, Any]:
        changes = structure.changes(model, leaves)
        if structure.state is not None and isinstance(result, Mapping) and STATE in result:
            changes |= structure.state_changes(result[STATE])
        elif STATE in self.takes:
            raise ConfigError(
                'The loss function takes state, so in training it must return {"loss": ..., '
                '"state": new_state}. To leave the state as it is, return it as it came.'
            )
        for at, new in changes.items():
            kinds = [jnp.issubdtype(jnp.result_type(it), jnp.inexact) for it in (leaves[at], new)]
            if kinds == [False, True]:
                raise ConfigError(
                    f"{structure.names[at]} holds integers, and the forward pass gives it a "
                    "float, which would be cut off. Start it as a float."
                )
        return changes


def summarise(
    result: Any, samples: int, structure: Structure, tensors: JaxTensors, *, training: bool
) -> tuple[dict[str, Any], tuple[str, ...], Any]:
    """A traced result's outputs, its scalars' names, and its weight and scalars as one vector."""
    outputs = named_outputs(result, tensors, training=training)
    if structure.state is not None:
        outputs.pop(STATE, None)
    outputs = traceable(outputs)
    (names, _), numbers = make_row(outputs, samples, tensors)
    return outputs, names, jnp.stack([jnp.asarray(it, jnp.result_type(float)) for it in numbers])
