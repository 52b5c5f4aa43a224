from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from hookcore import BaseTrainer, ConfigError, Hook, Priority
from hookcore.checks import one_of, real_number

if TYPE_CHECKING:
    from hookcore.engine import Average


class ModelEmaHook(Hook):
    """Keeps an exponential moving average (EMA) of the weights, in float32 on the device.

    The average starts at the initial weights, and is updated after each optimizer step that was not
    skipped. It keeps no copy of a parameter that has always been frozen.

    Args:
        decay: The EMA decay: each update sets `ema = decay * ema + (1 - decay) * weights`.
        warmup: Use the decay `min(decay, (1 + n) / (10 + n))` at update `n`, so that the initial
            weights fade sooner.
        buffers: Whether to "copy" or "average" buffers, such as BatchNorm's running statistics.
            Integer buffers are always copied.
        evaluate: Evaluate and predict with the EMA weights. After `fit` this lasts until the
            weights are overwritten, for example by `restore_best` or `load_state_dict`.

    Example:
        ```python
        hook = ModelEmaHook(decay=0.999, warmup=True)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        trainer.save_weights("ema.safetensors", hook.weights())
        ```
    """

    priority = Priority.HIGH
    same_on_all_ranks = True
    needs_weights = True

    def __init__(
        self,
        decay: float = 0.999,
        *,
        warmup: bool = False,
        buffers: str = "copy",
        evaluate: bool = True,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        self.decay = real_number(f"{self.name}'s decay", decay, minimum=0, maximum=1)
        self.buffers = one_of(f"{self.name}'s buffers", buffers, ("copy", "average"))
        self.warmup, self.evaluate = warmup, bool(evaluate)
        self._average: Average | None = None
        self._updates = 0
        self._was_loaded = False
        self._weights_version: int | None = None

    def weights(self) -> dict[str, Any]:
        """Return the EMA weights as native tensors by name, valid until the next update."""
        if self._average is None:
            raise ConfigError(f"{self.name} has no average yet: fit has not started.")
        return self._average.tensors()

    def evaluated_weights(self, trainer: BaseTrainer) -> dict[str, Any]:
        """Return the EMA weights that an evaluation would use now; empty if it would use none."""
        is_current = self._weights_version in (None, trainer.weights_version)
        return self._average.own_tensors() if self.evaluate and self._average and is_current else {}

    def after_init(self, trainer: BaseTrainer) -> None:
        self._average = None

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._start(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        if not self._was_loaded:  # added since the save: start at the restored weights
            self._start(trainer)

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        updates = trainer.updates
        if updates > self._updates and self._average is not None:
            self._updates = updates
            decay = min(self.decay, (1 + updates) / (10 + updates)) if self.warmup else self.decay
            self._average.update(decay)

    def before_val_epoch(self, trainer: BaseTrainer) -> None:
        self._lend_average(trainer)

    def before_predict_epoch(self, trainer: BaseTrainer) -> None:
        self._lend_average(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and not trainer.is_trial:
            self._weights_version = trainer.weights_version

    def on_error(self, trainer: BaseTrainer, error: BaseException) -> None:
        if self._weights_version is None:
            self.after_run(trainer)

    def _start(self, trainer: BaseTrainer) -> None:
        self._average = None  # free the old one first
        self._new_average = partial(
            trainer.average_weights, include_buffers=self.buffers == "average"
        )
        self._average = self._new_average()
        self._updates, self._was_loaded = trainer.updates, False
        if not trainer.is_trial:
            self._weights_version = None

    def _lend_average(self, trainer: BaseTrainer) -> None:
        if weights := self.evaluated_weights(trainer):
            trainer.evaluate_with(weights, owner=self)

    def state_dict(self) -> dict[str, Any]:
        # `hookcore export --ema` and `load_weights(ema=True)` look for this key.
        averaged = None if self._average is None else self._average.own_tensors()
        return {"updates": self._updates, "averaged weights": averaged, "evaluated": self.evaluate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["averaged weights"] is None:  # from before any fit
            self._average = None
        elif self._average is not None:
            self._average = None  # a new one, since parameters may be thawed once more
            self._average = self._new_average()
            self._average.load(state["averaged weights"])
            self._updates, self._was_loaded = state["updates"], True
