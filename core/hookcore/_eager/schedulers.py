"""PyTorch's and Paddle's schedulers, and those that people write in their likeness."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hookcore._contracts.arguments import signature
from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.protocols import Replayable, Scheduler
from hookcore._contracts.refusals import plateau_scheduler
from hookcore._eager.attributes import Attributes, data_only, with_objects
from hookcore._eager.given_text import with_given_text, without_given_text
from hookcore._eager.model import EagerTensors

_OURS = "kept by hookcore"


class SchedulerState:
    """A scheduler's progress, in its `state_dict` or outside it. Its settings are the script's."""

    def __init__(self, native: Any, tensors: EagerTensors) -> None:
        self._native, self._is_tensor, self._count = native, tensors.is_tensor, 0
        self._kind = type(native).__name__
        self._attributes = Attributes(native, tensors, dict, _is_an_optimizer)
        self._as_built: Any = None
        with suppress(AttributeError):  # it has no state before its first step
            self._as_built = copy.deepcopy(self._own())
        self._attributes_as_built = self._attributes.state_dict()

    def _own(self) -> Any:
        return data_only(self._native.state_dict(), self._is_tensor)

    def state_dict(self) -> Any:
        own, attributes = (
            without_given_text(self._own(), self._as_built),
            self._attributes.state_dict(),
        )
        ours = {"count": self._count, "attributes": attributes, "kind": self._kind}
        return {**own, _OURS: ours} if isinstance(own, dict) else {_OURS: {**ours, "own": own}}

    def load_state_dict(self, state: Any) -> None:
        if not (isinstance(state, dict) and _OURS in state):  # format 1
            return self._load_own(state)
        ours, own = state[_OURS], {key: it for key, it in state.items() if key != _OURS}
        if ours.get("kind", self._kind) != self._kind:  # `replay` brings it there
            self._count = ours["count"]
        elif not ours["count"] == self._count > 0:  # if it is there already, any edit of it stays
            self._load_own(with_given_text(ours.get("own", own), self._as_built))
            self._attributes.load_state_dict(ours["attributes"])
            self._count = ours["count"]

    def _load_own(self, state: Any) -> None:
        native = self._native
        load = getattr(native, "load_state_dict", None) or native.set_state_dict
        with warnings.catch_warnings():  # Paddle's LinearWarmup gives this for its own state
            warnings.filterwarnings("ignore", "There are some unused values")
            load(with_objects(state, native.state_dict(), self._is_tensor))

    def settings(self) -> dict[str, Any]:
        return {"kind": self._kind, **self._attributes.settings()}

    def can_replay(self) -> bool:
        """Not if someone else steps it."""
        return self._count > 0

    def replay(self) -> None:
        count, self._count = self._count, 0
        if self._as_built is not None:
            self._load_own(copy.deepcopy(self._as_built))
        self._attributes.load_state_dict(self._attributes_as_built)
        with warnings.catch_warnings(action="ignore"):  # of steps without an update
            for _ in range(count):
                self.step()

    def step(self) -> None:
        self._native.step()


class EagerScheduler(SchedulerState):
    """Gives `step` the count if it asks for one."""

    def __init__(self, native: Any, tensors: EagerTensors) -> None:
        super().__init__(native, tensors)
        # timm's have one method for each unit, and the other does nothing.
        by_update = getattr(native, "t_in_epochs", True) is False
        self._step = native.step_update if by_update else native.step
        self._needed = [
            it.name
            for it in signature(self._step).parameters.values()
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

    def _replayable(self) -> list[Replayable]:
        return [it for it in self._each if isinstance(it, Replayable)]

    def settings(self) -> dict[str, Any]:
        each = enumerate(self._replayable())
        return {
            f"{name} of scheduler {at + 1}": it
            for at, own in each
            for name, it in own.settings().items()
        }

    def can_replay(self) -> bool:
        return all(it.can_replay() for it in self._replayable())

    def replay(self) -> None:
        for scheduler in self._replayable():
            scheduler.replay()

    def state_dict(self) -> Any:
        return [it.state_dict() for it in self._each]

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, list) or len(state) != len(self._each):
            raise CheckpointError(f"The saved run did not have these {len(self._each)} schedulers.")
        for scheduler, own in zip(self._each, state, strict=True):
            scheduler.load_state_dict(own)
