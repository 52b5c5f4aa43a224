"""What the three dialects' views of a run have in common."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from hookcore import BaseTrainer, ConfigError
from hookcore._contracts.errors import suggest, warn
from hookcore._run.run import run_of
from hookcore.compat._counters import go_on_from
from hookcore.compat._handover import FOR_THE_SCHEDULER, FOR_THE_UPDATE, provided
from hookcore.compat._outputs import Outputs
from hookcore.compat._ranks import follow
from hookcore.hooks import LrHook


class NotProvided(ConfigError, AttributeError):
    """A dialect lacks an attribute. As an `AttributeError`, it lets `hasattr` say no."""


def not_provided(owner: str, name: str, thing: object) -> NotProvided:
    known = [it for it in dir(thing) if not it.startswith("_")]
    return NotProvided(f"hookcore does not provide {owner}.{name}.{suggest(name, known)}")


def alias(name: str) -> Any:
    """A read-only attribute of a `View` that is the trainer's `name`."""
    return property(lambda view: getattr(view.native, name))


class View:
    """A trainer under another system's names. Hooks may leave attributes of their own on it."""

    called: ClassVar[str]
    """What the system's hooks call it, for errors."""
    without_effect: ClassVar[tuple[str, ...]] = ()
    """Attributes whose assignment steers the system's own loop, and would not steer ours."""

    optimizer = alias("optimizer")

    def __init__(self, trainer: BaseTrainer) -> None:
        self.native = trainer
        """The hookcore trainer."""
        self._stage = "after_init"
        self._caller: Any = None
        # Only rank 0 speaks, but an error on any rank is heard.
        self.logger = logging.getLogger("hookcore" if trainer.is_main else "hookcore.other_ranks")
        if not trainer.is_main:
            self.logger.setLevel(logging.ERROR)

        self._lr_hook = next((it for it in trainer.hooks if isinstance(it, LrHook)), None)
        self._shared: tuple[Any, Outputs | None] = None, None
        self._touched = self._idle = set[str]()
        """Which of "outputs" and "scheduler" the running hook has asked for."""
        self._loaded_step: int | None = None
        follow(trainer)

    def take_provided(self) -> None:
        for name, value in provided(self.native).items():
            setattr(self, name, value)

    def enter(self, stage: str, caller: object) -> None:
        vars(self).update(_stage=stage, _caller=caller)
        follow(self.native)

    def run(self, stage: str, caller: Any, name: str) -> None:
        """Call one of a hook's stages, and see that it does nothing that would be lost."""
        outer, touched = (self._stage, self._caller, self._touched), set[str]()
        self.enter(stage, caller)
        vars(self)["_touched"] = touched
        lr_hook = self._lr_hook
        ours = None if lr_hook is None or lr_hook.by == "manual" else lr_hook.scheduler
        position = getattr(ours, "last_epoch", None)
        try:
            caller.call(name)
            self.leave()
        except (AttributeError, RuntimeError, TypeError) as error:
            self._explain(error, touched)
            raise
        finally:
            if outer[2] is not self._idle:  # this was an evaluation inside another hook's stage
                self.enter(*outer[:2])
            vars(self)["_touched"] = outer[2]
        # After the run, a hook may put back an earlier state.
        if getattr(ours, "last_epoch", None) != position and stage != "after_run":
            raise ConfigError(
                f"{caller.name} and LrHook both step the scheduler. {FOR_THE_SCHEDULER}"
            )
        outputs = self._shared[1]
        if "outputs" in touched and outputs is not None and outputs.has_changed_a_used_loss():
            raise ConfigError(
                f"{caller.name} changes the loss, but the update has been made. {FOR_THE_UPDATE}"
            )

    def leave(self) -> None:
        """A hook's stage has returned."""

    def go_on_from(self, step: int, epoch: int, inner_iter: int) -> None:
        go_on_from(self.native, step, epoch, inner_iter)
        self._loaded_step = step

    def resumed(self) -> None:
        loaded, self._loaded_step = self._loaded_step, None
        if loaded is None or self.native.rolled_back_from is not None:
            return
        run_of(self.native).state.requests.excluded.clear()
        if loaded != self.native.step:
            warn(
                f"A hook has loaded a checkpoint of step {loaded}, but the run resumes from its "
                f"own, of step {self.native.step}. To start from the hook's, use a new work_dir."
            )

    def _explain(self, error: Exception, touched: set[str]) -> None:
        if isinstance(error, ConfigError):
            return
        if "outputs" in touched and isinstance(error, RuntimeError) and "grad" in str(error):
            raise ConfigError(
                f"The loss has been through the backward pass. {FOR_THE_UPDATE}"
            ) from error
        is_about_it = isinstance(error, AttributeError) and (
            "NoneType" in str(error) or error.obj is getattr(self._lr_hook, "scheduler", None)
        )
        if "scheduler" in touched and is_about_it and not self.steps_scheduler:
            raise ConfigError(
                f"{self.called}.lr_scheduler: {error}. {FOR_THE_SCHEDULER}"
            ) from error

    @property
    def steps_scheduler(self) -> bool:
        """Whether the scheduler has been left to the hooks."""
        return self._lr_hook is not None and self._lr_hook.by == "manual"

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode without gradients; each layer's own mode comes back afterwards."""
        return run_of(self.native).state.engine.weights.evaluating()

    def _outputs(self) -> Outputs:
        """The same dict for all hooks, until the next iteration."""
        native = self.native
        place = native.mode, native.step, native.inner_iter, native.batches
        kept, outputs = self._shared
        if outputs is None or kept[:3] != place[:3] or kept[3] is not place[3]:
            outputs = Outputs(native, self._notice_output)
            vars(self)["_shared"] = place, outputs
        self._touched.add("outputs")
        return outputs

    def _notice_output(self, name: str, value: Any) -> None:
        """A hook has written to the outputs."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(type(self), name, None)
        if isinstance(member, property):  # it has raised; let it say why
            return member.__get__(self)
        raise not_provided(self.called, name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        member = getattr(type(self), name, None)
        if name in self.without_effect or (isinstance(member, property) and member.fset is None):
            raise NotProvided(f"hookcore does not let a hook set {self.called}.{name}.")
        super().__setattr__(name, value)

    @property
    def model(self) -> Any:
        return self.native.model

    @model.setter
    def model(self, model: Any) -> None:
        self.native.model = model

    @property
    def lr_scheduler(self) -> Any:
        """The native scheduler that `LrHook` was given, or None."""
        self._touched.add("scheduler")
        return None if self._lr_hook is None else self._lr_hook.scheduler

    @property
    def work_dir(self) -> str:
        if self.native.work_dir is None:
            raise NotProvided(f"A hook reads {self.called}.work_dir. Give the Trainer a work_dir.")
        return str(self.native.work_dir)

    def _latest_of(self, prefix: str) -> dict[str, float]:
        """The latest metrics named `{prefix}/...`, without the prefix."""
        metrics = self.native.metrics
        names = [it for it in metrics.names() if it.startswith(f"{prefix}/")]
        return {name.removeprefix(f"{prefix}/"): metrics.latest(name) for name in names}

    def _iters_done(self) -> int:
        """A counter that is raised after an iteration's hooks have run."""
        return self.native.iter if self._stage.endswith("_train_iter") else self.native.step
