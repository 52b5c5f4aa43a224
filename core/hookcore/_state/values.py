"""The numbers that hooks set and the loss function reads."""

from collections.abc import Mapping
from types import MappingProxyType

from hookcore._contracts.errors import ConfigError, real_number
from hookcore._contracts.protocols import Engine


class Values:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._values: dict[str, float] = {}
        self.view: Mapping[str, float] = MappingProxyType(self._values)

    def set(self, name: str, value: float) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A value's name must be a text, not {name!r}.")
        if getattr(value, "shape", None) in ((), []):
            value = float(value)
        self.update({name: real_number(f"The value {name!r}", value)})

    def update(self, values: Mapping[str, float]) -> None:
        if not values.items() <= self._values.items():
            self._engine.set_values({**self._values, **values})
            self._values.update(values)

    def replace(self, values: Mapping[str, float]) -> None:
        if values != self._values:
            self._engine.set_values(values)
            self._values.clear()
            self._values.update(values)
