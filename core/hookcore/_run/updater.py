"""What one iteration does with its batches: one update, several, or the user's own step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from hookcore._contracts.errors import ConfigError, suggest
from hookcore._contracts.protocols import Row, Step, own_count
from hookcore._data.outputs import make_row, names_with
from hookcore._data.sizes import SizeCheck, doubt_in, leading_size, total_size
from hookcore._hook.dispatch import Dispatcher
from hookcore._state.metrics import add_rows, mean_of
from hookcore._state.optimizers import MAIN
from hookcore._state.run_state import RunState

Update = Callable[[list[Any]], Collection[Row]]


class Updater:
    def __init__(
        self, state: RunState, hooks: Dispatcher, step_fn: Callable[[], Any] | None
    ) -> None:
        self._state, self._hooks, self._step_fn = state, hooks, step_fn
        self._steps = state.optimizers.steps
        self.has_step_fn = step_fn is not None
        self._rows: list[Row] | None = None
        self._reads_windows = False

    def function(self) -> Update:
        """The cheapest function that does a whole iteration."""
        self._state.metrics.forget_sizes()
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
            if name != MAIN:
                names = names_with((f"{name}/{it}" for it in names), doubt_in(names))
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
            if phase.batches and not own_count(phase.batches):
                numbers = [0, *numbers[1:]]
            totals: dict[str, list[float]] = {}
            [on_host] = engine.tensors.read([numbers])
            add_rows(totals, everyone := engine.data_ranks.all_gather(((names, 0), on_host)))
            doubts = (doubt_in(theirs) for (theirs, _), _ in everyone if theirs)
            names = names_with(totals, SizeCheck().add(doubts))
            numbers = [*(weight for _, weight in totals.values()), *map(mean_of, totals.values())]
        shares = engine.data_ranks.world_size
        return (names, samples * shares if counts_samples else 0), numbers

    def _one_update(self, step: Step) -> Update:
        if self._hooks.calls["before_update"]:
            return partial(self._in_two_parts, step)
        accumulates = self._state.optimizers.options.accumulate > 1
        return partial(self._accumulated, step) if accumulates else step.run

    def _accumulated(self, step: Step, batches: list[Any]) -> Collection[Row]:
        if self._unclear_sizes(step, batches) is None:
            return step.run(batches)
        self._backward(step, batches)
        return step.apply(skip=False)

    def _backward(self, step: Step, batches: list[Any]) -> None:
        step.backward(batches)
        if len(batches) > 1 and (refusal := self._unclear_sizes(step, batches)):
            raise refusal

    def _unclear_sizes(self, step: Step, batches: list[Any]) -> ConfigError | None:
        """Whether the loss has a "weight" shows only once it has been called."""
        try:
            if not step.has_weight():
                SizeCheck().add(doubt_in(leading_size(it)) for it in batches)
        except ConfigError as refusal:
            return refusal
        return None

    def _in_two_parts(self, step: Step, batches: list[Any]) -> Collection[Row]:
        self._backward(step, batches)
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
            is_checked = len(batches) > 1 and not self._reads_windows
            before, phase.was_window_read = is_checked and self._weight_norms(), False
            outputs = self._step_fn()
            if is_checked and phase.was_window_read:
                self._reads_windows = True
            elif is_checked and (outputs is not None or self._weight_norms() != before):
                raise ConfigError(
                    f"With accumulate, an iteration has {len(batches)} batches, and the step_fn "
                    "has seen only the last. Read trainer.batches, or call trainer.update()."
                )
            if outputs is not None:
                rows.append(self.own_row(outputs, total_size(batches), counts_samples=not rows))
        finally:
            self._rows = None
        return rows

    def _weight_norms(self) -> str:
        """They tell a `step_fn` that has trained from one that has left out an iteration."""
        engine = self._state.engine
        return repr(engine.tensors.norms(list(engine.weights.tensors().values())))
