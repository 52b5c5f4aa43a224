"""Which inputs of a traced function reach which of its values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

Marks = frozenset[Hashable]
Visitor = Callable[[Any, list[Marks]], None]


def spread(jaxpr: Any, marks: Sequence[Marks], visit: Visitor | None = None) -> list[Marks]:
    """Each output's marks, given each input's. `visit` sees an operation with its operands'."""
    known: dict[Any, Marks] = dict(zip(jaxpr.invars, marks, strict=True))

    def of(variable: Any) -> Marks:
        return frozenset() if isinstance(variable, Literal) else known.get(variable, frozenset())

    for equation in jaxpr.eqns:
        results = _through(equation, list(map(of, equation.invars)), visit)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(of, jaxpr.outvars))


def _through(equation: Any, given: list[Marks], visit: Visitor | None) -> list[Marks]:
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    shape = (len(given), len(equation.outvars))
    if name == "cond":
        branches = [spread(it, given[1:], visit) for it in inner]
        return [given[0].union(*results) for results in zip(*branches, strict=True)]
    if len(inner) == 1 and (len(inner[0].invars), len(inner[0].outvars)) == shape:
        results = spread(inner[0], given, visit)
        first, carried = equation.params.get("num_consts", 0), equation.params.get("num_carry", 0)
        while name == "scan":  # until the carry brings nothing new
            fed = list(given)
            for at in range(carried):
                fed[first + at] |= results[at]
            if fed == given:
                break
            given, results = fed, spread(inner[0], fed, visit)
        return results
    if visit is not None:
        visit(equation, given)
    return [frozenset().union(*given)] * len(equation.outvars)
