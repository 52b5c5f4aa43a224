"""One call of the auto-parallel Engine, told to a `Driver` from the callbacks' events alone.

The Engine runs a static program, evaluates before an epoch's end, and repeats the batch events
for each part of a batch.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from hookcore import BaseTrainer, Driver
from hookcore.checks import warn

_NOT_METRICS = ("epoch", "step", "lr", "loss", "fetches", "outputs")


def _metrics(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(it) for name, it in logs.items() if name not in _NOT_METRICS}


class EngineCall:
    """`receive` takes the events of one call, with those of the evaluations inside it."""

    def __init__(self, trainer: BaseTrainer, params: dict[str, Any], eval_name: str) -> None:
        self._trainer, self._eval_name = trainer, eval_name
        self._params = params  # an evaluation inside fit gives the callback others
        self._session = ExitStack()
        self._run: Driver
        self._parts = 0
        self._step: int | None = None
        self._is_stopped = False
        self.is_open = False

    def receive(self, event: str, *arguments: Any) -> None:
        if self._is_stopped:
            self.is_open = event != "on_train_end"
            return
        try:
            getattr(self, f"_{event}")(*arguments)
            if self.is_open and self._trainer.task == "fit" and self._run.is_over:
                self._session.close()
                self._is_stopped = True
                if reason := self._trainer.stop_reason:
                    warn(f"The hooks have stopped ({reason}), but the Engine cannot be stopped.")
        except BaseException as error:
            self.abandon(error)
            raise

    def abandon(self, error: BaseException) -> None:
        self.is_open = False
        self._session.__exit__(type(error), error, error.__traceback__)

    def _open(self, **options: Any) -> None:
        # Nothing reports the Engine's own exceptions, so no signal handler may wait for the end.
        self._run = self._session.enter_context(self._trainer.drive(signals=False, **options))
        self.is_open = True

    def _close(self) -> None:
        self.is_open = False
        self._session.close()

    def _on_train_begin(self, logs: Any) -> None:
        params = self._params
        self._open(max_epochs=params["epochs"], iters_per_epoch=params["steps"], resume=False)

    def _on_epoch_begin(self, epoch: int, logs: Any) -> None:
        self._run.begin_epoch()

    def _on_train_batch_begin(self, step: int, logs: Any) -> None:
        if self._parts == 0:
            self._run.begin_iter()

    def _on_train_batch_end(self, step: int, logs: dict[str, Any]) -> None:
        self._record(logs)
        self._parts = (self._parts + 1) % self._params.get("acc_step", 1)
        if self._parts == 0:
            values = {f"train/{name}": it for name, it in _metrics(logs).items()}
            self._trainer.log({**values, "lr": logs["lr"]} if "lr" in logs else values)
            self._run.end_iter()

    def _on_epoch_end(self, epoch: int, logs: Any) -> None:
        self._run.end_epoch()

    def _on_train_end(self, logs: Any) -> None:
        self._close()

    def _record(self, logs: dict[str, Any]) -> None:
        if "loss" in logs:
            samples = self._params.get("batch_size") or 1
            self._run.record(float(np.mean(np.asarray(logs["loss"]))), samples=samples)

    def _on_eval_begin(self, logs: dict[str, Any]) -> None:
        if not self.is_open:
            self._open(task="evaluate")
        name = "val" if self._trainer.task == "fit" else self._eval_name
        self._run.begin_pass(name=name, length=logs["steps"])

    def _on_eval_batch_begin(self, step: int, logs: Any) -> None:
        if self._step is None:  # it comes once for each part of the batch
            self._step = step
            self._run.begin_iter()

    def _on_eval_batch_end(self, step: int, logs: dict[str, Any]) -> None:
        self._step = None
        if self._trainer.mode == "val":
            self._record(logs)
        self._run.end_iter(logs.get("outputs"))

    def _on_eval_end(self, logs: dict[str, Any]) -> None:
        if self._step is not None:  # with `steps`, the Engine begins one batch more than it ends
            self._on_eval_batch_end(self._step, {})
        self._run.end_pass(_metrics(logs))
        if self._trainer.task != "fit":
            self._close()

    def _on_predict_begin(self, logs: dict[str, Any]) -> None:
        self._open(task="predict")
        self._run.begin_pass("predict", length=logs["steps"])

    _on_predict_batch_begin = _on_eval_batch_begin
    _on_predict_batch_end = _on_eval_batch_end
    _on_predict_end = _on_eval_end
