from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every, Hook, NonFiniteError
from hookcore.checks import warn


class LayerStatsHook(Hook):
    """Logs each parameter's weight norm, gradient norm and update ratio. It also names the first
    tensor that has a NaN or an infinity.

    `weight_norm/NAME` is the L2 norm of the weights after the update, and `grad_norm/NAME` that of
    the gradient before clipping. `update_ratio/NAME` is the norm of the update divided by that of
    the weights before it. An iteration that is measured waits for the device, and holds two more
    copies of the trained parameters.

    Args:
        every: How often to measure.
        pattern: Measure only these parameters: a name, the name of a module that contains them, an
            fnmatch pattern, or a list of those.

    Example:
        ```python
        hook = LayerStatsHook(every=10, pattern="head")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    # It does not skip trials, since JAX may round otherwise without a `before_update`.

    needs_weights = True

    def __init__(
        self,
        every: int | str | Every = 50,
        pattern: str | Sequence[str] | None = None,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        try:
            self.every, self.pattern = Every(every), pattern
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None
        self._is_due = False
        self._gradients: dict[str, float] = {}
        self._before: dict[str, Any] = {}
        self._finding: str | None = None

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._finding = None
            if self.pattern is not None:
                self._weight_norms(trainer)  # a wrong pattern is found before any training

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        every = self.every
        if every.unit == "iter":
            self._is_due = self.every_n_iters(trainer, int(every.n))
        elif every.unit == "second":
            self._is_due = every.due_after_iter(trainer)
        else:
            self._is_due = every.due_after_epoch(trainer) and self.end_of_epoch(trainer)

    def before_update(self, trainer: BaseTrainer) -> None:
        if self._is_due:
            found = trainer.norms("gradients", self.pattern)
            self._gradients |= found
            # With several optimizers, each has its turn.
            if new := (found.keys() & trainer.parameters().keys()) - self._before.keys():
                self._before |= trainer.copy_weights(list(new))

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        if not self._is_due:
            return
        gradients, old = self._gradients, self._before
        self._gradients, self._before = {}, {}
        weights, earlier = self._weight_norms(trainer), trainer.norms(old)
        for name, new in trainer.copy_weights(list(old)).items() if old else ():
            old[name] = new - old[name]
        ratios = {
            name: it / earlier[name] for name, it in trainer.norms(old).items() if earlier[name]
        }
        kinds = {"weight_norm": weights, "grad_norm": gradients, "update_ratio": ratios}
        trainer.log({f"{kind}/{k}": it for kind, own in kinds.items() for k, it in own.items()})
        # In fp16, an overflow that leaves the weights as they were is the loss scale's business.
        is_overflow = trainer.precision == "fp16" and all(map(math.isfinite, weights.values()))
        suspects = {
            "weights before the update": earlier,
            "gradient": {} if is_overflow else gradients,
            "weights": weights,
        }
        self._name_the_first(trainer, suspects)

    def _weight_norms(self, trainer: BaseTrainer) -> dict[str, float]:
        found, parameters = trainer.norms("weights", self.pattern), trainer.parameters()
        # A pattern also matches buffers, and a tied parameter by its second name.
        return {name: it for name, it in found.items() if name in parameters} or found

    def _name_the_first(self, trainer: BaseTrainer, suspects: dict[str, dict[str, float]]) -> None:
        for what, norms in suspects.items():
            if bad := [name for name, it in norms.items() if not math.isfinite(it)]:
                if self._finding is None:
                    more = f" So are {len(bad) - 1} more, the last being {bad[-1]}." * bool(bad[1:])
                    self._finding = (
                        f"{self.name}: at step {trainer.step}, the first tensor that is not finite "
                        f"is {bad[0]}, in its {what} (norm {norms[bad[0]]}).{more}"
                    )
                    if trainer.is_main and not trainer.is_trial:
                        warn(self._finding)
                return
        self._finding = None

    def on_error(self, trainer: BaseTrainer, error: BaseException) -> None:
        if not isinstance(error, NonFiniteError):
            return
        # The loss may have been read between two measurements. Other ranks may be gone.
        if self._finding is None and trainer.world_size == 1:
            norms = self._weight_norms(trainer)
            if bad := next((name for name, it in norms.items() if not math.isfinite(it)), None):
                error.add_note(f"{self.name}: by step {trainer.step}, {bad} is not finite.")
        elif self._finding is not None:
            error.add_note(self._finding)

    def teardown(self, trainer: BaseTrainer) -> None:
        self._gradients, self._before = {}, {}
