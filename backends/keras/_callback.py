"""hookcore's hooks as one callback of Keras."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras

from hookcore import BaseTrainer, ConfigError, Hook, UnsupportedError
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import replaced
from hookcore.backends.keras._csv import CsvFiles
from hookcore.backends.keras._fit import Fit, Options
from hookcore.backends.keras._host import KerasHost
from hookcore.backends.keras._result import Result
from hookcore.checks import whole_number
from hookcore.hosts import Trainers


class HookCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs hooks inside `fit`, `evaluate` and `predict` of a Keras model, on JAX or PyTorch.

    ```python
    model.fit(x, y, epochs=20, callbacks=[HookCallback(hooks, work_dir="runs/a")])
    ```

    With `work_dir`, `epochs` is a total, so a finished run continues only when it is raised.

    Args:
        hooks: Hook instances.
        work_dir: Where logs and checkpoints go. Without it nothing is written.
        resume: As in `Trainer.fit`.
        max_iters: A limit in steps, besides `fit`'s own.
        eval_name: The prefix of the metrics of `Model.evaluate`. In `fit` it is always "val".
        leave_average: If the model was evaluated with EMA weights, leave them in it after `fit`, to
            be saved and used. The next `fit` continues from the trained weights.
        default_hooks: As in `Trainer`.
        time_hooks: As in `Trainer`.
        config: As in `Trainer`.
    """

    def __init__(
        self,
        hooks: Iterable[Hook] = (),
        *,
        work_dir: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | bool = "auto",
        max_iters: int | None = None,
        eval_name: str = "val",
        leave_average: bool = True,
        default_hooks: bool = True,
        time_hooks: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        if (backend := keras.backend.backend()) not in ("jax", "torch"):
            raise UnsupportedError(
                f"HookCallback does not run on Keras' {backend} backend. Set KERAS_BACKEND=jax or "
                "KERAS_BACKEND=torch before Keras is imported."
            )
        self._trainers = Trainers(
            hooks,
            work_dir=work_dir,
            default_hooks=default_hooks,
            time_hooks=time_hooks,
            config=config,
        )
        max_iters = None if max_iters is None else whole_number("max_iters", max_iters)
        self._options, self._eval_name = Options(resume, max_iters), eval_name
        self._result = Result(self._trainers, leaves_average=leave_average)
        self._fit: Fit | None = None
        self._csv_files = CsvFiles()

    @property
    def trainer(self) -> BaseTrainer:
        """The hookcore trainer that hooks see, with `history`, `metrics` and `stop_reason`."""
        return self._trainers.latest()

    def set_model(self, model: Any) -> None:
        """This alone comes before the `on_train_begin` of a callback that is listed earlier."""
        super().set_model(model)
        callbacks = _private.list_in_progress()
        if callbacks is not None and "on_train_begin" not in vars(callbacks):
            callbacks.on_train_begin = partial(self._before_all, weakref.ref(callbacks))

    def _before_all(self, listed: Callable[[], Any], logs: Any = None) -> None:
        callbacks = listed()  # weakly, since the list holds this method
        with self._csv_files.kept(callbacks.callbacks):
            type(callbacks).on_train_begin(callbacks, logs)

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("fit", self._train)

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("evaluate", self._pass)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict", self._pass)

    def _begin(self, task: str, run: Callable[[_private.Call], None]) -> None:
        call = _private.call_in_progress(self.model, task)
        if call is None:
            raise ConfigError("Pass HookCallback in the callbacks of fit, evaluate or predict.")
        listed = call.callbacks.callbacks
        if sum(isinstance(it, HookCallback) for it in listed) != 1:
            raise ConfigError("A call takes one HookCallback. Give it all the hooks.")
        fit, trainer = self._fit, self._trainers.current
        if fit is not None and fit.is_validating and call.callbacks is fit.call.callbacks:
            run = fit.run_validation_pass
        elif trainer is not None and trainer.task is not None:
            raise ConfigError(
                f"This HookCallback is already running in {trainer.task}. Leave it out of "
                f"the inner {task}, or use trainer.evaluate from a hook."
            )
        listed.append(_Last(listed, partial(run, call)))

    def _pass(self, call: _private.Call) -> None:
        self._result.notice_edits(self.model)
        host = KerasHost(self.model, call, self._trainers)
        host.run_alone(self._eval_name)

    def _train(self, call: _private.Call) -> None:
        self._result.take_back(self.model)
        self._fit = fit = Fit(self.model, call, self._trainers, self._options, self._csv_files)
        try:
            fit.run()
        finally:
            self._fit = None
        tell, scope = call.callbacks.on_train_end, ExitStack()

        def on_train_end(logs: Any = None) -> None:
            scope.close()
            self._result.leave(fit.engine)
            tell(fit.last_logs)

        scope.enter_context(_private.without_epochs(self.model, call.arguments["epochs"]))
        scope.enter_context(replaced([(call.callbacks, "on_train_end", on_train_end)]))


class _Last(keras.callbacks.Callback):  # type: ignore[misc]
    """Joins the list while Keras is telling it of a beginning, and so acts after all the others."""

    def __init__(self, listed: list[Any], run: Callable[[], None]) -> None:
        super().__init__()
        self._listed, self._run = listed, run

    def on_train_begin(self, logs: Any = None) -> None:
        self._listed.remove(self)
        self._run()

    on_test_begin = on_predict_begin = on_train_begin
