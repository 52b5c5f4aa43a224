from __future__ import annotations

from contextlib import suppress
from time import monotonic

from hookcore import BaseTrainer, ConfigError, Every, Hook, Priority


class TimeLimitHook(Hook):
    """Saves a checkpoint and ends `fit` before a time limit, such as a SLURM job's. The next call
    of `fit` continues as if the run had not been interrupted.

    It leaves time for the longest iteration, evaluation and save that this call has seen, and
    always runs at least one iteration.

    Args:
        limit: Seconds from the start of `fit`, or a duration such as "8 h".
        margin: Extra time for what it has not yet seen, such as a first evaluation or the last
            upload. It defaults to 2% of the limit.

    Example:
        ```python
        hook = TimeLimitHook("8 h", margin="10 min")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        if trainer.is_paused:
            print("Out of time. Run the script again to continue.")
        ```
    """

    priority = Priority.HIGHEST
    skips_trials = True

    def __init__(
        self,
        limit: float | str,
        *,
        margin: float | str | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        self.seconds = _seconds(f"{self.name}'s limit", limit)
        self.margin = self.seconds / 50 if margin is None else 0.0
        if margin is not None and margin != 0:
            self.margin = _seconds(f"{self.name}'s margin", margin)
        if self.margin >= self.seconds:
            raise ConfigError(f"{self.name}'s margin, {margin!r}, leaves nothing of {limit!r}.")
        self._times = _Times()

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._times = _Times()

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._times.note_iteration()
        self._look(trainer)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and not self._times.is_over:
            self._times.note_evaluation()
            self._look(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        self._times.is_over = True  # a later hook may still evaluate

    def _look(self, trainer: BaseTrainer) -> None:
        """Each rank goes by its own clock, and the boundary stops all at one step."""
        times = self._times
        times.save = max(times.save, trainer.clock.save_seconds)
        used = times.last - times.start
        # A save that is due may still be under way when the last one has to begin.
        needed = times.iteration + times.evaluation + 2 * times.save + self.margin
        if times.iterations and used + needed >= self.seconds:
            reason = f"{self.name}: the limit of {self.seconds:g} s is near; the next fit goes on"
            trainer.request_stop(reason, pause=True)
        elif used > self.seconds / 2 and not (times.save or times.has_asked):
            times.has_asked = True
            trainer.request_checkpoint(planned=False)  # to learn how long one takes


class _Times:
    """The longest of each kind, in seconds. An iteration counts with all that precedes it."""

    def __init__(self) -> None:
        self.start = self.last = monotonic()
        self.iteration = self.evaluation = self.save = self._evaluating = 0.0
        self.iterations, self.has_asked, self.is_over = 0, False, False

    def note_iteration(self) -> None:
        self.iterations, self._evaluating = self.iterations + 1, 0.0
        # The first has the resume and the compilation, and stands only until there is a second.
        self.iteration = max(self._lap(), self.iteration if self.iterations > 2 else 0.0)

    def note_evaluation(self) -> None:
        self._evaluating += self._lap()  # there may be several sets
        self.evaluation = max(self.evaluation, self._evaluating)

    def _lap(self) -> float:
        before, self.last = self.last, monotonic()
        return self.last - before


def _seconds(what: str, value: float | str) -> float:
    with suppress(ConfigError):
        if (interval := Every(value, "seconds")).unit == "second":
            return interval.n
    raise ConfigError(f'{what} must be a time, such as "8 h" or "90 min", not {value!r}.')
