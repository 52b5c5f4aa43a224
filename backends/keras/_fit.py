"""One call of Keras' `fit`. hookcore reads its data, and writes its own checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import keras

from hookcore import ConfigError, Every, NonFiniteError, UnsupportedError
from hookcore._data.random_state import RandomState
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import Logs, Outputs, Update, replaced
from hookcore.backends.keras._csv import CsvFiles
from hookcore.backends.keras._data import KerasData
from hookcore.backends.keras._host import KerasHost, samples_in, with_targets
from hookcore.backends.keras._optimizer import KerasStep
from hookcore.backends.keras._state import FitState
from hookcore.hooks import EvalHook, ProbeDataHook
from hookcore.hosts import Concern, Trainers


class Options(NamedTuple):
    """Those of `HookCallback` that concern one `fit`."""

    resume: Any
    max_iters: int | None


def _listens_to_steps(callbacks: Any) -> bool:
    """Keras reads each step's logs from the device for its callbacks, even if none wants them."""
    events = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
    return type(callbacks) is not keras.callbacks.CallbackList or any(
        getattr(getattr(it, event), "__func__", None)
        is not getattr(keras.callbacks.Callback, event)
        for it in callbacks.callbacks
        for event in events
    )


class Fit(KerasHost):
    def __init__(
        self,
        model: Any,
        call: _private.Call,
        trainers: Trainers,
        options: Options,
        csv_files: CsvFiles,
    ) -> None:
        if any(isinstance(it, keras.callbacks.BackupAndRestore) for it in call.callbacks.callbacks):
            raise ConfigError(
                "BackupAndRestore would restore the model but not the hooks. Leave it out: "
                "HookCallback(work_dir=...) saves and resumes all of the run."
            )
        super().__init__(model, call, trainers)
        if self.engine.main_step is None:
            raise ConfigError("fit with HookCallback needs a model compiled with an optimizer.")
        self._step: KerasStep = self.engine.main_step
        self._step.keeps_rates = self._is_scheduled = Concern.SCHEDULE in self.owns
        self._options, self._callbacks, self._csv_files = options, call.callbacks, csv_files
        self._state = self.bridge.kept("Keras", partial(FitState, self.engine))
        self._tells_of_steps = _listens_to_steps(call.callbacks)
        self._batch: Any = None
        self._val_iterator: Any = None
        self.is_validating = self._is_validation_next = False
        self._open_epoch: int | None = None
        """The epoch of which the callbacks have heard the beginning, and not yet the end."""
        self._is_recorded = self._knows_rates = False
        self.last_logs: Logs = {}
        """What the callbacks got at the end of the latest epoch."""

    def run(self) -> None:
        """All of training, from `before_run` to `teardown`."""
        bridge, arguments = self.bridge, self.call.arguments
        try:
            with bridge.closing():
                self._open(arguments["initial_epoch"], arguments["epochs"])
                while not bridge.run.is_over:
                    self._train_epoch()
                if self._open_epoch is not None:  # Keras ends an epoch that was cut short, too
                    self._tell_of_epochs_end(self._open_epoch, self._epoch_logs())
        except NonFiniteError:
            listed, stops = self._callbacks.callbacks, self.model.stop_training
            if not (stops and any(isinstance(it, keras.callbacks.TerminateOnNaN) for it in listed)):
                raise
            self._end_without_hooks()
        self.engine.backend.set_training(False)

    def _end_without_hooks(self) -> None:
        """The run has failed for its hooks, but `TerminateOnNaN` says that `fit` is to return."""
        if (epoch := self._open_epoch) is None:
            return
        logs = self._state.ending[1] if self._state.ending else self._epoch_logs()
        if self._is_validated(epoch):
            scores = _private.evaluate_in_fit(
                self.model, self._val_iterator, verbose=0, **self._val_arguments
            )
            logs |= {f"val_{name}": it for name, it in scores.items()}
        self._tell_of_epochs_end(epoch, logs)

    def _open(self, first_epoch: int, epochs: int) -> None:
        bridge, model, resume = self.bridge, self.model, self._options.resume
        if bridge.has_stage("before_update"):
            self._refuse_partial_gradients()
        self._state.begin_call(list(self._callbacks.callbacks))
        savers = [
            (model, it, partial(self._save_as_evaluated, getattr(model, it)))
            for it in ("save", "save_weights")
        ]
        bridge.patches.enter_context(replaced(savers))
        if self.trainer.work_dir is None and resume == "auto":  # as in Keras, a call starts anew
            resume = "auto" if first_epoch == bridge.finished_epochs else False
        self._describe_validation()
        bridge.open_fit(
            self._validation_data(),
            train_data=KerasData(self.call.iterator, first_epoch),
            max_epochs=epochs,
            max_iters=self._options.max_iters,
            resume=resume,
        )
        bridge.skip_to_epoch(first_epoch)
        self._notice_a_stop()  # a run that a callback has stopped stays stopped
        bridge.boundary(always=True)

    def _describe_validation(self) -> None:
        """Hooks that need a score at an epoch's end look at the `EvalHook`'s interval."""
        frequency = self.call.arguments["validation_freq"]
        for hook in self.trainer.hooks:
            if isinstance(hook, EvalHook) and hook not in self.trainers.hooks:
                hook.every = Every(f"{frequency} epochs") if isinstance(frequency, int) else None

    def _refuse_partial_gradients(self) -> None:
        if self._step.optimizers[1:]:
            raise UnsupportedError(
                "before_update cannot run in a Keras model with several optimizers, since an "
                "iteration then has several updates. Use hookcore's Trainer."
            )
        if any(it.gradient_accumulation_steps for it in self._step.groups):
            raise UnsupportedError(
                "before_update cannot run with gradient_accumulation_steps, since Keras sums the "
                "gradients within its optimizer. Use a larger batch, or hookcore's Trainer."
            )

    def _save_as_evaluated(self, save: Any, *arguments: Any, **options: Any) -> Any:
        with self.trainers.as_evaluated():
            return save(*arguments, **options)

    def log(self, values: Mapping[str, Any]) -> None:
        """They join the logs of Keras' epoch, so that its callbacks can monitor them."""
        for name, value in values.items():
            prefix, _, rest = name.partition("/")
            own = {"train": rest, "val": f"val_{rest}"}.get(prefix, name) if rest else name
            self._state.for_keras[own] = value

    def _notice_a_stop(self) -> None:
        if self.model.stop_training and self.trainer.stop_reason is None:
            self.trainer.request_stop("a Keras callback set stop_training")

    # Training

    def _train_epoch(self) -> None:
        bridge, run, trainer = self.bridge, self.bridge.run, self.trainer
        self._begin_epoch()
        step, backend, weights = self._step, self.engine.backend, self.engine.weights
        review = self._review if bridge.shows_gradients else None
        predicts = self._wants_predictions()
        may_skip = isinstance(step.optimizer, keras.optimizers.LossScaleOptimizer) or any(
            it.gradient_accumulation_steps for it in step.groups
        )
        while True:
            bridge.forget_used_rates()
            step.has_stepped = False
            if not (batches := run.next_iter()):
                break
            index, batch = trainer.inner_iter, batches[0]
            self._batch = batch
            if self._tells_of_steps:
                self._callbacks.on_train_batch_begin(index)
            if self._is_scheduled:
                bridge.begin_step()
            update = Update(review, weights.frozen, self._factor, step.scheduled, predicts)
            self._is_recorded, self._knows_rates = False, step.are_rates_known()
            updates = self._updates() if may_skip else None
            logs, outputs = backend.train(batch, update)
            if self._knows_rates:
                step.carry_rates_over()
            step.has_stepped = True
            bridge.end_step()
            if updates is not None:  # the loss scaler has found an overflow, or it accumulates
                bridge.count_skipped(keras.ops.cast(self._updates() == updates, "int32"))
            self._end_iter(index, logs, outputs)
            if run.is_boundary_due and not self._would_evaluate_twice():
                bridge.boundary()
        step.has_stepped = True
        self._end_epoch()

    def _would_evaluate_twice(self) -> bool:
        """Then the boundary after an epoch's last step waits for Keras' own validation."""
        evaluates = self.bridge.is_evaluation_requested or self.trainer.stop_reason is not None
        return evaluates and self._val_iterator is not None and self.trainer.data_exhausted()

    def _wants_predictions(self) -> bool:
        """A step's predictions may be large, and of the built-in hooks only probes read them."""
        return self.bridge.wants_all_outputs or any(
            isinstance(it, ProbeDataHook) or not type(it).__module__.startswith("hookcore.hooks.")
            for it in self.trainer.hooks
            if {"before_update", "after_train_iter", "after_iter"} & set(it.get_triggered_stages())
        )

    def _factor(self) -> float | None:
        return self._step.factor

    def _updates(self) -> Any:
        return self._step.groups[0].iterations + 0  # a copy

    def _review(self, gradients: list[Any], variables: list[Any], outputs: Outputs) -> Any:
        self._record(outputs)
        wanted = self._step.review(gradients, variables, self.bridge.before_update)
        if self._is_scheduled:  # a hook may just have set the first factor
            self.bridge.begin_step()
        self._knows_rates = self._step.are_rates_known()
        return wanted

    def _record(self, outputs: Outputs) -> None:
        batch, self._is_recorded = self._batch, True
        self.bridge.run.record(with_targets(outputs, batch), samples=samples_in(batch))

    def _end_iter(self, index: int, logs: Logs, outputs: Outputs) -> None:
        if not self._is_recorded:
            self._record(outputs)
        self._state.logs = logs = logs or {}
        if others := {name: it for name, it in logs.items() if name not in outputs}:
            scalars = self.scalars_in(others).items()
            self.bridge.record_values({f"train/{name}": it for name, it in scalars})
        if self._tells_of_steps:
            self._callbacks.on_train_batch_end(index, logs)
        self._notice_a_stop()
        self.bridge.end_iter()

    def _begin_epoch(self) -> None:
        bridge, callbacks = self.bridge, self._callbacks
        if not bridge.in_epoch:
            self.model.reset_metrics()
            callbacks.on_epoch_begin(bridge.finished_epochs)
        elif self._open_epoch != self.trainer.epoch:
            self._tell_again_of_epoch(self.trainer.epoch)
        self.engine.backend.set_training(True)
        bridge.begin_epoch()
        self._open_epoch = self.trainer.epoch

    def _tell_again_of_epoch(self, epoch: int) -> None:
        """What callbacks do at its start to anything that is saved is in the checkpoint."""
        of_optimizers = [variable for it in self._step.optimizers for variable in it.variables]
        weights, metrics = self.engine.weights, self.model.metrics_variables
        undo = self._state.snapshot()
        with weights.keeping([*weights.variables.values(), *metrics, *of_optimizers]):
            self._callbacks.on_epoch_begin(epoch)
        undo()

    def _epoch_logs(self) -> dict[str, Any]:
        logs = _private.final_logs(self.model, self._state.logs)
        return dict(keras.tree.map_structure(self._on_host, logs))

    def _on_host(self, value: Any) -> Any:
        if not self.engine.tensors.is_tensor(value):
            return value
        array = self.engine.tensors.to_numpy(value)
        return array if array.ndim else float(array)

    def _is_validated(self, epoch: int) -> bool:
        frequency, has_data = self.call.arguments["validation_freq"], self._val_iterator is not None
        return has_data and _private.is_validated(self.model, epoch, frequency)

    def _end_epoch(self) -> None:
        bridge, epoch = self.bridge, self.trainer.epoch
        logs, self._is_validation_next = self._epoch_logs(), self._is_validated(epoch)
        has_ended = bridge.run.end_epoch(boundary=False)  # unless a stop or a rollback cut it short
        is_due, self._is_validation_next = self._is_validation_next, False
        if not has_ended:
            return
        if is_due and bridge.evaluated_step != self.trainer.step:
            self._state.ending = epoch, logs
            self.trainer.request_eval()
        else:
            self._tell_of_epochs_end(epoch, logs)
        bridge.boundary(always=True)

    def _tell_of_epochs_end(self, epoch: int, logs: Logs) -> None:
        state, self._open_epoch = self._state, None
        self.bridge.send_logs()
        of_hooks, state.for_keras, state.ending = self.numbers_in(state.for_keras), {}, None
        is_validated = self.bridge.evaluated_step == self.trainer.step
        self.last_logs = logs = logs | (state.val_logs if is_validated else {})
        logs |= {name: it for name, it in of_hooks.items() if name not in logs}
        keepers = [
            (it, "on_epoch_end", partial(self._save_as_evaluated, it.on_epoch_end))
            for it in self._callbacks.callbacks
            if isinstance(it, keras.callbacks.EarlyStopping) and it.restore_best_weights
        ]
        self._csv_files.cut_to(range(self.call.arguments["initial_epoch"], epoch))
        with replaced(keepers):
            self._callbacks.on_epoch_end(epoch, logs)
        self._notice_a_stop()

    # Validation

    def _validation_data(self) -> KerasData | None:
        given = self.call.arguments
        if given["validation_data"] is None:
            return None
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
        batch_size = given["validation_batch_size"] or given["batch_size"]
        common = {"x": x, "y": y, "sample_weight": sample_weight, "batch_size": batch_size}
        self._val_arguments = {**common, "steps": given["validation_steps"]}
        self._val_iterator = type(self.call.iterator)(
            **common,
            steps_per_epoch=given["validation_steps"],
            steps_per_execution=self.model.steps_per_execution,
        )
        return KerasData(self._val_iterator)

    def evaluate(self) -> None:
        ending = self._state.ending
        if self._open_epoch is None and ending is not None:  # a resume owes it
            self._tell_again_of_epoch(ending[0])
        undo = self._state.snapshot()
        try:
            self._validate(is_keras_own=ending is not None)
            if ending is not None:
                self.bridge.keep_draws()
                self._tell_of_epochs_end(*ending)
        except BaseException:
            undo()  # the run saves the moment before the validation
            raise

    def evaluate_for_hook(self) -> dict[str, float] | None:
        """It may take the place of Keras' validation, and so must get Keras' metrics too."""
        if self.bridge.in_iter or self.bridge.in_pass or not self.bridge.is_open:
            return None
        is_keras_own, self._is_validation_next = self._is_validation_next, False
        self._validate(is_keras_own=is_keras_own)
        return self.means

    def _validate(self, *, is_keras_own: bool) -> None:
        """Keras' own validation leaves what it would alone. One that a hook has asked for leaves
        nothing, and so may come in the middle of an epoch."""
        with ExitStack() as scope:
            if not is_keras_own:
                scope.enter_context(self.leaving_no_trace())
                scope.enter_context(RandomState(self.engine.random).forked())
            self.is_validating = True
            scope.callback(setattr, self, "is_validating", False)
            logs = _private.evaluate_in_fit(
                self.model, self._val_iterator, callbacks=self._callbacks, **self._val_arguments
            )
        self._state.val_logs = {f"val_{name}": it for name, it in logs.items()}
        self.engine.backend.set_training(True)
        self._notice_a_stop()

    def run_validation_pass(self, call: _private.Call) -> None:
        """For the call of `Model.evaluate` that is made while it `is_validating`."""
        self.hand_over(call, self.run_pass(call, "val"))
