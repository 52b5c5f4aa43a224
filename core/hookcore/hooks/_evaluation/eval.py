from __future__ import annotations

from hookcore import BaseTrainer, ConfigError, Every, PeriodicHook
from hookcore.checks import whole_number


class EvalHook(PeriodicHook):
    """Runs validation on `val_data` at an interval. A run that ends normally always ends with an
    evaluation.

    Args:
        every: How often to evaluate. None evaluates only at the end.
        max_batches: Limit every evaluation in `fit` to this many batches from the start of each
            validation set, counted over all ranks.
        at_start: Also evaluate at step 0. Hooks that monitor a metric take that value as the score
            to beat.

    Example:
        ```python
        hook = EvalHook(every=200, max_batches=50, at_start=True)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    def __init__(
        self,
        every: int | str | Every | None = "1 epoch",
        *,
        max_batches: int | None = None,
        at_start: bool = False,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        if max_batches is not None:
            max_batches = whole_number(f"{self.name}'s max_batches", max_batches)
        if at_start not in (True, False):
            raise ConfigError(f"{self.name}'s at_start must be True or False, not {at_start!r}.")
        self.max_batches, self.at_start = max_batches, at_start

    def after_init(self, trainer: BaseTrainer) -> None:
        if self.max_batches is None:
            return
        for other in (it.max_batches for it in trainer.hooks if isinstance(it, EvalHook)):
            if other != self.max_batches:
                raise ConfigError(
                    f"One EvalHook has max_batches={self.max_batches} and another "
                    f"{other}, so monitors would compare scores of different data. "
                    'Give both the same, or call trainer.evaluate(data, name="full") in a hook.'
                )
        trainer.configure_evaluation(max_batches=self.max_batches)

    def before_run(self, trainer: BaseTrainer) -> None:
        if self.at_start and trainer.task == "fit":
            trainer.request_eval()  # a resume drops what has been asked for here

    def on_interval(self, trainer: BaseTrainer) -> None:
        trainer.request_eval()
