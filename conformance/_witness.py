"""Watching what one hook holds, and which of it the hook uses, stage by stage."""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hookcore import BaseTrainer, Hook
from hookcore._hook.base import FALLS_THROUGH_TO
from hookcore._run.run import run_of

_COMPARED = [*(it for it in FALLS_THROUGH_TO if "_predict_" not in it), "after_run"]
# What a hook does here depends by nature on whether and when the run was saved.
_EXEMPT = ["after_resume", "after_checkpoint"]
_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_DEEPEST = 8


def frozen(value: Any, trainer: BaseTrainer, depth: int = 0) -> Any:
    """A copy of `value` that can be compared. What cannot be looked into is its type's name."""
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        return value
    inner = partial(frozen, trainer=trainer, depth=depth + 1)
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        return np.array(trainer.to_numpy(value))
    if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        return repr(value.__reduce__()[2] or getattr(value, "bit_generator").state)  # noqa: B009
    if depth < _DEEPEST:
        if isinstance(value, Mapping):
            return {repr(key): inner(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [inner(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if _is_the_users(type(value)) and hasattr(value, "__dict__"):
            return inner(vars(value))
    return type(value).__name__


def _is_the_users(kind: type) -> bool:
    """A library's objects are not looked into: their insides differ for their own reasons."""
    if kind.__module__.partition(".")[0] in ("hookcore", *sys.stdlib_module_names):
        return kind is SimpleNamespace
    return not str(getattr(sys.modules.get(kind.__module__), "__file__", "")).startswith(_LIBRARIES)


class Moment(NamedTuple):
    """How things stood when a stage had ended."""

    stage: str
    step: int
    attributes: dict[str, Any]
    used: set[str]
    """The attributes that the hook has read or set since the moment before."""
    effects: dict[str, Any]


class Witness(Hook):
    """Runs after every other hook, and takes a `Moment` of `watched` at each stage."""

    priority = 1e9

    def __init__(self, watched: Hook) -> None:
        self._watched = watched
        self._used: set[str] = set()
        self._is_listening = False
        self.moments: list[Moment] = []
        self.at_resume: dict[str, Any] = {}
        self.exempt: set[str] = set()
        self.saved_after: list[int] = []
        """For each checkpoint, how many moments it has behind it."""
        self.opener = Hook(priority=-1e9, name="WitnessOpener")
        """Runs before every other hook, so that only what stages use is noted."""
        for stage in (*_COMPARED, *_EXEMPT, "before_update"):
            if stage != "before_update" or stage in watched.get_triggered_stages():
                setattr(self.opener, stage, self._listen)
                setattr(self, stage, partial(self._take, stage))
        _report_use(watched, self._note)

    def after_init(self, trainer: BaseTrainer) -> None:
        policy = run_of(trainer).state.checkpoint_policy
        trainer.configure_checkpoints(policy._replace(background=False))

    def _listen(self, *arguments: Any) -> None:
        self._is_listening, self._used = True, set()

    def _note(self, attribute: str) -> None:
        if self._is_listening:
            self._used.add(attribute)

    def _take(self, stage: str, trainer: BaseTrainer, *arguments: Any) -> None:
        self._is_listening = False
        attributes = {name: frozen(it, trainer) for name, it in vars(self._watched).items()}
        if stage == "after_resume":
            self.at_resume = attributes
        if stage == "after_checkpoint":
            self.exempt |= self._used
            self.saved_after.append(len(self.moments))
        if stage in _EXEMPT or trainer.task != "fit":
            return
        metrics = trainer.metrics
        # A machine's figures may agree in two runs by chance, and differ in a third.
        names = [it for it in metrics.names() if not it.startswith("system/")]
        effects = {
            "the weights": trainer.get_weights(),
            "the learning rate": trainer.lr,
            "the metrics": {name: metrics.overall_mean(name) for name in sorted(names)},
            "the decision to stop": trainer.stop_reason,
        }
        self.moments.append(Moment(stage, trainer.step, attributes, self._used, effects))


def _report_use(hook: Hook, note: Any) -> None:
    kind: Any = type(hook)

    def get(self: Any, name: str) -> Any:
        note(name)
        return kind.__getattribute__(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        note(name)
        kind.__setattr__(self, name, value)

    members = {"__getattribute__": get, "__setattr__": put, "__module__": kind.__module__}
    object.__setattr__(hook, "__class__", type(kind)(kind.__name__, (kind,), members))
