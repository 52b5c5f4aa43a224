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
    params, shape = equation.params, (len(given), len(equation.outvars))
    if name == "cond":
        branches = [spread(it, given[1:], visit) for it in inner]
        return [given[0].union(*results) for results in zip(*branches, strict=True)]
    if name == "while":
        tests, first = params["cond_nconsts"], params["body_nconsts"]
        results = _looped(params["body_jaxpr"].jaxpr, given[tests:], first, shape[1], visit)
        [goes_on] = spread(params["cond_jaxpr"].jaxpr, given[:tests] + results, visit)
        return [it | goes_on for it in results]
    if len(inner) == 1 and (len(inner[0].invars), len(inner[0].outvars)) == shape:
        if name == "scan":
            return _looped(inner[0], given, params["num_consts"], params["num_carry"], visit)
        return spread(inner[0], given, visit)
    if visit is not None:
        visit(equation, given)
    return [frozenset().union(*given)] * len(equation.outvars)


def _looped(
    body: Any, given: list[Marks], first: int, carried: int, visit: Visitor | None
) -> list[Marks]:
    """Go round until the carry, which starts at input `first`, brings nothing new."""
    while True:
        results, fed = spread(body, given, visit), list(given)
        for at in range(carried):
            fed[first + at] |= results[at]
        if fed == given:
            return fed[first : first + carried] + results[carried:]
        given = fed
