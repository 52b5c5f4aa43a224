"""Metrics, which stay on the device until something reads them."""

from __future__ import annotations

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import add, itemgetter, mul
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import (
    ConfigError,
    HookcoreError,
    NonFiniteError,
    suggest,
    whole_number,
)
from hookcore._data.outputs import GRAD_NORM
from hookcore._data.sizes import Doubt, SizeCheck, doubt_in

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Row, Tensors

WINDOW = 256
"""How many of a metric's latest values are kept."""

MOST_UNREAD = 1024
"""How many iterations may wait on the device before they are read, to bound memory."""

_log = logging.getLogger("hookcore")

Columns = dict[str, tuple[list[float], list[float]]]


class _UnknownMetric(ConfigError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


def mean_of(total: Sequence[float]) -> float:
    return total[0] / total[1] if total[1] else math.nan


class _Total(list[float]):
    """[weighted sum, weight], and what was unsure about the weights."""

    def __init__(self) -> None:
        super().__init__((0.0, 0.0))
        self.sizes = SizeCheck()


def _total_in(totals: dict[str, Any], name: str) -> _Total:
    total: _Total = totals.get(name) or totals.setdefault(name, _Total())
    return total


def add_totals(totals: dict[str, list[float]], others: Mapping[str, Any]) -> None:
    """Add what `add_rows` has summed on another rank."""
    for name, other in others.items():
        total = _total_in(totals, name)
        total[:] = total[0] + other[0], total[1] + other[1]
        total.sizes.add(other.sizes.doubts())


def add_rows(totals: dict[str, list[float]], rows: Iterable[tuple[Any, Sequence[float]]]) -> None:
    """Add rows that have been read to `totals`, which maps a name to [weighted sum, weight]."""
    layouts = set()
    for (names, _), numbers in rows:
        layouts.add(names)
        first_value = len(numbers) - len(names)
        for index, name in enumerate(names):
            weight = numbers[index if first_value > 1 else 0]
            if not 0 <= weight < math.inf:
                raise ConfigError(
                    f'The "weight" returned with {name!r} is {weight}. '
                    "It must be finite and not negative."
                )
            if weight:  # a batch with no tokens has a mean of 0/0
                total = _total_in(totals, name)
                total[0] += numbers[first_value + index] * weight
                total[1] += weight
    for name, doubts in _doubts_by_name(layouts).items():
        if name in totals:
            _total_in(totals, name).sizes.add(doubts)


def _doubts_by_name(layouts: Iterable[tuple[str, ...]]) -> dict[str, list[Doubt | None]]:
    found: dict[str, list[Doubt | None]] = {}
    for names in layouts:
        for name in names:
            found.setdefault(name, []).append(doubt_in(names))
    return found


class _Series:
    __slots__ = ("averaged", "mode", "total", "values", "weights")

    def __init__(self, *, averaged: bool) -> None:
        self.averaged = averaged
        self.mode = "train"
        self.total = [0.0, 0.0]
        self.values: deque[float] = deque(maxlen=WINDOW)
        self.weights: deque[float] = deque(maxlen=WINDOW)


class Metrics:
    """The run's metrics: `train/...` from the loss function, `val/...`, and what hooks log.

    Reading waits for the device, but never for another rank: training and evaluation
    metrics already cover all ranks, and logged values are this rank's own.
    """

    def __init__(self, tensors: Tensors, has_weight: Callable[[], bool] = bool) -> None:
        self._tensors, self._has_weight = tensors, has_weight
        self._unread: list[Collection[Row]] = []  # one entry for each iteration
        self._logged: list[tuple[str, str, Any]] = []
        self._excused: set[int] = set()
        self._excuse_all = False
        self._series: dict[str, _Series] = {}
        self._readers: dict[str, dict[str, list[float]]] = {}
        self._read_steps = 0
        self._samples = 0
        self._tokens = 0.0
        self._divergence: HookcoreError | None = None
        self._sizes: defaultdict[str, SizeCheck] = defaultdict(SizeCheck)

    def latest(self, name: str) -> float:
        """The most recent value."""
        return self._find(name).values[-1]

    def window_mean(self, name: str, window: int = 20) -> float:
        """The weighted mean of the last `window` values, of which 256 are kept."""
        if whole_number("window", window) > WINDOW:
            raise ConfigError(f"Only the last {WINDOW} values are kept; window={window} is more.")
        series = self._find(name)
        values, weights = list(series.values)[-window:], list(series.weights)[-window:]
        return math.fsum(map(mul, values, weights)) / math.fsum(weights)

    def overall_mean(self, name: str) -> float:
        """The weighted mean over the whole run."""
        return mean_of(self._find(name).total)

    def names(self) -> list[str]:
        """The metrics recorded so far."""
        self.read()
        return list(self._series)

    def __contains__(self, name: str) -> bool:
        self.read()
        return name in self._series

    def samples(self) -> int:
        """How many samples have been trained on, by the batches' leading sizes."""
        self.read()
        return self._samples

    def tokens(self) -> float:
        """The sum of the "weight"s that the loss has returned since the run began or resumed."""
        self.read()
        return self._tokens

    def already_read(self) -> dict[str, float]:
        """The latest values that have been copied from the device. It never waits for the
        device."""
        return {
            name: series.values[-1] for name, series in self._series.copy().items() if series.values
        }

    def last_finite_step(self) -> int:
        """The latest step whose metrics have been read, or the last before the loss diverged."""
        step = getattr(self._divergence, "step", None)
        return self._read_steps if step is None else int(step) - 1

    def watch(self, reader: str) -> None:
        """Start collecting values for `take(reader)`. Call it in `before_run`."""
        self._readers.setdefault(reader, {})

    def take(self, reader: str, *, mode: str | None = None, clear: bool = True) -> dict[str, float]:
        """Return what was recorded since `reader`'s last call, and reset it if `clear` is set.

        The loss function's metrics come as weighted means, all others as their latest value. `mode`
        selects those last recorded during training ("train"), at an epoch's end ("epoch"), in an
        evaluation ("val") or by a host between two iterations ("host"). What has not been taken is
        saved in checkpoints.
        """
        self.read()
        fresh, taken = self._readers.setdefault(reader, {}), {}
        for name in list(fresh):
            series = self._series[name]
            if mode in (None, series.mode):
                taken[name] = mean_of(fresh[name]) if series.averaged else series.values[-1]
                if clear:
                    del fresh[name]
        return taken

    def read(self) -> None:
        """Copy all values from the device. Raises `NonFiniteError` if the loss has diverged."""
        if self._logged:
            self._read_logged()
        if self._unread:
            self._read_iterations()

    def _find(self, name: str) -> _Series:
        self.read()
        series = self._series.get(name) or self._series.get(f"train/{name}")
        if series is None:
            raise _UnknownMetric(
                f"There is no metric {name!r}. So far there are: "
                f"{', '.join(self._series) or 'none'}.{suggest(name, self._series)}"
            )
        return series

    def _read_logged(self) -> None:
        logged, self._logged = self._logged, []
        [numbers] = self._tensors.read([[value for _, _, value in logged]])
        for (name, mode, _), number in zip(logged, numbers, strict=True):
            self._extend(name, [number], [1.0], averaged=False).mode = mode

    def _read_iterations(self) -> None:
        iterations = self._unread[:]
        self._unread.clear()  # in place: the loop holds this list
        first_step = self._read_steps + 1
        self._read_steps += len(iterations)
        layouts, on_device = list(zip(*chain.from_iterable(iterations), strict=True)) or ((), ())
        numbers = self._tensors.read(on_device)
        self._check_sizes(set(map(itemgetter(0), layouts)))
        self._samples += sum(map(itemgetter(1), layouts))
        if self._has_weight():  # a row without samples is a further loss on the same batch
            rows = zip(layouts, numbers, strict=True)
            self._tokens += sum(row[0] for (_, samples), row in rows if samples and row)
        columns = _transposed(layouts, numbers) if _one_row_each(iterations) else None
        divergence = None
        if columns is None:
            columns, divergence = self._merged(iterations, iter(numbers).__next__, first_step)
        if self._excused:
            self._excused = {step for step in self._excused if step > self._read_steps}
        for name, (values, weights) in columns.items():
            self._extend(f"train/{name}", values, weights, averaged=True)
        if divergence is not None:
            self._divergence = divergence
            raise divergence

    def _check_sizes(self, layouts: set[tuple[str, ...]]) -> None:
        try:
            for name, doubts in _doubts_by_name(layouts).items():
                self._sizes[name].add(doubts)
        except ConfigError as error:
            self._divergence = error
            raise

    def _merged(
        self, iterations: list[Collection[Row]], next_numbers: Callable[[], Any], first_step: int
    ) -> tuple[Columns, NonFiniteError | None]:
        """Combine each iteration's rows, up to the first loss that is not finite."""
        columns: Columns = {}
        for step, iteration in enumerate(iterations, first_step):
            totals: dict[str, list[float]] = {}
            rows = [(layout, next_numbers()) for layout, _ in iteration]
            add_rows(totals, rows)
            # A lone value is taken as it is, since multiplying and dividing could round it.
            lone = _values_by_name(*rows[0]) if len(rows) == 1 else {}
            bad = [name for name in totals if _is_loss(name) and not math.isfinite(totals[name][0])]
            if bad and (self._excuse_all or step in self._excused):
                _log.warning("Step %d had a non-finite %s; its update was skipped.", step, bad[0])
            elif bad:
                return columns, NonFiniteError(
                    f"The {bad[0]} is {mean_of(totals[bad[0]])} at step {step}. Check the data and "
                    "the learning rate; BackwardHook(skip_nonfinite=True) skips such updates, and "
                    f"RollbackHook goes back to a checkpoint. trainer.replay(train_data, {step}) "
                    "returns that step's batches, with the model as it was just before.",
                    step,
                )
            else:
                for name, total in totals.items():
                    if name.endswith(GRAD_NORM) and not math.isfinite(total[0]):
                        continue  # an overflow, whose update was skipped, would spoil every mean
                    values, weights = columns.setdefault(name, ([], []))
                    values.append(lone[name] if lone else mean_of(total))
                    weights.append(total[1])
        return columns, None

    def _extend(
        self, name: str, values: list[float], weights: list[float], *, averaged: bool
    ) -> _Series:
        series = self._series.get(name)
        if series is None:
            series = self._series[name] = _Series(averaged=averaged)
        series.values.extend(values)
        series.weights.extend(weights)
        products = list(map(mul, values, weights))
        fresh = [reader.setdefault(name, [0.0, 0.0]) for reader in self._readers.values()]
        # Summed strictly in order, so that the result does not depend on when values are read.
        for total in (series.total, *fresh):
            total[0] = reduce(add, products, total[0])
            total[1] = reduce(add, weights, total[1])
        return series


class MetricRecorder(Metrics):
    """The side of the metrics that the run writes, and hooks do not see."""

    def __init__(self, tensors: Tensors, has_weight: Callable[[], bool] = bool) -> None:
        super().__init__(tensors, has_weight)
        self.unread = self._unread
        """Each iteration appends its rows here. It is always the same list."""

    def series(self, name: str) -> _Series:
        return self._find(name)

    def is_averaged(self, name: str) -> bool:
        """Whether it is among the outputs of the training step."""
        return name in self and self._series[name].averaged

    def forget_sizes(self) -> None:
        """Another call of `fit` may have another batch size."""
        self._sizes.clear()

    def excuse(self, step: int) -> None:
        """That step's update is skipped, so its loss need not be finite."""
        self._excused.add(step)

    def excuse_all(self, excused: bool) -> None:
        self._excuse_all = excused

    def pass_over(self) -> None:
        """Keep an evaluation outside `fit` from being taken by a run that goes on."""
        self._read_logged()
        for fresh in self._readers.values():
            for name in [it for it in fresh if self._series[it].mode == "val"]:
                del fresh[name]

    def log(self, values: Mapping[str, Any], mode: str) -> list[tuple[str, Any]]:
        """Return the names, each with its number in a form that cannot change."""
        kept = []
        if not isinstance(values, Mapping):
            raise ConfigError(f"log takes a dict of names and numbers, not {values!r}.")
        for name, value in values.items():
            scalar = self._tensors.keep_scalar(value)
            if scalar is None or not isinstance(name, str):
                raise ConfigError(
                    f"Cannot log {name!r}: a metric is a text name and one number, not "
                    f"{type(value).__name__} {getattr(value, 'shape', '')}. "
                    "Use trainer.probe for other values."
                )
            self._logged.append((name, mode, scalar))
            kept.append((name, scalar))
        if len(self._logged) >= 16 * MOST_UNREAD:
            self._read_logged()
        return kept

    def state_dict(self) -> dict[str, Any]:
        self.read()
        if self._divergence is not None:  # someone caught it, but it must not be saved
            raise self._divergence
        return {
            "steps": self._read_steps,
            "samples": self._samples,
            "readers": {
                reader: {name: list(total) for name, total in fresh.items()}
                for reader, fresh in self._readers.items()
            },
            "series": {
                name: [it.averaged, it.mode, list(it.total), list(it.values), list(it.weights)]
                for name, it in self._series.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset(state["steps"])
        self._samples = state["samples"]
        for reader in self._readers:
            self._readers[reader] = dict(state["readers"].get(reader, {}))
        for name, (averaged, mode, total, values, weights) in state["series"].items():
            series = self._series[name] = _Series(averaged=averaged)
            series.mode, series.total = mode, total
            series.values.extend(values)
            series.weights.extend(weights)

    def reset(self, step: int = 0) -> None:
        self._unread.clear()
        self._logged.clear()
        self._excused.clear()
        self._series.clear()
        self._sizes.clear()
        self._readers = {reader: {} for reader in self._readers}
        self._read_steps, self._samples, self._divergence = step, 0, None
        self._tokens = 0.0


def _values_by_name(layout: Any, numbers: Sequence[float]) -> dict[str, float]:
    names = layout[0]
    return dict(zip(names, numbers[len(numbers) - len(names) :], strict=True))


def _one_row_each(iterations: list[Collection[Row]]) -> bool:
    return set(map(len, iterations)) == {1}


def _is_loss(name: str) -> bool:
    return name == "loss" or name.endswith("/loss")


def _transposed(layouts: Sequence[Any], numbers: list[list[float]]) -> Columns | None:
    """`_merged` for one row an iteration, all alike and all finite; None for any others.

    Going row by row would add a twentieth to a small step on JAX.
    """
    names = layouts[0][0]
    if len(set(map(itemgetter(0), layouts))) > 1 or set(map(len, numbers)) != {len(names) + 1}:
        return None
    weights, *columns = map(list, zip(*numbers, strict=True))
    if min(weights) <= 0 or not math.isfinite(sum(weights) + sum(map(sum, columns))):
        return None
    return {name: (column, weights) for name, column in zip(names, columns, strict=True)}
