"""Every use of Lightning's private API. A test pins each."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hookcore.hosts import require_names

Place = tuple[Any, str]
"""An object and the name of a method of it."""

_OF_THE_FIT = (
    *("run", "on_advance_end", "setup_data", "epoch_progress", "_loaded_from_state_dict"),
    *("_restart_stage", "_restarting", "_data_fetcher"),
)
_OF_AN_EPOCH = (
    *("automatic_optimization.run", "manual_optimization.run", "on_advance_end", "batch_progress"),
    *("_results.update_metrics", "_results._get_cache", "_should_accumulate", "_restart_stage"),
    *("_should_check_val_fx", "_skip_next_val", "_batches_that_stepped", "val_loop.run"),
    *(
        "val_loop.setup_data",
        "val_loop._combined_loader",
        "val_loop.increment_progress_to_evaluation_end",
    ),
)
_NAMES = (
    *("_results", "_logger_connector._first_loop_iter", "_logger_connector.on_epoch_end"),
    "precision_plugin._after_closure",
    *(f"fit_loop.{it}" for it in _OF_THE_FIT),
    *(f"fit_loop.epoch_loop.{it}" for it in _OF_AN_EPOCH),
)


def check(native: Any) -> None:
    package = sys.modules[type(native.fit_loop).__module__.partition(".")[0]]
    require_names(native, _NAMES, f"the Trainer of Lightning {package.__version__}", "2.5 to 2.6")


def all_epochs(native: Any) -> Place:
    """If the run is finished already, it returns without a word to the callbacks."""
    return native.fit_loop, "run"


def batch_step(native: Any) -> Place:
    """Runs one training batch, with the step if one is due. Its last argument has the batch."""
    loop = native.fit_loop.epoch_loop
    is_automatic = native.lightning_module.automatic_optimization
    return loop.automatic_optimization if is_automatic else loop.manual_optimization, "run"


def before_step(native: Any) -> Place:
    """Between the gradients and their use: it calls `on_before_optimizer_step`, and clips."""
    return native.precision_plugin, "_after_closure"


def after_batch(native: Any) -> Place:
    """Follows each training batch, and validates if that is due."""
    return native.fit_loop.epoch_loop, "on_advance_end"


def after_epoch(native: Any) -> Place:
    return native.fit_loop, "on_advance_end"


def epoch_logged(native: Any) -> Place:
    """Within `after_epoch`, once the module and the callbacks have logged the epoch's values."""
    return native._logger_connector, "on_epoch_end"


def wait_for_checkpoint(native: Any) -> None:
    """`AsyncCheckpointIO` writes on one thread, in order, and keeps the first error."""
    plugin = native.strategy.checkpoint_io
    if (writer := getattr(plugin, "_executor", None)) is not None:
        writer.submit(bool).result()
        if plugin._error:
            raise plugin._error
    native.strategy.barrier()


def validation(native: Any) -> Place:
    return native.fit_loop.epoch_loop.val_loop, "run"


def skipped_validation(native: Any) -> Place:
    """Called after a resume in the place of a validation. It starts the loader."""
    return native.fit_loop.epoch_loop.val_loop, "increment_progress_to_evaluation_end"


def logging_in(native: Any, *, training: bool) -> Place:
    """Gets the key, the value and the batch size of each call of `self.log`."""
    return native.fit_loop.epoch_loop._results if training else native._results, "update_metrics"


def is_accumulating(native: Any) -> bool:
    return bool(native.fit_loop.epoch_loop._should_accumulate())


def batch_progress(native: Any) -> Any:
    """It has `is_last_batch`, and in `current.ready` the batches begun in this epoch."""
    return native.fit_loop.epoch_loop.batch_progress


def position(native: Any) -> tuple[int, int]:
    """The finished epochs, and the batches done in the present one."""
    epochs, batches = native.fit_loop.epoch_progress.current, batch_progress(native)
    is_within = epochs.started > epochs.processed
    if is_within and batches.is_last_batch:
        return epochs.processed + 1, 0
    return epochs.processed, batches.current.processed if is_within else 0


def is_validation_due(native: Any) -> bool:
    """After the present batch, by Lightning's own intervals."""
    loop = native.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def validates_by_the_clock(native: Any) -> bool:
    return getattr(native, "_val_check_time_interval", None) is not None  # from Lightning 2.6 on


def val_data(native: Any) -> Any:
    """Lightning loads it only once an epoch that validates has begun."""
    if native.enable_validation and native.val_dataloaders is None:
        native.validating = True
        native.fit_loop.epoch_loop.val_loop.setup_data()
        native.training = True
    return native.val_dataloaders if native.enable_validation else None


def loaders_of(native: Any, stage: str) -> tuple[list[Any], bool]:
    """Those of "val", "test" or "predict", and whether each batch has a part from all of them."""
    loop = getattr(native, f"{'validate' if stage == 'val' else stage}_loop")
    loop = native.fit_loop.epoch_loop.val_loop if native.state.fn == "fit" else loop
    loaders = loop._combined_loader.flattened
    return loaders, len(loaders) > 1 and loop._combined_loader._mode != "sequential"


def validate(native: Any) -> None:
    """As the training loop does between two batches."""
    loop, connector = native.fit_loop.epoch_loop.val_loop, native._logger_connector
    first = connector._first_loop_iter
    loop.restarting, connector._first_loop_iter, native.validating = False, None, True
    loop.run()
    native.training, connector._first_loop_iter = True, first


def go_to(native: Any, epochs: int, batches: int) -> None:
    """From `on_train_start`: go on after so many epochs, and so many batches of the next.

    Lightning works that out from the moment of the save, and for some moments it then repeats a
    batch or leaves out the rest of an epoch.
    """
    fit, loop, progress = native.fit_loop, native.fit_loop.epoch_loop, batch_progress(native)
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
    loop._batches_that_stepped = native.global_step
    if batches and not fit._loaded_from_state_dict:  # a second `fit` has kept the first iterator
        iter(fit._data_fetcher)


def drop_idle_turn(native: Any) -> bool:
    """After a resume at a batch that validates, `after_batch` comes once without a batch. It
    would step a `ReduceLROnPlateau` and the loggers' count again. True if this is that time."""
    loop = native.fit_loop.epoch_loop
    is_idle, loop._skip_next_val = loop._skip_next_val, False
    return bool(is_idle)


def end_restart(native: Any) -> None:
    """Before `after_epoch`, which steps no `ReduceLROnPlateau` in an epoch that was resumed."""
    native.fit_loop._restarting = False


def reopen_epoch(native: Any, epoch: int) -> None:
    """Before `all_epochs`. Lightning counts an epoch that a stop has cut short as finished."""
    for count in (native.fit_loop.epoch_progress.total, native.fit_loop.epoch_progress.current):
        count.processed = count.completed = epoch


def loading(native: Any) -> Place:
    """Takes the training data and its length. `estimated_stepping_batches` calls it early."""
    return native.fit_loop, "setup_data"


def _caller() -> str:
    """Within a loader's method, the innermost function of Lightning's loops that is running, as
    in "fit_loop.setup_data"."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        package, _, module = frame.f_globals.get("__name__", "").partition(".loops.")
        if package in ("lightning.pytorch", "pytorch_lightning"):
            return f"{module}.{frame.f_code.co_name}"
    return ""


def is_being_measured() -> bool:
    """Whether Lightning is taking its training data, and not some other code asking for it."""
    return _caller() == "fit_loop.setup_data"


def is_being_fetched() -> bool:
    """Whether a loop of Lightning's is reading its data, or a thread that reads ahead for it."""
    caller, is_aside = _caller(), threading.current_thread() is not threading.main_thread()
    return caller.startswith("fetchers.") or (is_aside and not caller)


def in_order(native: Any, loader: Any) -> Any:
    """The loader as `overfit_batches` makes it, without shuffling."""
    module = sys.modules[type(native.fit_loop).__module__]
    combined = module.CombinedLoader(loader)
    module._resolve_overfit_batches(combined, module.RunningStage.TRAINING)
    return combined.flattened[0]


def load_train_data(native: Any) -> None:
    native.fit_loop.setup_data()


def has_ended_epochs(native: Any, count: int) -> bool:
    return bool(native.fit_loop.epoch_progress.current.processed == count)


def minimums(native: Any) -> list[Place]:
    """The attributes that make Lightning put off a stop."""
    return [(native.fit_loop, "min_epochs"), (native.fit_loop.epoch_loop, "min_steps")]


def scales_by_itself(optimizer: Any) -> bool:
    """Such an optimizer is handed gradients that are still scaled."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


class Logged(NamedTuple):
    """One name that the module logs."""

    name: str
    loader: int | None
    is_mean: bool
    """Whether it is a tensor whose batches are averaged, and no `torchmetrics.Metric`."""
    of_step: Callable[[], Any]
    """Its value in the latest step, or None."""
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
        lambda: results._get_cache(it, on_step=True),
        lambda: results._get_cache(it, on_step=False),
        totals if is_own else None,
    )


def all_logged(results: Any) -> Iterator[Logged]:
    """What has been logged in this epoch or pass."""
    return (logged_as(results, key) for key, it in list(results.items()) if not it.has_reset)
