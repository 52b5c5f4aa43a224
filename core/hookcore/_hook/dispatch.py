"""Calling hooks: who runs at each stage, and what it costs."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from hookcore._hook.base import STAGES, Hook, stage_method
from hookcore._hook.priority import priority_label, priority_value
from hookcore._state.registry import Part

T = TypeVar("T")
Call = Callable[..., Any]


class _Cost:
    __slots__ = ("calls", "seconds")

    def __init__(self) -> None:
        self.calls = 0
        self.seconds = 0.0

    def __str__(self) -> str:
        each = self.seconds / max(self.calls, 1) * 1e6
        return f"{self.seconds:10.4f} s {self.calls:9d} calls {each:12.1f} us each"


class Dispatcher:
    """Holds, for each stage, the bound methods to call in order."""

    def __init__(self, trainer: Any, hooks: Sequence[Hook], *, timed: bool) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self.is_timed, self.is_building = timed, True
        self.keys: dict[int, str] = {}
        """By `id`, each hook's name, numbered if an earlier one has it too."""
        for at, hook in enumerate(hooks):
            earlier = sum(it.name == hook.name for it in hooks[:at])
            self.keys[id(hook)] = f"{hook.name} #{earlier + 1}" if earlier else hook.name
        self._costs: defaultdict[tuple[str, object], _Cost] = defaultdict(_Cost)
        self._muted_stages: Collection[str] = ()
        self.silent: set[str] = set()
        """The names of the hooks that a trial leaves out."""
        self.calls: dict[str, list[Call]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Ask each hook again which stages it wants."""
        self._takers: dict[str, list[Hook]] = {stage: [] for stage in STAGES}
        self.calls.update({stage: [] for stage in STAGES})  # in place: the loop holds it
        for hook in self._hooks:
            for stage in hook.get_triggered_stages():
                method = (
                    stage_method(hook, stage)
                    if stage in self.calls and stage not in self._muted_stages
                    else None
                )
                if method is not None:
                    self._takers[stage].append(hook)
                    self.calls[stage].append(self.timed(method, stage, id(hook)))

    @contextmanager
    def muted(self, is_muted: Callable[[Hook], bool], stages: Collection[str]) -> Iterator[None]:
        hooks = self._hooks
        self._hooks, self._muted_stages = [it for it in hooks if not is_muted(it)], stages
        self.silent = {it.name for it in hooks if is_muted(it)}
        self.refresh()
        try:
            yield
        finally:
            self._hooks, self._muted_stages, self.silent = hooks, (), set()
            self.refresh()

    def takers(self, stage: str) -> list[Hook]:
        return self._takers[stage]

    def timed(self, call: Callable[..., T], part: str, owner: object = None) -> Callable[..., T]:
        """Return `call`, wrapped to add up its time only if timing is on."""
        if not self.is_timed:
            return call
        cost = self._costs[part, owner]

        def timed_call(*args: Any) -> T:
            started = perf_counter()
            try:
                return call(*args)
            finally:
                cost.calls += 1
                cost.seconds += perf_counter() - started

        return timed_call

    def fire(self, stage: str, *args: Any) -> None:
        for call in self.calls[stage]:
            try:  # Python makes a quicker call where nothing is unpacked
                call(self._trainer, *args) if args else call(self._trainer)
            except BaseException as error:
                self._blame(error, stage, call)
                raise

    def fire_all(self, stage: str, *args: Any) -> list[Exception]:
        """Run every hook even if some fail, as clean-up must, and return the failures."""
        failures = []
        for call in self.calls[stage]:
            try:
                call(self._trainer, *args)
            except Exception as error:
                self._blame(error, stage, call)
                failures.append(error)
        return failures

    def running(self) -> str | None:
        """The hook and stage that this thread is in. The stack tells, so `fire` pays nothing."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code is Dispatcher.fire.__code__ and frame.f_locals["self"] is self:
                stage, call = frame.f_locals["stage"], frame.f_locals["call"]
                if call in self.calls[stage]:
                    return f"{self._takers[stage][self.calls[stage].index(call)].name} in {stage}"
            frame = frame.f_back
        return None

    def parts(self) -> dict[str, Part]:
        """The state of each hook that has any."""
        return {
            hook.name: Part(
                partial(self._call, hook, "state_dict"),
                partial(self._call, hook, "load_state_dict"),
                per_rank=not hook.same_on_all_ranks,
            )
            for hook in self._hooks
            if hook.checkpointable
        }

    def _call(self, hook: Hook, method: str, *args: Any) -> Any:
        try:
            return getattr(hook, method)(*args)
        except Exception as error:
            self._note(error, hook, method)
            raise

    def _blame(self, error: BaseException, stage: str, call: Call) -> None:
        self._note(error, self._takers[stage][self.calls[stage].index(call)], stage)

    def _note(self, error: BaseException, hook: Hook, stage: str) -> None:
        error.add_note(f"Raised in hook {hook.name}, stage {stage}, at step {self._trainer.step}.")

    def describe(self) -> str:
        lines = []
        width = max((len(hook.name) for hook in self._hooks), default=0)
        for stage, hooks in self._takers.items():
            if hooks:
                lines.append(f"{stage}:")
            for hook in hooks:
                label = priority_label(priority_value(hook.priority, hook.name))
                cost = self._costs[stage, id(hook)] if self.is_timed else ""
                lines.append(f"  {label:<16}{hook.name:<{width}} {cost}".rstrip())
        if self.is_timed:
            lines.append("outside hooks:")
            lines += [
                f"  {part:<{width + 16}} {self._costs[part, None]}"
                for part in ("data", "step", "device wait")
            ]
        return "\n".join(lines)
