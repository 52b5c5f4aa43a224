from __future__ import annotations

from hookcore import BaseTrainer, ConfigError, Hook, Priority, UpdateOptions
from hookcore.checks import one_of, real_number, whole_number


class BackwardHook(Hook):
    """Sets up gradient accumulation, gradient clipping and loss scaling. It adds no work of its own
    to the training loop.

    Mixed precision itself is turned on with `Trainer(precision=...)`.

    Args:
        accumulate: Gradient accumulation: the number of batches in each optimizer step. The
            gradient is their weighted mean.
        clip_norm: Clip the gradients to this global L2 norm.
        clip_value: After that, clamp each element of the gradients to this absolute value.
        skip_nonfinite: Skip an update whose loss or gradient is NaN or infinite, instead of ending
            the run. To check, PyTorch and Paddle wait for the device in each iteration.
        global_batch: The effective batch size over all ranks, instead of `accumulate`. Each update
            then uses the same samples at any world size and batch size.
        micro_batch: Split each batch into micro-batches of at most this many samples, in training
            and evaluation. "auto" starts with whole batches, and halves the size when the device is
            out of memory.
        loss_scale: The initial loss scale in fp16 mixed precision. It halves at each overflow.
        loss_scale_growth: The number of updates without an overflow after which the loss scale
            doubles. None keeps it fixed.

    Example:
        ```python
        hook = BackwardHook(accumulate=4, clip_norm=1.0)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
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
