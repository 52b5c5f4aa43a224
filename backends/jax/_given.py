"""The gradients that the user's own loop shows to the hooks."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import jax

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.jax._model.structure import is_variable, key_of, node_at, path_name
from hookcore.checks import abridge


class GivenGradients:
    def __init__(self, tree: Any, names: list[str]) -> None:
        found = {
            path_name(path).removesuffix(".value") or "params": (path, it)
            for path, it in jax.tree.leaves_with_path(tree)
        }
        if missing := set(names) - found.keys():
            raise ConfigError(
                f"There is no gradient for {abridge(missing)}. On JAX, pass before_update the "
                "gradients, in a tree like the model's."
            )
        self._tree, self._paths = tree, {name: found[name][0] for name in names}
        self.named = {name: found[name][1] for name in names}

    def replace(self, name: str, gradient: Any) -> None:
        """In the loop's own tree, from which it will make its update."""
        path = self._paths[name]
        holder = node_at(self._tree, path[:-1])
        if is_variable(holder):
            holder.set_raw_value(gradient)
        elif isinstance(holder, MutableMapping | list):
            holder[key_of(path[-1])] = gradient
        else:
            raise UnsupportedError(
                f"map_gradients cannot change the {type(holder).__name__} in which your loop "
                f"holds the gradient of {name}. Pass before_update dicts, lists or an nnx.State."
            )
