from __future__ import annotations

import logging
import statistics
from collections import deque
from typing import Any

from hookcore import BaseTrainer, CheckpointPolicy, ConfigError, Hook, NonFiniteError, Priority
from hookcore.checks import real_number, whole_number

_log = logging.getLogger("hookcore")

_MOST_IN_AN_EPOCH = 5
_FEWEST_TO_JUDGE = 5


class RollbackHook(Hook):
    """Recovers from a NaN loss or a loss spike by going back to a checkpoint. It then skips the
    batches that caused it.

    If the loss diverges again at once, an earlier update was the cause, so it goes further back and
    skips four times as many batches. It reads the loss, and so waits for the device, in each
    iteration. It needs a `work_dir`.

    Args:
        max_rollbacks: How many rollbacks are allowed before the run ends with `NonFiniteError`.
            None allows five in each epoch.
        spike_factor: A loss is a spike if it rises above the recent median by this many times
            the recent losses' range. None reacts only to NaN and infinity.
        min_spike: A smaller rise than this is never a spike.
        window: How many recent losses are compared.
        lr_factor: What each rollback multiplies the learning rate by.
        metric: The loss to follow.

    Example:
        ```python
        hooks = [RollbackHook(max_rollbacks=3, lr_factor=0.5), CheckpointHook(every=100)]
        trainer = Trainer(model, optimizer, loss_fn, hooks=hooks, work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.HIGHEST  # before any other hook reads the loss and raises
    same_on_all_ranks = True

    def __init__(
        self,
        max_rollbacks: int | None = None,
        *,
        spike_factor: float | None = 10.0,
        min_spike: float = 1.0,
        window: int = 50,
        lr_factor: float = 1.0,
        metric: str = "train/loss",
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        own = f"{self.name}'s"
        if max_rollbacks is not None:
            whole_number(f"{own} max_rollbacks", max_rollbacks, minimum=0)
        if spike_factor is not None:
            real_number(f"{own} spike_factor", spike_factor, above=0)
        self.max_rollbacks, self.spike_factor, self.metric = max_rollbacks, spike_factor, metric
        self.min_spike = real_number(f"{own} min_spike", min_spike, minimum=0)
        self.window = whole_number(f"{own} window", window, minimum=_FEWEST_TO_JUDGE)
        self.lr_factor = real_number(f"{own} lr_factor", lr_factor, above=0, maximum=1)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.rollbacks: list[dict[str, Any]] = []
        """For each rollback: its step, epoch and reason, and the iterations left out."""
        self._losses: deque[float] = deque(maxlen=self.window)
        self._places: deque[list[int]] = deque(maxlen=self.window)
        self._is_rolling_back = False

    def after_init(self, trainer: BaseTrainer) -> None:
        trainer.configure_checkpoints(CheckpointPolicy(rolls_back=True))
        if trainer.work_dir is None:
            raise ConfigError(f"{self.name} goes back to checkpoints, so it needs a work_dir.")

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._start_afresh()
            self._set_rate(trainer)
            trainer.request_checkpoint()  # so that there is always one to go back to

    def after_resume(self, trainer: BaseTrainer) -> None:
        for rollback in self.rollbacks:
            for epoch, inner_iter in rollback["left out"]:
                trainer.exclude_iteration(epoch, inner_iter)
        self._set_rate(trainer)
        if self._is_rolling_back:
            self._is_rolling_back = False
            trainer.request_checkpoint()  # or a kill would lose the record

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._places.append([trainer.epoch, trainer.inner_iter])
        try:
            trainer.metrics.read()
        except NonFiniteError:
            self._roll_back(trainer, "the loss is not finite")
            return
        if self.spike_factor is None or (
            trainer.updates == 0 and self.metric not in trainer.metrics
        ):
            return
        loss, recent = trainer.metrics.latest(self.metric), self._losses
        if len(recent) >= _FEWEST_TO_JUDGE:
            usual = statistics.median(recent)
            if loss - usual > max(self.spike_factor * (max(recent) - min(recent)), self.min_spike):
                self._roll_back(trainer, f"the loss jumped from about {usual:.4g} to {loss:.4g}")
                return
        recent.append(loss)

    def _roll_back(self, trainer: BaseTrainer, reason: str) -> None:
        step, done = trainer.step, self.rollbacks
        limit = _MOST_IN_AN_EPOCH if self.max_rollbacks is None else self.max_rollbacks
        counted = [
            it for it in done if self.max_rollbacks is not None or it["epoch"] == trainer.epoch
        ]
        if len(counted) >= limit:
            raise NonFiniteError(
                f"{self.name} gives up at step {step}, where {reason}: it has made {len(counted)} "
                f"rollbacks (max_rollbacks={self.max_rollbacks}). Check the data, or lower the "
                "learning rate; the checkpoints from before the trouble are intact.",
                step,
            )
        width = 1
        if done and step <= done[-1]["step"]:  # it has got no further than last time
            width = min(4 * len(done[-1]["left out"]), len(self._places))
        # Only so far back as the oldest checkpoint that is left.
        trainer.wait_for_checkpoint()  # whose commit may prune one
        oldest = trainer.broadcast(min(trainer.checkpoint_steps(), default=0))
        width = max(1, min(width, step - oldest))
        left_out = list(self._places)[-width:]
        done.append({"step": step, "epoch": trainer.epoch, "reason": reason, "left out": left_out})
        self._is_rolling_back = True
        trainer.request_rollback(before_step=step - width + 1)
        if trainer.is_main:
            message = "Rolling back at step %d, where %s; %d iteration(s) will be left out."
            _log.warning(message, step, reason, width)

    def _set_rate(self, trainer: BaseTrainer) -> None:
        if self.lr_factor != 1:
            trainer.set_lr_factor(self, self.lr_factor ** len(self.rollbacks))

    def state_dict(self) -> dict[str, Any]:
        return {
            "rollbacks": list(self.rollbacks),
            "losses": list(self._losses),
            "places": list(self._places),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = deque(state["losses"], self.window)
        self._places = deque(state["places"], self.window)
        if not self._is_rolling_back:  # the record must outlive the rollback itself
            self.rollbacks = list(state["rollbacks"])
