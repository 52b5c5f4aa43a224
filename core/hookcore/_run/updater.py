"""What one iteration does with its batches: one update, several, or the user's own step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, suggest
from hookcore._hook.view import MAIN
from hookcore._state.metrics import add_rows, mean_of
from hookcore.engine import Row, Step, leading_size, make_row

if TYPE_CHECKING:
    from hookcore._trainer import BaseTrainer


class Updater:
    def __init__(self, trainer: BaseTrainer, step_fn: Callable[[Any], Any] | None) -> None:
        self._trainer, self._step_fn = trainer, step_fn
        self._rows: list[Row] | None = None

    def function(self) -> Callable[[list[Any]], Collection[Row]]:
        """The cheapest function that does a whole iteration."""
        steps = self._trainer._steps
        if self._step_fn is not None or len(steps) > 1:
            return self._composed
        if self._trainer._dispatcher.calls["before_update"]:
            return partial(self._in_two_parts, steps[MAIN])
        return steps[MAIN].run

    def update(self, name: str, batches: list[Any]) -> dict[str, Any]:
        trainer = self._trainer
        if self._rows is None:
            raise ConfigError("trainer.update() works only inside the trainer's step_fn.")
        if name not in trainer._steps:
            raise ConfigError(f"There is no optimizer {name!r}.{suggest(name, trainer._steps)}")
        step = trainer._steps[name]
        has_hooks = trainer._dispatcher.calls["before_update"]
        rows = self._in_two_parts(step, batches) if has_hooks else step.run(batches)
        for (names, samples), numbers in rows:
            names = names if name == MAIN else tuple(f"{name}/{it}" for it in names)
            self._rows.append(((names, samples if name == MAIN else 0), numbers))
        return step.outputs()

    def own_row(self, outputs: Any, samples: int, *, counts_samples: bool) -> Row:
        """The metrics in what a user's step returned, averaged over ranks."""
        trainer = self._trainer
        trainer._own_outputs = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
        (names, _), numbers = make_row(trainer._own_outputs, samples, trainer._engine.tensors)
        if trainer.world_size > 1:
            names, numbers = _over_ranks(trainer, names, numbers)
        return (names, samples * trainer.world_size if counts_samples else 0), numbers

    def _in_two_parts(self, step: Step, batches: list[Any]) -> Collection[Row]:
        trainer = self._trainer
        step.backward(batches)
        trainer._updating, trainer._skip_requested = step, False
        try:
            trainer._dispatcher.fire("before_update")
        finally:
            trainer._updating = None
        [skip] = trainer._engine.ranks.maximum([trainer._skip_requested])
        if skip:
            trainer.metrics._excused.add(trainer.step + 1)
        return step.apply(bool(skip))

    def _composed(self, batches: list[Any]) -> Collection[Row]:
        trainer = self._trainer
        rows: list[Row] = []
        self._rows = rows
        try:
            if self._step_fn is None:
                for name in trainer._steps:
                    self.update(name, batches)
            elif (outputs := self._step_fn(trainer)) is not None:
                samples = sum(map(leading_size, batches))
                rows.append(self.own_row(outputs, samples, counts_samples=not rows))
        finally:
            self._rows = None
        return rows


def _over_ranks(
    trainer: BaseTrainer, names: tuple[str, ...], numbers: Any
) -> tuple[tuple[str, ...], list[float]]:
    totals: dict[str, list[float]] = {}
    [on_host] = trainer._engine.tensors.read([numbers])
    add_rows(totals, trainer.all_gather(((names, 0), on_host)))
    return tuple(totals), [
        *(weight for _, weight in totals.values()),
        *map(mean_of, totals.values()),
    ]
