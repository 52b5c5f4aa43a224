"""The random generators that the model and the script's functions keep for themselves."""

from typing import Any

from hookcore._contracts.protocols import Engine
from hookcore._data.generators import Generators
from hookcore._state.data import RunData, sets_in

OWN_GENERATORS = "own generators"


class OwnGenerators:
    def __init__(self, engine: Engine, data: RunData) -> None:
        self._engine, self._data = engine, data
        self._holders: list[Any] = []
        self._found: Generators | None = None

    def add(self, holder: Any, *, is_traced: bool = True) -> None:
        """What an engine traces draws only then, and so the same in a resumed run."""
        self._holders.append(None if is_traced and self._engine.traces else holder)

    def find(self) -> None:
        """As a call begins, so that a resumed run finds each by the same path."""
        data = [self._data.train, *sets_in(self._data.val).values()]
        self._found = Generators(self._holders, self._engine, apart=data)

    def state_dict(self) -> dict[str, Any]:
        return self._found.get() if self._found else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._found:
            self._found.set(state)
