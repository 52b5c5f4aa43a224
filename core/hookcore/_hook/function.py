"""Making a hook of one function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hookcore._contracts.arguments import signature
from hookcore._contracts.errors import ConfigError, suggest
from hookcore._hook.base import Hook
from hookcore._hook.every import Every
from hookcore._hook.registration import ARGUMENTS, OURS_FOR

if TYPE_CHECKING:
    from hookcore._hook.base import BaseTrainer

_STAGES = [name for name, arguments in ARGUMENTS.items() if arguments[:1] == ("trainer",)]


class _FunctionHook(Hook):
    every: Every | None

    def _is_due(self, trainer: BaseTrainer) -> bool:
        if (every := self.every) is None:
            return True
        if every.unit == "epoch":
            return self.every_n_epochs(trainer, int(every.n))
        if every.unit == "second":
            return every.due_after_iter(trainer)
        counts = self.every_n_iters if trainer.mode == "train" else self.every_n_inner_iters
        return counts(trainer, int(every.n))


def on(
    stage: str, every: int | str | Every | None = None, *, priority: float | str | None = None
) -> Callable[[Callable[..., object]], Hook]:
    """A decorator that makes a hook of a function of the trainer.

    ```python
    @hookcore.on("after_train_iter", every=100)
    def show(trainer):
        print(trainer.step, trainer.metrics.latest("train/loss"))
    ```

    Args:
        stage: Any stage. The function may also take its further arguments, such as `path`.
        every: A number counts what the stage is of: iterations, a pass's batches, or training
            epochs. The stages of a training iteration also take a time, such as "15 min".
        priority: As for any hook.
    """
    if not isinstance(stage, str):
        raise ConfigError(f'on needs a stage, as in @on("after_train_iter"), not {stage!r}.')
    if stage not in _STAGES:
        ours = OURS_FOR.get(stage)
        hint = f" Did you mean {ours!r}?" if ours in _STAGES else suggest(stage, _STAGES)
        raise ConfigError(f"There is no stage {stage!r}.{hint}")
    _interval(stage, every)

    def decorate(function: Callable[..., object]) -> Hook:
        count = _argument_count(function, stage)

        def build(
            self: _FunctionHook,
            every: int | str | Every | None = every,
            *,
            priority: float | str | None = priority,
            name: str | None = None,
        ) -> None:
            Hook.__init__(self, priority=priority, name=name)
            self.every = _interval(stage, every)

        def run(self: _FunctionHook, *arguments: Any) -> None:
            if self._is_due(arguments[0]):
                function(*arguments[:count])

        # A class for each function, so that a configuration can name it and make more.
        name = getattr(function, "__name__", type(function).__name__)
        members = {it: getattr(function, it, name) for it in ("__module__", "__qualname__")}
        members |= {"__doc__": function.__doc__, "__init__": build, stage: run}
        hook: Hook = type(name, (_FunctionHook,), members)()
        return hook

    return decorate


def class_of(thing: Any) -> Any:
    """The class behind what `on` has made; anything else as it is."""
    return type(thing) if isinstance(thing, _FunctionHook) else thing


def _interval(stage: str, every: int | str | Every | None) -> Every | None:
    if every is None:
        return None
    if stage.endswith("_train_epoch"):
        units, wanted = ["epoch"], "a number of epochs"
    elif stage.endswith(("_train_iter", "_update")):
        units, wanted = ["iter", "second"], "a number of iterations or a time"
    elif stage.endswith("_iter"):
        units, wanted = ["iter"], "a number of batches"
    else:
        raise ConfigError(f"{stage} has nothing for every={every!r} to count. Leave it out.")
    interval = Every(every, units[0])
    if interval.unit not in units:
        raise ConfigError(
            f"At {stage}, every must be {wanted}, not {every!r}. Epochs are counted at "
            "after_train_epoch, and iterations and time at after_train_iter."
        )
    return interval


def _argument_count(function: Any, stage: str) -> int:
    if isinstance(function, Hook | type) or not callable(function):
        raise ConfigError(
            f"on makes a hook of a function, not of {function!r}. For several stages, write "
            "on(stage)(function) for each, or a subclass of Hook."
        )
    name, arguments = getattr(function, "__name__", repr(function)), ARGUMENTS[stage]
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(it(function) for it in lazy):
        raise ConfigError(f"{name} is async or a generator, so its body would never run.")
    for count in (len(arguments), 1):
        try:
            signature(function).bind(*arguments[:count])
        except TypeError:
            continue
        except ValueError:  # a built-in callable, whose signature is unknown
            pass
        return count
    raise ConfigError(f"For {stage}, define it as {name}({', '.join(arguments)}).")
