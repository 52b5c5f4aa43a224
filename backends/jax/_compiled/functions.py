"""Calling the user's functions inside `jit`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hookcore import ConfigError
from hookcore._contracts.arguments import Values, declared_arguments, signature
from hookcore._data.outputs import make_row, named_outputs
from hookcore.backends.jax._captured.values import survey
from hookcore.backends.jax._captured.watch import Watch
from hookcore.backends.jax._compiled.batches import traceable, unboxed
from hookcore.backends.jax._compiled.flow import spread
from hookcore.backends.jax._compiled.precision import HALF, cast, model_inputs
from hookcore.backends.jax._model.structure import STATE, Structure, split
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.checks import abridge, warn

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
        _refuse_optional_key(fn)
        self.watch = Watch()
        """What the traces so far have taken for constants."""
        self._recompilations = 0

    def is_stale(self) -> bool:
        """Whether a Python value has changed that the function reads. Then trace it anew."""
        if not (self.watch.names and self.watch.has_changed()):
            return False
        changed, self.watch = self.watch.drop_changed(), Watch()
        jax.clear_caches()  # jit, scan and remat inside the function have traces of their own
        self._recompilations += 1
        if self._recompilations == _RECOMPILATIONS and self._train:
            warn(
                f"Compiling fixes the value of {abridge(set(changed))}, so the loss function is "
                "compiled again each time that it changes, which is slow. Pass numbers with "
                "trainer.set_value, and keep arrays in the model or in Trainer(state=...)."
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
            def call(model: Any) -> Any:
                given = {**named, STATE: structure.state_of(leaves)}
                batch = unboxed(tree.unflatten(arrays))
                return self._fn(model, batch, **{it: given[it] for it in self.takes})

            model = structure.merge(leaves)
            watch = survey(self._fn, model)
            result = call(model)
            if self._train and (added := structure.model.added(model)):
                _refuse_if_carried(call, model, added)
            watch.settle(partial(survey, self._fn, model))
            self.watch = watch
            return result, self._changes(structure, model, leaves, result) if self._train else {}

        if self._half is None:
            return forward(leaves, arrays)
        parameters = set(structure.parameters)
        halves = [cast(it, self._half) if at in parameters else it for at, it in enumerate(leaves)]
        result, changes = self._in_half(forward, halves, arrays)
        # A layer that writes its own weight, as nnx.WeightNorm does, must not round it for good.
        for at in changes.keys() & parameters:
            changes[at] = changes[at] + (leaves[at] - halves[at])
        return result, changes

    def _in_half(self, forward: Callable[..., Any], leaves: list[Any], arrays: list[Any]) -> Any:
        rounded = [cast(it, self._half) for it in arrays]
        wide = {at for at, it in enumerate(arrays) if it.dtype != rounded[at].dtype}
        if not wide:
            return forward(leaves, arrays)
        try:
            try:
                targets = wide - model_inputs(forward, leaves, rounded, self._half)
            except (TypeError, ValueError):  # it has cast its output, and wants wide targets
                targets = wide
            return forward(
                leaves, [arrays[at] if at in targets else it for at, it in enumerate(rounded)]
            )
        except (TypeError, ValueError) as error:
            if jnp.dtype(self._half).name not in str(error):
                raise
            raise ConfigError(
                f"An operation of the function wants one type: {error} The parameters are "
                f"{jnp.dtype(self._half)}, and targets keep their type so as not to be rounded. "
                "Cast the model's output, as in output.astype(jnp.float32); or an input, as in "
                "x.astype(weight.dtype)."
            ) from error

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


def _refuse_optional_key(fn: Callable[..., Any]) -> None:
    """Its dropout or noise would be off, or the same for each batch, without a word."""
    try:
        parameter = signature(fn).parameters.get("key")
    except (TypeError, ValueError):  # a built-in function
        return
    if parameter is None or (isinstance(fn, partial) and "key" in fn.keywords):
        return
    if parameter.default is None or isinstance(parameter.default, jax.Array):
        raise ConfigError(
            "The function's parameter key has a default, so it would get no fresh PRNG key. Remove "
            "the default; or, to do without, pass functools.partial(fn, key=None)."
        )


def _refuse_if_carried(call: Callable[[Any], Any], model: Any, added: list[str]) -> None:
    """What a pass adds does not outlive it, which is right if the next has no use for that."""
    structure, leaves = split(model, None)

    def again(leaves: list[Any]) -> Any:
        result = call(model := structure.merge(leaves))
        return traceable(result), split(model, None)[1]

    stems = tuple(f"{it}." for it in added)
    marks = [frozenset([it] if f"{it}.".startswith(stems) else []) for it in structure.names]
    if carried := set().union(*spread(jax.make_jaxpr(again)(leaves).jaxpr, marks)):
        raise ConfigError(
            f"The forward pass adds {abridge(list(map(str, carried)))} to the model, and the next "
            "pass would need it. Create it in __init__, or call the model once before building "
            "the trainer."
        )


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
