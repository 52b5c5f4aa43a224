"""One call of the auto-parallel Engine's fit, evaluate or predict.

The Engine's loops can neither stop nor skip, and report no exception. So the whole call is made
inside its first event, one `Engine.run` for each batch, and the other callbacks get their events
from here. The Engine's own loop then finds no batch left.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from hookcore import Driver, Every, PerRank
from hookcore._data.batches import map_batch
from hookcore._data.sizes import leading_size
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.engine.static import StaticEngine, loss_in, prediction_in
from hookcore.backends.paddle._hosts.host import Logs, Options, PaddleHost
from hookcore.engine import Engine, EngineOptions
from hookcore.hosts import Trainers, length_of, patched


def _metrics(logs: Logs) -> dict[str, float]:
    names = (it for it in logs if it not in ("epoch", "step", "lr", "loss"))
    return {it: float(logs[it]) for it in names if isinstance(logs[it], numbers.Real)}


class _Head:
    """The first `count` batches of one of the Engine's loaders, which never shuffle."""

    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._count = loader, count

    def __iter__(self) -> Iterator[Any]:
        dataset, sampler = self._loader.dataset, self._loader.batch_sampler
        batches = dataset if sampler is None else ([dataset[at] for at in it] for it in sampler)
        return map(_private.collate_function(self._loader), islice(batches, self._count))

    def __len__(self) -> int:
        return self._count


def _limited(loader: Any, count: int | None) -> Any:
    length = length_of(loader)
    return _Head(loader, count) if count and (length is None or count < length) else loader


class EngineCall(PaddleHost):
    """Receives the events of one call. Hooks see the network as `trainer.model`."""

    name = "Paddle's Engine"
    has_static_model = True

    def __init__(
        self,
        engine: Any,
        call: _private_engine.Call,
        callbacks: list[Any],
        trainers: Trainers,
        options: Options,
    ) -> None:
        _private_engine.check(engine)
        program = _private_engine.program_of(engine, "train")
        super().__init__(engine, engine, call.task, callbacks, trainers, options, [program])
        self._call, self._parts = call, _private_engine.parts_of_a_batch(engine)
        self._patches = ExitStack()
        self._logs: Logs = {}
        self._eval_logs: tuple[int | None, Logs] = None, {}
        self._owes_epoch_end = False
        self.data = _limited(call.data, call.variables["steps_per_epoch"])
        self.val_data = None
        loader = _private_engine.validation_loader(engine, call) if call.task == "fit" else None
        if loader is not None:
            self.val_data = _limited(loader, call.variables["valid_steps"])

    def receive(self, event: str, *arguments: Any) -> None:
        """Every event of the `CallbackList` comes here."""
        if event == "on_train_begin":
            self._fit()
            # The Engine goes through its epochs all the same.
            idle = patched(self.native, "evaluate", lambda *_: {})
            self._patches.enter_context(idle)
        elif event == "on_eval_begin":
            with self.bridge.closing():
                self.bridge.open("evaluate")
                self._logs = self._evaluate(self.data)[1]
        elif event == "on_predict_begin":
            with self.bridge.closing():
                self.bridge.open("predict")
                self._predict(self._call.variables["outputs"])
        elif event == "on_eval_end":
            arguments[0].update(self._logs)  # which is what `evaluate` returns
        elif event == "on_train_end":
            self._patches.close()
        _private_engine.leave_no_batches(self._call)

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return StaticEngine(model, options)

    def evaluate_batch(self, model: Any, batch: Any) -> Any:
        _private_engine.prepare(self.native, "eval")
        return loss_in(_private_engine.run(self.native, "eval", batch))

    def _tell(self, event: str, *arguments: Any) -> None:
        super()._tell(event, *arguments)
        self._notice_a_stop()

    def _parts_of(self, batch: Any) -> list[Any]:
        """With gradient merging, the program takes a batch in equal parts."""
        if self._parts == 1:
            return [batch]
        return [
            map_batch(lambda it, at=at: np.split(it, self._parts)[at], batch)  # type: ignore[misc]
            for at in range(self._parts)
        ]

    # Training

    def _fit(self) -> None:
        engine = self.native
        engine.stop_training = False
        for callback in self._callbacks:  # `fit` returns it, even if no epoch comes to its end
            if isinstance(callback, _private_engine.History):
                engine.history = callback
        self._reset_metrics()
        self._tell("on_train_begin", None)  # first, or it would wipe what is restored
        every = Every(self._call.variables["valid_freq"], "epoch")
        try:
            with self.bridge.closing():
                self.open_fit(self.data, self.val_data, every, before_update=False)
                while self.bridge.run.begin_epoch():
                    self._train_epoch(self.bridge.run)
        finally:
            self._is_between_steps = engine.stop_training = False
            self._reset_metrics()
        self._tell("on_train_end", self._logs)

    def _reset_metrics(self) -> None:
        for metric in _private_fit.metrics_of(self.native):
            metric.reset()

    def _train_epoch(self, run: Driver) -> None:
        self._logs, trainer = {}, self.trainer
        self._tell_of_epoch()
        for callback in self._callbacks:
            _private_fit.skip_into_epoch(callback, run.finished_iters)
        while True:
            self._is_between_steps = False
            if not (window := run.next_iter()):
                break
            self._train_on(window[0])
            self._is_between_steps = True
            run.end_iter()
        self._is_between_steps = True
        if not run.end_epoch(boundary=False):  # a stop or a rollback has cut it short
            return
        is_due = (trainer.epoch + 1) % self._call.variables["valid_freq"] == 0
        if is_due and self._follows_interval:
            trainer.request_eval()
        self._reset_metrics()
        # The Engine's callbacks get the epoch's end after its evaluation, and the checkpoint
        # must come after both.
        self._owes_epoch_end = True
        is_evaluated = self.val_data is None or self._eval_logs[0] == trainer.step
        if is_evaluated or not self.bridge.is_evaluation_requested:
            self._tell_epoch_end()
        run.boundary()
        self._tell_epoch_end()

    def _train_on(self, batch: Any) -> None:
        trainer, static = self.trainer, self.bridge.engine
        assert isinstance(static, StaticEngine)
        step = trainer.inner_iter
        for part in self._parts_of(batch):
            self._tell("on_train_batch_begin", step, self._logs)
            static.main_step.send_rate()
            logs = _private_engine.run(self.native, "train", part)
            self.bridge.run.record(loss_in(logs), samples=leading_size(part))
            self._logs = {"epoch": trainer.epoch, "step": step + 1, "lr": trainer.lr, **logs}
            self._tell("on_train_batch_end", step, self._logs)
        trainer.log({f"train/{name}": it for name, it in _metrics(self._logs).items()})

    def _tell_epoch_end(self) -> None:
        if self._owes_epoch_end:
            self._owes_epoch_end, (step, logs) = False, self._eval_logs
            if step == self.trainer.step:
                self._logs.update({f"val_{name}": it for name, it in logs.items()})
            self._tell("on_epoch_end", self.trainer.epoch, self._logs)

    # Evaluation and prediction

    def evaluate(self) -> dict[str, float]:
        means, logs = self._evaluate(self.val_data)
        self._eval_logs = self.trainer.step, logs
        self._tell_epoch_end()
        return means

    def _evaluate(self, data: Any) -> tuple[dict[str, float], Logs]:
        run, logs = self.bridge.run, Logs()
        names = _private_engine.metric_names(self.native)
        self._tell("on_eval_begin", {"steps": length_of(data), "metrics": names})
        run.begin_pass(name=self._eval_name, data=PerRank(data))
        while window := run.next_iter():
            step = self.trainer.inner_iter
            self._tell("on_eval_batch_begin", step, logs)
            for part in self._parts_of(window[0]):
                logs = {"step": step + 1, **_private_engine.run(self.native, "eval", part)}
                run.record(loss_in(logs), samples=leading_size(part))
            self._tell("on_eval_batch_end", step, logs)
            run.end_iter()
        means = run.end_pass(_metrics(logs))
        # The Engine's own loss is the last batch's.
        prefix = f"{self._eval_name}/"
        logs = {**logs, **{name.removeprefix(prefix): np.float64(it) for name, it in means.items()}}
        self._tell("on_eval_end", logs)
        return means, logs

    def _predict(self, results: list[Any]) -> None:
        run, logs = self.bridge.run, Logs()
        self._tell("on_predict_begin", {"steps": length_of(self.data)})
        run.begin_pass("predict", data=PerRank(self.data))
        while window := run.next_iter():
            step = self.trainer.inner_iter
            self._tell("on_predict_batch_begin", step, logs)
            for part in self._parts_of(window[0]):
                logs = {"step": step + 1, **_private_engine.run(self.native, "predict", part)}
                results.append(list(logs["outputs"].values()))
                run.record(prediction_in(logs))
            self._tell("on_predict_batch_end", step, logs)
            run.end_iter()
        run.end_pass()
        self._tell("on_predict_end", logs)
