"""An optimizer's state by parameter name, so that it does not depend on their order."""

from typing import Any

import torch

from hookcore import CheckpointError
from hookcore.backends.torch._sharding import like

Names = dict[int, str]
"""Each parameter's name, by its `id`."""


def _grouped(optimizer: torch.optim.Optimizer, names: Names) -> list[list[str]]:
    return [[names[id(it)] for it in group["params"]] for group in optimizer.param_groups]


def save(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, Any]:
    native = dict(optimizer.state_dict())
    grouped = _grouped(optimizer, names)
    flat = [name for group in grouped for name in group]
    state, groups = native.pop("state"), native.pop("param_groups")
    return {
        "state": {flat[key] if isinstance(key, int) else key: it for key, it in state.items()},
        "groups": [{**group, "params": own} for group, own in zip(groups, grouped, strict=True)],
        "other": native,
    }


def check(optimizer: torch.optim.Optimizer, names: Names, saved: dict[str, Any]) -> None:
    before = [sorted(group["params"]) for group in saved["groups"]]
    now = list(map(sorted, _grouped(optimizer, names)))
    if before != now:
        raise CheckpointError(
            f"Its parameter groups, of {list(map(len, before))} parameters, hold other parameters "
            f"than this one's, of {list(map(len, now))}. A hook that adds a group must add it in "
            "before_run too."
        )


def load(optimizer: torch.optim.Optimizer, names: Names, saved: dict[str, Any]) -> None:
    parameters = [it for group in optimizer.param_groups for it in group["params"]]
    index = {names[id(it)]: at for at, it in enumerate(parameters)}

    def placed(value: Any, parameter: torch.Tensor) -> Any:
        is_per_element = isinstance(value, torch.Tensor) and value.shape == parameter.shape
        return like(value, parameter) if is_per_element and value.ndim else value

    state = {
        index.get(name, name): {key: placed(it, parameters[index[name]]) for key, it in own.items()}
        if name in index
        else own
        for name, own in saved["state"].items()
    }
    groups = [
        {**group, "params": [index[name] for name in own]}
        for group, own in zip(saved["groups"], _grouped(optimizer, names), strict=True)
    ]
    optimizer.load_state_dict({**saved["other"], "state": state, "param_groups": groups})
