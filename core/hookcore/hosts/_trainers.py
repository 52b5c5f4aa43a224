"""What a callback keeps from one call of its host to the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.host import Host
from hookcore._hook.base import Hook
from hookcore._run.portable import parts_in
from hookcore._run.run import run_of
from hookcore._trainer import BaseTrainer
from hookcore.hooks import ModelEmaHook, SavePretrainedHook
from hookcore.hosts._bridge import Bridge


class Trainers:
    """Builds the trainer that hooks see, and anew when the host has another model or optimizer.

    `options` are those of `BaseTrainer`. One that is None is left to the host.
    """

    def __init__(self, hooks: Iterable[Hook], **options: Any) -> None:
        if isinstance(hooks, str | dict) or not isinstance(hooks, Iterable):
            raise ConfigError(f"hooks must be a list of hooks, not {hooks!r}. Write [...].")
        self.hooks = list(hooks)
        self._options = {name: it for name, it in options.items() if it is not None}
        self._built_for: list[Any] = []
        self._kept: dict[str, Any] = {}
        self.current: BaseTrainer | None = None

    def latest(self) -> BaseTrainer:
        """For the callback's `trainer`."""
        if self.current is None:
            raise ConfigError(
                "HookCallback has a trainer only once the host has run it in this process."
            )
        return self.current

    def bridge(
        self,
        host: Host,
        model: Any,
        optimizers: Sequence[Any] = (),
        *,
        is_fit: bool,
        built_for: Sequence[Any] = (),
        **options: Any,
    ) -> Bridge:
        """For one call of the host. A `fit` gets a new trainer if the optimizers or `built_for`
        have changed; to evaluate or predict, any trainer of this model will do."""
        wanted = [model, *optimizers, *built_for, *sorted(host.owns)]
        compared = slice(None if is_fit else 1)
        is_same = list(map(id, self._built_for[compared])) == list(map(id, wanted[compared]))
        if self.current is None or not is_same:
            options = {"eval_fn": self._evaluate_batch, **options, **self._options}
            optimizer = list(optimizers) if optimizers[1:] else next(iter(optimizers), None)
            self.current = BaseTrainer(
                model, optimizer, None, hooks=self.hooks, host=host, **options
            )
            self._built_for, self._kept = wanted, {}
        return Bridge(host, self.current, self._kept)

    def _evaluate_batch(self, model: Any, batch: Any) -> Any:
        host = self.latest().host
        assert host is not None
        return host.evaluate_batch(model, batch)

    # The model that was scored

    def averages(self) -> dict[str, Any]:
        """The native weights that stand in for the model's own when it is evaluated."""
        found: dict[str, Any] = {}
        for hook in self._averaging():
            found |= hook.evaluated_weights(self.latest())
        return found

    @contextmanager
    def as_evaluated(self) -> Iterator[None]:
        """Inside, the model has `averages`, for a host that saves it as the run's result."""
        if not (averages := self.averages()):
            yield
            return
        weights = run_of(self.current).state.weights
        with weights.for_one_pass():
            weights.stand_in(averages, [])
            yield

    def take_what_was_evaluated(self, saved: Mapping[str, Any] | None) -> None:
        """The host has loaded a checkpoint to use it, in which `Bridge.state` gave `saved`.

        If its score was an average's, take that. No average of later weights stands in any more.
        """
        trainer, states = self.latest(), {}
        if not (averaging := self._averaging()):
            return
        if saved is not None:
            tensors = run_of(trainer).state.engine.tensors
            states = parts_in(saved, tensors, trainer.world_size, only=("hooks",))["hooks"]
        averages = [states[it.name]["averaged weights"] for it in averaging if it.name in states]
        trainer.set_weights(next(filter(None, averages), {}))

    def save_result(self) -> None:
        """The model has its final weights, which the host has loaded after the run."""
        trainer = self.latest()
        for hook in trainer.hooks:
            if isinstance(hook, SavePretrainedHook):
                hook.save(trainer)

    def _averaging(self) -> list[ModelEmaHook]:
        hooks = self.current.hooks if self.current else ()
        return [it for it in hooks if isinstance(it, ModelEmaHook) and it.evaluate]
