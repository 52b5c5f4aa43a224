"""The hooks' state as text and whole tensors, which `torch.load(weights_only=True)` takes."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hookcore.backends.torch._distributed.sharding import is_sharded, like, whole
from hookcore.backends.torch._hosts.host import TorchHost


def stored_state(host: TorchHost, *, of_all_ranks: bool = True) -> dict[str, Any]:
    """For the host's checkpoint. All ranks call it."""
    state, trainer = host.bridge.state(), host.trainer
    models = _sharded_parameters(host)
    own = _stored(state["own"], models, keeps=True)
    return {
        **state,
        "shared": _stored(state["shared"], models, keeps=trainer.is_main or not models),
        "own": trainer.all_gather(own) if of_all_ranks else [own],
    }


def loaded_state(host: TorchHost, saved: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """This rank's part of `stored_state`, as `Bridge.state` gave it."""
    if saved is None:
        return None
    own, models = saved["own"][host.trainer.rank % len(saved["own"])], _sharded_parameters(host)
    return {**saved, "shared": _loaded(saved["shared"], models), "own": _loaded(own, models)}


def on_host(tensors: Mapping[str, Any], *, keeps: bool = True) -> dict[str, Any]:
    """Whole copies, since the host may write them on another thread. They are gathered one at a
    time, and a rank that `keeps` none only helps with that."""
    gathered = ((key, whole(it.detach())) for key, it in tensors.items())
    return {key: it.to("cpu", copy=True) for key, it in gathered if keeps}


def _sharded_parameters(host: TorchHost) -> dict[str, Any]:
    return {k: it for k, it in host.engine.weights.named_parameters().items() if is_sharded(it)}


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _stored(half: dict[str, Any], models: Mapping[str, Any], *, keeps: bool) -> dict[str, Any]:
    archive = io.BytesIO()
    np.savez(archive, **half["arrays"])
    names = {_layout(it): name for name, it in models.items()}
    return {
        "json": half["json"],
        "arrays": torch.frombuffer(bytearray(archive.getbuffer()), dtype=torch.uint8),
        "tensors": on_host(half["tensors"], keeps=keeps),
        "sharded like": {
            key: names.get(_layout(it)) for key, it in half["tensors"].items() if is_sharded(it)
        },
    }


def _loaded(half: Mapping[str, Any], models: Mapping[str, Any]) -> dict[str, Any]:
    names = half.get("sharded like", {})
    tensors = {k: like(it, models.get(names.get(k))) for k, it in half["tensors"].items()}
    with np.load(io.BytesIO(half["arrays"].cpu().numpy()), allow_pickle=False) as archive:
        return {**half, "arrays": dict(archive), "tensors": tensors}
