"""Backward and step."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import paddle

from hookcore import ConfigError
from hookcore._contracts.refusals import wrong_framework
from hookcore._eager.schedulers import Schedulers
from hookcore._eager.step import EagerStep
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._optimizer import OptimizerState, refuse_plateau
from hookcore.backends.paddle._replicas import PaddleReplicas, is_replicated
from hookcore.backends.paddle._tensors import PaddleTensors
from hookcore.backends.paddle._weights import PaddleWeights
from hookcore.engine import Communicator, Scheduler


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
        self._states = [OptimizerState(it, tensors, self.parameter_names) for it in self.optimizers]
        self._parameters = [it for own in self._states for it in own.parameters]
        for own in self._states:
            own.watch()
        self._clears_itself = any(
            type(it).clear_grad is not paddle.optimizer.Optimizer.clear_grad
            for it in self.optimizers
        )
        self.forward = partial(loss_fn, weights.model) if loss_fn else self.no_loss
        if weights.wrapper is not None:
            self.rely_on_users_wrapper(_private.averaged_by(weights.wrapper))
            if ranks.world_size > 1 and loss_fn is not None:
                self.start_alike(self._parameters)
        elif ranks.world_size > 1 and loss_fn is not None:
            replicated = list(filter(is_replicated, self._parameters))
            self.replicate(PaddleReplicas(lambda: replicated, weights, tensors))

    def parameters(self) -> list[Any]:
        return self._parameters

    def broadcast(self, parameters: list[Any]) -> None:
        for parameter in filter(is_replicated, parameters):
            paddle.distributed.broadcast(parameter.detach(), 0)

    def average_gradients(self, parameters: list[Any]) -> None:
        parameters = list(filter(is_replicated, parameters))
        for parameter in parameters:
            if parameter.grad is None:
                paddle.autograd.backward([parameter], [paddle.zeros_like(parameter)])
        gradients = _dense([it.grad for it in parameters])
        with paddle.no_grad():
            for dtype in dict.fromkeys(it.dtype for it in gradients):  # one message for each
                alike = [it for it in gradients if it.dtype == dtype]
                joined = paddle.concat([it.flatten() for it in alike]) / self.ranks.world_size
                paddle.distributed.all_reduce(joined)
                for it, part in zip(alike, joined.split([it.size for it in alike]), strict=True):
                    paddle.assign(part.reshape(it.shape), it)

    def backpropagate(self, loss: Any) -> None:
        if loss.stop_gradient:
            raise self.no_gradient()
        loss.backward()

    def without_sync(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.weights.wrapper is None else self.weights.wrapper.no_sync()

    def masked(self, gradient: Any, is_void: Any) -> Any:
        return paddle.where(is_void, paddle.zeros_like(gradient), gradient)

    def can_mask(self) -> bool:
        return self._is_dense

    @cached_property
    def _is_dense(self) -> bool:
        return not any(map(_private.is_sparse_embedding, self.weights.modules()))

    def zero_gradients(self) -> None:
        # Zeroed gradients would let AdamW go on moving parameters that the loss did not use.
        if self._clears_itself:
            for optimizer in self.optimizers:
                optimizer.clear_grad(set_to_zero=False)
            return
        for parameter in self._parameters:  # the same, without sorting out the groups each time
            parameter.clear_gradient(False)

    def _gradients(self) -> list[Any]:
        return [gradient for it in self.parameters() if (gradient := it.grad) is not None]

    def scale_gradients(self, factor: Any) -> None:
        with paddle.no_grad():
            for gradient in self._gradients():
                if gradient.is_selected_rows():  # which has no operation in place
                    gradient.copy_(paddle.scale(gradient, float(factor)), False)
                elif self.tensors.is_tensor(factor):
                    gradient.multiply_(factor.astype(gradient.dtype))
                else:
                    gradient.scale_(factor)

    def norm(self) -> Any:
        with paddle.no_grad():
            entries = map(_private.entries_of, self._gradients())
            squares = [_private.squared_norm(it.astype("float32")) for it in entries]
            return paddle.add_n(squares).sqrt().reshape([]) if squares else paddle.zeros([])

    def clip_gradients(self) -> Any:
        norm = None
        if self.options.clip_norm is not None:
            norm = self.norm()
            self.scale_gradients((self.options.clip_norm / (norm + 1e-6)).clip(max=1.0))
        if (limit := self.options.clip_value) is not None:
            with paddle.no_grad():
                for gradient in _dense(self._gradients()):
                    gradient.clip_(-limit, limit)
        return norm

    def get_lrs(self) -> list[float]:
        """One for each optimizer: Paddle's groups hold multipliers, not rates of their own."""
        return [float(it.rated.get_lr()) for it in self._states]

    def lr(self) -> float | None:
        return float(self._states[0].rated.get_lr())

    def lrs(self) -> list[float]:
        """Each parameter's own follows, if a group or a `ParamAttr` has a multiplier."""
        rates = self.get_lrs()
        for own, rate in zip(self._states, tuple(rates), strict=True):
            multipliers = own.multipliers()
            if any(it != 1 for it in multipliers):
                rates += [rate * it for it in multipliers]
        return rates

    def set_lrs(self, rates: list[float]) -> None:
        for own, rate in zip(self._states, rates, strict=True):
            own.set_lr(rate)

    def scheduler(self, native: Any) -> Scheduler | None:
        given = (
            list(native) if isinstance(native, list | tuple) else [native] * (native is not None)
        )
        for at, scheduler in enumerate(given):
            if not isinstance(scheduler, paddle.optimizer.lr.LRScheduler):
                raise wrong_framework("scheduler", scheduler, "paddle", "a paddle LRScheduler")
            if scheduler not in self._owned():
                self._give(scheduler, at if len(given) == len(self._states) else None)
        for scheduler in self._owned():
            refuse_plateau(scheduler)
        # Two optimizers may share one, which must step once.
        adapted = {
            id(own): it.scheduler() for own, it in zip(self._owned(), self._states, strict=True)
        }
        each = [it.check() for it in adapted.values() if it is not None]
        return Schedulers(each) if each[1:] else next(iter(each), None)

    def _owned(self) -> list[Any]:
        return [_private.owned_scheduler(it.rated) for it in self._states]

    def _give(self, scheduler: Any, at: int | None) -> None:
        if at is None:
            raise ConfigError("Give LrHook one scheduler for each optimizer, in their order.")
        if self._owned()[at] is not None:
            raise ConfigError(
                "The learning rate has two owners: LrHook's scheduler and the one that the "
                "optimizer was built with. Keep one of them."
            )
        refuse_plateau(scheduler)
        self._states[at].rated.set_lr_scheduler(scheduler)

    def has_schedule(self) -> bool:
        return any(self._owned())

    def settings(self) -> dict[str, Any]:
        each = zip(self.prefixes(), self._states, strict=True)
        return {prefix + key: it for prefix, own in each for key, it in own.settings().items()}

    def optimizer_state(self) -> dict[str, Any]:
        return self.for_each([it.state_dict() for it in self._states])

    def check_optimizer_state(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self._states, self.each_of(state), strict=True):
            own.check(saved)

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self._states, self.each_of(state), strict=True):
            own.load_state_dict(saved)


def _dense(gradients: list[Any]) -> list[Any]:
    if any(gradient.is_selected_rows() for gradient in gradients):
        raise ConfigError(
            "Paddle's sparse gradients can be neither clipped by value nor averaged over ranks. "
            "Build the embedding with sparse=False."
        )
    return gradients
