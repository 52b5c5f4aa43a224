"""The run behind a `Driver`: the loop's boundaries, without its iterations."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, UnsupportedError, whole_number
from hookcore._run.loop import Run
from hookcore.engine import UpdateOptions

if TYPE_CHECKING:
    from hookcore._trainer import BaseTrainer


class DrivenRun(Run):
    def __init__(
        self,
        trainer: BaseTrainer,
        train_data: Any,
        val_data: Any,
        iters_per_epoch: int | None,
        evaluate: Callable[[], object] | None,
    ) -> None:
        trainer._take_data(train_data, val_data)
        if iters_per_epoch is not None:
            whole_number("iters_per_epoch", iters_per_epoch)
            if train_data is not None:
                raise ConfigError("iters_per_epoch follows from train_data. Pass only one of them.")
        trainer.iters_per_epoch = iters_per_epoch
        feed = trainer._feed = None if train_data is None else trainer._feed_for(train_data)
        if evaluate is not None:
            is_empty = isinstance(val_data, list | tuple) and not val_data
            if all(trainer.all_gather(is_empty)):
                raise ConfigError("val_data is empty. Pass data with at least one batch, or None.")
        super().__init__(trainer, feed, None if evaluate else trainer._val_source(val_data))
        self._own_evaluation = evaluate
        self.has_rolled_back = False

    def refuse_a_say_in_the_update(self) -> None:
        trainer = self._trainer
        if takers := trainer._dispatcher.takers("before_update"):
            error = UnsupportedError(
                "before_update cannot run in a loop that makes its own updates. Use Trainer.fit."
            )
            error.add_note(f"The hook {takers[0].name} overrides it.")
            raise error
        options = trainer._update_options
        if options != UpdateOptions(accumulate=1 if self._feed is None else options.accumulate):
            raise UnsupportedError(
                "BackwardHook's options cannot apply in a loop that makes its own updates, except "
                "accumulate with train_data. Do that work in your step, or use Trainer.fit."
            )

    def _evaluate(self) -> None:
        trainer = self._trainer
        if self._own_evaluation is not None and trainer._evaluated_step != trainer.step:
            self._own_evaluation()
            trainer._evaluated_step = trainer.step
            self._agree()
        super()._evaluate()

    def _roll_back(self, before_step: int) -> None:
        super()._roll_back(before_step)
        self.has_rolled_back = True
