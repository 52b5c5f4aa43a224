"""The hooks that a trainer has unless it is told otherwise."""

from collections.abc import Collection

from hookcore import Hook
from hookcore.hooks._evaluation.eval import EvalHook
from hookcore.hooks._logging.history import HistoryHook
from hookcore.hooks._logging.log import LogHook
from hookcore.hooks._logging.progress import ProgressHook
from hookcore.hooks._saving.checkpoint import CheckpointHook
from hookcore.hooks._training.backward import BackwardHook
from hookcore.hooks._training.dist_sampler import DistSamplerHook
from hookcore.hooks._training.lr import LrHook

_DEFAULTS: dict[type[Hook], set[str]] = {
    BackwardHook: {"update"},
    LrHook: {"schedule", "checkpoints"},
    DistSamplerHook: {"data"},
    EvalHook: {"data"},
    CheckpointHook: {"checkpoints"},
    HistoryHook: set(),
    LogHook: {"logs"},
    ProgressHook: {"logs"},
}
"""Each is left out in a host that owns one of these."""


def with_defaults(
    hooks: list[Hook], host_owns: Collection[str] = (), *, has_work_dir: bool = True
) -> list[Hook]:
    """Add each default whose class is not in `hooks`, and whose job no hook or host owns."""
    owned = {hook.owns for hook in hooks} - {None}
    added = [
        kind()
        for kind, concerns in _DEFAULTS.items()
        if concerns.isdisjoint(host_owns) or (kind is LogHook and has_work_dir)
        if kind.owns not in owned and not any(isinstance(hook, kind) for hook in hooks)
    ]
    for hook in added:
        if isinstance(hook, CheckpointHook):
            hook.is_default = True
    return [*hooks, *added]
