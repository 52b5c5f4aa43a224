"""`compile=True`, which Paddle alone would not repeat when a parameter is frozen or thawed."""

import itertools
import types
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import paddle

_SERIALS = itertools.count()
_FIRST_FROZEN: WeakKeyDictionary[Any, tuple[bool, ...]] = WeakKeyDictionary()


def compiled(fn: Callable[..., Any], model: Any) -> Callable[..., Any]:
    parameters = list(model.parameters())
    programs: dict[tuple[bool, ...], Callable[..., Any]] = {}

    def call(*arguments: Any, **keywords: Any) -> Any:
        frozen = tuple(it.stop_gradient for it in parameters)
        if frozen not in programs:
            is_first = _FIRST_FROZEN.setdefault(model, frozen) == frozen
            programs[frozen] = paddle.jit.to_static(fn if is_first else _anew(fn, next(_SERIALS)))
        return programs[frozen](*arguments, **keywords)

    return call


def _anew(fn: Callable[..., Any], serial: int) -> Callable[..., Any]:
    """Paddle keeps its programs by the function's code, so this gives `fn` code of its own."""

    def forward(*arguments: Any, **keywords: Any) -> Any:
        return fn(*arguments, **keywords)

    own: Any = fn if isinstance(fn, types.FunctionType) else forward
    code = own.__code__.replace(co_name=f"{own.__name__}_{serial}")
    copy = types.FunctionType(code, own.__globals__, None, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy
