"""hookcore's hooks as one callback of paddle.Model or of the auto-parallel Engine."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.callbacks import Callback

from hookcore import BaseTrainer, ConfigError, Hook
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.engine.loop import EngineCall
from hookcore.backends.paddle._hosts.host import Options
from hookcore.backends.paddle._hosts.model.loop import ModelCall
from hookcore.checks import whole_number
from hookcore.hosts import Trainers


class HookCallback(Callback):  # type: ignore[misc]
    """Runs hooks inside `fit`, `evaluate` and `predict` of a `paddle.Model` or an `Engine`.

    ```python
    model.fit(train, val, epochs=20, callbacks=[HookCallback(hooks, work_dir="runs/a")])
    ```

    `epochs` is a total, so a finished run continues only when it is raised.

    Args:
        hooks: Hook instances.
        work_dir: Where logs and checkpoints go. Without it nothing is written.
        resume: As in `Trainer.fit`.
        max_iters: A limit in updates, besides `fit`'s own.
        eval_name: The prefix of the metrics of `Model.evaluate`. In `fit` it is always "val".
        default_hooks: As in `Trainer`.
        seed: As in `Trainer`.
        time_hooks: As in `Trainer`.
        config: As in `Trainer`.
    """

    def __init__(
        self,
        hooks: Iterable[Hook] = (),
        *,
        work_dir: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | bool = "auto",
        max_iters: int | None = None,
        eval_name: str = "val",
        default_hooks: bool = True,
        seed: int | None = None,
        time_hooks: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        self._trainers = Trainers(
            hooks,
            work_dir=work_dir,
            default_hooks=default_hooks,
            seed=seed,
            time_hooks=time_hooks,
            config=config,
        )
        self._resume, self._eval_name = resume, eval_name
        self._max_iters = None if max_iters is None else whole_number("max_iters", max_iters)

    @property
    def trainer(self) -> BaseTrainer:
        """The hookcore trainer that hooks see, with `history`, `metrics` and `stop_reason`."""
        return self._trainers.latest()

    def set_params(self, params: dict[str, Any]) -> None:
        """Paddle calls this once, just before the first event of a call."""
        self.params = params
        in_engine = not isinstance(self.model, paddle.Model) and _private_engine.is_engine(
            self.model
        )
        call: Any = (_private_engine if in_engine else _private_fit).call_in_progress(self.model)
        if call is None:
            raise ConfigError("Pass HookCallback in the callbacks of fit, evaluate or predict.")
        others = [it for it in call.callbacks if it is not self]
        if sum(isinstance(it, HookCallback) for it in call.callbacks) != 1:
            raise ConfigError("A call takes one HookCallback. Give it all the hooks.")
        if (trainer := self._trainers.current) is not None and trainer.task is not None:
            raise ConfigError(
                f"This HookCallback is already running in {trainer.task}. Leave it out of "
                f"the inner {call.task}, or use trainer.evaluate from a hook."
            )
        options = Options(self._resume, params.get("epochs"), self._max_iters, self._eval_name)
        host = (EngineCall if in_engine else ModelCall)(
            self.model, call, others, self._trainers, options
        )
        _private_fit.take_events(call.callbacks, host.receive)


def _refuse_event(self: HookCallback, *arguments: Any) -> None:
    raise ConfigError("Pass HookCallback in the callbacks of fit, evaluate or predict.")


# Those calls send their events to a `ModelCall` or an `EngineCall`, so none should arrive here.
for _event in vars(Callback):
    if _event.startswith("on_"):
        setattr(HookCallback, _event, _refuse_event)
