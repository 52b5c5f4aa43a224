"""Running hooks from a loop that the user keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, UnsupportedError, one_of
from hookcore._data.feed import Feed
from hookcore._data.sources import source_for
from hookcore._run.passes import Means, _Peekable, apart_from_training, check_name
from hookcore._state.metrics import MOST_UNREAD
from hookcore.engine import Row, leading_size, make_row, named_outputs

if TYPE_CHECKING:
    from hookcore._checkpoint.run_folder import Resume
    from hookcore._run.driven_run import DrivenRun
    from hookcore._trainer import BaseTrainer


class _Pass:
    """An evaluation or a prediction that has begun."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.means, self.count = Means(trainer), 0
        self.batches: _Peekable | None = None
        self.buffers = ExitStack()


class Driver:
    """Tells the hooks what your own loop does. `trainer.drive` makes one::

        with trainer.drive(val_data, train_data=train_data, max_epochs=3) as run:
            while run.begin_epoch():
                while run.next_iter():
                    loss = my_step(trainer.batch)
                    run.end_iter(loss)
                run.end_epoch()

    Counters, metrics, requests, signals, checkpoints and resume work as in `fit`; the update is
    yours. Without `train_data` the data is yours too, and a resumed epoch must be skipped into::

                for batch in batches[run.finished_iters :]:
                    run.begin_iter(batch)
                    if not run.end_iter(my_step(batch)):
                        break
                run.end_epoch()

    Args:
        val_data: What the trainer's `eval_fn` is run on when a hook asks for an evaluation.
        train_data: What `next_iter` reads. Its position is saved in checkpoints.
        max_epochs: A total, as in `fit`. Without a limit the run ends when you leave the block.
        max_iters: Likewise.
        iters_per_epoch: For a loop without `train_data`, so that hooks know an epoch's end.
        resume: As in `fit`.
        evaluate: Called instead of the `eval_fn`. It must call `begin_pass` and `end_pass`.
        task: "evaluate" or "predict" for a run of passes alone, which saves and restores nothing.
    """

    def __init__(
        self,
        trainer: BaseTrainer,
        val_data: Any = None,
        *,
        train_data: Any = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        iters_per_epoch: int | None = None,
        resume: Resume = "auto",
        evaluate: Callable[[], object] | None = None,
        task: str = "fit",
    ) -> None:
        self._trainer, self._resume = trainer, resume
        self._task = one_of("task", task, ("fit", "evaluate", "predict"))
        self._session, self._apart = ExitStack(), ExitStack()
        self._run: DrivenRun | None = None
        self._feed: Feed | None = None
        self._pass: _Pass | None = None
        self._rows: list[Row] = []
        self._is_open = self._in_iter = self._epoch_is_left = False
        self.is_over = False
        """Whether a limit has been reached or a hook has stopped the run."""
        if trainer.task is not None:
            raise ConfigError(f"drive cannot start while the trainer is in {trainer.task}.")
        if task == "fit":
            from hookcore._run.driven_run import (
                DrivenRun,  # the loop is not needed to import hookcore
            )

            trainer._begin_training(max_epochs, max_iters)
            self._run = DrivenRun(trainer, train_data, val_data, iters_per_epoch, evaluate)
            self._feed = trainer._feed

    def __enter__(self) -> Driver:
        with ExitStack() as session:
            if self._run is None:
                session.enter_context(self._trainer._running(self._task))
            else:
                self._run.refuse_a_say_in_the_update()
                session.enter_context(self._run.session(self._resume))
                self._run.refuse_a_say_in_the_update()  # hooks may choose stages in before_run
            session.callback(setattr, self, "_is_open", False)
            session.enter_context(self._apart)
            self._is_open = True
            if self._run is not None:
                self.boundary()
            self._session = session.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._session.__exit__(kind, error, traceback)
            return
        with self._session:
            if self._in_iter or self._pass is not None:
                missing = "end_iter" if self._in_iter else "end_pass"
                raise ConfigError(f"The loop was left without calling {missing}().")
            if self._run is not None and not self.is_over:
                self._run.boundary(is_last=True)

    # Epochs

    @property
    def finished_iters(self) -> int:
        """How many iterations of the current epoch are done."""
        return self._trainer._windows - (self._in_iter and self._pass is None)

    def begin_epoch(self) -> bool:
        """Start an epoch, or go on with the one that was resumed. False if the run is over."""
        run = self._training("begin_epoch")
        self._epoch_is_left = self.is_over
        if not (self.is_over or self._trainer._in_epoch):
            run.begin_epoch()
        return not self.is_over

    def end_epoch(self, *, boundary: bool = True) -> bool:
        """End the epoch. False if a stop or a rollback has cut it short, which is no end.

        Pass `boundary=False` if something of your own must come before the evaluation and the
        checkpoint, and then call `boundary`.
        """
        run = self._training("end_epoch")
        if self._epoch_is_left:
            return False
        if not self._trainer._in_epoch:
            raise ConfigError("Call begin_epoch() before end_epoch().")
        run.end_epoch()
        if boundary:
            self.boundary()
        return True

    def boundary(self) -> bool:
        """Serve the hooks' requests now. False if the run is over."""
        run = self._training("boundary")
        run.has_rolled_back = False
        self.is_over = run.boundary()
        self._epoch_is_left |= self.is_over or run.has_rolled_back
        return not self.is_over

    # Iterations: one update in training, one batch in a pass

    def next_iter(self) -> list[Any]:
        """Start an iteration on the data's next batches, and return them, on the device.

        There are `accumulate` of them, or one in a pass; none if the epoch or the pass is over.
        """
        trainer = self._trainer
        if self._pass is not None and self._pass.batches is not None:
            batches = self._pass.batches.take()
        elif self._pass is None and self._feed is not None:
            batches = self._next_window(self._feed)
        else:
            raise ConfigError(
                "next_iter() has no data to read. Pass train_data to drive or data to begin_pass, "
                "or else call begin_iter(batch)."
            )
        if not batches:
            return []
        self._begin_iter(batches)
        trainer.batches[:] = map(trainer._engine.tensors.to_device, trainer.batches)
        return list(trainer.batches)

    def _next_window(self, feed: Feed) -> list[Any]:
        trainer = self._trainer
        if self._epoch_is_left or trainer.step == trainer.max_iters:
            return []
        self._check_in_epoch("next_iter")
        started = perf_counter()
        while (batches := feed.fetch()) and (trainer.epoch, trainer._windows) in trainer._excluded:
            trainer._windows += 1
        trainer.clock.data_seconds += perf_counter() - started
        return batches

    def begin_iter(self, batch: Any = None) -> None:
        """Start an iteration on a batch that you have read. A hook may replace `trainer.batch`."""
        trainer = self._trainer
        if self._pass is None:
            self._check_in_epoch("begin_iter")
            if self._feed is not None:
                raise ConfigError("With train_data, call next_iter() instead of begin_iter().")
            if self._epoch_is_left:
                raise ConfigError("Leave the epoch's loop when end_iter() returns False.")
            if (trainer.epoch, trainer._windows) in trainer._excluded:
                raise UnsupportedError(
                    "A hook wants to leave out an iteration, as RollbackHook does, but this loop "
                    "reads its own data. Pass train_data to drive, and call next_iter()."
                )
        self._begin_iter([] if batch is None else [batch])

    def _begin_iter(self, batches: list[Any]) -> None:
        trainer = self._trainer
        if self._in_iter:
            raise ConfigError("Call end_iter() before the next iteration begins.")
        if self._pass is None:
            trainer.iter, trainer.inner_iter = trainer.step, trainer._windows
            trainer._windows += 1
        else:
            trainer.inner_iter, self._pass.count = self._pass.count, self._pass.count + 1
        self._in_iter, self._rows, trainer.batches = True, [], batches
        trainer._dispatcher.fire(f"before_{trainer.mode}_iter")

    def record(self, outputs: Any, *, samples: int | None = None) -> None:
        """Report one batch: its mean loss, a dict as from a `loss_fn`, or a prediction.

        Call it for each batch of a window. `samples` defaults to the batch's leading size.
        """
        trainer, tensors = self._trainer, self._trainer._engine.tensors
        if not self._in_iter:
            raise ConfigError("Call next_iter() or begin_iter() before reporting a result.")
        if trainer.mode == "predict":
            trainer._own_outputs = outputs
            return
        if samples is None:
            samples = leading_size(trainer.batches[len(self._rows) :][:1])
        named: Mapping[str, Any] = named_outputs(outputs, tensors, training=False)
        if self._pass is None:
            self._rows.append(trainer._updater.own_row(named, samples, counts_samples=True))
        else:
            trainer._own_outputs = named
            self._pass.means.add(make_row(named, samples, tensors))

    def end_iter(self, outputs: Any = None, *, samples: int | None = None) -> bool:
        """End the iteration, with `record`'s arguments unless you have called that.

        False if the epoch cannot go on, because the run is over or has rolled back.
        """
        trainer, run = self._trainer, self._run
        if outputs is not None or not self._in_iter:
            self.record(outputs, samples=samples)
        self._in_iter = False
        if self._pass is not None or run is None:
            trainer._dispatcher.fire(f"after_{trainer.mode}_iter")
            return True
        unread = trainer.metrics._unread
        unread.append(self._rows)
        trainer.step += 1
        run.tick()
        trainer._dispatcher.fire("after_train_iter")
        if trainer._attention or trainer.step == trainer.max_iters or len(unread) >= MOST_UNREAD:
            self.boundary()
        return not self._epoch_is_left

    # Passes

    def begin_pass(
        self, mode: str = "val", *, name: str = "val", data: Any = None, length: int | None = None
    ) -> None:
        """Start an evaluation or, with `mode="predict"`, a prediction.

        The model is in evaluation mode until `end_pass`, and random draws are undone then.
        `data` is what `next_iter` reads; `length` is the number of batches if you read them.
        """
        trainer = self._trainer
        self._check_between_iterations("begin_pass")
        one_of("The pass's mode", mode, ("val", "predict"))
        check_name(name)
        if self._run is not None:
            trainer.metrics.read()
        self._apart.enter_context(apart_from_training(trainer, mode, name))
        self._pass = current = _Pass(trainer)
        self._apart.enter_context(current.buffers)
        trainer._dispatcher.fire(f"before_{mode}_epoch")
        current.buffers.enter_context(trainer._engine.weights.keeping_buffers())
        if data is not None:
            source = source_for(data, "The pass's data", trainer._engine, training=False)
            self._apart.callback(source.close)
            current.batches = _Peekable(source.open(0))
        batches = current.batches
        trainer._is_last_batch = lambda: (
            current.count == length or (batches is not None and batches.is_empty())
        )

    def end_pass(self, results: Mapping[str, float] | None = None) -> dict[str, float]:
        """End the pass and return its means, among which `results` are put as they are."""
        trainer, current, means = self._trainer, self._pass, {}
        if current is None or self._in_iter:
            raise ConfigError("end_pass() belongs after begin_pass() and the last end_iter().")
        with self._apart:
            current.buffers.close()
            if not trainer._engine.ranks.maximum([current.count])[0]:
                what = "prediction" if trainer.mode == "predict" else "evaluation"
                raise ConfigError(f"The data for {what} is empty: it gave no batch.")
            if trainer.mode == "val":
                own = {f"{trainer.eval_name}/{name}": it for name, it in (results or {}).items()}
                means = current.means.record(own)
                if trainer.eval_name == "val" and self._run is not None:
                    trainer._evaluated_step = trainer.step
            trainer._dispatcher.fire(f"after_{trainer.mode}_epoch")
        self._pass = None
        return means

    # Calls in the wrong order

    def _check_between_iterations(self, call: str) -> None:
        if not self._is_open:
            raise ConfigError(f"{call}() works only inside `with trainer.drive(...) as run:`.")
        if self._in_iter or self._pass is not None:
            missing = "end_iter" if self._in_iter else "end_pass"
            raise ConfigError(f"Call {missing}() before {call}().")

    def _training(self, call: str) -> DrivenRun:
        self._check_between_iterations(call)
        if self._run is None:
            raise ConfigError(f'{call}() needs task="fit", and this run is for {self._task}.')
        return self._run

    def _check_in_epoch(self, call: str) -> None:
        self._training(call)
        if not self._trainer._in_epoch:
            raise ConfigError(f"Call begin_epoch() before {call}().")
