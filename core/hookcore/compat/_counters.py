"""Moving a run's counters, for a hook that has loaded a checkpoint of its own system."""

from __future__ import annotations

from hookcore import BaseTrainer, ConfigError
from hookcore._run.run import run_of
from hookcore.compat._handover import FOR_THE_SCHEDULER
from hookcore.hooks import LrHook


def go_on_from(trainer: BaseTrainer, step: int, epoch: int, inner_iter: int) -> None:
    """In `before_run`. The epoch's first `inner_iter` batches are read and left out."""
    state = run_of(trainer).state
    if any(isinstance(it, LrHook) and it.scheduler and it.by != "manual" for it in trainer.hooks):
        raise ConfigError(
            "A hook restores the counters and the scheduler, which LrHook would then step again "
            f"from its start. {FOR_THE_SCHEDULER}"
        )
    if state.optimizers.options.accumulate > 1:
        raise ConfigError(
            "A hook restores counters of batches, but with accumulation the trainer counts "
            "updates. Use step_fn=hookcore.compat.forward_only(loss_fn), or trainer.load_weights."
        )
    progress = state.progress
    progress.step = progress.iter = progress.epoch_start_step = step
    progress.epoch = progress.finished_epochs = epoch
    progress.in_epoch = False
    state.metrics.reset(step)
    state.requests.excluded.update((epoch, at) for at in range(inner_iter))
