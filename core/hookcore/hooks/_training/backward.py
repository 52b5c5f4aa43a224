from __future__ import annotations

from hookcore import BaseTrainer, ConfigError, Hook, Priority, UpdateOptions
from hookcore.checks import one_of, real_number, whole_number


class BackwardHook(Hook):
    """Sets how the backend makes an update. It costs nothing in the loop.

    Args:
        accumulate: Batches for each update. The gradient is their weighted mean.
        clip_norm: Scale the gradients down to this global L2 norm.
        clip_value: Then clamp each element to this size.
        skip_nonfinite: Skip an update whose loss or gradient is NaN or infinite, instead of
            ending the run. To know, PyTorch and Paddle wait for the device in each iteration.
        global_batch: Samples for each update over all ranks, instead of `accumulate`. The same
            samples then make each update at any world size and batch size.
        micro_batch: Compute each batch in parts of at most so many samples, in training and
            evaluation. "auto" starts with whole batches, and halves when memory runs out.
        loss_scale: What the loss is first multiplied by in fp16. It halves at each overflow.
        loss_scale_growth: Updates without an overflow after which the scale doubles.
            None keeps the scale fixed.
    """

    priority = Priority.HIGHEST
    owns = "the update"

    def __init__(
        self,
        accumulate: int = 1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        skip_nonfinite: bool = False,
        *,
        global_batch: int | None = None,
        micro_batch: int | str | None = None,
        loss_scale: float = 65536.0,
        loss_scale_growth: int | None = 2000,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        own = f"{self.name}'s"
        self.accumulate = whole_number(f"{own} accumulate", accumulate)
        self.global_batch = (
            None if global_batch is None else whole_number(f"{own} global_batch", global_batch)
        )
        if global_batch is not None and accumulate != 1:
            raise ConfigError(f"{own} accumulate follows from global_batch. Give only one of them.")
        if isinstance(micro_batch, str):
            one_of(f"{own} micro_batch", micro_batch, ("auto",))
        elif micro_batch is not None:
            micro_batch = whole_number(f"{own} micro_batch", micro_batch)
        self.micro_batch = micro_batch
        self.clip_norm, self.clip_value = (
            None if limit is None else real_number(f"{own} {option}", limit, above=0)
            for option, limit in (("clip_norm", clip_norm), ("clip_value", clip_value))
        )
        self.skip_nonfinite = bool(skip_nonfinite)
        self.loss_scale = real_number(f"{own} loss_scale", loss_scale, above=0)
        self.loss_scale_growth = loss_scale_growth
        if loss_scale_growth is not None:
            whole_number(f"{own} loss_scale_growth", loss_scale_growth)

    def after_init(self, trainer: BaseTrainer) -> None:
        options = UpdateOptions(*(getattr(self, it) for it in UpdateOptions._fields))
        if options != UpdateOptions():  # the defaults must not undo what another hook has set
            trainer.configure_update(options)
