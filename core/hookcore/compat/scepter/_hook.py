"""scepter's base class and registry, and how its stages map onto ours."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import hookcore
from hookcore import BaseTrainer, ConfigError
from hookcore._config.scalars import match, unknown
from hookcore._contracts.errors import one_of, real_number, warn
from hookcore.compat._adapter import Adapter, Routes, names_in
from hookcore.compat.scepter._config import Config
from hookcore.compat.scepter._results import READER, mode_of
from hookcore.compat.scepter._solver import SolverView

_Class = TypeVar("_Class", bound=type)


def our_priority(theirs: object, owner: str) -> float:
    """Any number, kept in order and below the loggers' 100: 0 stays 0, and 100 is NORMAL."""
    value = real_number(f"{owner}'s priority", theirs)
    return 100 * value / (abs(value) + 100)


class Hook:
    """A hook with scepter's eight stages. It runs in training unless `in_mode` says otherwise."""

    priority: float = 100
    __hookcore_mode__ = "train"

    def __init__(self, cfg: Config | None = None, logger: Any = None) -> None:
        self.logger = logger

    def in_mode(self, mode: str) -> Self:
        """Put this hook into the list of "train", "eval" or "test", and return it."""
        self.__hookcore_mode__ = one_of("The mode", mode, ("train", "eval", "test"))
        return self

    def before_solve(self, solver: Any) -> None:
        """The run starts."""

    def after_solve(self, solver: Any) -> None:
        """The run has ended normally."""

    def before_epoch(self, solver: Any) -> None:
        """A pass starts, unless training is limited by steps alone."""

    def after_epoch(self, solver: Any) -> None:
        """A pass is complete, unless training is limited by steps alone."""

    def before_all_iter(self, solver: Any) -> None:
        """A pass's iterations start. Training that is limited by steps alone is one pass."""

    def after_all_iter(self, solver: Any) -> None:
        """A pass's iterations are over."""

    def before_iter(self, solver: Any) -> None:
        """A batch has been fetched."""

    def after_iter(self, solver: Any) -> None:
        """`solver.iter_outputs` holds the result; in training, the update has been made."""

    def __hookcore_hook__(self, earlier: Sequence[hookcore.Hook]) -> Any:
        priority = our_priority(self.priority, type(self).__name__)
        return _ScepterAdapter(self, priority, earlier).with_natives(earlier)


class _ScepterAdapter(Adapter):
    base = Hook
    view_class = SolverView

    def __init__(self, hook: Hook, priority: float, earlier: Sequence[hookcore.Hook]) -> None:
        super().__init__(hook, priority, earlier)
        self._mode = hook.__hookcore_mode__
        self.reads_probes = "probe_data" in names_in(hook)
        self.earlier_iters = 0
        """The iterations of this hook's earlier evaluations."""
        if self._mode != "train" and self.checkpointable == self.overrides("state_dict"):
            self.state_dict, self.load_state_dict = self._state, self._load_state

    def routes(self, trainer: BaseTrainer) -> Routes:
        if self._mode == "train" and trainer.task not in (None, "fit"):
            return {}
        opening, closing = ("before_epoch", "before_all_iter"), ("after_all_iter", "after_epoch")
        found: dict[str, tuple[str, ...]] = {
            "before_run": ("before_solve",),
            "after_run": ("after_solve",),
        }
        by_steps = trainer.task == "fit" and trainer.max_epochs is None
        for mode in self._our_modes():
            found |= {f"{when}_{mode}_iter": (f"{when}_iter",) for when in ("before", "after")}
            if by_steps and mode == "train":
                found["before_run"] = ("before_solve", "before_all_iter")
                found["after_run"] = ("after_all_iter", "after_solve")
            else:
                found[f"before_{mode}_epoch"] = opening[1:] if by_steps else opening
                found[f"after_{mode}_epoch"] = closing[:1] if by_steps else closing
        return found

    def needs(self, trainer: BaseTrainer) -> tuple[str, ...]:
        stages = ["before_train_epoch"]
        if self._mode != "train":
            stages += [f"after_{mode}_epoch" for mode in self._our_modes()]
        self._clears = self._clears_probes()
        if self._clears:
            stages += [f"after_{mode}_iter" for mode in self._our_modes()]
        return tuple(stages)

    def _clears_probes(self) -> bool:
        """The last hook of a list does, after each iteration, if any reads them."""
        listed: list[Any] = [it for it in self._peers if it.hook.__hookcore_mode__ == self._mode]
        return listed[-1:] == [self] and any(it.reads_probes for it in listed)

    def get_triggered_stages(self) -> list[str]:
        readers = [it for it in self._peers if getattr(it, "reads_probes", False)]
        return [*super().get_triggered_stages(), *["on_probe"] * (readers[:1] == [self])]

    def on_probe(self, trainer: BaseTrainer, name: str, value: Any) -> None:
        self.view.probes().offer(name, value)

    def applies(self, trainer: BaseTrainer) -> bool:
        return trainer.mode == "train" or mode_of(trainer) == self._mode

    def run_stage(self, stage: str, trainer: BaseTrainer) -> None:
        if stage in ("after_init", "before_run"):
            self.view.enter(stage, self)
            trainer.metrics.watch(READER)
            if trainer.task == "fit":
                self.earlier_iters = 0
        elif stage == "before_train_epoch" and trainer.max_epochs and self is self._peers[0]:
            trainer.metrics.take(READER)
        super().run_stage(stage, trainer)
        if stage.startswith("after_") and stage.endswith("_iter") and self._clears:
            self.view.clear_probe()
        if stage in ("after_val_epoch", "after_predict_epoch"):
            self.earlier_iters += trainer.inner_iter + 1

    def _our_modes(self) -> tuple[str, ...]:
        return {"train": ("train",), "eval": ("val",), "test": ("val", "predict")}[self._mode]

    def _state(self) -> dict[str, Any]:
        own = self.hook.state_dict() if self.overrides("state_dict") else None
        return {"iters": self.earlier_iters, "hook": own, "interval": self.view.assigned_interval}

    def _load_state(self, state: dict[str, Any]) -> None:
        self.earlier_iters = state["iters"]
        if state.get("interval") is not None and hasattr(self.view, "eval_interval"):
            self.view.eval_interval = state["interval"]
        if self.overrides("state_dict"):
            self.hook.load_state_dict(state["hook"])


class Registry:
    """The classes that a scepter configuration can name."""

    def __init__(self) -> None:
        self.classes: dict[str, Any] = {}

    def register_class(self, name: str | None = None) -> Callable[[_Class], _Class]:
        """A class decorator. A class of the same name is replaced, with a warning."""

        def add(kind: _Class) -> _Class:
            key = name or kind.__name__
            taken = self.classes.get(key, kind)
            if (taken.__module__, taken.__qualname__) != (kind.__module__, kind.__qualname__):
                warn(f"The hook {key!r} of {taken.__module__} is replaced by {kind.__module__}'s.")
            self.classes[key] = kind
            return kind

        return add

    def get(self, name: str) -> Any:
        return self.classes.get(name)

    def build(self, cfg: Config, logger: Any = None) -> Any:
        """Build the registered hook that `cfg.NAME` names. `load_hooks` maps the stock ones."""
        if not (isinstance(cfg, Config) and cfg.have("NAME")):
            raise ConfigError(f"HOOKS.build needs a Config with a NAME, not {cfg!r:.100}.")
        return self._find(cfg.NAME)(copy.deepcopy(cfg), logger=logger)

    def get_config_template(self, name: str) -> str:
        return str(self._find(name).get_config_template())

    def _find(self, name: str) -> Any:
        found = match(name, self.classes)
        if found is None:
            raise unknown("registered hook", name, self.classes)
        return self.classes[found]


HOOKS = Registry()
