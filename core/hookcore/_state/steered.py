"""Settings that both hooks and the user change: what is trainable, modes, values and options."""

from collections.abc import Callable, Mapping
from typing import Any

from hookcore._contracts.errors import abridge


class Steered:
    """A resume repeats what training has changed, and leaves what the user has.

    So a layer that a hook has thawed is thawed again, and one that the script thaws between two
    calls of `fit` is not frozen again by the first call's checkpoint.
    """

    def __init__(
        self,
        what: str | None,
        get: Callable[[], Mapping[str, Any]],
        put: Callable[[dict[str, Any]], None],
    ) -> None:
        """`what` has a place for a name. With None, the run's identity tells of edits."""
        self._what, self._get, self._put = what, get, put
        self._first: dict[str, Any] | None = None
        self._given: dict[str, Any] = {}
        self._left: dict[str, Any] | None = None

    def begin_call(self) -> None:
        self._given = dict(self._get())
        self._first = self._given if self._first is None else self._first

    def end_call(self) -> None:
        self._left = dict(self._get())

    def state_dict(self) -> dict[str, Any]:
        first = self._first or {}
        changed = {name: it for name, it in self._get().items() if _differs(first, name, it)}
        return {"at first": first, "changed": changed}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        saved = state["at first"] | state["changed"]
        is_new = self._left is None
        expected = state["at first"] if self._left is None else self._left
        edits = {
            name: it
            for name, it in self._given.items()
            if _differs(expected, name, it)
            and not (is_new and name in saved and name not in expected)
        }
        now = self._get()
        self._put({name: it for name, it in (saved | edits).items() if _differs(now, name, it)})
        differences = [
            f"{self._what.format(name)} was {saved[name]} and is {it}"
            for name, it in edits.items()
            if is_new and name in saved and self._what and _differs(saved, name, it)
        ]
        return [abridge(differences, 3)] if differences else []


def _differs(settings: Mapping[str, Any], name: str, value: Any) -> bool:
    return name not in settings or (settings[name] != value and repr(settings[name]) != repr(value))
