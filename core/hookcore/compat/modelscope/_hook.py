"""modelscope's base class and registry, and how its stages map onto ours."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Sequence
from typing import Any

import hookcore
from hookcore import BaseTrainer, ConfigError, Priority
from hookcore._hook.priority import priority_value
from hookcore._hook.registration import names_used
from hookcore._run.run import run_of
from hookcore.compat._adapter import Adapter, Routes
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

    def __hookcore_hook__(self, earlier: Sequence[hookcore.Hook]) -> hookcore.Hook:
        name = type(self).__name__
        priority = priority_value(self.PRIORITY, name)
        if not 0 <= priority <= 100:
            raise ConfigError(f"{name} has PRIORITY {self.PRIORITY!r}; it must be from 0 to 100.")
        return _ModelscopeAdapter(self, priority, earlier)


class _ModelscopeAdapter(Adapter):
    base = Hook
    view_class = TrainerView
    wins_ties = True
    _evaluator: EvalHook | None = None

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
        if _mentions(self.hook, "metric_values"):
            ahead = trainer.hooks[: trainer.hooks.index(self)]
            self._evaluator = next((it for it in ahead if isinstance(it, EvalHook)), None)
        super().after_init(trainer)

    def run_stage(self, stage: str, trainer: BaseTrainer) -> None:
        # modelscope evaluates inside the stage, so hooks behind its EvaluationHook read this
        # step's results. Going by the interval, and not by requests, all ranks decide alike.
        every = self._evaluator and self._evaluator.every
        if every and trainer.val_data is not None and stage.startswith("after_train_"):
            is_due = every.due_after_iter if stage == "after_train_iter" else every.due_after_epoch
            progress = run_of(trainer).state.progress
            if is_due(trainer) and progress.evaluated_step != trainer.step:
                progress.evaluated_step = trainer.step
                trainer.evaluate(trainer.val_data)
        super().run_stage(stage, trainer)


def _mentions(hook: object, attribute: str) -> bool:
    members = (it for owner in type(hook).__mro__ for it in vars(owner).values())
    functions = (inspect.unwrap(it) for it in members if callable(it))
    return any(attribute in names_used(it.__code__) for it in functions if inspect.isfunction(it))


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
