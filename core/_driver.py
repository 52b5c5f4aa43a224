"""Running hooks from a loop that the user keeps."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any

from hookcore._errors import ConfigError, UnsupportedError
from hookcore._passes import Means, apart_from_training
from hookcore.engine import leading_size, make_row

if TYPE_CHECKING:
    from hookcore._checkpoint.run_folder import Resume
    from hookcore._loop import Run
    from hookcore._trainer import BaseTrainer


class Driver:
    """Tells the hooks what your own loop does. `trainer.drive` makes one::

        with trainer.drive(max_epochs=3) as run:
            while run.begin_epoch():
                for batch in batches[run.finished_iters :]:
                    run.begin_iter(batch)
                    loss = my_step(batch)
                    if not run.end_iter({"loss": loss}):
                        break
                else:
                    run.end_epoch()

    Counters, metrics, requests, signals and checkpoints work as in `fit`. The update and the
    position in the data are yours: after a resume, skip `finished_iters` iterations.
    """

    def __init__(self, trainer: BaseTrainer, run: Run, resume: Resume) -> None:
        self._trainer, self._run, self._resume = trainer, run, resume
        self._session, self._pass = ExitStack(), ExitStack()
        self._means: Means | None = None
        self.is_over = False
        """Whether a limit has been reached or a hook has stopped the run."""

    def __enter__(self) -> Driver:
        trainer = self._trainer
        with ExitStack() as session:
            session.enter_context(self._run.session(self._resume))
            if takers := trainer._dispatcher.takers("before_update"):
                raise UnsupportedError(
                    f"{takers[0].name} uses before_update, which cannot run in a loop that makes "
                    "its own updates. Use Trainer.fit, or do that work in your step."
                )
            session.enter_context(self._pass)
            self.is_over = self._run.boundary()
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
            self._run.boundary(is_last=True)

    @property
    def finished_iters(self) -> int:
        """How many iterations of the current epoch are done."""
        return self._trainer._windows

    def begin_epoch(self) -> bool:
        """Start an epoch, or go on with the one that was resumed. False if the run is over."""
        if not (self.is_over or self._trainer._in_epoch):
            self._run.begin_epoch()
        return not self.is_over

    def end_epoch(self, *, boundary: bool = True) -> bool:
        """End the epoch. False if the run is over.

        Pass `boundary=False` if your own evaluation follows, and call `boundary` after it.
        """
        self._run.end_epoch()
        return self.boundary() if boundary else True

    def begin_iter(self, batch: Any = None) -> None:
        """Start an iteration: one update in training, one batch in a pass."""
        trainer = self._trainer
        if trainer.mode == "train":
            if not trainer._in_epoch:
                raise ConfigError("Call begin_epoch() before begin_iter().")
            trainer.iter, trainer.inner_iter = trainer.step, trainer._windows
            trainer._windows += 1
        else:
            trainer.inner_iter, self._pass_iters = self._pass_iters, self._pass_iters + 1
        trainer.batches = [] if batch is None else [batch]
        trainer._dispatcher.fire(f"before_{trainer.mode}_iter")

    def end_iter(self, outputs: Any = None, *, samples: int | None = None) -> bool:
        """End the iteration with its loss, or a dict as from `loss_fn`. False if the run is over.

        `samples` is the batch's size, for when `begin_iter` was given no batch.
        """
        trainer = self._trainer
        samples = leading_size(trainer.batches) if samples is None else samples
        if trainer.mode == "predict":
            trainer._own_outputs = outputs
        elif trainer.mode == "val" and self._means is not None:
            named = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
            trainer._own_outputs = named
            self._means.add(make_row(named, samples, trainer._engine.tensors))
        else:
            row = trainer._updater.own_row(outputs, samples, counts_samples=True)
            trainer.metrics._unread.append([row])
            trainer.step += 1
            self._run.tick()
        trainer._dispatcher.fire(f"after_{trainer.mode}_iter")
        return trainer.mode != "train" or self.boundary()

    def begin_pass(
        self, mode: str = "val", *, name: str = "val", length: int | None = None
    ) -> None:
        """Start an evaluation or, with `mode="predict"`, a prediction of `length` batches."""
        trainer = self._trainer
        trainer.metrics.read()
        self._pass.enter_context(apart_from_training(trainer, mode, name))
        self._means, self._pass_iters = Means(trainer), 0
        trainer._is_last_batch = lambda: trainer.inner_iter + 1 == length
        trainer._dispatcher.fire(f"before_{mode}_epoch")

    def end_pass(self, results: Mapping[str, float] | None = None) -> dict[str, float]:
        """End the pass and return its means, among which `results` are put as they are."""
        trainer, means = self._trainer, {}
        with self._pass:
            if trainer.mode == "val" and self._means is not None:
                own = {f"{trainer.eval_name}/{name}": it for name, it in (results or {}).items()}
                means = self._means.record(own)
                if trainer.eval_name == "val":
                    trainer._evaluated_step = trainer.step
            trainer._dispatcher.fire(f"after_{trainer.mode}_epoch")
        return means

    def boundary(self) -> bool:
        """Serve the hooks' requests now. False if the run is over."""
        self.is_over = self._run.boundary()
        return not self.is_over
