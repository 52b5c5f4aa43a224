"""Making sense of what a loss function returns."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Row, Tensors
from hookcore._data.sizes import Doubt, doubt_in

GRAD_NORM = "grad_norm"
"""The metric that clipping adds, unless the loss function returns one of that name."""


class _UnsureNames(tuple[str, ...]):
    """The names in a row whose weight is an `UnsureSize`. They pass through a compiled step."""

    doubt: Doubt

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.doubt == doubt_in(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((tuple(self), self.doubt))


def _describe(value: object) -> str:
    shape = getattr(value, "shape", None)
    kind = "None" if value is None else f"a {type(value).__name__}"
    return kind if shape is None else f"{kind} of shape {tuple(shape)}"


def host_scalar(value: Any) -> float | None:
    """A Python or NumPy number as a float, and None for anything else."""
    if isinstance(value, numbers.Real):
        return float(value)
    is_numeric = getattr(getattr(value, "dtype", None), "kind", "O") in "biuf"
    return float(value.item()) if is_numeric and value.size == 1 else None


def named_outputs(result: Any, tensors: Tensors, *, training: bool) -> dict[str, Any]:
    """Return a loss function's result as a dict, with its loss and weight checked."""
    outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in outputs and training:
        raise ConfigError(
            f'loss_fn returned the keys {list(outputs)}, and none is "loss". '
            'Return the loss itself, or a dict with the key "loss".'
        )
    for key in ("loss", "weight"):
        if key in outputs:
            outputs[key] = _scalar(key, outputs[key], tensors, training and key == "loss")
    return outputs


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or type(value).__name__ == "ndarray"


def _scalar(key: str, value: Any, tensors: Tensors, needs_gradient: bool) -> Any:
    if tensors.is_tensor(value) or (_is_number(value) and not needs_gradient):
        shape = getattr(value, "shape", ())
        if not shape or tuple(shape) == (1,):
            return value.reshape(()) if shape else value
        fix = f"Reduce it with {'.mean()' if key == 'loss' else '.sum()'}."
    elif value is None:
        fix = "Is a return statement missing?"
    elif _is_number(value):
        fix = "Return the tensor itself, so that it can be differentiated."
    else:
        fix = 'Return the loss itself, or a dict such as {"loss": loss, "acc": acc}.'
    raise ConfigError(f"The {key} must be a scalar, but it is {_describe(value)}. {fix}")


def make_row(outputs: Mapping[str, Any], samples: int, tensors: Tensors) -> Row:
    """Collect the scalars of `outputs`, weighted by its "weight" or else by `samples`."""
    doubt = None if "weight" in outputs else doubt_in(samples)
    samples = int(samples)
    names, values = [], [samples]
    for name, value in outputs.items():
        # Shape (1,) is left out: it is a batch of one more often than it is a metric.
        kept = None if getattr(value, "ndim", 0) else tensors.keep_scalar(value)
        if kept is not None and name == "weight":
            values[0] = kept
        elif kept is not None:
            names.append(str(name))
            values.append(kept)
    return (names_with(names, doubt), samples), values


def with_grad_norm(rows: Collection[Row], norm: Any) -> Collection[Row]:
    """An update's rows, and its gradient norm with their weight, if that has been computed."""
    if norm is None or any(GRAD_NORM in names for (names, _), _ in rows):
        return rows
    return [*rows, *((((GRAD_NORM,), 0), [numbers[0], norm]) for _, numbers in rows)]


def names_with(names: Iterable[str], doubt: Doubt | None) -> tuple[str, ...]:
    """A row's names, which take a doubt about its weight to wherever rows are averaged."""
    if doubt is None:
        return tuple(names)
    unsure = _UnsureNames(names)
    unsure.doubt = doubt
    return unsure
