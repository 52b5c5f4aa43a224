"""Quantized layers' weights as plain tensors, which files, checkpoints and averages can hold.

In a `state_dict` they are quantized tensors, some within tuples or packed into script objects.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hookcore.backends.torch import _private


def is_quantized(name: str, value: Any) -> bool:
    """Whether this entry of a `state_dict` is a quantized layer's, and no plain tensor."""
    if isinstance(value, torch.Tensor):
        return value.is_quantized
    return _private.is_packed(name, value)


def as_tensors(name: str, value: Any) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    _mapped(lambda part, it: found.setdefault(part, it.detach()), name, value, builds=False)
    return found


def with_tensors(name: str, value: Any, new: Mapping[str, Any], convert: Callable[..., Any]) -> Any:
    """`value` with those of `new` that `as_tensors` would name, each as `convert(new, old)`."""

    def replaced(part: str, old: torch.Tensor) -> Any:
        return convert(new[part], old).to(old, copy=True) if part in new else old

    return _mapped(replaced, name, value, builds=True)


def _mapped(fn: Callable[[str, torch.Tensor], Any], name: str, value: Any, *, builds: bool) -> Any:
    if isinstance(value, tuple | list):
        parts = (_mapped(fn, f"{name}.{at}", it, builds=builds) for at, it in enumerate(value))
        return type(value)(parts)
    if isinstance(value, torch.ScriptObject):
        state = _mapped(fn, name, _private.unpacked(value), builds=builds)
        return _private.packed_like(value, state) if builds else value
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_quantized:
        return fn(name, value)
    parts_ = {key: fn(f"{name}.{key}", it) for key, it in _parts_of(value).items()}
    return _private.quantized_like(value, **parts_) if builds else value


def _parts_of(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        zero_point = torch.tensor(tensor.q_zero_point())
    else:
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"integers": tensor.int_repr(), "scale": scale, "zero_point": zero_point}
