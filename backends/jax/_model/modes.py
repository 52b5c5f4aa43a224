"""Training and evaluation mode: flags on nnx modules, and `inference` leaves in Equinox's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from hookcore.backends.jax._model.structure import equinox_kind, key_of, node_at, path_name

_NNX_FLAGS = ("deterministic", "use_running_average")
_INFERENCE = jax.tree_util.GetAttrKey("inference")

Flags = dict[tuple[str, str], bool | None]
"""By the layer's name and the attribute's."""


def _modules(model: Any) -> dict[str, Any]:
    """The nnx modules, also those in a dict or a list of them."""
    return {
        ".".join(map(str, (*map(key_of, outer), *path))): module
        for outer, root in jax.tree.leaves_with_path(model, is_leaf=_is_module)
        if _is_module(root)
        for path, module in nnx.iter_modules(root)
    }


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def flags_of(model: Any) -> Flags:
    """All that a change of mode may set."""
    if (modules := _modules(model)) or isinstance(model, nnx.Pytree):
        return {
            (layer, name): value
            for layer, module in modules.items()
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
    if not flags or (modules := _modules(model)):
        for (layer, name), value in flags.items():
            setattr(modules[layer], name, value)
        return model
    return jax.tree.map_with_path(
        lambda path, leaf: flags.get((path_name(path[:-1]), path_name(path[-1:])), leaf), model
    )


def switched(model: Any, *, training: bool) -> Any:
    if not (roots := list(filter(_is_module, jax.tree.leaves(model, is_leaf=_is_module)))):
        return with_flags(model, dict.fromkeys(flags_of(model), not training))
    for root in roots:
        root.train() if training else root.eval()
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


def woken(
    model: Any, trainable: Mapping[str, bool], *, has_key: bool, has_random: bool
) -> tuple[Any, list[str]]:
    """The model as it is to be trained, and the layers whose mode is in doubt.

    One that is wholly in evaluation mode has been left so, if its dropout is off too. Nothing
    records that, as a root's flag does in PyTorch; and normalisation is often kept so on purpose.
    """
    flags = _of_modes(flags_of(model))
    if not flags or not all(flags.values()):
        return model, []
    layers = _modules(model) or {
        path_name(path[:-1]): node_at(model, path[:-1])
        for path, _ in jax.tree.leaves_with_path(model)
        if path[-1:] == (_INFERENCE,)
    }
    dropouts = [name for name, _ in flags if _is_dropout(layers[name])]
    others = [name for name, _ in flags if name not in dropouts and not _is_frozen(name, trainable)]
    keyless = [name for name in dropouts if _lacks_key(layers[name], has_key)]
    if dropouts and not keyless:
        return with_modes(model, dict.fromkeys(dropouts + others, True)), []
    # Without any RNG state, dropout can only be off.
    return model, [name or "the model" for name in others + keyless * has_random]


def _is_dropout(layer: Any) -> bool:
    is_nnx = isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention)
    return is_nnx or equinox_kind(layer) == "Dropout"


def _lacks_key(layer: Any, has_key: bool) -> bool:
    """nnx's dropout has its own stream or none, and Equinox's is given a key."""
    if isinstance(layer, nnx.Dropout):
        return bool(layer.rate) and layer.rngs is None
    if isinstance(layer, nnx.MultiHeadAttention):
        return bool(layer.dropout_rate) and layer.rngs is None
    return bool(layer.p) and not has_key


def _is_frozen(layer: str, trainable: Mapping[str, bool]) -> bool:
    flags = [it for name, it in trainable.items() if not layer or name.startswith(f"{layer}.")]
    return bool(flags) and not any(flags)
