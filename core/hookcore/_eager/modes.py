"""Which layers stay in evaluation mode when training starts.

A part that is in evaluation mode stays wholly as it was set. The exceptions are those that loading
leaves in that mode: the model itself, a trainable `from_pretrained` model, and a peft model's base.
These train, but for their frozen normalisation layers.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from hookcore._contracts.errors import ConfigError


def kept_modes(
    root: Any, is_trainable: Callable[[Any], bool], has_own_modes: bool
) -> list[tuple[Any, bool]]:
    """The modes to put back after `root.train()`, parents first. Call it before that."""

    def is_frozen(layer: Any) -> bool:
        flags = list(map(is_trainable, layer.parameters()))
        return bool(flags) and not any(flags)

    def kept_in(layer: Any, *, is_loaded: bool) -> Iterator[Any]:
        if layer.training:
            for child in layer.children():
                is_base = hasattr(layer, "peft_config")
                trains = _is_pretrained(child) and (is_base or not is_frozen(child))
                yield from kept_in(child, is_loaded=trains)
        elif is_loaded:
            yield from (it for it in _layers(layer) if _has_statistics(it) and is_frozen(it))
        else:
            yield from _layers(layer)

    def frozen_parts(layer: Any) -> Iterator[Any]:
        if not layer.training and is_frozen(layer):
            yield from _layers(layer)
            return
        if not layer.training and _reads_its_mode(type(layer)):
            raise ConfigError(
                "The model is in evaluation mode, but some of its parts are in training mode, so "
                f"it is not clear whether its {type(layer).__name__} is to train. Call "
                "model.train() before fit, and then eval() on the parts that are to stay."
            )
        for child in layer.children():
            yield from frozen_parts(child)

    is_mixed = not root.training and any(
        it.training and any(map(is_trainable, it.parameters())) for it in _layers(root)
    )
    if is_mixed and not (has_own_modes or _is_pretrained(root) or hasattr(root, "peft_config")):
        kept = frozen_parts(root)
    else:
        kept = kept_in(root, is_loaded=True)
    return [(it, bool(it.training)) for it in kept]


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    for child in layer.children():
        yield from _layers(child)


def _is_pretrained(layer: Any) -> bool:
    """Both, since PyTorch's embeddings have a `from_pretrained` that means something else."""
    return all(hasattr(type(layer), it) for it in ("from_pretrained", "save_pretrained"))


def _has_statistics(layer: Any) -> bool:
    return any(getattr(layer, it, None) is not None for it in ("running_mean", "_mean"))


def _reads_its_mode(kind: type) -> bool:
    own = [it for it in kind.__mro__ if it.__name__ not in ("Module", "Layer")]
    methods = [it for base in own for it in vars(base).values() if isinstance(it, FunctionType)]
    codes = (getattr(inspect.unwrap(it), "__code__", it.__code__) for it in methods)
    return any("training" in it.co_names for it in codes)
