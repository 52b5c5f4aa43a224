"""The base class of every hook."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from hookcore._hook.priority import Priority, priority_value

if TYPE_CHECKING:
    from pathlib import Path

    # The one name from a higher layer, for annotations alone: hooks are written against it, and a
    # type checker would refuse them if the stages took only its base, `TrainerView`.
    from hookcore._trainer import BaseTrainer as BaseTrainer

STAGES = (
    "after_init",
    "before_run",
    "after_resume",
    "before_train_epoch",
    "before_train_iter",
    "before_update",
    "after_train_iter",
    "after_train_epoch",
    "before_val_epoch",
    "before_val_iter",
    "after_val_iter",
    "after_val_epoch",
    "before_predict_epoch",
    "before_predict_iter",
    "after_predict_iter",
    "after_predict_epoch",
    "before_checkpoint",
    "after_checkpoint",
    "after_host_log",
    "on_probe",
    "after_run",
    "on_error",
    "teardown",
)

VAL_STAGES = tuple(stage for stage in STAGES if "_val_" in stage)

FALLS_THROUGH_TO = {
    f"{when}_{mode}_{unit}": f"{when}_{unit}"
    for when in ("before", "after")
    for mode in ("train", "val", "predict")
    for unit in ("epoch", "iter")
}


class _ClassName:
    """A default for `Hook.name` that a subclass or an instance can assign over."""

    def __get__(self, instance: object, owner: type) -> str:
        return owner.__name__


class Hook:
    """Code that runs at stages of training, on any backend.

    Override the stages that you need; the others cost nothing.

    ```python
    class PrintLoss(Hook):
        def after_train_iter(self, trainer):
            if self.every_n_iters(trainer, 100):
                print(trainer.step, trainer.metrics.latest("train/loss"))
    ```

    A hook that defines `state_dict()` and `load_state_dict(state)` is saved in checkpoints.
    """

    priority: float | str = Priority.NORMAL
    """Lower runs first; ties run in the order given."""

    name: str = _ClassName()  # type: ignore[assignment]
    """The key of this hook's state in a checkpoint."""

    owns: str | None = None
    """Something that only one hook may control, such as "the learning rate"."""

    same_on_all_ranks: bool = False
    """Whether every rank has the same state, so that one copy is saved for all."""

    skips_trials: bool = False
    """Whether it only reports, and so does not run in `dry_run`, `find_lr` and `replay`."""

    needs_weights: bool = False
    """Whether it reads, writes or runs the weights. A host that shards them then refuses it before
    training, and not only at its first call."""

    reads_outputs: Collection[str] = ()
    """Keys of `trainer.outputs` in an evaluation, for a host that computes some only if asked."""

    def __init__(self, *, priority: float | str | None = None, name: str | None = None) -> None:
        if name is not None:
            self.name = name
        if priority is not None:
            priority_value(priority, self.name)
            self.priority = priority

    # Once for each trainer

    def after_init(self, trainer: BaseTrainer) -> None:
        """The trainer has been built. Configure it here, or raise if the hook cannot use it."""

    # Around each call of fit, evaluate and predict

    def before_run(self, trainer: BaseTrainer) -> None:
        """`fit`, `evaluate` or `predict` starts. Saved state is restored afterwards.

        `trainer.task` says which of them it is.
        """

    def after_resume(self, trainer: BaseTrainer) -> None:
        """Everything has been restored to `trainer.resume_step`."""

    def after_run(self, trainer: BaseTrainer) -> None:
        """`fit`, `evaluate` or `predict` has ended normally."""

    def on_error(self, trainer: BaseTrainer, error: BaseException) -> None:
        """The call is ending with `error`, which is raised once every hook has seen it."""

    def teardown(self, trainer: BaseTrainer) -> None:
        """Always runs last, even if this hook's `before_run` was never reached."""

    # Events

    def before_update(self, trainer: BaseTrainer) -> None:
        """Gradients are complete and unscaled, and not yet clipped."""

    def before_checkpoint(self, trainer: BaseTrainer, folder: Path) -> None:
        """Files written into `folder` become part of this checkpoint. All ranks share it."""

    def after_checkpoint(self, trainer: BaseTrainer, path: Path) -> None:
        """The checkpoint at `path` is committed. If a host wrote to a URL, `path` is that text."""

    def after_host_log(self, trainer: BaseTrainer) -> None:
        """A host has logged values of its own between two iterations, into `trainer.metrics`."""

    def on_probe(self, trainer: BaseTrainer, name: str, value: Any) -> None:
        """Someone called `trainer.probe(name, value)`."""

    # Generic stages, reached in every mode unless the mode's own stage is overridden

    def before_epoch(self, trainer: BaseTrainer) -> None:
        """A training epoch, an evaluation or a prediction starts."""

    def after_epoch(self, trainer: BaseTrainer) -> None:
        """A training epoch, an evaluation or a prediction is complete."""

    def before_iter(self, trainer: BaseTrainer) -> None:
        """`trainer.batch` has been fetched."""

    def after_iter(self, trainer: BaseTrainer) -> None:
        """`trainer.outputs` holds the result."""

    # The stages of each mode

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self.before_epoch(trainer)

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        self.before_iter(trainer)

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self.after_iter(trainer)

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        self.after_epoch(trainer)

    def before_val_epoch(self, trainer: BaseTrainer) -> None:
        self.before_epoch(trainer)

    def before_val_iter(self, trainer: BaseTrainer) -> None:
        self.before_iter(trainer)

    def after_val_iter(self, trainer: BaseTrainer) -> None:
        self.after_iter(trainer)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        self.after_epoch(trainer)

    def before_predict_epoch(self, trainer: BaseTrainer) -> None:
        self.before_epoch(trainer)

    def before_predict_iter(self, trainer: BaseTrainer) -> None:
        self.before_iter(trainer)

    def after_predict_iter(self, trainer: BaseTrainer) -> None:
        self.after_iter(trainer)

    def after_predict_epoch(self, trainer: BaseTrainer) -> None:
        self.after_epoch(trainer)

    # What this hook is

    def get_triggered_stages(self) -> list[str]:
        """List the stages that this hook overrides, and those that fall through to them.

        The trainer asks again after `before_run`, so an override can drop stages that a
        particular run does not need.
        """
        stages = (*STAGES, *dict.fromkeys(FALLS_THROUGH_TO.values()))
        return [stage for stage in stages if stage_method(self, stage) is not None]

    @property
    def checkpointable(self) -> bool:
        """Whether this hook has `state_dict` and `load_state_dict`."""
        return all(callable(getattr(self, it, None)) for it in ("state_dict", "load_state_dict"))

    # Triggers

    def every_n_epochs(self, trainer: BaseTrainer, n: int) -> bool:
        """Whether this is epoch n, 2n, ... counting from one. Never for `n <= 0`."""
        return n > 0 and (trainer.epoch + 1) % n == 0

    def every_n_iters(self, trainer: BaseTrainer, n: int) -> bool:
        """Whether this is iteration n, 2n, ... of the run. Never for `n <= 0`."""
        return n > 0 and (trainer.iter + 1) % n == 0

    def every_n_inner_iters(self, trainer: BaseTrainer, n: int) -> bool:
        """Whether this is iteration n, 2n, ... of the current pass. Never for `n <= 0`."""
        return n > 0 and (trainer.inner_iter + 1) % n == 0

    def end_of_epoch(self, trainer: BaseTrainer) -> bool:
        """Whether the epoch or evaluation has no more batches. A stream is read one batch ahead."""
        return trainer.data_exhausted()

    def is_last_inner_iter(self, trainer: BaseTrainer) -> bool:
        """The same as `end_of_epoch`."""
        return trainer.data_exhausted()

    def is_last_epoch(self, trainer: BaseTrainer) -> bool:
        """Whether a limit is known to end the run in this epoch."""
        if trainer.epoch + 1 == trainer.max_epochs or trainer.iter + 1 == trainer.max_iters:
            return True
        if trainer.max_iters is None or trainer.iters_per_epoch is None:
            return False
        return trainer.epoch_start_step + trainer.iters_per_epoch >= trainer.max_iters

    def is_last_iter(self, trainer: BaseTrainer) -> bool:
        """Whether a limit ends the run after this training iteration."""
        if trainer.iter + 1 == trainer.max_iters:
            return True
        return trainer.epoch + 1 == trainer.max_epochs and trainer.data_exhausted(train=True)


def stage_method(hook: Hook, stage: str) -> Callable[..., None] | None:
    """Return what `hook` runs at `stage`, skipping the base class's fall-through call."""
    for name in (stage, FALLS_THROUGH_TO.get(stage)):
        if name is not None:
            method: Callable[..., None] = getattr(hook, name)
            if getattr(method, "__func__", None) is not getattr(Hook, name):
                return method
    return None
