"""modelscope's base class and registry, and how its stages map onto ours."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import hookcore
from hookcore import BaseTrainer, ConfigError, Priority
from hookcore._hook.priority import priority_value
from hookcore._run.run import run_of
from hookcore.compat._adapter import Adapter, Routes, is_a, names_in
from hookcore.compat.modelscope._trainer import TrainerView
from hookcore.hooks import EvalHook


class TrainerStages(enum.StrEnum):
    after_init = enum.auto()
    before_run = enum.auto()
    before_val = enum.auto()
    before_train_epoch = enum.auto()
    before_train_iter = enum.auto()
    after_train_iter = enum.auto()
    after_train_epoch = enum.auto()
    before_val_epoch = enum.auto()
    before_val_iter = enum.auto()
    after_val_iter = enum.auto()
    after_val_epoch = enum.auto()
    after_run = enum.auto()
    after_val = enum.auto()


class Hook:
    """A hook with modelscope's stages. Of two with one `PRIORITY`, the later runs first."""

    stages = tuple(it.value for it in TrainerStages)
    PRIORITY: int | str = Priority.NORMAL

    def after_init(self, trainer: Any) -> None:
        """The trainer has been built."""

    def before_run(self, trainer: Any) -> None:
        """`fit` starts."""

    def after_run(self, trainer: Any) -> None:
        """`fit` has ended normally."""

    def before_val(self, trainer: Any) -> None:
        """An evaluation starts."""

    def after_val(self, trainer: Any) -> None:
        """An evaluation has ended, and `trainer.metric_values` holds its results."""

    def before_epoch(self, trainer: Any) -> None:
        """A training epoch starts."""

    def after_epoch(self, trainer: Any) -> None:
        """A training epoch is complete."""

    def before_iter(self, trainer: Any) -> None:
        """An update is about to be made."""

    def after_iter(self, trainer: Any) -> None:
        """An update has been made."""

    def before_train_epoch(self, trainer: Any) -> None:
        self.before_epoch(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        self.after_epoch(trainer)

    def before_train_iter(self, trainer: Any) -> None:
        self.before_iter(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        self.after_iter(trainer)

    # modelscope's trainer never calls these four, so existing hooks expect the generic stages
    # in training only. They run if they are overridden themselves.

    def before_val_epoch(self, trainer: Any) -> None:
        self.before_epoch(trainer)

    def after_val_epoch(self, trainer: Any) -> None:
        self.after_epoch(trainer)

    def before_val_iter(self, trainer: Any) -> None:
        self.before_iter(trainer)

    def after_val_iter(self, trainer: Any) -> None:
        self.after_iter(trainer)

    @staticmethod
    def every_n_epochs(trainer: Any, n: int) -> bool:
        return bool(n > 0 and (trainer.epoch + 1) % n == 0)

    @staticmethod
    def every_n_iters(trainer: Any, n: int) -> bool:
        return bool(n > 0 and (trainer.iter + 1) % n == 0)

    @staticmethod
    def every_n_inner_iters(trainer: Any, n: int) -> bool:
        return bool(n > 0 and (trainer.inner_iter + 1) % n == 0)

    @staticmethod
    def end_of_epoch(trainer: Any) -> bool:
        return hookcore.Hook().end_of_epoch(trainer.native)

    @staticmethod
    def is_last_epoch(trainer: Any) -> bool:
        return hookcore.Hook().is_last_epoch(trainer.native)

    @staticmethod
    def is_last_iter(trainer: Any) -> bool:
        in_iteration = trainer.iter == trainer.native.iter
        return in_iteration and hookcore.Hook().is_last_iter(trainer.native)

    def get_triggered_stages(self) -> list[str]:
        adapter = _ModelscopeAdapter(self, Priority.NORMAL, ())
        return [stage for stage in Hook.stages if adapter.overrides(stage)]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def __hookcore_hook__(self, earlier: Sequence[hookcore.Hook]) -> Any:
        name = type(self).__name__
        priority = priority_value(self.PRIORITY, name)
        if not 0 <= priority <= 100:
            raise ConfigError(f"{name} has PRIORITY {self.PRIORITY!r}; it must be from 0 to 100.")
        return _ModelscopeAdapter(self, priority, earlier).with_natives(earlier)


class _ModelscopeAdapter(Adapter):
    base = Hook
    view_class = TrainerView
    wins_ties = True
    _ahead: Sequence[hookcore.Hook] = ()
    """The hooks before this one, if it reads the results of evaluations."""

    def routes(self, trainer: BaseTrainer) -> Routes:
        routes = {
            "after_init": ("after_init",),
            "before_val_epoch": ("before_val", "before_val_epoch"),
            "before_val_iter": ("before_val_iter",),
            "after_val_iter": ("after_val_iter",),
            "after_val_epoch": ("after_val_epoch", "after_val"),
        }
        if trainer.task in (None, "fit"):
            routes |= {it: (it,) for it in Hook.stages if "_train_" in it or it == "after_run"}
            routes["before_run"] = ("register_processor", "before_run")
        return routes

    def overrides(self, name: str) -> bool:
        return super().overrides(name) or super().overrides(name.replace("_train_", "_"))

    def applies(self, trainer: BaseTrainer) -> bool:
        """Not in the evaluations that hooks such as `ValLossHook` make for themselves."""
        return trainer.task != "fit" or trainer.mode == "train" or trainer.eval_name == "val"

    def after_init(self, trainer: BaseTrainer) -> None:
        steps_with_metric = is_a(self.hook, "LrSchedulerHook") and _has_plateau(trainer)
        if steps_with_metric or names_in(self.hook) & {"metric_values", "score_of"}:
            self._ahead = trainer.hooks[: trainer.hooks.index(self)]
        super().after_init(trainer)

    def before_run(self, trainer: BaseTrainer) -> None:
        if self is self._peers[0]:
            self.view.start()
        super().before_run(trainer)

    def run_stage(self, stage: str, trainer: BaseTrainer) -> None:
        # modelscope evaluates inside the stage, so hooks behind its EvaluationHook read this
        # step's results.
        if self._ahead and evaluation_is_coming(trainer, self._ahead, stage):
            run_of(trainer).state.progress.evaluated_step = trainer.step
            trainer.evaluate(trainer.val_data)
        super().run_stage(stage, trainer)


def _has_plateau(trainer: BaseTrainer) -> bool:
    return any(is_a(getattr(it, "hook", None), "PlateauLrSchedulerHook") for it in trainer.hooks)


def evaluation_is_coming(trainer: BaseTrainer, hooks: Sequence[hookcore.Hook], stage: str) -> bool:
    """At the boundary after `stage`. Going by the interval, and not by requests, all ranks
    decide alike."""
    every = next((it.every for it in hooks if isinstance(it, EvalHook)), None)
    if every is None or trainer.val_data is None or not stage.startswith("after_train_"):
        return False
    is_due = every.due_after_iter if stage == "after_train_iter" else every.due_after_epoch
    return is_due(trainer) and run_of(trainer).state.progress.evaluated_step != trainer.step


class _Registry:
    """The hook classes that a modelscope configuration can name."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}

    def register_module(
        self,
        group_key: str = "default",
        module_name: str | None = None,
        module_cls: type | None = None,
        force: bool = False,
    ) -> Any:
        """A class decorator, or a plain call with `module_cls`."""

        def add(kind: type) -> type:
            name = module_name or kind.__name__
            taken = self.classes.get(name, kind)
            is_same = (taken.__module__, taken.__qualname__) == (kind.__module__, kind.__qualname__)
            if not (is_same or force):
                raise ConfigError(f"{name!r} is already registered. Rename it, or pass force=True.")
            self.classes[name] = kind
            return kind

        return add if module_cls is None else add(module_cls)

    def get(self, module_key: str, group_key: str = "default") -> type | None:
        return self.classes.get(module_key)


HOOKS = _Registry()
