"""Every use of the private API of the auto-parallel Engine.

tests/backends/paddle/hosts/test_engine.py runs each in a real Engine.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.distributed.auto_parallel.static import callbacks as auto_callbacks
from paddle.distributed.fleet import auto
from paddle.hapi.callbacks import CallbackList
from paddle.io.dataloader.flat import _flatten_batch

from hookcore.hosts import require_names

_LOADER_OF = {
    "fit": "train_dataloader",
    "evaluate": "valid_dataloader",
    "predict": "test_dataloader",
}


class Call(NamedTuple):
    """The Engine's call of `fit`, `evaluate` or `predict` that is setting up its callbacks."""

    task: str
    callbacks: Any
    """Its `CallbackList`."""
    variables: dict[str, Any]
    """Its arguments, and the list `outputs` that `predict` returns."""
    data: Any
    """The `DataLoader` that it has built."""


History = auto_callbacks.History
STOCK_STEPPERS = (paddle.callbacks.LRScheduler, auto_callbacks.LRSchedulerAuto)
"""The callbacks that `Model` and the Engine add to step the optimizer's scheduler."""


def is_engine(model: Any) -> bool:
    return isinstance(model, auto.Engine)


def check(engine: Any) -> None:
    names = ("_in_pir_mode", "_model", "_strategy", "_has_prepared", "_dist_contexts", "_mode")
    require_names(engine, names, f"the Engine of Paddle {paddle.__version__}", "3.3")


def is_engines_own(callback: Any) -> bool:
    return any(it.__module__ == auto_callbacks.__name__ for it in type(callback).__mro__)


def call_in_progress(engine: Any) -> Call | None:
    """From a callback's `set_params`, by the callers' variables."""
    frame, callbacks = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        own, task = frame.f_locals, frame.f_code.co_name
        if callbacks is None and isinstance(own.get("self"), CallbackList):
            callbacks = own["self"]
        if callbacks and own.get("self") is engine and _LOADER_OF.get(task) in own:
            return Call(task, callbacks, dict(own), own[_LOADER_OF[task]]._dataloader)
    return None


def leave_no_batches(call: Call) -> None:
    call.variables[_LOADER_OF[call.task]]._dataloader = ()


def uses_pir(engine: Any) -> bool:
    return bool(engine._in_pir_mode)


def network_of(engine: Any) -> Any:
    return engine._model


def parts_of_a_batch(engine: Any) -> int:
    return 1 if engine._strategy.pipeline.enable else int(engine._acc_steps)


def metric_names(engine: Any) -> list[str]:
    return list(engine._metrics_name())


def program_of(engine: Any, mode: str) -> Any:
    """This rank's program for "train", "eval" or "predict"; None if it has not been built."""
    if not engine._has_prepared[mode]:
        return None
    return engine._dist_contexts[mode].dist_main_programs[engine._cur_rank]


def prepare(engine: Any, mode: str) -> None:
    """Build the program for `mode`, for inputs like those of the last one built."""
    if not engine._has_prepared[mode]:
        before, engine._mode = engine._mode, mode
        engine._prepare_program(mode)
        engine._mode = before


def validation_loader(engine: Any, call: Call) -> Any:
    """What the Engine builds for each evaluation inside `fit`; None without `valid_data`."""
    given = call.variables
    if not (data := given["valid_data"]):
        return None
    if not engine._has_prepared["eval"]:
        specs = engine._prepare_data_spec(data, given["valid_sample_split"], given["batch_size"])
        engine._inputs_spec, engine._labels_spec = specs
        prepare(engine, "eval")
    engine.to_mode("eval")
    loader = engine._prepare_dataloader(
        data, False, given["local_batch_size"], collate_fn=given["collate_fn"]
    )
    engine.to_mode("train")
    return loader._dataloader


def run(engine: Any, mode: str, batch: Any) -> dict[str, Any]:
    """Run the program of `mode` on one batch, and return the Engine's logs."""
    inputs = engine._dist_contexts[mode].serial_feed_vars
    names = [it.name for it in inputs["inputs"] + inputs["labels"]]
    # A prediction's batch may have labels that its program does not read.
    feed = dict(zip(names, _flatten_batch(batch)[0], strict=False))
    before = engine._mode
    try:
        return dict(engine.run(feed=feed, mode=mode))
    finally:
        engine._mode = before


def read_variable(scope: Any, name: str) -> Any:
    """A copy of a variable's value; None if it has none yet."""
    variable = scope.find_var(name)
    is_set = variable is not None and variable.get_tensor()._is_initialized()
    return np.array(variable.get_tensor()) if is_set else None


def write_variable(scope: Any, name: str, value: Any) -> None:
    tensor = scope.find_var(name).get_tensor()
    place = paddle.framework._current_expected_place_()
    tensor.set(
        np.array(value, order="C"), paddle.CPUPlace() if tensor._place().is_cpu_place() else place
    )


def report_rate(optimizer: Any, rate: float) -> None:
    """`set_lr` would look for the rate's variable in the default program, not the Engine's."""
    optimizer._learning_rate = rate
