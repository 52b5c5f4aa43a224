"""A run's optimizers by name, their rates, and the update that is being made."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.options import UpdateOptions
from hookcore._contracts.protocols import Step
from hookcore._contracts.secrets import has_secret
from hookcore._state.rates import Rates
from hookcore._state.registry import Misfit

MAIN = "main"
"""The name of the optimizer that the trainer was built with."""


class Optimizers:
    def __init__(self, count: Callable[[], int], *, are_the_hosts: bool = False) -> None:
        """They `are_the_hosts` if a host schedules or saves them."""
        self._count, self.are_the_hosts = count, are_the_hosts
        self._unread_skips: Any = None
        self.keeps_outputs = False
        self.steps: dict[str, Step] = {}
        self.rates: dict[str, Rates] = {}
        self.options = UpdateOptions()
        self.updating: Step | None = None
        """During `before_update`, the one whose gradients are ready."""
        self.skip_requested = False

    def add(self, name: str, step: Step) -> None:
        step.configure(self.options)
        if self.keeps_outputs:
            step.keep_window_outputs()
        self.steps[name] = step
        self.rates[name] = Rates(step, self._count, only_in_step=self.are_the_hosts)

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

    def count_skipped(self, flag: Any) -> None:
        """For the main optimizer, whose update someone else makes. `flag` may be a tensor."""
        self._unread_skips = flag + (0 if self._unread_skips is None else self._unread_skips)

    def skipped(self, name: str = MAIN) -> int:
        if name not in self.steps:
            return 0
        step = self.steps[name]
        if name == MAIN and self._unread_skips is not None:
            step.set_skipped(step.skipped() + int(self._unread_skips))
            self._unread_skips = None
        return step.skipped()

    def in_update(self, tool: str) -> Step:
        if self.updating is None:
            raise ConfigError(f"trainer.{tool}() works only in a hook's before_update stage.")
        return self.updating

    def not_holding(self, names: set[str]) -> set[str]:
        held = [step.trained_names() for step in self.steps.values()]
        return names.difference(*held) if held and None not in held else set()  # type: ignore[arg-type]

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as entered:
            for step in () if self.are_the_hosts else self.steps.values():
                entered.enter_context(step.training())
            yield

    def settings(self) -> dict[str, Any]:
        return {
            _prefix(name) + key: value
            for name, step in self.steps.items()
            for key, value in step.settings().items()
            if not has_secret(key, value)
        }

    def script_options(self) -> dict[str, Any]:
        """`settings`, with the base learning rates and the schedulers' settings."""
        options = self.settings()
        for name, rates in self.rates.items():
            options |= _of_rates(name, rates.base(), rates.schedule())
        return options

    def set_settings(self, settings: dict[str, Any]) -> None:
        for name, step in self.steps.items():
            keys = {key: _prefix(name) + key for key in step.settings()}
            step.set_settings({key: settings[it] for key, it in keys.items() if it in settings})

    def at_zero(self, first_step: int) -> list[str]:
        """The optimizers whose learning rate has been 0 for more than one update."""
        return [name for name, it in self.rates.items() if it.updates_at_zero(first_step) > 1]

    def idle_scheduler(self, name: str) -> str | None:
        """One that was built for that optimizer, and that nothing steps or has been given."""
        return None if self.rates[name].has_scheduler() else self.steps[name].idle_scheduler()

    def reset(self) -> None:
        self._unread_skips = None
        for name, step in self.steps.items():
            step.set_skipped(0)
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

    def load_rates(self, states: dict[str, Any], owners: Collection[str]) -> None:
        for name, rates in self.rates.items():
            rates.load(states[name], owners)


def _of_rates(name: str, base: list[float], schedule: Mapping[str, Any]) -> dict[str, Any]:
    options = {f"{_prefix(name)}the scheduler's {key}": it for key, it in schedule.items()}
    if base:
        options[f"{_prefix(name)}the learning rate"] = base if base[1:] else base[0]
    return options


def saved_options(parts: Mapping[str, Any]) -> dict[str, list[Any]]:
    """For each of `script_options` in a checkpoint, its first value and its last."""
    settings = parts.get("settings", {"at first": {}, "changed": {}})
    first, last = dict(settings["at first"]), dict(settings["changed"])
    for name, rates in parts.get("rates", {}).items():
        first |= _of_rates(name, rates["built with"], rates.get("schedule", {}))
        last |= _of_rates(name, rates["base"], {})
    return {name: [it, last.get(name, it)] for name, it in first.items()}


@contextmanager
def _as_misfit() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise Misfit(
            f"holds another optimizer's state. {error} To start from its weights alone, use "
            "trainer.load_weights with a new work_dir."
        ) from None


def _prefix(name: str) -> str:
    return "" if name == MAIN else f"{name}/"
