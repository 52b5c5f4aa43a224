"""Keras as a host, and its `evaluate` and `predict`.

Callbacks alone cannot do this: they see no batch, no step's own loss and no exception, and cannot
start in the middle of an epoch. So the loop over batches is made here, with the model's own steps
and with every event for the call's other callbacks. Keras' loop is then left nothing to compute.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import keras
import numpy as np

from hookcore import Hook, UnsupportedError
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import Logs, Outputs, outputs_from, replaced
from hookcore.backends.keras._data import KerasData
from hookcore.backends.keras._engine import KerasEngine
from hookcore.backends.keras._optimizer import has_schedule, innermost, optimizers_of
from hookcore.engine import Engine, EngineOptions
from hookcore.hooks import EvalHook
from hookcore.hosts import Concern, Host, Trainers

_SET_THE_RATE = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


def samples_in(batch: Any) -> int:
    """As Keras counts them, by the first of the inputs."""
    if type(batch) is tuple and (shape := getattr(batch[0], "shape", None)):
        return int(shape[0])
    while isinstance(batch, tuple | list | dict):
        parts = batch.values() if isinstance(batch, dict) else batch
        batch = next((it for it in parts if it is not None), None)
    return int(next(iter(getattr(batch, "shape", ())), 1))


class KerasHost(Host):
    """One call of `evaluate` or `predict`, and what `fit` shares with those."""

    name = "Keras"
    outputs_advice = (
        'Hooks get "loss", "y_true", and "y_pred" or the entries of a dict that the model returns.'
    )
    engine: KerasEngine

    def __init__(self, model: Any, call: _private.Call, trainers: Trainers) -> None:
        _private.check(model, call)
        if keras.distribution.distribution() is not None:
            raise UnsupportedError(
                "HookCallback runs in Keras on one device, and a keras.distribution is set. On "
                "several, use hookcore's Trainer."
            )
        self.model, self.call, self.trainers = model, call, trainers
        optimizers = optimizers_of(model)
        is_scheduled = any(map(has_schedule, innermost(optimizers))) or any(
            isinstance(it, _SET_THE_RATE) for it in call.callbacks.callbacks
        )
        always = [Concern.UPDATE, Concern.SEEDING, Concern.LOGS]
        self.owns = frozenset(always + [Concern.SCHEDULE] * is_scheduled)
        self.bridge = trainers.bridge(
            self, model, optimizers[:1], is_fit=call.task == "fit", built_for=optimizers[1:]
        )
        self.trainer, self.engine = self.bridge.trainer, self.bridge.engine  # type: ignore[assignment]
        self.engine.weights.refresh()
        self.engine.backend.begin_call(optimizers)
        self.means: dict[str, float] = {}
        """Of the latest evaluation, with those of the hooks."""

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return KerasEngine(model)

    def default_hooks(self, given: Sequence[Any]) -> list[Hook]:
        """Keras says when to validate, and an `EvalHook` of the user's adds to that."""
        return [] if any(isinstance(it, EvalHook) for it in given) else [EvalHook(None)]

    def evaluate_batch(self, model: Any, batch: Any) -> Any:
        """The loss that the model was compiled with, outside Keras' metrics."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=False)
        noted = {"y_pred": y_pred, "loss": _private.loss_of(model, x, y, y_pred, sample_weight)}
        return with_targets(outputs_from(noted, with_predictions=True), batch)

    def leaving_no_trace(self) -> AbstractContextManager[object]:
        weights = self.engine.weights
        carried = weights.recurrent_states().values()
        return weights.keeping([*weights.seeds(), *carried, *self.model.metrics_variables])

    def evaluate(self) -> object:
        raise UnsupportedError("Only Keras' fit has validation data.")

    def stop(self) -> None:
        return None

    def log(self, values: Mapping[str, Any]) -> None:
        return None

    def run_alone(self, eval_name: str) -> None:
        with self.bridge.closing():
            self.bridge.open(self.call.task)
            result = self.run_pass(self.call, eval_name)
        self.hand_over(self.call, result)

    def run_pass(self, call: _private.Call, name: str) -> Any:
        """Returns the call's result: the logs, or all predictions."""
        model, run, backend = self.model, self.bridge.run, self.engine.backend
        is_test, data, callbacks = call.task == "evaluate", KerasData(call.iterator), call.callbacks
        results: list[Any] = []
        logs: Logs = {}
        self.bridge.begin_pass("val" if is_test else "predict", name, data.length)
        if is_test:
            model.reset_metrics()
        for index, batch in enumerate(_one_epoch(call.iterator)):
            run.begin_iter(batches=[batch])
            batch = self.trainer.batch
            if is_test:
                callbacks.on_test_batch_begin(index)
                logs, outputs = backend.test(batch)
                run.record(with_targets(outputs, batch), samples=samples_in(batch))
                callbacks.on_test_batch_end(index, logs)
            else:
                callbacks.on_predict_batch_begin(index)
                results.append(backend.predict(batch))
                if not (index or self.engine.weights.variables):  # this step has built the model
                    self.engine.weights.refresh()
                run.record(results[-1])
                callbacks.on_predict_batch_end(index, {"outputs": results[-1]})
            run.end_iter()
            if model.stop_evaluating if is_test else model.stop_predicting:
                break
        if not is_test:
            self.bridge.end_pass()
            return keras.tree.map_structure(self._joined, *results)
        logs = _private.final_logs(model, logs)
        self.means = self.bridge.end_pass(self.numbers_in(logs))
        return logs

    def _joined(self, *batches: Any) -> Any:
        return np.concatenate(list(map(self.engine.backend.to_host, batches)))

    def numbers_in(self, logs: Logs) -> dict[str, float]:
        scalars = self.scalars_in(logs)
        return dict(zip(scalars, self.engine.tensors.read([[*scalars.values()]])[0], strict=True))

    def scalars_in(self, logs: Logs) -> Logs:
        """A metric may also have a value for each class."""
        found: Logs = {}
        for name, value in logs.items():
            if isinstance(value, dict):
                found |= self.scalars_in(value)
            elif not getattr(value, "ndim", 0) and not isinstance(value, str | list):
                found[name] = value
        return found

    def hand_over(self, call: _private.Call, result: Any) -> None:
        """Leave Keras' loop one step, which gives `result` and of which no callback hears."""
        kind, scope = "test" if call.task == "evaluate" else "predict", ExitStack()
        tell_of_end = getattr(call.callbacks, f"on_{kind}_end")

        def step(*arguments: Any) -> Any:  # on JAX it takes and returns the variables' values too
            return (result, arguments[0]) if arguments[1:] else result

        def nothing(*arguments: Any) -> None:
            return None

        def end(*arguments: Any) -> None:
            scope.close()
            tell_of_end(*arguments)

        events = {"batch_begin": nothing, "batch_end": nothing, "end": end}
        of_callbacks = [(call.callbacks, f"on_{kind}_{name}", it) for name, it in events.items()]
        of_model = [(self.model, f"{kind}_function", step), (self.model, "reset_metrics", nothing)]
        scope.enter_context(_private.with_one_step(call.iterator))
        scope.enter_context(replaced([*of_callbacks, *of_model]))


def with_targets(outputs: Outputs, batch: Any) -> Outputs:
    if outputs.keys() <= {"loss"} or not (isinstance(batch, tuple | list) and len(batch) > 1):
        return outputs
    has_predictions = any(getattr(it, "ndim", 1) for it in outputs.values())
    return {"y_true": batch[1], **outputs} if has_predictions else outputs


def _one_epoch(iterator: Any) -> Iterator[Any]:
    """The batches of Keras' `EpochIterator`: in a list on PyTorch, and to be drawn on JAX."""
    with iterator.catch_stop_iteration():
        for _, _, batches in iterator:
            yield next(iter(batches))
