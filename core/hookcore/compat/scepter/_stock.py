"""The base of scepter's stock hooks, and what they share when a configuration names them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import hookcore
from hookcore import ConfigError, Every
from hookcore.compat._stock import Options
from hookcore.compat.scepter._config import Config, dict_to_yaml
from hookcore.compat.scepter._hook import Hook

_Kind = TypeVar("_Kind")

Table = dict[str, tuple[str, Any]]
"""Each option's types, as `Options.take` spells them, and its default."""


@dataclass
class Loading:
    """A configuration whose hooks are being built."""

    scheduler: Any
    val_loss_data: Any
    unit: str
    """What the solver counts: "epoch" or "iter"."""
    eval_interval: int | None
    mode: str = "train"
    """Which list is being read."""
    hooks: list[Any] = field(default_factory=list)
    names: hookcore.Hook | None = None
    """It gives checkpoints the names that the configuration asks for."""

    def earlier(self, kind: type[_Kind]) -> list[_Kind]:
        return [hook for hook in self.hooks if isinstance(hook, kind)]

    def once(self, hook: hookcore.Hook) -> list[hookcore.Hook]:
        """One of ours serves every mode, so the first entry of a kind stands for the others."""
        return [] if self.earlier(type(hook)) else [hook]


def every(count: int, unit: str = "iter") -> Every | None:
    return Every(count, unit) if count > 0 else None


class StockHook(Hook):
    _options: ClassVar[Table] = {}
    """Each value becomes the attribute of its name in lower case."""
    _ignored: ClassVar[tuple[str, ...]] = ()
    """The keys that scepter knows besides. `from_entry` passes them on unchecked."""
    _unused: ClassVar[tuple[str, ...]] = ()
    """scepter's methods that nothing calls here, so that overriding one would change nothing."""

    def __init__(self, cfg: Config | None = None, logger: Any = None) -> None:
        super().__init__(cfg, logger=logger)
        self._cfg = cfg = Config() if cfg is None else cfg
        self.priority = cfg.get("PRIORITY", self.priority)
        for key, (_, default) in self._options.items():
            setattr(self, key.lower(), cfg.get(key, default))
        for name in filter(lambda it: hasattr(self, it), self._unused):
            raise ConfigError(
                f"{type(self).__name__}.{name} would never be called: hookcore's own hook does "
                "that work. Start from a copy of scepter's class, with its imports changed."
            )

    def __getattr__(self, name: str) -> Any:  # for type checkers: the options are set by name
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    @classmethod
    def from_entry(cls, given: Mapping[str, Any]) -> Self:
        """Build it from a configuration's entry, whose values are read by their options' types."""
        options = Options(given)
        kinds = {"PRIORITY": "float"} | {key: it for key, (it, _) in cls._options.items()}
        kinds |= dict.fromkeys(cls._ignored, "")
        values = {key: options.take(key, it, ...) for key, it in kinds.items()}
        options.finish()
        return cls(Config({key: it for key, it in values.items() if it is not ...}))

    def has_option(self, key: str) -> bool:
        """Whether it was given, rather than left at its default."""
        return self._cfg.have(key)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        """Our hook that does its work on any backend, and takes its PRIORITY; or none."""
        raise NotImplementedError

    @classmethod
    def get_config_template(cls) -> str:
        defaults = {key: default for key, (_, default) in cls._options.items()}
        return dict_to_yaml("HOOK", cls.__name__, [defaults], set_name=True)

    def _is_due(self, solver: Any) -> bool:
        done = solver.total_iter + 1
        return bool(
            solver.is_train_mode and (done % self.interval == 0 or done == solver.max_steps)
        )
