"""Running hooks from a loop that the user keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, UnsupportedError, one_of, whole_number
from hookcore._contracts.host import Concern
from hookcore._contracts.protocols import Row
from hookcore._data.outputs import make_row, named_outputs
from hookcore._data.sizes import leading_size
from hookcore._data.sources import source_for
from hookcore._run.accumulation import Accumulation, accumulation_of
from hookcore._run.boundary import Boundary
from hookcore._run.driven import Place, refuse_what_cannot_work
from hookcore._run.passes import Pass, check_name, validation
from hookcore._run.portable import packed
from hookcore._run.run import run_of
from hookcore._run.session import Session
from hookcore._run.signals import exception_for
from hookcore._run.training import Training

if TYPE_CHECKING:
    from hookcore._checkpoint.choice import Resume
    from hookcore._hook.view import TrainerView


class Driver:
    """Tells the hooks what your own loop does. `trainer.drive` makes one.

    ```python
    with trainer.drive(val_data, train_data=train_data, max_epochs=3) as run:
        while run.begin_epoch():
            while run.next_iter():
                loss = my_step(trainer.batch)
                run.end_iter(loss)
            run.end_epoch()
    ```

    Counters, metrics, requests, signals, checkpoints and resume work as in `fit`; the update is
    yours. Without `train_data` the data is yours too, and a resumed epoch must skip the
    batches that are already done.

    ```python
    for batch in batches[run.finished_iters :]:
        run.begin_iter(batch)
        if not run.end_iter(my_step(batch)):
            break
    run.end_epoch()
    ```

    Args:
        val_data: What the trainer's `eval_fn` is run on when a hook asks for an evaluation.
        train_data: What `next_iter` reads. Its position is saved in checkpoints.
        max_epochs: A total, as in `fit`. Without a limit the run ends when you leave the block.
        max_iters: A total too.
        iters_per_epoch: For a loop without `train_data`, so that hooks know an epoch's end.
        resume: As in `fit`. With `save`, also a saved state, or for a host's checkpoint that has
            none, `{"position": (step, finished epochs, iterations done in this epoch)}`.
        evaluate: Called instead of the `eval_fn`. It must call `begin_pass` and `end_pass`.
        task: "evaluate" or "predict" for a run of passes alone, which saves and restores nothing.
        before_update: Promises that each iteration calls `before_update`. Without it, hooks
            that use that stage are refused.
        save: For a host that keeps its own checkpoints: called with `state_dict()` whenever one
            is due. If it returns a path, hooks get `after_checkpoint`.
        before_checkpoint: With `save`: promises a call of `before_checkpoint` for each checkpoint.
            Without it, hooks that use that stage are refused.
        signals: False leaves SIGTERM and Ctrl-C to the host.
        seeding: False leaves the global RNG state to the host: it is not seeded, saved or restored,
            and it is not reset after your evaluations and predictions.
    """

    def __init__(
        self,
        trainer: TrainerView,
        val_data: Any = None,
        *,
        train_data: Any = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        iters_per_epoch: int | None = None,
        resume: Resume | Mapping[str, Any] = "auto",
        evaluate: Callable[[], object] | None = None,
        task: str = "fit",
        before_update: bool = False,
        save: Callable[[dict[str, Any]], Path | None] | None = None,
        before_checkpoint: bool = False,
        signals: bool = True,
        seeding: bool = True,
    ) -> None:
        self._run = run = run_of(trainer)
        self._state, self._progress, data = run.state, run.state.progress, run.state.data
        self._task = one_of("task", task, ("fit", "evaluate", "predict"))
        self._resume, self._shows_gradients = resume, before_update
        ours = {Concern.SIGNALS: signals, Concern.SEEDING: seeding}
        self._left_out = run.state.hosting.owns | {it for it in ours if not ours[it]}
        saving = (lambda: save(self.state_dict())) if save else run.state.hosting.save
        self._has_no_folder = saving is not None and not before_checkpoint
        self._opened, self._apart = ExitStack(), ExitStack()
        self._pass: Pass | None = None
        self._accumulation: Accumulation | None = None
        self._rows: list[Row] = []
        self.place, self._requests = Place.OUTSIDE, run.state.requests
        self._epoch_is_left = self._owes_gradients = False
        self._heeds_signals = self._is_due = self.is_over = False
        """Whether a limit has been reached or a hook has stopped the run."""
        if trainer.task is not None:
            raise ConfigError(f"drive cannot start while the trainer is in {trainer.task}.")
        if task != "fit":
            return
        if isinstance(resume, Mapping) and saving is None:
            raise ConfigError("resume takes a state only together with save=, which gives one.")
        self._training = Training(run, max_epochs, max_iters)
        data.take(train_data, val_data, max_epochs)
        if iters_per_epoch is not None and train_data is not None:
            raise ConfigError("iters_per_epoch follows from train_data. Pass only one of them.")
        if train_data is not None:
            self._training.read_from(train_data)
        else:
            count = iters_per_epoch is not None and whole_number("iters_per_epoch", iters_per_epoch)
            data.feed, self._progress.iters_per_epoch = None, count or None
        if evaluate is not None:
            if data.max_val_batches is not None:
                raise UnsupportedError(
                    "The host runs the evaluation itself, so EvalHook's max_batches cannot apply. "
                    "Use the host's own limit, or give it less data."
                )
            data.refuse_empty_val_data(isinstance(val_data, list | tuple) and not val_data)
        is_hosted = saving or run.state.hosting.host
        self._accumulation = None if is_hosted else accumulation_of(run, self._training)
        self._session = Session(run, self._left_out, saving)
        self._training.save_if_reading_fails(self._session)
        evaluation = partial(self._evaluate, evaluate) if evaluate else validation(run, val_data)
        self._boundary = Boundary(run.state, self._session, evaluation, owns_loop=False)
        is_alone = run.state.engine.ranks.world_size == 1
        self._may_leave_passes = is_alone and Concern.SIGNALS not in self._left_out

    def _evaluate(self, evaluate: Callable[[], object]) -> None:
        """An evaluation that is cut short is followed by a save, which must not find a pass open:
        the model might still have an average's weights."""
        self._heeds_signals = self._may_leave_passes
        try:
            evaluate()
        except BaseException:
            self.abandon()
            raise
        finally:
            self._heeds_signals = False

    def __enter__(self) -> Driver:
        with ExitStack() as opened:
            if self._task == "fit":
                self._refuse_what_cannot_work()
                opened.enter_context(self._session.open(self._resume))
                self._refuse_what_cannot_work()  # hooks may choose stages in before_run
                if self._accumulation:
                    self._accumulation.start()
            else:
                opened.enter_context(self._run.call(self._task))
            opened.callback(setattr, self, "place", Place.OUTSIDE)
            opened.enter_context(self._apart)
            self.place = Place.BETWEEN_ITERATIONS
            if self._task == "fit":
                self.boundary()
            self._opened = opened.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._opened.__exit__(kind, error, traceback)
            return
        with self._opened:
            if missing := self.place.unfinished():
                raise ConfigError(f"The loop was left without calling {missing}().")
            if self._task == "fit" and not self.is_over:
                self._boundary.serve(is_last=True)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state without the model and the optimizer: plain data, arrays and live
        tensors. Call it between two iterations, to put it in a host's own checkpoint."""
        self._check_training("state_dict")
        return self._session.state_for_host().merged()

    def portable_state(self) -> dict[str, Any]:
        """The same state as `state_dict` in two parts: "shared" by all ranks and this rank's "own".
        Each has a "json" text and flat dicts of "arrays" and live "tensors". You can call it at any
        time, also after the run; an iteration that is under way counts as not begun."""
        contents = self._session.state_for_host()
        contents.shared["progress"]["windows"] = self.finished_iters
        return packed(contents, self._state.engine.tensors)

    def before_checkpoint(self, folder: Path) -> None:
        """The host is about to write a checkpoint into `folder`. All ranks call it."""
        if self._run.hooks.calls["before_checkpoint"]:
            self._session.add_files(folder)

    def after_checkpoint(self, path: Path | str) -> None:
        """The host has written a checkpoint whose path `save` does not return."""
        self._session.committed(path)

    @property
    def was_save_requested(self) -> bool:
        """Within `save`: False if the run's end is the only reason for it."""
        return self._session.was_save_requested

    # Epochs

    @property
    def finished_iters(self) -> int:
        """The number of completed iterations in the current epoch."""
        return self._progress.windows - (self.place is Place.ITERATION)

    def begin_epoch(self) -> bool:
        """Start an epoch, or continue the one that was resumed. Returns False if the run is
        over."""
        self._check_training("begin_epoch")
        self._epoch_is_left = self.is_over
        if not (self.is_over or self._progress.in_epoch):
            self._training.begin_epoch()
            if self._accumulation:
                self._accumulation.measure()
        return not self.is_over

    def end_epoch(self, *, boundary: bool = True) -> bool:
        """End the epoch. Returns False if a stop or a rollback has cut it short, in which case it
        does not count as completed.

        Pass `boundary=False` if something of your own must come before the evaluation and the
        checkpoint, and then call `boundary`.
        """
        self._check_training("end_epoch", in_epoch=not self._epoch_is_left)
        if self._epoch_is_left:
            return False
        self._training.end_epoch()
        if boundary:
            self.boundary()
        return True

    @property
    def is_boundary_due(self) -> bool:
        """Whether a request, a limit or another rank is waiting for `boundary`."""
        return self._is_due or self._requests.attention

    def boundary(self) -> bool:
        """Carry out the hooks' requests now, such as to evaluate, save or stop. Returns False if
        the run is over."""
        self._check_training("boundary")
        rollbacks, self._is_due = self._boundary.rollbacks, False
        self.is_over = self._boundary.serve()
        self._epoch_is_left |= self.is_over or self._boundary.rollbacks > rollbacks
        return not self.is_over

    # Iterations: one update in training, one batch in a pass

    def next_iter(self) -> list[Any]:
        """Start an iteration on the data's next batches, and return them, on the device.

        There are `accumulate` of them in training, one in an evaluation or prediction, and none
        when the data has run out.
        """
        if self._pass is not None and self._pass.batches is not None:
            batches = self._pass.next_batches()
        elif self._pass is None and self._task == "fit" and self._state.data.feed is not None:
            if self._accumulation and self._in_iter and self._accumulation.goes_on():
                return self._accumulation.more_batches()
            if self._epoch_is_left or self._progress.is_at_max_iters():
                return []
            self._check_training("next_iter", in_epoch=True)
            batches = (self._accumulation or self._training).next_batches()
        else:
            raise ConfigError(
                "next_iter() has no data to read. Pass train_data to drive or data to begin_pass, "
                "or else call begin_iter(batch)."
            )
        if batches:
            self._begin_iter(batches)
            batches = self._state.phase.batches
            batches[:] = map(self._state.engine.tensors.to_device, batches)
        return list(batches)

    def begin_iter(self, batch: Any = None, *, batches: list[Any] | None = None) -> None:
        """Start an iteration on a batch that you have read, or on several `batches` with gradient
        accumulation. A hook may replace `trainer.batch`."""
        if self._pass is None:
            self._check_training("begin_iter", in_epoch=True)
            if self._state.data.feed is not None:
                raise ConfigError("With train_data, call next_iter() instead of begin_iter().")
            if self._epoch_is_left:
                raise ConfigError("Leave the epoch's loop when end_iter() returns False.")
            if self._training.is_next_excluded():
                raise UnsupportedError(
                    "A hook wants to leave out an iteration, as RollbackHook does, but this loop "
                    "reads its own data. Pass train_data to drive, and call next_iter()."
                )
        self._begin_iter(batches or ([] if batch is None else [batch]))

    def _begin_iter(self, batches: list[Any]) -> None:
        if self._in_iter:
            raise ConfigError("Call end_iter() before the next iteration begins.")
        if self._heeds_signals and self._requests.signal:
            raise exception_for(self._requests.signal)
        self.place, self._rows = Place.BATCH_OF_PASS if self._pass else Place.ITERATION, []
        self._owes_gradients = self._shows_gradients and self._pass is None
        (self._pass or self._training).begin_iter(batches)
        if self._pass is None:
            self._run.updater.begin_own_step()
            if self._accumulation:
                self._accumulation.begin_iter()

    def record(self, outputs: Any, *, samples: int | None = None) -> None:
        """Report one batch: its mean loss, a dict as from a `loss_fn`, or a prediction.

        With gradient accumulation, call it for each batch. `samples` defaults to the batch's
        leading size.
        """
        phase, tensors = self._state.phase, self._state.engine.tensors
        if not self._in_iter:
            raise ConfigError("Call next_iter() or begin_iter() before reporting a result.")
        if self._pass is not None and phase.mode == "predict":
            return self._pass.record(outputs, None)
        if samples is None:
            at = len(self._rows)
            samples = leading_size(phase.batches[at]) if at < len(phase.batches) else 1
        named = named_outputs(outputs, tensors, training=False)
        if self._pass is not None:
            return self._pass.record(named, make_row(named, samples, tensors))
        self._rows.append(self._run.updater.own_row(named, samples, counts_samples=True))

    def before_update(self, gradients: Any = None) -> bool:
        """Call this when your gradients are complete, unscaled and not yet clipped. Returns False
        if you must skip this update. On JAX, pass the gradients in a tree like the model's."""
        if not self._owes_gradients:
            raise ConfigError(
                "before_update() belongs once in each training iteration of "
                "drive(before_update=True)."
            )
        accumulator = self._accumulation and self._accumulation.accumulator
        if accumulator and not accumulator.is_complete():
            return True
        self._owes_gradients, step = False, self._state.optimizers.main()
        step.take_gradients(gradients)
        with accumulator.unscaled() if accumulator else nullcontext():
            goes_ahead = self._run.updater.before_update(step)
        if not goes_ahead:
            self._state.optimizers.count_skipped(True)
        return goes_ahead

    def note_skipped_update(self) -> None:
        """Report that you are skipping this iteration's update, as a gradient scaler does. It does
        not count in `trainer.updates`, and its loss need not be finite."""
        self._state.optimizers.main()
        self._state.optimizers.count_skipped(True)
        self._state.metrics.excuse(self._progress.step + 1)

    def end_iter(
        self, outputs: Any = None, *, samples: int | None = None, boundary: bool = True
    ) -> bool:
        """End the iteration, with `record`'s arguments unless you have called that.

        Returns False if the epoch cannot continue, because the run is over or has rolled back.
        After `boundary=False`, call `boundary` before the next iteration if `is_boundary_due`.
        """
        if outputs is not None or not self._in_iter:
            self.record(outputs, samples=samples)
        if self._accumulation and self._pass is None:
            if self._accumulation.goes_on():
                return True
            if self._accumulation.end_iter():
                self.note_skipped_update()
        if self._owes_gradients:
            raise ConfigError("Call before_update() before end_iter(), as drive was promised.")
        self.place = Place.PASS if self._pass else Place.BETWEEN_ITERATIONS
        if self._pass is not None:
            self._pass.end_iter()
        elif self._training.end_iter(self._rows):
            self._is_due = True
            if boundary:
                self.boundary()
        return self._pass is not None or not self._epoch_is_left

    def abandon(self) -> None:
        """Call this after catching an error. The current iteration, evaluation or prediction then
        counts as not started."""
        self._progress.windows = self.finished_iters
        self._pass, self.place, self._owes_gradients = None, Place.BETWEEN_ITERATIONS, False
        self._apart.close()

    # Passes

    def begin_pass(
        self, mode: str = "val", *, name: str = "val", data: Any = None, length: int | None = None
    ) -> None:
        """Start an evaluation or, with `mode="predict"`, a prediction.

        The model is in evaluation mode until `end_pass`, which also restores the RNG state. `data`
        is what `next_iter` reads; `length` is the number of batches if you read them.
        """
        state, source = self._state, None
        self.place.check_between_iterations("begin_pass")
        one_of("The pass's mode", mode, ("val", "predict"))
        check_name(name)
        if self._task == "fit":
            state.metrics.read()
        if Concern.SEEDING not in self._left_out:
            self._apart.enter_context(state.random.forked())
        if data is not None:
            source = source_for(data, "The pass's data", state.engine, training=False)
            self._apart.callback(source.close)
        self._pass = Pass(self._run, self._apart, mode, name, is_driven=True)
        self.place = Place.PASS
        self._pass.begin(source, length)

    def end_pass(self, results: Mapping[str, float] | None = None) -> dict[str, float]:
        """End the evaluation or prediction, and return its mean metrics with `results` added."""
        phase = self._state.phase
        if self._pass is None or self.place is not Place.PASS:
            raise ConfigError("end_pass() belongs after begin_pass() and the last end_iter().")
        if (self._task, phase.mode, phase.eval_name) == ("fit", "val", "val"):
            self._progress.evaluated_step = self._progress.step
        with self._apart:
            means = self._pass.end(results=results)
        self._pass, self.place = None, Place.BETWEEN_ITERATIONS
        return means

    # What cannot work, and calls in the wrong order

    def _refuse_what_cannot_work(self) -> None:
        refuse_what_cannot_work(self._run, self._shows_gradients, self._has_no_folder)

    @property
    def _in_iter(self) -> bool:
        return self.place in (Place.ITERATION, Place.BATCH_OF_PASS)

    def _check_training(self, call: str, *, in_epoch: bool = False) -> None:
        self.place.check_between_iterations(call)
        if self._task != "fit":
            raise ConfigError(f'{call}() needs task="fit", and this run is for {self._task}.')
        if in_epoch and not self._progress.in_epoch:
            raise ConfigError(f"Call begin_epoch() before {call}().")
