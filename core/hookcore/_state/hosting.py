"""The host that a trainer runs in, if any, and all that is refused because of what it owns."""

from collections.abc import Callable, Iterable
from typing import Any

from hookcore._contracts.errors import UnsupportedError
from hookcore._contracts.host import Concern, Host

_REFUSALS = {
    "update options": (
        {Concern.UPDATE},
        "{host} makes the update itself, so BackwardHook's options cannot apply. Use its own for "
        "gradient accumulation, clipping and precision.",
    ),
    "training": (
        {Concern.UPDATE},
        "{host} has the loss and makes the updates, so fit, dry_run, find_lr and replay need "
        "hookcore's Trainer.",
    ),
    "rollback": (
        {Concern.DATA, Concern.CHECKPOINTS},
        "{host} reads the data or loads the checkpoints itself, so a hook can neither roll back "
        "nor leave out an iteration. Use hookcore's Trainer.",
    ),
    "checkpoint options": (
        {Concern.CHECKPOINTS},
        "{host} keeps the checkpoints, so hooks can only ask for one, and say how many of those "
        "to keep. Which is the best and where they go are among its own options.",
    ),
    "base learning rate": (
        {Concern.SCHEDULE},
        "The scheduler of {host} owns the base learning rate, and would overwrite another. Use a "
        "factor, as in LrHook(factor=...) or trainer.set_lr_factor.",
    ),
    "scheduler": (
        {Concern.SCHEDULE},
        "{host} steps a scheduler itself, so a hook cannot step one too. Use LrHook(factor=...), "
        "which multiplies its schedule.",
    ),
    "weights": (
        {Concern.WEIGHTS},
        "{who} needs the model's weights or gradients, which {host} has sharded. Leave it out, or "
        "use DDP, Lightning's ModelParallelStrategy, or hookcore's Trainer with fully_shard.",
    ),
}


class Hosting:
    def __init__(self, host: Host | None) -> None:
        self.host = host
        """That of the latest call."""
        self.owns = host.owns if host else frozenset()
        self.save: Callable[[], None] | None = None
        """Asks a host that owns the checkpoints for one."""
        self.unsent: dict[str, Any] = {}
        """What hooks have logged, and a host that owns the logs has not yet got."""
        self.training_modes: dict[str, bool] | None = None
        """What a checkpoint gets while the host has the model in evaluation mode."""

    def refuse(self, feature: str, who: str = "") -> None:
        """Raise if the host owns something that `feature` needs."""
        concerns, message = _REFUSALS[feature]
        if self.host is not None and concerns & self.owns:
            raise UnsupportedError(message.format(host=self.host.name, who=who))

    def check_hooks(self, hooks: Iterable[Any]) -> None:
        for hook in hooks if Concern.WEIGHTS in self.owns else ():
            if hook.needs_weights or "before_update" in hook.get_triggered_stages():
                self.refuse("weights", hook.name)
