"""The `Hook` that runs a dialect's hook."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from hookcore import BaseTrainer, ConfigError, Hook, hooks
from hookcore._data.objects import names_used
from hookcore.compat._handover import FOR_THE_UPDATE, trainer_updates
from hookcore.compat._outputs import FixedList
from hookcore.compat._view import View

_Hook = TypeVar("_Hook", bound=Hook)

Routes = Mapping[str, tuple[str, ...]]
"""For each of our stages, the dialect's stages that it stands for, in order."""


class Adapter(Hook):
    """Calls `hook` with the view of the run that all hooks of its dialect share."""

    base: ClassVar[type]
    view_class: ClassVar[type[View]]
    view: Any
    hook: Any

    def __init__(self, hook: Any, priority: float, earlier: Sequence[Hook]) -> None:
        if any(isinstance(it, Adapter) and it.hook is hook for it in earlier):
            name = type(hook).__name__
            raise ConfigError(f"The same {name} object is in the hook list twice. Remove one.")
        super().__init__(priority=priority, name=_free_name(hook, earlier))
        self.hook, self.owns = hook, getattr(hook, "__hookcore_owns__", None)
        self._is_suspect = False
        """Whether it seems to make an update after the trainer has made one."""
        self._peers: list[Adapter] = []
        self.wanted: Routes = {}
        self.called_early: set[str] = set()
        self._opened_epoch: int | None = None
        if self.overrides("state_dict") or self.overrides("load_state_dict"):
            for method in ("state_dict", "load_state_dict"):
                if hasattr(hook, method):
                    setattr(self, method, getattr(hook, method))

    def with_natives(self, earlier: Sequence[Hook]) -> Hook | list[Hook]:
        """A stock class may bring hooks of ours, which do its work."""
        bring = getattr(self.hook, "__hookcore_natives__", None)
        return [self, *(it for it in bring(earlier) if it not in earlier)] if bring else self

    def routes(self, trainer: BaseTrainer) -> Routes:
        """Asked at the start of each run."""
        raise NotImplementedError

    def overrides(self, name: str) -> bool:
        method = getattr(self.hook, name, None)
        inherited = getattr(self.base, name, None)
        return method is not None and getattr(method, "__func__", method) is not inherited

    def call(self, name: str) -> None:
        getattr(self.hook, name)(self.view)

    def after_init(self, trainer: BaseTrainer) -> None:
        self._peers = [it for it in trainer.hooks if type(it) is type(self)]
        if self is self._peers[0]:
            view = self.view_class(trainer)
            view.take_provided()
            for peer in self._peers:
                peer.view = view
                peer.subscribe(trainer)
        if configure := getattr(self.hook, "__hookcore_init__", None):
            configure(trainer)
        names = names_in(self.hook)
        updates = "backward" in names and not names.isdisjoint({"train_outputs", "loss"})
        self._is_suspect = updates and self.owns is None and trainer_updates(trainer)
        self.run_stage("after_init", trainer)

    def before_run(self, trainer: BaseTrainer) -> None:
        if self is self._peers[0]:
            for peer in self._peers:
                peer.subscribe(trainer)
        self.run_stage("before_run", trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        """Open the epoch again if it is resumed in the middle, as the three systems would.

        Their hooks set things up when an epoch starts. Saved state is put back afterwards.
        """
        if self is self._peers[0]:
            self.view.resumed()
        is_inside = trainer.step > 0 and trainer.finished_epochs == trainer.epoch
        if is_inside and self._opened_epoch != trainer.epoch:
            saves = self.overrides("state_dict") and self.checkpointable
            state = copy.deepcopy(self.hook.state_dict()) if saves else None
            for name in self.wanted.get("before_train_epoch", ()):
                self.view.run("before_train_epoch", self, name)
            if saves:
                self.hook.load_state_dict(state)
            self._opened_epoch = trainer.epoch

    def get_triggered_stages(self) -> list[str]:
        always = ("after_init", "before_run", "after_resume")
        return [it for it in super().get_triggered_stages() if it in always or it in self.wanted]

    def needs(self, trainer: BaseTrainer) -> tuple[str, ...]:
        """Our stages at which `run_stage` has work even if the hook has none."""
        return ()

    def applies(self, trainer: BaseTrainer) -> bool:
        """Whether the current pass is one that the hook sees."""
        return True

    def run_stage(self, stage: str, trainer: BaseTrainer) -> None:
        if stage == "before_train_epoch":
            self._opened_epoch = trainer.epoch
        for name in self.wanted.get(stage, ()):
            if name in self.called_early:
                self.called_early.remove(name)
                continue
            self._let_peers_catch_up(stage, name, trainer)
            self.view.run(stage, self, name)
        # PyTorch raises at a second backward pass. Paddle does not, and would step again.
        if self._is_suspect and stage == "after_train_iter" and trainer.backend == "paddle":
            raise ConfigError(
                f"{self.name} calls backward, but the update has been made. {FOR_THE_UPDATE}"
            )

    def _let_peers_catch_up(self, stage: str, name: str, trainer: BaseTrainer) -> None:
        """Where two of their stages share one of ours, all hooks get the first before any gets
        the second."""
        first, *later = self._all_routes[stage]
        if name in later:
            for peer in self._peers[self._peers.index(self) + 1 :]:
                is_due = first in peer.wanted.get(stage, ()) and first not in peer.called_early
                if is_due and peer.applies(trainer):
                    peer.called_early.add(first)
                    self.view.run(stage, peer, first)

    def subscribe(self, trainer: BaseTrainer) -> None:
        self._all_routes = self.routes(trainer)
        self.called_early.clear()
        self.wanted = {
            stage: wanted
            for stage in (*self._all_routes, *self.needs(trainer))
            if (wanted := tuple(filter(self.overrides, self._all_routes.get(stage, ()))))
            or stage in self.needs(trainer)
        }
        for stage in self.wanted.keys() - {"after_init", "before_run"}:
            setattr(self, stage, functools.partial(self._run_if_it_applies, stage))

    def _run_if_it_applies(self, stage: str, trainer: BaseTrainer) -> None:
        if stage == "after_run" or self.applies(trainer):
            self.run_stage(stage, trainer)


def hooks_as_given(view: View) -> list[Any]:
    given = (it.hook if isinstance(it, Adapter) else it for it in view.native.hooks)
    return FixedList(given, "the list of hooks")


def first_of(kind: type[_Hook], earlier: Sequence[Hook]) -> _Hook | None:
    return next((it for it in earlier if isinstance(it, kind)), None)


def overridden(hook: object, base: type, *methods: str) -> bool:
    return any(getattr(type(hook), it) is not getattr(base, it) for it in methods)


def names_in(hook: object) -> set[str]:
    """The attributes and globals that the methods of `hook` name."""
    members = (it for owner in type(hook).__mro__ for it in vars(owner).values())
    functions = (inspect.unwrap(it) for it in members if callable(it))
    return {name for it in functions if inspect.isfunction(it) for name in names_used(it.__code__)}


def is_a(hook: object, *names: str) -> bool:
    """Whether its class has one of these names, or derives from one that has; a copy counts."""
    return any(it.__name__ in names for it in type(hook).__mro__)


def _free_name(hook: Any, earlier: Sequence[Hook]) -> str:
    """These hooks need not have a name, so the second of a class is numbered.

    So is one that is named like a built-in hook, which the trainer may yet add.
    """
    own = getattr(hook, "name", None)
    name = own if isinstance(own, str) and own else type(hook).__name__
    taken = {*hooks.__all__, *(it.name for it in earlier)}
    candidates = itertools.chain([name], (f"{name}-{at}" for at in itertools.count(2)))
    return next(it for it in candidates if it not in taken)
