"""The hook classes that a configuration can name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from hookcore._config.scalars import match, unknown
from hookcore._contracts.errors import ConfigError
from hookcore._hook.base import Hook
from hookcore._hook.function import class_of
from hookcore._hook.registration import ADAPTER

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUP = "hookcore.hooks"
_Class = TypeVar("_Class", bound=type | Hook)


class Registry:
    """The registry of hooks by name: the built-in ones, those that you register, and plugins with
    an entry point in the group "hookcore.hooks"."""

    def __init__(self) -> None:
        self._registered: dict[str, type] = {}

    def register(
        self, name: str | None = None, *, replace: bool = False
    ) -> Callable[[_Class], _Class]:
        """A decorator that registers a hook class, or a hook made with `on`. Taking a name that is
        already in use needs `replace=True`."""
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise ConfigError(f'Write @HOOKS.register() or @HOOKS.register("Name"), not {name!r}.')

        def add(given: _Class) -> _Class:
            kind = class_of(given)
            _check_is_hook(kind, "HOOKS.register was given")
            key = name or kind.__name__
            # The same class from a notebook's cell that is run again is no conflict.
            taken = (_built_in() | self._registered).get(key, kind)
            if _origin(taken) != _origin(kind) and not replace:
                raise ConfigError(
                    f"The name {key!r} belongs to {_origin(taken)}. Register {_origin(kind)} "
                    "under another name, or pass replace=True."
                )
            self._registered[key] = kind
            return given

        return add

    def names(self) -> list[str]:
        """Every name that `get` knows. No plugin is imported."""
        return sorted({*_built_in(), *self._registered, *_plugins()})

    def get(self, name: str) -> type:
        """Return the hook class with this name, ignoring case. A plugin is imported only now."""
        own = _built_in() | self._registered
        plugins = _plugins()
        found = name if name in own else match(name, {*own, *plugins})
        if found in own and found in plugins and found not in self._registered:
            raise ConfigError(
                f"The plugin {plugins[found][0].value} offers {found!r}, the name of a built-in "
                "hook. Rename it, or choose one with HOOKS.register(replace=True)."
            )
        if found is None:
            raise unknown("hook", name, self.names())
        return own[found] if found in own else _loaded(found, plugins[found])

    def template(self, name: str) -> str:
        """A YAML entry for this hook with every option, its default and its description."""
        from hookcore._config.templates import template

        return template(match(name, self.names()) or name, self.get(name))

    def __contains__(self, name: object) -> bool:
        return match(name, self.names()) is not None


def _built_in() -> dict[str, type]:
    from hookcore import hooks

    members = {name: getattr(hooks, name) for name in hooks.__all__ if name != "LoggerHook"}
    return {
        name: it for name, it in members.items() if isinstance(it, type) and issubclass(it, Hook)
    }


def _plugins() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=_GROUP):
        found.setdefault(point.name, []).append(point)
    return found


def _loaded(name: str, points: list[EntryPoint]) -> type:
    targets = sorted({point.value for point in points})
    if len(targets) > 1:
        raise ConfigError(
            f"The plugins {' and '.join(targets)} both offer {name!r}. Choose one with "
            "HOOKS.register, or uninstall the other."
        )
    try:
        kind: type = class_of(points[0].load())
    except Exception as error:
        raise ConfigError(f"Cannot load the plugin {name!r} ({targets[0]}): {error!r}") from error
    _check_is_hook(kind, f"The plugin {name!r} is")
    return kind


def _check_is_hook(kind: object, lead: str) -> None:
    if not (isinstance(kind, type) and (issubclass(kind, Hook) or hasattr(kind, ADAPTER))):
        raise ConfigError(f"{lead} {kind!r}, which is not a subclass of hookcore.Hook.")


def _origin(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


HOOKS = Registry()
