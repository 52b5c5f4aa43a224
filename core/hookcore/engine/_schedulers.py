"""PyTorch's and Paddle's schedulers, and those that people write in their likeness."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.protocols import Scheduler
from hookcore._contracts.refusals import plateau_scheduler
from hookcore.engine._attributes import Attributes, data_only, with_objects
from hookcore.engine._eager import EagerTensors

_OURS = "kept by hookcore"


class SchedulerState:
    """All that a scheduler keeps, in its `state_dict` or outside it."""

    def __init__(self, native: Any, tensors: EagerTensors) -> None:
        self._native, self._is_tensor, self._count = native, tensors.is_tensor, 0
        self._attributes = Attributes(native, tensors, dict, _is_an_optimizer)

    def state_dict(self) -> Any:
        own = data_only(self._native.state_dict(), self._is_tensor)
        ours = {"count": self._count, "attributes": self._attributes.state_dict()}
        return {**own, _OURS: ours} if isinstance(own, dict) else {_OURS: {**ours, "own": own}}

    def load_state_dict(self, state: Any) -> None:
        native, ours = self._native, None
        if isinstance(state, dict) and _OURS in state:
            ours, state = state[_OURS], {key: it for key, it in state.items() if key != _OURS}
            state = ours.get("own", state)
        load = getattr(native, "load_state_dict", None) or native.set_state_dict
        with warnings.catch_warnings():  # Paddle's LinearWarmup gives this for its own state
            warnings.filterwarnings("ignore", "There are some unused values")
            load(with_objects(state, native.state_dict(), self._is_tensor))
        if ours is not None:
            self._count = ours["count"]
            self._attributes.load_state_dict(ours["attributes"])


class EagerScheduler(SchedulerState):
    """Gives `step` the count if it asks for one."""

    def __init__(self, native: Any, tensors: EagerTensors) -> None:
        super().__init__(native, tensors)
        # timm's have one method for each unit, and the other does nothing.
        by_update = getattr(native, "t_in_epochs", True) is False
        self._step = native.step_update if by_update else native.step
        self._needed = [
            it.name
            for it in inspect.signature(self._step).parameters.values()
            if it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
        ]

    def check(self) -> "EagerScheduler":
        if any(word in name for name in self._needed for word in ("metric", "loss", "score")):
            raise plateau_scheduler(self._native)
        if self._needed[1:]:
            raise ConfigError(
                f"{type(self._native).__name__}.step needs {', '.join(self._needed)}, and LrHook "
                "can give it only the count. Use LrHook(factor=...), or step it from a hook."
            )
        return self

    def step(self) -> None:
        self._count += 1
        self._step(self._count) if self._needed else self._step()


def _is_an_optimizer(holder: Any, name: str, value: Any) -> bool:
    return hasattr(value, "param_groups") or hasattr(value, "clear_grad")


class Schedulers:
    """One for each of several optimizers."""

    def __init__(self, each: Sequence[Scheduler]) -> None:
        self._each = each

    def step(self) -> None:
        for scheduler in self._each:
            scheduler.step()

    def state_dict(self) -> Any:
        return [it.state_dict() for it in self._each]

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, list) or len(state) != len(self._each):
            raise CheckpointError(f"The saved run did not have these {len(self._each)} schedulers.")
        for scheduler, own in zip(self._each, state, strict=True):
            scheduler.load_state_dict(own)
