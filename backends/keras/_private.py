"""Every use of Keras' private API. tests/backends/keras/test_private.py pins each."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
from keras.src.backend.common import global_state
from keras.src.trainers import data_adapters

from hookcore.hosts import patched, require_names

_HOST, _TESTED = f"Keras {keras.__version__}", "3.16"
_GLOBAL_SEEDS = "global_seed_generator"
_OF_EVERY_CALL = ("callbacks", "epoch_iterator")
_OF_FIT = (
    *("epochs", "initial_epoch", "batch_size", "validation_data", "validation_steps"),
    *("validation_batch_size", "validation_freq"),
)

DataAdapter = data_adapters.data_adapter.DataAdapter
"""For the conformance kit, whose batches have any form."""
CHECKPOINT_PROGRESS = ("_batches_seen_since_last_saving", "_last_batch_seen", "_current_epoch")
"""Where `ModelCheckpoint` counts towards its next save."""
SWAP_PROGRESS = ("_ema_weights_in_model",)
"""Where `SwapEMAWeights` notes which weights the model has."""
RATE_METHOD = "_get_current_learning_rate"
"""What every update of an optimizer takes its learning rate from."""


class Call(NamedTuple):
    """The call of `fit`, `evaluate` or `predict` that is about to start its loop."""

    task: str
    callbacks: Any
    """Its `CallbackList`."""
    iterator: Any
    """Its `EpochIterator`."""
    arguments: dict[str, Any]
    """For `fit`, those that concern epochs and validation."""


def call_in_progress(model: Any, task: str) -> Call | None:
    """Keras tells callbacks none of this, so it is read from the callers' variables."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
        if is_keras and frame.f_code.co_name == task and frame.f_locals.get("self") is model:
            own, names = frame.f_locals, _OF_FIT if task == "fit" else ()
            variables = type("Variables", (), dict.fromkeys(own))
            require_names(variables, _OF_EVERY_CALL + names, f"{task} of {_HOST}", _TESTED)
            arguments = {name: own[name] for name in names}
            return Call(task, own["callbacks"], own["epoch_iterator"], arguments)
    return None


def list_in_progress() -> Any:
    """Within a callback's `set_model`, the `CallbackList` that is calling it, if one is."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is keras.callbacks.CallbackList.set_model.__code__:
            return frame.f_locals["self"]
    return None


def check(model: Any, call: Call) -> None:
    of_model = ("_initial_epoch", "_should_eval", "_get_metrics_result_or_logs", "_layers")
    of_layers = ("_trainable_variables", "_non_trainable_variables", "_seed_generators")
    require_names(model, (*of_model, *of_layers, "_compute_loss"), _HOST, _TESTED)
    require_names(call.iterator, ("_get_iterator", "_enumerate_iterator"), _HOST, _TESTED)
    adapter = call.iterator.data_adapter
    of_adapters = {
        data_adapters.ArrayDataAdapter: ("_epoch", "_inputs", "_shuffle", "_num_samples"),
        data_adapters.PyDatasetAdapter: ("_epoch", "_within_epoch", "py_dataset", "enqueuer"),
        data_adapters.TorchDataLoaderAdapter: ("_epoch", "_dataloader"),
    }
    require_names(adapter, of_adapters.get(type(adapter), ()), _HOST, _TESTED)
    if isinstance(optimizer := getattr(model, "optimizer", None), keras.Optimizer):
        names = ("_learning_rate", "_iterations", "_trainable_variables", RATE_METHOD)
        require_names(optimizer, names, _HOST, _TESTED)


# Keras' own loops


def without_epochs(model: Any, epochs: int) -> AbstractContextManager[object]:
    """Inside, `fit` finds that it has no epoch left."""
    return patched(model, "_initial_epoch", epochs)


def with_one_step(iterator: Any) -> AbstractContextManager[object]:
    """Inside, the loop of `evaluate` or `predict` makes one step, and reads no data."""
    return patched(iterator, "_enumerate_iterator", lambda: iter([(0, 0, iter([None]))]))


def is_validated(model: Any, epoch: int, frequency: Any) -> bool:
    return bool(model._should_eval(epoch, frequency))


def final_logs(model: Any, logs: Any) -> dict[str, Any]:
    """Of an epoch or an evaluation whose last step has given `logs`."""
    return dict(model._get_metrics_result_or_logs(logs))


def evaluate_in_fit(model: Any, iterator: Any, **arguments: Any) -> dict[str, Any]:
    """Call `model.evaluate` as `fit` does, which builds the iterator only once."""
    model._eval_epoch_iterator = iterator
    return dict(model.evaluate(**arguments, return_dict=True, _use_cached_eval_dataset=True))


def loss_of(model: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
    """`compute_loss` in evaluation, whether or not it takes `training`."""
    return model._compute_loss(x, y, y_pred, sample_weight, training=False)


# Data


def batches_of(iterator: Any) -> Iterator[Any]:
    """One pass over the data, on the device. Its order follows from `order_of` the adapter."""
    batches: Iterator[Any] = iter(iterator._get_iterator())
    return batches


def order_of(adapter: Any) -> int:
    """The count of epochs by which an adapter seeds its shuffling."""
    return int(getattr(adapter, "_epoch", 0))


def set_order(adapter: Any, count: int) -> None:
    if hasattr(adapter, "_epoch"):
        adapter._epoch = count
    if isinstance(adapter, data_adapters.TorchDataLoaderAdapter):
        adapter.on_epoch_begin()  # which does nothing but give the count to the sampler


def leave_epoch(adapter: Any) -> None:
    """Stop a `PyDataset`'s workers and drop what they have read, without `on_epoch_end`."""
    if isinstance(adapter, data_adapters.PyDatasetAdapter):
        adapter._within_epoch = False
        if (workers := adapter.enqueuer) is not None:
            workers.stop()
            if adapter.num_batches is not None:
                workers.ready_queue.queue.clear()


def is_shared(adapter: Any) -> bool:
    """Whether two passes at a time would take each other's batches."""
    return is_generator(adapter) or getattr(adapter, "enqueuer", None) is not None


def arrays_of(adapter: Any) -> Any:
    """`(x, y, sample_weight)` as far as they are given; None for data of another kind."""
    return adapter._inputs if isinstance(adapter, data_adapters.ArrayDataAdapter) else None


def dataset_of(adapter: Any) -> Any:
    """The `PyDataset`, the `DataLoader` or the grain dataset; None for data of another kind."""
    held = (getattr(adapter, it, None) for it in ("py_dataset", "_dataloader", "_dataset"))
    return next((it for it in held if it is not None), None)


def is_generator(adapter: Any) -> bool:
    return isinstance(adapter, data_adapters.GeneratorDataAdapter)


def is_shuffled(adapter: Any) -> Any:
    return getattr(adapter, "_shuffle", getattr(adapter, "shuffle", False))


# Variables


def sublayers(layer: Any) -> list[Any]:
    return list(layer._layers)


def own_variables(layer: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Its parameters, frozen or not; its other weights; and the states of its seed generators."""
    seeds = [it.state for it in layer._seed_generators]
    return list(layer._trainable_variables), list(layer._non_trainable_variables), seeds


def values_of(variables: list[Any]) -> list[Any]:
    """`value` of each, outside any scope, in a fifth of the time."""
    return [it._value for it in variables]


def set_values(variables: list[Any], values: list[Any]) -> None:
    """`assign` of JAX arrays that are known to fit, without its conversions."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def version_of(tensor: Any) -> int:
    """It changes whenever a PyTorch tensor is written to. JAX's arrays never are."""
    return int(getattr(tensor, "_version", 0))


def global_seeds(*, create: bool = False) -> Any:
    """The variable from which `keras.random` draws without a seed, once it has done so."""
    if create and global_state.get_global_attribute(_GLOBAL_SEEDS) is None:
        global_state.set_global_attribute(_GLOBAL_SEEDS, keras.random.SeedGenerator(0))
    return getattr(global_state.get_global_attribute(_GLOBAL_SEEDS), "state", None)


def forget_global_seeds() -> None:
    global_state.set_global_attribute(_GLOBAL_SEEDS, None)


# Optimizers


def rate_of(optimizer: Any) -> Any:
    """A variable, a `LearningRateSchedule`, or a function without arguments."""
    return optimizer._learning_rate


def steps_of(optimizer: Any) -> Any:
    """The variable that its schedule is called with. It counts accumulated steps too."""
    return optimizer._iterations


def trained_by(optimizer: Any) -> list[Any]:
    """The variables that it was built for."""
    return list(optimizer._trainable_variables)
