"""A list of hooks from a list of entries, or from a file that holds one."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hookcore._config.arguments import Objects, construct, convert, split_entry
from hookcore._config.documents import located, read_document
from hookcore._config.registry import HOOKS
from hookcore._config.scalars import is_empty, lookup, match
from hookcore._config.signatures import signature_of
from hookcore._contracts.errors import ConfigError, abridge
from hookcore._hook.base import Hook
from hookcore._hook.priority import priority_value
from hookcore._hook.registration import ADAPTER


def build_hooks(
    source: str | os.PathLike[str] | Iterable[Any], *, objects: Mapping[str, Any] | None = None
) -> list[Hook]:
    """Build hooks from entries such as `{"type": "CheckpointHook", "every": 1000}`.

    Args:
        source: A list of entries, a mapping that has one under "hooks", or the path of a YAML,
            JSON or TOML file that holds either. Hook instances in a list are kept as they are.
        objects: What a file cannot hold, such as data or a native scheduler, by name. An option
            whose value is `{"ref": name}` gets that object.
    """
    if not isinstance(source, str | os.PathLike):
        return _build_all(source, objects or {})
    document = read_document(source)
    with located(os.fspath(source)):
        return _build_all(document, objects or {})


def numbered(entries: Any, key: str = "type") -> Iterator[tuple[str, Any]]:
    """Each entry that is not empty, with the words that say where it is."""
    if is_empty(entries):
        return
    if not isinstance(entries, Iterable) or isinstance(entries, str | bytes | Mapping):
        raise ConfigError(
            f"The hooks must be a list of entries such as {{{key}: CheckpointHook}}, not "
            f"{entries!r:.100}. In YAML, start each entry with a dash."
        )
    for number, entry in enumerate(entries, 1):
        if not is_empty(entry):
            name = entry.get(match(key, entry)) if isinstance(entry, Mapping) else entry
            label = f" ({name:.100})" if isinstance(name, str) and name else ""
            yield f"entry {number}{label}", entry


def _build_all(document: Any, objects: Objects) -> list[Hook]:
    if isinstance(document, Mapping) and document:
        key = lookup(document, "hooks")
        if key is not None:
            document = document[key]
        elif lookup(document, "type") is None:
            raise ConfigError(
                f"There is no key 'hooks' at the top level, only {abridge(map(repr, document))}. "
                "Put the list of hooks under that key."
            )
    hooks = []
    for where, entry in numbered(document):
        with located(where):
            is_built = isinstance(entry, Hook) or hasattr(type(entry), ADAPTER)
            hooks.append(entry if is_built else _build(entry, objects))
    return hooks


def _build(entry: object, objects: Objects) -> Any:
    name, given = split_entry(entry)
    kind = HOOKS.get(name)
    # Every hook has a priority and a name, whether or not its constructor asks for them.
    afterwards = {}
    if issubclass(kind, Hook):
        own = signature_of(kind).options
        for option in signature_of(Hook).options.values():
            if option.name not in own and (key := lookup(given, option.name)) is not None:
                value = given.pop(key)
                afterwards[option.name] = None if is_empty(value) else convert(value, option, {})
    hook = construct(kind, given, objects)
    for attribute, value in afterwards.items():
        if value is not None:
            setattr(hook, attribute, value)
    if "priority" in afterwards:
        priority_value(hook.priority, hook.name)
    return hook
