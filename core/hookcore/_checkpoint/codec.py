"""State as JSON, with its arrays and tensors set beside it. Nothing here can run code."""

from __future__ import annotations

import base64
import collections
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import CheckpointError

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Tensors

_TAG = "$"
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
_DEEPEST = 100


class Encoder:
    """Turns values into JSON trees that share nothing with them, except `tensors`."""

    def __init__(self, tensors: Tensors | None = None, *, copies_arrays: bool = True) -> None:
        self._native, self._copies_arrays = tensors, copies_arrays
        self.arrays: dict[str, Any] = {}
        self.tensors: dict[str, Any] = {}

    def encode(self, value: Any, owner: str, path: tuple[Any, ...] = ()) -> Any:
        """`owner` says whose state this is, for the error if it cannot be stored."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {_TAG: "float", "value": repr(value)}
        if len(path) > _DEEPEST:
            raise _unstorable(owner, path[:3], "nested too deeply, or contains itself")
        if kind is list:
            return self._items(value, owner, path)
        if kind in _SEQUENCES.values():
            return {_TAG: kind.__name__, "items": self._items(value, owner, path)}
        if kind is collections.deque:
            return {_TAG: "deque", "items": self._items(value, owner, path), "max": value.maxlen}
        if kind in _MAPPINGS.values() or kind is collections.defaultdict:
            return self._mapping(value, owner, path)
        if kind is bytes:
            return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
        if isinstance(value, PurePath):
            return {_TAG: "path", "value": str(value)}
        return self._numeric(value, owner, path)

    def _items(self, items: Any, owner: str, path: tuple[Any, ...]) -> list[Any]:
        kinds = set(map(type, items))
        if kinds == {int} or (kinds == {float} and math.isfinite(sum(items))):
            return list(items)
        return [self.encode(item, owner, (*path, at)) for at, item in enumerate(items)]

    def _mapping(self, value: Mapping[Any, Any], owner: str, path: tuple[Any, ...]) -> Any:
        items = [
            [self.encode(key, owner, (*path, key)), self.encode(item, owner, (*path, key))]
            for key, item in value.items()
        ]
        if type(value) is dict and all(type(key) is str and key != _TAG for key in value):
            return dict(items)
        node = {_TAG: type(value).__name__, "items": items}
        if isinstance(value, collections.defaultdict):
            if value.default_factory not in _FACTORIES.values():
                raise _unstorable(owner, path, "a defaultdict whose default is not a built-in type")
            node["default"] = value.default_factory.__name__  # type: ignore[union-attr]
        return node

    def _numeric(self, value: Any, owner: str, path: tuple[Any, ...]) -> Any:
        import numpy as np

        if self._native is not None and self._native.is_tensor(value):
            key = ".".join(map(str, (owner, *path)))
            key = f"{len(self.tensors)}.{''.join(c if c.isalnum() else '.' for c in key)[:120]}"
            self.tensors[key] = value
            return {_TAG: "tensor", "key": key, "placement": self._native.placement(value)}
        if type(value) is np.ndarray or isinstance(value, np.generic):
            array = np.array(value, order="C") if self._copies_arrays else np.asarray(value)
            if not array.dtype.hasobject and array.dtype.names is None:
                key = str(len(self.arrays))
                node = {_TAG: "array", "key": key, "scalar": isinstance(value, np.generic)}
                if array.dtype.type.__module__ == "ml_dtypes":  # the .npy format lacks these
                    node["dtype"] = array.dtype.name
                    array = array.view(f"u{array.itemsize}")
                self.arrays[key] = array
                return node
        name = type(value).__name__
        raise _unstorable(owner, path, f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}")


def _unstorable(owner: str, path: tuple[Any, ...], what: str) -> CheckpointError:
    where = "".join(f"[{key!r}]" for key in path)
    return CheckpointError(
        f"Cannot save {owner}: state{where} is {what}. State may hold numbers, text, bytes, "
        "lists, tuples, sets, dicts, NumPy arrays and the framework's tensors."
    )


def decode(node: Any, arrays: Mapping[str, Any] | None, tensor: Callable[[str, Any], Any]) -> Any:
    """Undo `Encoder.encode`. `tensor` fetches a tensor by its key and placement."""
    if isinstance(node, list):
        return [decode(it, arrays, tensor) if isinstance(it, list | dict) else it for it in node]
    if not isinstance(node, dict):
        return node
    tag = node.get(_TAG)
    if tag is None:
        return {key: decode(item, arrays, tensor) for key, item in node.items()}
    items = decode(node.get("items"), arrays, tensor)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(items))
    match tag:
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[node["default"]], items)
        case "deque":
            return collections.deque(items, node["max"])
        case "float":
            return float(node["value"])
        case "bytes":
            return base64.b64decode(node["value"])
        case "path":
            return Path(node["value"])
        case "tensor":
            return tensor(node["key"], node["placement"])
        case "array":
            if arrays is None:
                return None
            array = arrays[node["key"]]
            if "dtype" in node:
                import ml_dtypes

                array = array.view(getattr(ml_dtypes, node["dtype"]))
            return array[()] if node["scalar"] else array
    raise CheckpointError(f"The saved state holds a value of the unknown kind {tag!r}.")


def write_plain(folder: Path, stem: str, tree: Any, arrays: dict[str, Any]) -> None:
    import numpy as np

    (folder / f"{stem}.json").write_text(json.dumps(tree, allow_nan=False), encoding="ascii")
    if arrays:
        np.savez(folder / f"{stem}.npz", **arrays)


def read_plain(folder: Path, stem: str) -> tuple[Any, dict[str, Any]]:
    import numpy as np

    arrays = {}
    if (folder / f"{stem}.npz").exists():
        with np.load(folder / f"{stem}.npz", allow_pickle=False) as archive:
            arrays = dict(archive)
    return json.loads((folder / f"{stem}.json").read_bytes()), arrays
