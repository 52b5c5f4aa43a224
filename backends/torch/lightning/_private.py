"""Every use of Lightning's private API. A test pins each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Place = tuple[Any, str]
"""An object and the name of a method of it."""


def all_epochs(host: Any) -> Place:
    """If the run is finished already, it returns without a word to the callbacks."""
    return host.fit_loop, "run"


def batch_step(host: Any) -> Place:
    """Runs one training batch, with the step if one is due. Its last argument has the batch."""
    loop = host.fit_loop.epoch_loop
    is_automatic = host.lightning_module.automatic_optimization
    return loop.automatic_optimization if is_automatic else loop.manual_optimization, "run"


def before_step(host: Any) -> Place:
    """Between the gradients and their use: it calls `on_before_optimizer_step`, and clips."""
    return host.precision_plugin, "_after_closure"


def after_batch(host: Any) -> Place:
    """Follows each training batch, and validates if that is due."""
    return host.fit_loop.epoch_loop, "on_advance_end"


def after_epoch(host: Any) -> Place:
    return host.fit_loop, "on_advance_end"


def validation(host: Any) -> Place:
    return host.fit_loop.epoch_loop.val_loop, "run"


def skipped_validation(host: Any) -> Place:
    """Called after a resume in the place of a validation. It starts the loader."""
    return host.fit_loop.epoch_loop.val_loop, "increment_progress_to_evaluation_end"


def logging_in(host: Any, *, training: bool) -> Place:
    """Gets the key, the value and the batch size of each call of `self.log`."""
    return host.fit_loop.epoch_loop._results if training else host._results, "update_metrics"


def is_accumulating(host: Any) -> bool:
    return bool(host.fit_loop.epoch_loop._should_accumulate())


def batch_progress(host: Any) -> Any:
    """It has `is_last_batch`, and in `current.ready` the batches begun in this epoch."""
    return host.fit_loop.epoch_loop.batch_progress


def position(host: Any) -> tuple[int, int]:
    """The finished epochs, and the batches done in the present one."""
    epochs, batches = host.fit_loop.epoch_progress.current, batch_progress(host)
    is_within = epochs.started > epochs.processed
    if is_within and batches.is_last_batch:
        return epochs.processed + 1, 0
    return epochs.processed, batches.current.processed if is_within else 0


def is_validation_due(host: Any) -> bool:
    """After the present batch, by Lightning's own intervals."""
    loop = host.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def validates_by_the_clock(host: Any) -> bool:
    return host._val_check_time_interval is not None


def val_data(host: Any) -> Any:
    """Lightning loads it only once an epoch that validates has begun."""
    if host.enable_validation and host.val_dataloaders is None:
        host.validating = True
        host.fit_loop.epoch_loop.val_loop.setup_data()
        host.training = True
    return host.val_dataloaders if host.enable_validation else None


def validate(host: Any) -> None:
    """As the training loop does between two batches."""
    loop, connector = host.fit_loop.epoch_loop.val_loop, host._logger_connector
    first = connector._first_loop_iter
    loop.restarting, connector._first_loop_iter, host.validating = False, None, True
    loop.run()
    host.training, connector._first_loop_iter = True, first


def go_to(host: Any, epochs: int, batches: int) -> None:
    """From `on_train_start`: go on after so many epochs, and so many batches of the next.

    Lightning works that out from the moment of the save, and for some moments it then repeats a
    batch or leaves out the rest of an epoch.
    """
    fit, loop, progress = host.fit_loop, host.fit_loop.epoch_loop, batch_progress(host)
    for epoch in (fit.epoch_progress.total, fit.epoch_progress.current):
        epoch.ready = epoch.started = epochs + (batches > 0)
        epoch.processed = epoch.completed = epochs
    progress.reset_on_run()
    progress.current.increment_by(batches)
    progress.total.ready = progress.total.started = progress.total.completed = (
        progress.total.processed
    )
    fit._restart_stage = "restarted_mid_epoch" if batches else "none"
    loop._restart_stage = "restarted_on_last" if batches else "none"
    loop.restarting, loop.val_loop.restarting = batches > 0, False
    loop._batches_that_stepped = host.global_step
    if not fit.is_resuming and batches:  # a second `fit` has kept the first one's iterator
        iter(fit._data_fetcher)


def drop_idle_turn(host: Any) -> bool:
    """After a resume at a batch that validates, `after_batch` comes once without a batch. It
    would step a `ReduceLROnPlateau` and the loggers' count again. True if this is that time."""
    loop = host.fit_loop.epoch_loop
    is_idle, loop._skip_next_val = loop._skip_next_val, False
    return bool(is_idle)


def end_restart(host: Any) -> None:
    """Before `after_epoch`, which steps no `ReduceLROnPlateau` in an epoch that was resumed."""
    host.fit_loop._restarting = False


def reopen_epoch(host: Any, epoch: int) -> None:
    """Before `all_epochs`. Lightning counts an epoch that a stop has cut short as finished."""
    for count in (host.fit_loop.epoch_progress.total, host.fit_loop.epoch_progress.current):
        count.processed = count.completed = epoch


def load_train_data(host: Any) -> None:
    host.fit_loop.setup_data()


def has_ended_epochs(host: Any, count: int) -> bool:
    return bool(host.fit_loop.epoch_progress.current.processed == count)


def minimums(host: Any) -> list[Place]:
    """The attributes that make Lightning put off a stop."""
    return [(host.fit_loop, "min_epochs"), (host.fit_loop.epoch_loop, "min_steps")]


def scales_by_itself(optimizer: Any) -> bool:
    """Such an optimizer is handed gradients that are still scaled."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


class Logged(NamedTuple):
    """One name that the module logs."""

    name: str
    loader: int | None
    is_mean: bool
    """Whether it is a tensor whose batches are averaged, and no `torchmetrics.Metric`."""
    over_epoch: Callable[[], Any]
    """Its value over the epoch or the pass, or None. All ranks call it."""
    totals: Callable[[], tuple[float, float]] | None
    """This rank's weighted sum and weight, if Lightning's value is the mean of this rank alone."""


def logged_as(results: Any, key: str) -> Logged:
    it = results[key]
    meta, is_mean = it.meta, it.is_tensor and it.meta.is_mean_reduction

    def totals() -> tuple[float, float]:
        return float(it.value), float(it.cumulated_batch_size)

    is_own = is_mean and meta.on_epoch and not (meta.sync.should or meta.sync.rank_zero_only)
    return Logged(
        meta.name,
        meta.dataloader_idx,
        is_mean,
        lambda: results._get_cache(it, on_step=False),
        totals if is_own else None,
    )


def all_logged(results: Any) -> Iterator[Logged]:
    """What has been logged in this epoch or pass."""
    return (logged_as(results, key) for key, it in list(results.items()) if not it.has_reset)
