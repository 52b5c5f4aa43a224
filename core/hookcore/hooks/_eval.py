from __future__ import annotations

from hookcore import BaseTrainer, Every, PeriodicHook


class EvalHook(PeriodicHook):
    """Asks for evaluations of `val_data`. A run that ends normally always has a last one.

    Args:
        every: How often to evaluate; None for only at the end.
    """

    def __init__(
        self,
        every: int | str | Every | None = "1 epoch",
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)

    def on_interval(self, trainer: BaseTrainer) -> None:
        trainer.request_eval()
