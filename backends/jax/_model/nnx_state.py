"""For `register_state`: an nnx module, optimizer or `Rngs`."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx

from hookcore import CheckpointError
from hookcore._contracts.refusals import check_same_tensors
from hookcore.backends.jax._model.structure import path_name


class NnxState:
    def __init__(self, node: Any) -> None:
        self._node = node

    def state_dict(self) -> dict[str, Any]:
        named = jax.tree.flatten_with_path(nnx.state(self._node))[0]
        return {path_name(path).removesuffix(".value"): leaf for path, leaf in named}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        current = self.state_dict()
        message = f"The saved state does not fit this {type(self._node).__name__}"
        check_same_tensors(state, current, CheckpointError, message)
        leaves = [_placed_like(state[name], leaf) for name, leaf in current.items()]
        nnx.update(
            self._node, jax.tree.unflatten(jax.tree.structure(nnx.state(self._node)), leaves)
        )


def _placed_like(value: Any, like: Any) -> Any:
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value
