"""What one iteration does with its batches: one update, several, or the user's own step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from hookcore._contracts.errors import ConfigError, suggest, warn
from hookcore._hook.dispatch import Dispatcher
from hookcore._state.metrics import add_rows, mean_of
from hookcore._state.optimizers import MAIN
from hookcore._state.run_state import RunState
from hookcore.engine import Row, Step, leading_size, make_row

Update = Callable[[list[Any]], Collection[Row]]


class Updater:
    def __init__(
        self, state: RunState, hooks: Dispatcher, step_fn: Callable[[], Any] | None
    ) -> None:
        self._state, self._hooks, self._step_fn = state, hooks, step_fn
        self._steps = state.optimizers.steps
        self.has_step_fn = step_fn is not None
        self._rows: list[Row] | None = None
        self._has_seen_a_window = False

    def function(self) -> Update:
        """The cheapest function that does a whole iteration."""
        is_composed = self._step_fn is not None or len(self._steps) > 1
        update = self._composed if is_composed else self._one_update(self._steps[MAIN])
        if not self._hooks.is_timed:
            return update
        update = self._hooks.timed(update, "step")
        wait = self._hooks.timed(self._state.engine.tensors.synchronize, "device wait")
        return lambda batches: (update(batches), wait())[0]

    def update(self, name: str, batches: list[Any]) -> dict[str, Any]:
        if self._rows is None:
            raise ConfigError("trainer.update() works only inside the trainer's step_fn.")
        if name not in self._steps:
            raise ConfigError(f"There is no optimizer {name!r}.{suggest(name, self._steps)}")
        for (names, samples), numbers in self._one_update(self._steps[name])(batches):
            names = names if name == MAIN else tuple(f"{name}/{it}" for it in names)
            self._rows.append(((names, samples if name == MAIN else 0), numbers))
        return self._steps[name].outputs()

    def before_update(self, step: Step) -> bool:
        """Show the hooks `step`'s gradients. False if one, on any rank, wants no update."""
        state, optimizers = self._state, self._state.optimizers
        optimizers.updating, optimizers.skip_requested = step, False
        try:
            self._hooks.fire("before_update")
        finally:
            optimizers.updating = None
        [skip] = state.engine.ranks.maximum([optimizers.skip_requested])
        if skip:
            state.metrics.excuse(state.progress.step + 1)
        return not skip

    def begin_own_step(self) -> None:
        self._state.engine.weights.before_own_update()
        if self._state.phase.reported:
            self._state.phase.reported = []

    def own_row(self, outputs: Any, samples: int, *, counts_samples: bool) -> Row:
        """The metrics in what a user's step returned, averaged over ranks."""
        phase, engine = self._state.phase, self._state.engine
        phase.outputs = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
        if counts_samples:
            phase.has_own_weight = "weight" in phase.outputs
        if phase.reported is not None:
            phase.reported.append(phase.outputs)
        (names, samples), numbers = make_row(phase.outputs, samples, engine.tensors)
        if engine.ranks.world_size > 1:
            totals: dict[str, list[float]] = {}
            [on_host] = engine.tensors.read([numbers])
            add_rows(totals, engine.ranks.all_gather(((names, 0), on_host)))
            names = tuple(totals)
            numbers = [*(weight for _, weight in totals.values()), *map(mean_of, totals.values())]
        return (names, samples * engine.ranks.world_size if counts_samples else 0), numbers

    def _one_update(self, step: Step) -> Update:
        return partial(self._in_two_parts, step) if self._hooks.calls["before_update"] else step.run

    def _in_two_parts(self, step: Step, batches: list[Any]) -> Collection[Row]:
        step.backward(batches)
        self._state.phase.outputs = None  # a step_fn's are those of the iteration before
        return step.apply(skip=not self.before_update(step))

    def _composed(self, batches: list[Any]) -> Collection[Row]:
        rows: list[Row] = []
        self._rows, phase = rows, self._state.phase
        self.begin_own_step()
        try:
            if self._step_fn is None:
                for name in self._steps:
                    self.update(name, batches)
                return rows
            phase.was_window_read = self._has_seen_a_window or len(batches) == 1
            if (outputs := self._step_fn()) is not None:
                sizes = list(map(leading_size, batches))
                samples = sum(sizes) if sizes[1:] else sizes[0]
                rows.append(self.own_row(outputs, samples, counts_samples=not rows))
            self._has_seen_a_window |= len(batches) > 1
            if not phase.was_window_read:
                warn(
                    f"With accumulate, an iteration has {len(batches)} batches, and the step_fn "
                    "has seen only the last. Read trainer.batches, or call trainer.update()."
                )
        finally:
            self._rows = None
        return rows
