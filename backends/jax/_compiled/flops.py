"""Counting the FLOPs of training, by the rule of `Engine.flop_counter`.

XLA's own analysis counts a loop's body once, and what is recomputed twice. The forward-mode
derivative has the same products as the backward pass, and recomputes nothing. So that is counted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from hookcore import UnsupportedError

_OPAQUE = ("pallas_call", "ffi_call", "custom_lin", "attention", "ragged_dot", "scaled_matmul")


def count(loss: Callable[[Any, Any], Any], moving: Any, others: Any) -> int:
    """`loss(moving, others)` gives the loss and whatever else is computed. It is only traced."""

    def with_derivative(moving: Any, others: Any) -> Any:
        return jax.jvp(lambda it: loss(it, others), [moving], [moving], has_aux=True)

    jaxpr = jax.make_jaxpr(with_derivative)(moving, others).jaxpr
    return _of_jaxpr(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _of_jaxpr(jaxpr: Any) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Any) -> int:
    name, options = equation.primitive.name, equation.params
    if name in ("dot_general", "conv_general_dilated"):
        return 2 * _products(equation)
    inner = list(map(_of_jaxpr, jaxprs_in_params(options)))
    depends_on_the_data = (name == "while" and any(inner)) or (name == "cond" and len({*inner}) > 1)
    if depends_on_the_data or any(it in name for it in _OPAQUE):
        what = "custom_vjp" if name == "custom_lin" else name
        raise UnsupportedError(f"The FLOPs of the loss function's {what} are not known beforehand.")
    repeats = (
        options["length"] if name == "scan" else options["mesh"].size if name == "shard_map" else 1
    )
    return int(repeats * (inner[0] if name == "cond" else sum(inner)))


def _products(equation: Any) -> int:
    (left, right), result = (it.aval.shape for it in equation.invars), equation.outvars[0].aval
    layout = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return int(result.size * math.prod(left[it] for it in layout[0][0]))
    for_each_output = math.prod(right) // right[layout.rhs_spec[0]]
    # The zeros that a transposed convolution puts between its inputs do not count.
    return int(result.size * for_each_output // math.prod(equation.params["lhs_dilation"]))
