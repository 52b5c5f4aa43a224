"""The kinds and settings of a model's layers, as plain data."""

import enum
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

from hookcore._contracts.protocols import Weights
from hookcore._contracts.secrets import has_secret
from hookcore._data.objects import attributes_of, names_used

KIND = "$kind"

# Modes, places, limits and ways of computing, which may change within one experiment.
_NO_SETTING = re.compile(
    r"training|deterministic|use_running_average|inference|inplace|(full_)?name|name_scope"
    r"|(\w+_)?(rank|world_size|device|devices|gpus?|pid|port|host|hostname|workers|place)(_ids?)?"
    r"|\w*(checkpoint|recompute|fsdp|compile|_init|cudnn|onednn|mkldnn|verbose|cache)\w*"
    r"|\w*(distributed|ddp|batch_size|epochs)|(max|total)_(iters|steps)|(use_)?amp"
)
_WORD = re.compile(r"[a-z_]{1,24}\d?|[A-Za-z_]{1,24}|[a-z]{1,12}-[a-z]{1,12}")
_BASE = re.compile(r"(torch|paddle|flax|keras)\.")
"""The frameworks' layers keep their settings as attributes, and their machinery in dicts."""
_CLOCK_OR_ADDRESS = 1e9


def described(weights: Weights) -> dict[str, dict[str, Any]]:
    """Each layer's kind, with the numbers, flags, option words and functions that it holds."""
    found: dict[str, dict[str, Any]] = {}
    stored = weights.tensors().keys()  # a quantized layer's scale is among its weights
    layers = weights.layers()
    layer_names = {it.rpartition(".")[2] for it in layers}
    for name, layer in layers.items():
        settings = [it for it in _settings(layer, layer_names) if it[1] is not None]
        found[name] = {KIND: _kind(layer)}
        found[name] |= {k: it for k, it in settings if f"{name}.{k}".lstrip(".") not in stored}
    return found


def floats_of(weights: Weights) -> dict[str, float]:
    """What a hook may anneal, such as a rate of dropout. An integer may be the size of a table
    that the layer has built, and cannot come back without that."""
    return {
        f"{name}.{key}": float(it)
        for name, layer in weights.layers().items()
        for key, it in getattr(layer, "__dict__", {}).items()
        if isinstance(it, float)
    }


def set_floats(weights: Weights, values: Mapping[str, float]) -> None:
    layers = weights.layers() if values else {}
    for path, value in values.items():
        name, _, key = path.rpartition(".")
        if isinstance(getattr(layers.get(name), "__dict__", {}).get(key), int | float):
            setattr(layers[name], key, value)


def _kind(layer: Any) -> str:
    """Without what sharding, or statistics over all ranks, make of a class."""
    name = _function_name(layer) or type(layer).__name__
    return "BatchNorm" if "BatchNorm" in name else re.sub("^(FSDP|Replicate)(?=.)", "", name)


def _settings(layer: Any, layer_names: set[str]) -> Iterator[tuple[str, Any]]:
    kind: Any = type(layer)
    arguments = _arguments(kind)
    for key, value in getattr(layer, "__dict__", {}).items():
        name = key.lstrip("_")
        if (name != key and name not in arguments) or not _is_setting(name, value):
            continue
        if value is None and name in arguments:
            yield name, "None"
        elif (plain := _plain(value, takes_words=name in arguments)) is not None:
            yield name, plain
        elif key in (read := _read_by_forward(kind)):
            # A config may also hold limits and paths. peft has a value for each adapter's layer.
            for option, it in _options_in(value).items():
                if (option in read or option in layer_names) and _is_setting(option, it):
                    yield f"{name}.{option}", _plain(it, takes_words=True)


def _is_setting(name: str, value: Any) -> bool:
    return not (name.startswith("_") or _NO_SETTING.fullmatch(name) or has_secret(name, value))


def _options_in(config: Any) -> Mapping[Any, Any]:
    if isinstance(config, dict):
        return config
    return {} if callable(config) or hasattr(config, "shape") else attributes_of(config)


@lru_cache(1024)
def _read_by_forward(kind: type) -> frozenset[str]:
    """The attributes and keys that a layer's forward pass names, also in the methods it calls."""
    found: set[str] = set()
    waiting = ["forward", "call", "__call__"]
    for name in waiting:  # which grows
        for method in (vars(it).get(name) for it in kind.__mro__ if not _BASE.match(it.__module__)):
            if inspect.isfunction(method) and hasattr(own := inspect.unwrap(method), "__code__"):
                keys = (it for it in own.__code__.co_consts if isinstance(it, str))
                waiting += (new := {*names_used(own.__code__), *keys} - found)
                found |= new
    return frozenset(found)


@lru_cache(1024)
def _arguments(kind: type) -> frozenset[str]:
    constructors = (vars(it).get("__init__") for it in kind.__mro__)
    codes = [inspect.unwrap(it).__code__ for it in constructors if inspect.isfunction(it)]
    return frozenset(
        name for it in codes for name in it.co_varnames[: it.co_argcount + it.co_kwonlyargcount]
    )


def _plain(value: Any, *, takes_words: bool) -> Any:
    """None for what is no setting, such as a path, a time or an object."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int | float):
        is_usual = abs(value) < _CLOCK_OR_ADDRESS
        return (value if type(value) in (bool, int) else float(value)) if is_usual else None
    if isinstance(value, str):
        return str(value) if takes_words and _WORD.fullmatch(value) else None
    if type(value) in (list, tuple) and 0 < len(value) <= 16:
        items = [_plain(it, takes_words=takes_words) for it in value]
        return None if None in items else items
    name = _function_name(value)
    for key, it in sorted(value.keywords.items()) if name and isinstance(value, partial) else ():
        if _is_setting(key, it) and (plain := _plain(it, takes_words=True)) is not None:
            name = f"{name} {key}={plain}"
    return name


def _function_name(value: Any) -> str | None:
    value = value.func if isinstance(value, partial) else value
    is_function = callable(value) and not hasattr(value, "parameters")
    name = getattr(value, "__name__", None) if is_function else None
    return name if isinstance(name, str) else None
