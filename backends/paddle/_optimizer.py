"""An optimizer's state by the model's own parameter names."""

import copy
from typing import Any

from hookcore import CheckpointError
from hookcore.backends.paddle import _private
from hookcore.checks import abridge
from hookcore.engine import EagerTensors

Names = dict[int, str]
"""Each parameter's name, by its `id`."""


def save(optimizer: Any, names: Names) -> dict[str, Any]:
    scheduler = _private.owned_scheduler(optimizer)
    return {
        "state": {
            names[id(it)]: _private.optimizer_slots(optimizer, it)
            for it in _private.optimizer_parameters(optimizer)
        },
        "lr": optimizer.get_lr(),
        "scheduler": None if scheduler is None else scheduler.state_dict(),
    }


def check(names: Names, saved: dict[str, Any]) -> None:
    if others := saved["state"].keys() ^ set(names.values()):
        raise CheckpointError(f"Only one of the two optimizers holds {abridge(others)}.")


def load(optimizer: Any, names: Names, saved: dict[str, Any], tensors: EagerTensors) -> None:
    parameters = [
        it for it in _private.optimizer_parameters(optimizer) if saved["state"][names[id(it)]]
    ]
    _private.forget_optimizer_slots(optimizer)
    _private.create_optimizer_slots(optimizer, parameters)
    for parameter in parameters:
        name = names[id(parameter)]
        slots, values = _private.optimizer_slots(optimizer, parameter), saved["state"][name]
        if slots.keys() != values.keys():
            raise CheckpointError(
                f"For {name} the saved optimizer has {sorted(values)}, and this one has "
                f"{sorted(slots)}. Build it with the options that it had."
            )
        for kind, slot in slots.items():
            tensors.copy_into(slot, values[kind])
    scheduler = _private.owned_scheduler(optimizer)
    if scheduler is None:
        optimizer.set_lr(float(saved["lr"]))
    elif saved["scheduler"] is not None:
        scheduler.set_state_dict(copy.deepcopy(saved["scheduler"]))


class OptimizerState:
    """For `register_state`: an optimizer whose parameters are known by their order."""

    def __init__(self, optimizer: Any, tensors: EagerTensors) -> None:
        self._optimizer, self._tensors = optimizer, tensors

    def _names(self) -> Names:
        parameters = _private.optimizer_parameters(self._optimizer)
        return {id(it): f"#{at}" for at, it in enumerate(parameters)}

    def state_dict(self) -> Any:
        return save(self._optimizer, self._names())

    def load_state_dict(self, state: Any) -> None:
        check(self._names(), state)
        load(self._optimizer, self._names(), state, self._tensors)


class LayerState:
    """Anything with Paddle's `set_state_dict`, which reports a mismatch only in its result."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def state_dict(self) -> Any:
        return dict(self._thing.state_dict())

    def load_state_dict(self, state: Any) -> None:
        missing, unexpected = self._thing.set_state_dict(dict(state)) or ((), ())
        if missing or unexpected:
            raise CheckpointError(
                f"The saved state does not fit this {type(self._thing).__name__}: "
                f"{abridge({*missing, *unexpected})}."
            )
