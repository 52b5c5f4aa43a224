"""What Lightning and transformers' Trainer own, and their optimizer's step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from hookcore.backends.torch._hosts.engine import HostedEngine
from hookcore.engine import DataRanks, Engine, EngineOptions
from hookcore.hosts import Concern, Host, Trainers, wrapped

_ALWAYS = frozenset(Concern) - {Concern.SCHEDULE, Concern.WEIGHTS}


class TorchHost(Host):
    """`native` is the host's own trainer. Without `optimizers` it only evaluates or predicts."""

    engine: HostedEngine

    def __init__(
        self,
        native: Any,
        trainers: Trainers,
        model: Any,
        optimizers: Sequence[Any] | None,
        *,
        device: torch.device,
        is_scheduled: bool,
        hides_weights: bool,
    ) -> None:
        self.native, self.trainers = native, trainers
        self.owns = _ALWAYS.union(
            [Concern.SCHEDULE] * is_scheduled, [Concern.WEIGHTS] * hides_weights
        )
        self.bridge = trainers.bridge(
            self, model, optimizers or (), is_fit=optimizers is not None, device=device
        )
        self.trainer, self.engine = self.bridge.trainer, self.bridge.engine  # type: ignore[assignment]
        self.scaler: Any = None

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return HostedEngine(model, options, hides_weights=Concern.WEIGHTS in self.owns)

    def share_samples(self, ranks_per_batch: int) -> None:
        """So many neighbouring ranks get the same samples, as under tensor parallelism."""
        ranks = self.engine.ranks
        if ranks_per_batch > 1:
            of_each = [rank // ranks_per_batch for rank in range(ranks.world_size)]
            self.engine.shared_samples = DataRanks(ranks, of_each)

    def loss_scale(self) -> float | None:
        return None if self.scaler is None else float(self.scaler.get_scale())

    def wrap(self, owner: Any, wrappers: Mapping[str, Any]) -> None:
        """These methods of `owner`, until the run is closed."""
        for method, wrapper in wrappers.items():
            self.bridge.patches.enter_context(wrapped(owner, method, wrapper))

    def show_gradients(self) -> None:
        if not self.bridge.before_update():
            # PyTorch's optimizers pass over a parameter that has no gradient.
            self.engine.main_step.zero_gradients()

    def step_wrapper(self, *, begins_step: bool = True) -> Any:
        """For the optimizer's step: it has the hooks' factors, and an overflow is counted.

        Unless it `begins_step`, the caller does so within the step, after the user's closure.
        """
        return partial(self._step, begins_step)

    def _step(self, begins_step: bool, step: Any, *arguments: Any, **options: Any) -> Any:
        bridge, before = self.bridge, self.scaler and self._scale()
        if begins_step:
            bridge.begin_step()
        result = step(*arguments, **options)
        bridge.end_step()
        if self.scaler is not None:
            bridge.count_skipped(self._scale() < before)
        elif getattr(self.trainer.optimizer, "overflow", False):  # DeepSpeed's own scaler
            bridge.count_skipped()
        return result

    def _scale(self) -> Any:
        """On the device, for which `get_scale` would wait."""
        return self.scaler.scale(torch.ones((), device=self.trainer.device))
