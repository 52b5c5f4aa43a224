"""Backward and step."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import paddle

from hookcore import ConfigError
from hookcore.backends.paddle import _optimizer, _private
from hookcore.backends.paddle._replicas import PaddleReplicas, is_replicated
from hookcore.backends.paddle._tensors import PaddleTensors
from hookcore.backends.paddle._weights import PaddleWeights
from hookcore.engine import Communicator, EagerStep, Scheduler, plateau_scheduler, wrong_framework


class PaddleStep(EagerStep):
    weights: PaddleWeights

    def __init__(
        self,
        optimizer: Any,
        loss_fn: Any,
        weights: PaddleWeights,
        tensors: PaddleTensors,
        ranks: Communicator,
        scales_loss: bool,
    ) -> None:
        super().__init__(optimizer, weights, tensors, ranks, scales_loss=scales_loss)
        self.refuse_closure(loss_fn)
        self._parameters = _private.optimizer_parameters(optimizer)
        self.forward = partial(loss_fn, weights.model) if loss_fn else self.no_loss
        if weights.wrapper is not None:
            self.rely_on_users_wrapper([it for it in weights.root.parameters() if it.trainable])
        elif ranks.world_size > 1 and loss_fn is not None:
            replicated = list(filter(is_replicated, self._parameters))
            self.replicate(PaddleReplicas(lambda: replicated, weights, tensors))

    def parameters(self) -> list[Any]:
        return self._parameters

    def backpropagate(self, loss: Any) -> None:
        if loss.stop_gradient:
            raise self.no_gradient()
        loss.backward()

    def without_sync(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.weights.wrapper is None else self.weights.wrapper.no_sync()

    def zero_gradients(self) -> None:
        # Zeroed gradients would let AdamW go on moving parameters that the loss did not use.
        if type(self.optimizer).clear_grad is not paddle.optimizer.Optimizer.clear_grad:
            self.optimizer.clear_grad(set_to_zero=False)
            return
        for parameter in self._parameters:  # the same, without sorting out the groups each time
            parameter.clear_gradient(False)

    def _gradients(self) -> list[Any]:
        gradients = [gradient for it in self.parameters() if (gradient := it.grad) is not None]
        if any(gradient.is_selected_rows() for gradient in gradients):
            raise ConfigError(
                "Paddle's sparse gradients cannot be rescaled or measured, as clipping, skipping "
                "and weighted accumulation need. Build the embedding with sparse=False."
            )
        return gradients

    def scale_gradients(self, factor: Any) -> None:
        with paddle.no_grad():
            for gradient in self._gradients():
                if self.tensors.is_tensor(factor):
                    gradient.multiply_(factor.astype(gradient.dtype))
                else:
                    gradient.scale_(factor)

    def norm(self) -> Any:
        with paddle.no_grad():
            squares = [_private.squared_norm(it.astype("float32")) for it in self._gradients()]
            return paddle.add_n(squares).sqrt().reshape([]) if squares else paddle.zeros([])

    def clip_gradients(self) -> None:
        if self.options.clip_norm is not None:
            self.scale_gradients((self.options.clip_norm / (self.norm() + 1e-6)).clip(max=1.0))
        if (limit := self.options.clip_value) is not None:
            with paddle.no_grad():
                for gradient in self._gradients():
                    gradient.clip_(-limit, limit)

    def get_lrs(self) -> list[float]:
        """One rate: Paddle's groups hold multipliers of it, not rates of their own."""
        return [float(self.optimizer.get_lr())]

    def set_lrs(self, rates: list[float]) -> None:
        scheduler = _private.owned_scheduler(self.optimizer)
        if scheduler is None:
            self.optimizer.set_lr(rates[0])
        else:  # set_lr would refuse; this is what the optimizer reads at each step
            scheduler.last_lr = rates[0]

    def scheduler(self, native: Any) -> Scheduler | None:
        owned = _private.owned_scheduler(self.optimizer)
        scheduler = owned if native is None else native
        if scheduler is None:
            return None
        if isinstance(scheduler, paddle.optimizer.lr.ReduceOnPlateau):
            raise plateau_scheduler(scheduler)
        if not isinstance(scheduler, paddle.optimizer.lr.LRScheduler):
            raise wrong_framework("scheduler", scheduler, "paddle", "a paddle LRScheduler")
        if owned is None:
            self.optimizer.set_lr_scheduler(scheduler)
        elif owned is not scheduler:
            raise ConfigError(
                "The learning rate has two owners: LrHook's scheduler and the one that the "
                "optimizer was built with. Keep one of them."
            )
        return _Scheduler(scheduler)

    def optimizer_state(self) -> dict[str, Any]:
        return _optimizer.save(self.optimizer, self.parameter_names())

    def check_optimizer_state(self, state: dict[str, Any]) -> None:
        _optimizer.check(self.parameter_names(), state)

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        _optimizer.load(self.optimizer, self.parameter_names(), state, self.tensors)


class _Scheduler(_optimizer.LayerState):
    def step(self) -> None:
        self._thing.step()
