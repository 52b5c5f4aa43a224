"""The hooks that a trainer has unless it is told otherwise."""

from hookcore import Hook
from hookcore.hooks._evaluation.eval import EvalHook
from hookcore.hooks._logging.history import HistoryHook
from hookcore.hooks._logging.log import LogHook
from hookcore.hooks._logging.progress import ProgressHook
from hookcore.hooks._saving.checkpoint import CheckpointHook
from hookcore.hooks._training.backward import BackwardHook
from hookcore.hooks._training.dist_sampler import DistSamplerHook
from hookcore.hooks._training.lr import LrHook

_DEFAULTS: tuple[type[Hook], ...] = (
    BackwardHook,
    LrHook,
    DistSamplerHook,
    EvalHook,
    CheckpointHook,
    HistoryHook,
    LogHook,
    ProgressHook,
)


def with_defaults(hooks: list[Hook]) -> list[Hook]:
    """Add each default whose class is not in `hooks` and whose job no other hook owns."""
    owned = {hook.owns for hook in hooks} - {None}
    added = [
        kind()
        for kind in _DEFAULTS
        if kind.owns not in owned and not any(isinstance(hook, kind) for hook in hooks)
    ]
    for hook in added:
        if isinstance(hook, CheckpointHook):
            hook.is_default = True
    return [*hooks, *added]
