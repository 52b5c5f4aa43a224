"""What hooks get as `trainer` inside Lightning and transformers' Trainer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hookcore import CheckpointPolicy, Hook, UnsupportedError, UpdateOptions
from hookcore.backends.torch._hosts.engine import HostedEngine
from hookcore.backends.torch._hosts.hosted_rates import HostedRates
from hookcore.backends.torch._trainer import Trainer
from hookcore.checks import real_number
from hookcore.engine import Engine, EngineOptions
from hookcore.hooks import CheckpointHook, HistoryHook, LogHook, RollbackHook

_NO_ROLLBACK = (
    "The host reads its own data and loads its own checkpoints, so a hook can neither roll back "
    "nor leave out an iteration. Use hookcore's Trainer."
)
_HOSTS_CHECKPOINTS = (
    "The host keeps the checkpoints, so hooks can only ask for one. Which are kept, which is the "
    "best and where they go are among the host's own options."
)


class HostedTrainer(Trainer):
    """The bridges read and set the attributes that this adds. They are not for hooks."""

    def __init__(
        self,
        model: Any,
        optimizers: Sequence[Any],
        *,
        hooks: Iterable[Hook],
        is_scheduled: bool,
        default_hooks: bool = True,
        **options: Any,
    ) -> None:
        self._is_scheduled, self.rates = is_scheduled, HostedRates(optimizers, lambda: is_scheduled)
        self.unsent: dict[str, Any] = {}
        """What hooks have logged, and the host's loggers have not got."""
        self.owes_evaluation = self.wants_all_outputs = False
        self.is_at_last_batch = False
        self.evaluated_at: int | None = None
        self.scaler: Any = None
        hooks = self.completed(list(hooks), default_hooks, options.get("work_dir"))
        options.setdefault("device", next(model.parameters(), torch.empty(0)).device)
        optimizer = list(optimizers) if optimizers[1:] else next(iter(optimizers), None)
        super().__init__(model, optimizer, None, hooks=hooks, default_hooks=False, **options)
        self.register_state("the host", _Saved(self), per_rank=True)

    def completed(self, hooks: list[Hook], with_defaults: bool, work_dir: Any) -> list[Hook]:
        """The host has its own intervals, schedule and progress bar."""
        for hook in hooks:
            if isinstance(hook, RollbackHook):
                raise UnsupportedError(_NO_ROLLBACK)
            if isinstance(hook, CheckpointHook):
                if hook.monitor is not None:
                    raise UnsupportedError(_HOSTS_CHECKPOINTS)
                hook.is_default = True  # so that it does not miss a work_dir
        kinds = [HistoryHook, *[LogHook] * (work_dir is not None)] if with_defaults else []
        return hooks + [it() for it in kinds if not any(isinstance(own, it) for own in hooks)]

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        self.hosted = HostedEngine(model, options, is_scheduled=self._is_scheduled)
        return self.hosted

    def has_stage(self, stage: str) -> bool:
        return any(stage in hook.get_triggered_stages() for hook in self.hooks)

    # What stays the host's

    def configure_update(self, options: UpdateOptions) -> None:
        if options != UpdateOptions():
            raise UnsupportedError(
                "The host makes the update itself, so BackwardHook's options cannot apply. Use "
                "the host's own for accumulation, clipping and precision."
            )

    def configure_checkpoints(self, policy: CheckpointPolicy) -> None:
        usual = CheckpointPolicy()
        if policy._replace(background=True) not in (usual, usual._replace(keep=None)):
            raise UnsupportedError(_HOSTS_CHECKPOINTS)

    def checkpoint_steps(self) -> list[int]:
        raise UnsupportedError(_HOSTS_CHECKPOINTS)

    def score_checkpoint(self, metric: str, mode: str, value: float) -> None:
        raise UnsupportedError(_HOSTS_CHECKPOINTS)

    @property
    def best_checkpoint(self) -> Path | None:
        return None

    def request_rollback(self, before_step: int) -> None:
        raise UnsupportedError(_NO_ROLLBACK)

    def exclude_iteration(self, epoch: int, inner_iter: int) -> None:
        raise UnsupportedError(_NO_ROLLBACK)

    def _check_can_train(self, call: str) -> None:
        raise UnsupportedError(
            "The host has the loss and makes the updates, so fit, dry_run, find_lr and replay need "
            "hookcore's Trainer."
        )

    # What the bridge must know of

    def request_eval(self) -> None:
        self.owes_evaluation = self.evaluated_at != self.step or self.mode == "train"
        super().request_eval()

    def keep_all_outputs(self) -> None:
        self.wants_all_outputs = True
        super().keep_all_outputs()

    def log(self, values: Mapping[str, Any]) -> None:
        super().log(values)
        self.unsent.update({k: self.hosted.tensors.keep_scalar(it) for k, it in values.items()})

    def log_for_host(self, values: Mapping[str, Any]) -> None:
        """What comes from the host does not go back to it."""
        super().log(values)

    # Views

    @property
    def batch(self) -> Any:
        """As the host has it: placing it is the host's job."""
        return self.batches[-1] if self.batches else None

    @batch.setter
    def batch(self, batch: Any) -> None:
        self.batches[-1] = batch

    def data_exhausted(self, *, train: bool = False) -> bool:
        is_training = train or self.mode == "train"
        return (is_training and self.is_at_last_batch) or super().data_exhausted(train=train)

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else float(self.scaler.get_scale())

    # Learning rates

    @property
    def lr(self) -> float | None:
        return next(iter(self.rates.lrs()), None)

    def _lrs(self) -> tuple[float | None, ...]:
        return tuple(self.rates.lrs()) or (None,)

    def get_base_lrs(self) -> list[float]:
        return self.rates.base()

    def set_base_lrs(self, rates: float | Sequence[float]) -> None:
        self.rates.set_base(rates)

    def set_lr_factor(self, owner: Hook, factor: float | Sequence[float] | None) -> None:
        key = self.key_of(owner)

        def checked(number: Any) -> float:
            return real_number(f"{key}'s factor on the learning rate", float(number), minimum=0)

        if isinstance(factor, list | tuple):
            self.rates.set_factor(key, list(map(checked, factor)))
        else:
            self.rates.set_factor(key, None if factor is None else checked(factor))

    def key_of(self, hook: Hook) -> str:
        namesakes = [id(it) for it in self.hooks if it.name == hook.name]
        at = namesakes.index(id(hook)) if id(hook) in namesakes else 0
        return f"{hook.name} #{at + 1}" if at else hook.name


class _Saved:
    def __init__(self, trainer: HostedTrainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "rates": trainer.rates.state_dict(),
            # The host may save before the evaluation of that step.
            "owes evaluation": trainer.owes_evaluation,
            "evaluated at": trainer.evaluated_at,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.rates.load_state_dict(state["rates"])
        trainer.rates.keep_only(set(map(trainer.key_of, trainer.hooks)))
        trainer.owes_evaluation = state["owes evaluation"]
        trainer.evaluated_at = state["evaluated at"]
