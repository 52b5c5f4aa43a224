"""The settings that the core hands to a backend and to the checkpoint code."""

from typing import Any, NamedTuple


class EngineOptions(NamedTuple):
    """The arguments of `Trainer` that concern the backend."""

    device: Any = "auto"
    precision: str = "fp32"
    compile: bool = False
    state: Any = None
    fuse: int = 1
    deterministic: bool = False


class UpdateOptions(NamedTuple):
    """The options of the optimizer step. `BackwardHook` explains each of them."""

    accumulate: int = 1
    clip_norm: float | None = None
    clip_value: float | None = None
    skip_nonfinite: bool = False
    loss_scale: float = 65536.0
    loss_scale_growth: int | None = 2000
    global_batch: int | None = None
    micro_batch: int | str | None = None


class NotGiven(int):
    """A default that yields to the number with which a resumed run was saved."""


class CheckpointPolicy(NamedTuple):
    """How checkpoints are kept. `CheckpointHook` explains the options. With `rolls_back`, `keep`
    counts only the checkpoints that an uninterrupted run would have, since a rollback goes to
    those."""

    keep: int | None = NotGiven(3)
    keep_best: int = NotGiven(1)
    background: bool = True
    remote: str | None = None
    storage_options: dict[str, Any] | None = None
    remote_timeout: float = 120.0
    save_frozen: bool = True
    rolls_back: bool = False
    monitor: str | None = None


def given(options: UpdateOptions | CheckpointPolicy) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    return {
        name: value
        for name, value, usual in zip(options._fields, options, type(options)(), strict=True)
        if value != usual or isinstance(value, NotGiven) != isinstance(usual, NotGiven)
    }
