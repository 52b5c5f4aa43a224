"""Which arrays of a batch go into half precision: the model's inputs, and not the targets."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from hookcore.backends.jax._compiled.flow import Marks, spread
from hookcore.backends.jax._model.structure import is_float

HALF = {"bf16": jnp.bfloat16, "fp16": jnp.float16}
_MODEL = frozenset(["model"])
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def cast(leaf: Any, dtype: Any) -> Any:
    return leaf.astype(dtype) if is_float(leaf) and not jnp.iscomplexobj(leaf) else leaf


def model_inputs(
    forward: Callable[[list[Any], list[Any]], object],
    leaves: list[Any],
    batch: list[Any],
    half: Any,
) -> set[Hashable]:
    """The indices of the arrays that `forward(leaves, batch)` multiplies by weights in `half`."""

    def traced(leaves: list[Any], batch: list[Any]) -> None:
        forward(leaves, batch)

    jaxpr = jax.make_jaxpr(traced)(leaves, batch).jaxpr
    found: set[Hashable] = set()

    def visit(equation: Any, marks: list[Marks]) -> None:
        name = equation.primitive.name
        if not any(getattr(it.aval, "dtype", None) == half for it in equation.invars):
            return
        if name in _PRODUCTS or name == "mul":
            for data, other in (marks[:2], marks[1::-1]):
                if other == _MODEL and not (name == "mul" and data & _MODEL):
                    found.update(data)

    spread(jaxpr, [_MODEL] * len(leaves) + [frozenset([at]) for at in range(len(batch))], visit)
    for at, variable in enumerate(jaxpr.invars[len(leaves) :]):
        uses = [it for it in jaxpr.eqns if any(operand is variable for operand in it.invars)]
        # One number for each sample, such as a time step, which the function widens at once.
        if jnp.ndim(batch[at]) <= 1 and all(_widens(it, half) for it in uses):
            found.discard(at)
    return found


def _widens(equation: Any, half: Any) -> bool:
    return bool(equation.params.get("new_dtype", half) != half)
