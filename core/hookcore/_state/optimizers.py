"""A run's optimizers by name, their rates, and the update that is being made."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.options import UpdateOptions
from hookcore._contracts.protocols import Step
from hookcore._state.rates import Rates
from hookcore._state.registry import Misfit

MAIN = "main"
"""The name of the optimizer that the trainer was built with."""


class Optimizers:
    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.rates: dict[str, Rates] = {}
        self.options = UpdateOptions()
        self.updating: Step | None = None
        """During `before_update`, the one whose gradients are ready."""
        self.skip_requested = False

    def add(self, name: str, step: Step) -> None:
        step.configure(self.options)
        self.steps[name], self.rates[name] = step, Rates(step)

    def configure(self, options: UpdateOptions) -> None:
        self.options = options
        for step in self.steps.values():
            step.configure(options)

    def main(self) -> Step:
        if MAIN not in self.steps:
            raise ConfigError("This needs an optimizer, and the trainer was built without one.")
        return self.steps[MAIN]

    def main_rates(self) -> Rates:
        self.main()
        return self.rates[MAIN]

    def in_update(self, tool: str) -> Step:
        if self.updating is None:
            raise ConfigError(f"trainer.{tool}() works only in a hook's before_update stage.")
        return self.updating

    def reset(self) -> None:
        for name, step in self.steps.items():
            step.forget_skipped()
            self.rates[name].forget_factors()

    def state_dict(self) -> dict[str, Any]:
        return {name: step.state_dict() for name, step in self.steps.items()}

    def check_state(self, states: dict[str, Any]) -> None:
        with _as_misfit():
            if states.keys() != self.steps.keys():
                raise CheckpointError(f"It has {list(states)}, not {list(self.steps)}.")
            for name, step in self.steps.items():
                step.check_state(states[name])

    def load_state_dict(self, states: dict[str, Any]) -> list[str]:
        with _as_misfit():
            for name, step in self.steps.items():
                step.load_state_dict(states[name])
        return [it for step in self.steps.values() for it in step.resume_differences()]

    def rates_state(self) -> dict[str, Any]:
        return {name: rates.state() for name, rates in self.rates.items()}

    def load_rates(self, states: dict[str, Any], owners: Collection[str]) -> list[str]:
        return [it for name, rates in self.rates.items() for it in rates.load(states[name], owners)]


@contextmanager
def _as_misfit() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise Misfit(
            f"holds another optimizer's state. {error} To start from its weights alone, use "
            "trainer.load_weights with a new work_dir."
        ) from None
