"""Putting a trainer's state back after a trial."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from hookcore._contracts.contents import WEIGHTS
from hookcore._contracts.errors import ConfigError, NonFiniteError
from hookcore._contracts.protocols import Engine
from hookcore._data.generators import Generators
from hookcore._data.parts import parts_of
from hookcore._data.sources import is_one_shot, unwrapped
from hookcore._state.layers import floats_of, set_floats
from hookcore._state.own_generators import OWN_GENERATORS
from hookcore._state.registry import Registry, fixed
from hookcore._state.run_state import RunState

_RESTORED = ("optimizers", WEIGHTS, "model", "reshaped", "rates", OWN_GENERATORS)


@contextmanager
def kept_as_it_is(state: RunState, registry: Registry) -> Iterator[None]:
    """All that a checkpoint would hold, from copies in memory."""
    model, tensors = state.engine.weights, state.engine.tensors
    state.own_generators.find()
    parts = fixed(registry.present(_RESTORED, ("hooks", "registered")), tensors, whole=True)
    flags, modes, values = model.trainable(), model.modes(), dict(state.values.view)
    floats, metrics = floats_of(model), None
    with suppress(NonFiniteError):  # it was raised by the call in which it happened
        metrics = state.metrics.state_dict()
    owners = [*state.steered.values(), *state.optimizers.rates.values(), state.optimizers]
    owners += [
        state.layer_floats,
        state.progress,
        state.requests,
        state.data,
        state.identity,
        state.weights,
        state.weights.left_out,
        state,
    ]
    put_back = [_attributes_of(it) for it in owners]
    try:
        with state.random.forked():
            yield
    finally:
        model.set_modes(modes)
        model.set_trainable(flags)
        set_floats(model, dict(floats.items() - floats_of(model).items()))
        state.weights.conform(parts[WEIGHTS], parts.pop("reshaped"))
        state.weights.expect((), ())
        state.weights.left_out.begin(leaves_out=False)
        registry.restore(parts, "The state from before the trial", checks=False)
        state.values.replace(values)
        state.metrics.reset() if metrics is None else state.metrics.load_state_dict(metrics)
        for call in put_back:
            call()


@contextmanager
def data_kept_as_it_is(datasets: list[Any], engine: Engine) -> Iterator[None]:
    """Their generators, counters and orders, and their own state if they have any."""
    if spent := next(filter(is_one_shot, datasets), None):
        raise ConfigError(
            f"dry_run, find_lr or replay would use up this {type(spent).__name__}, which cannot "
            "start again. Pass a list or a loader."
        )
    parts = [
        part for data in datasets for part in parts_of(unwrapped(data)) if hasattr(part, "__dict__")
    ]
    with ExitStack() as undo:
        generators = Generators(parts, engine)
        undo.callback(generators.set, generators.get())
        for part in parts:
            # A StatefulDataLoader would start its workers to answer, and keeps all in attributes.
            if hasattr(part, "load_state_dict") and not hasattr(part, "num_workers"):
                undo.callback(part.load_state_dict, copy.deepcopy(part.state_dict()))
            undo.callback(_attributes_of(part))
        yield


def _attributes_of(owner: Any) -> Callable[[], None]:
    """What puts its attributes back, and the contents of its lists, dicts and arrays of indices."""
    attributes = dict(vars(owner))
    contents = [
        (it, it.copy())
        for it in attributes.values()
        if type(it) in (list, dict, set)
        or (type(it).__name__ == "ndarray" and it.ndim == 1 and it.flags.writeable)
    ]

    def put_back() -> None:
        vars(owner).clear()
        vars(owner).update(attributes)
        for container, before in contents:
            if isinstance(container, dict | set):
                container.clear()
                container.update(before)
            else:
                container[:] = before

    return put_back
