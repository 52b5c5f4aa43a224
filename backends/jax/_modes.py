"""Training and evaluation mode: flags on nnx modules, and `inference` leaves in Equinox's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from hookcore.backends.jax._structure import node_at, path_name
from hookcore.checks import abridge, warn

_NNX_FLAGS = ("deterministic", "use_running_average")
_INFERENCE = jax.tree_util.GetAttrKey("inference")

Flags = dict[tuple[str, str], bool | None]
"""By the layer's name and the attribute's."""


def layers_of(model: Any) -> list[Any]:
    return list(_modules(model).values()) or [model]


def _modules(model: Any) -> dict[str, Any]:
    found = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    return {".".join(map(str, path)): module for path, module in found}


def flags_of(model: Any) -> Flags:
    """All that a change of mode may set."""
    if isinstance(model, nnx.Pytree):
        return {
            (layer, name): value
            for layer, module in _modules(model).items()
            for name, value in vars(module).items()
            if (value is None or isinstance(value, bool)) and not name.startswith("_pytree")
        }
    return {
        (path_name(path[:-1]), _INFERENCE.name): leaf
        for path, leaf in jax.tree.leaves_with_path(model)
        if path[-1:] == (_INFERENCE,) and isinstance(leaf, bool)
    }


def with_flags(model: Any, flags: Flags) -> Any:
    """A module is changed in place, and any other tree is made anew if it must be."""
    now = flags_of(model)
    flags = {key: value for key, value in flags.items() if now.get(key, value) is not value}
    if isinstance(model, nnx.Pytree) or not flags:
        modules = _modules(model) if flags else {}
        for (layer, name), value in flags.items():
            setattr(modules[layer], name, value)
        return model
    return jax.tree.map_with_path(
        lambda path, leaf: flags.get((path_name(path[:-1]), path_name(path[-1:])), leaf), model
    )


def switched(model: Any, *, training: bool) -> Any:
    if not isinstance(model, nnx.Module):
        return with_flags(model, dict.fromkeys(flags_of(model), not training))
    model.train() if training else model.eval()
    return model


def has_own_modes(model: Any) -> bool:
    """Whether a change of mode may do more than set flags."""
    kind = type(model)
    return issubclass(kind, nnx.Module) and (
        kind.train is not nnx.Module.train or kind.eval is not nnx.Module.eval
    )


def own_mode(model: Any) -> Any:
    """For such a model, all attributes in which it may keep its mode; for any other None."""
    return nnx.graphdef(model) if has_own_modes(model) else None


def _of_modes(flags: Flags) -> Flags:
    names = (*_NNX_FLAGS, _INFERENCE.name)
    return {key: it for key, it in flags.items() if key[1] in names and it is not None}


def modes_of(model: Any) -> dict[str, bool]:
    """For each layer that has a mode, whether it trains."""
    return {layer: not value for (layer, _), value in _of_modes(flags_of(model)).items()}


def with_modes(model: Any, modes: Mapping[str, bool]) -> Any:
    keys = [key for key in _of_modes(flags_of(model)) if key[0] in modes]
    return with_flags(model, {key: not modes[key[0]] for key in keys})


def ready_to_train(model: Any) -> Any:
    """Let a model's own `train` have its say, and keep the layers that were switched off."""
    if not has_own_modes(model):
        return model
    modes = modes_of(model)
    kept = {layer: False for layer, trains in modes.items() if not trains and any(modes.values())}
    return with_modes(switched(model, training=True), kept)


def woken(model: Any, trainable: Mapping[str, bool], *, has_key: bool) -> Any:
    """A model that is wholly in evaluation mode has been left so, if its dropout is off too.

    Nothing records that, as a root's flag does in PyTorch; and normalisation is often kept in
    that mode on purpose.
    """
    modes = modes_of(model)
    if not modes or any(modes.values()):
        return model
    layers = {name: _layer_at(model, name) for name in modes}
    dropouts = {name: it for name, it in layers.items() if _rate_of(it) is not None}
    asleep = [name for name in modes if name in dropouts or not _is_frozen(name, trainable)]
    # nnx's dropout has its own stream or none, and Equinox's is given a key.
    can_draw = (
        not _rate_of(it) or (it.rngs is not None if hasattr(it, "rngs") else has_key)
        for it in dropouts.values()
    )
    if dropouts and all(can_draw):
        return with_modes(model, dict.fromkeys(asleep, True))
    if idle := [name or "the model" for name in asleep if _rate_of(layers[name]) != 0]:
        warn(
            f"The whole model is in evaluation mode, and {abridge(idle)} stays so in training. "
            "Switch it to training mode before fit; or, if this is meant, freeze the layer or "
            "give the loss function a parameter named train."
        )
    return model


def _layer_at(model: Any, name: str) -> Any:
    if isinstance(model, nnx.Module):
        return _modules(model)[name]
    for path, _ in jax.tree.leaves_with_path(model):
        if path[-1:] == (_INFERENCE,) and path_name(path[:-1]) == name:
            return node_at(model, path[:-1])
    return None


def _rate_of(layer: Any) -> Any:
    """A dropout's rate; None for any other layer."""
    names = ("rate", "p") if "Drop" in type(layer).__name__ else ("dropout_rate",)
    return next((getattr(layer, it) for it in names if hasattr(layer, it)), None)


def _is_frozen(layer: str, trainable: Mapping[str, bool]) -> bool:
    flags = [it for name, it in trainable.items() if not layer or name.startswith(f"{layer}.")]
    return bool(flags) and not any(flags)
