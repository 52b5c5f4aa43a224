"""Every use of the private API of accelerate, and of PyTorch's on its behalf. A test pins each."""

from typing import Any


def optimizers_of(accelerator: Any) -> list[Any]:
    return list(getattr(accelerator, "_optimizers", ()))  # one whose constructor failed has none


def schedulers_of(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Whether `scaler.unscale_(optimizer)` has been called for this update."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and bool(state["stage"].name != "READY")


def drop_workers(loader: Any) -> None:
    """Forget the pass that a `DataLoader` has kept, with its workers. The next starts anew."""
    loader._iterator = None
