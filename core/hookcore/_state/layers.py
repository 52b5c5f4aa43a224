"""The kinds and settings of a model's layers, as plain data."""

import inspect
import re
from functools import lru_cache, partial
from typing import Any

from hookcore._contracts.protocols import Weights
from hookcore._contracts.secrets import has_secret

KIND = "$kind"

# Modes, places and ways of computing, which change with the machine and not with the experiment.
_NO_SETTING = re.compile(
    r"training|deterministic|use_running_average|inference|inplace|(full_)?name|name_scope"
    r"|(\w+_)?(rank|world_size|device|devices|gpus?|pid|port|host|hostname|workers|place)(_ids?)?"
    r"|\w*(checkpoint|recompute|fsdp|compile|_init|cudnn|onednn|mkldnn|verbose)\w*"
)
_WORD = re.compile(r"[a-z_]{1,24}\d?|[A-Z_]{1,24}")
_CLOCK_OR_ADDRESS = 1e9


def described(weights: Weights) -> dict[str, dict[str, Any]]:
    """Each layer's kind, with the numbers, flags, option words and functions that it holds."""
    found: dict[str, dict[str, Any]] = {}
    stored = weights.tensors().keys()  # a quantized layer's scale is among its weights
    for name, layer in weights.layers().items():
        settings = _settings(layer).items()
        found[name] = {KIND: _kind(layer)}
        found[name] |= {k: it for k, it in settings if f"{name}.{k}".lstrip(".") not in stored}
    return found


def _kind(layer: Any) -> str:
    """Without what sharding, or statistics over all ranks, make of a class."""
    name = _function_name(layer) or type(layer).__name__
    return "BatchNorm" if "BatchNorm" in name else re.sub("^(FSDP|Replicate)(?=.)", "", name)


def _settings(layer: Any) -> dict[str, Any]:
    found = {}
    arguments = _arguments(type(layer))  # type: ignore[arg-type]
    for key, value in getattr(layer, "__dict__", {}).items():
        name = key.lstrip("_")
        if name == key or name in arguments:
            plain = _plain(value, takes_words=name in arguments)
            if plain is not None and not (_NO_SETTING.fullmatch(name) or has_secret(name, value)):
                found[name] = plain
    return found


@lru_cache(1024)
def _arguments(kind: type) -> frozenset[str]:
    constructors = (vars(it).get("__init__") for it in kind.__mro__)
    codes = [inspect.unwrap(it).__code__ for it in constructors if inspect.isfunction(it)]
    return frozenset(
        name for it in codes for name in it.co_varnames[: it.co_argcount + it.co_kwonlyargcount]
    )


def _plain(value: Any, *, takes_words: bool) -> Any:
    """None for what is no setting, such as a path, a time or an object."""
    if isinstance(value, int | float):
        is_usual = abs(value) < _CLOCK_OR_ADDRESS
        return (value if type(value) in (bool, int) else float(value)) if is_usual else None
    if isinstance(value, str):
        return str(value) if takes_words and _WORD.fullmatch(value) else None
    if type(value) in (list, tuple) and 0 < len(value) <= 16:
        items = [_plain(it, takes_words=takes_words) for it in value]
        return None if None in items else items
    return _function_name(value)


def _function_name(value: Any) -> str | None:
    value = value.func if isinstance(value, partial) else value
    is_function = callable(value) and not hasattr(value, "parameters")
    name = getattr(value, "__name__", None) if is_function else None
    return name if isinstance(name, str) else None
