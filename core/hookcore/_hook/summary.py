"""A model's parameters as a table."""

import math
from collections.abc import Mapping

from hookcore._state.weights import Parameter


def summary_of(parameters: Mapping[str, Parameter], depth: int | None) -> str:
    layers: dict[str, list[int]] = {}
    for name, it in parameters.items():
        layer = ".".join(name.split(".")[:-1][:depth]) or name
        layers.setdefault(layer, [0, 0])[not it.trainable] += math.prod(it.shape)
    totals = [sum(it[at] for it in layers.values()) for at in (0, 1)]
    rows = [("layer", "trainable", "frozen")]
    rows += [(name, f"{a:,}", f"{b:,}") for name, (a, b) in [*layers.items(), ("total", totals)]]
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{name:<{first}}  {a:>{rest[0]}}  {b:>{rest[1]}}" for name, a, b in rows]
    return "\n".join([*lines, f"{sum(totals):,} parameters in all"])
