"""Averaging one optimizer's gradients over ranks, through the framework's data-parallel wrapper.

Left alone, such a wrapper serves only the model's parameters that were trainable when it was built,
and needs a search of the graph and a message of its own to cope with any that a pass leaves out.
Here the wrapper holds the optimizer's parameters, and a few numbers of ours as one more. After the
backward pass, those that it has left out are given zeros and ours are given the update's totals, so
that all travels in the wrapper's own messages.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._eager.model import EagerTensors, EagerWeights

_CARRIED = 256
"""How many numbers can travel with the gradients. Fixed, since the layout decides rounding."""


class Replicas(ABC):
    def __init__(
        self, parameters: Callable[[], list[Any]], weights: EagerWeights, tensors: EagerTensors
    ) -> None:
        self.parameters, self._weights, self._tensors = parameters, weights, tensors
        self._first = {at for at, it in enumerate(parameters()) if self.is_trainable(it)}
        self.late: frozenset[int] = frozenset()
        """Where in the optimizer those are that have begun to train since it was wrapped."""
        self._wrap_between_updates()
        others = {id(it): it for it in (weights.parameters() | weights.buffers()).values()}
        others.update((id(it), it) for it in parameters())
        # The wrapper has sent rank 0's values of those that it holds.
        self.broadcast([it for key, it in others.items() if key not in self._held_ids])

    @abstractmethod
    def wrap(self, parameters: list[Any]) -> Any:
        """A wrapper over `parameters` that calls the function it is given, and has `no_sync`."""

    @abstractmethod
    def new_parameter(self, size: int) -> Any:
        """A float32 vector on the device."""

    @abstractmethod
    def on_gradient(self, parameter: Any, call: Callable[[], None]) -> Any:
        """Have `call` called whenever the wrapper sees a gradient, while the result is kept."""

    @abstractmethod
    def is_trainable(self, parameter: Any) -> bool: ...

    @abstractmethod
    def set_trainable(self, parameter: Any, trainable: bool) -> None: ...

    @abstractmethod
    def drop_gradient(self, parameter: Any) -> None: ...

    @abstractmethod
    def broadcast(self, tensors: list[Any]) -> None:
        """Overwrite them with rank 0's."""

    def zero_gradient(self, parameter: Any) -> Any:
        return self._tensors.framework.zeros_like(parameter)

    def call(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        # As a function, which the wrapper does not take apart and put together again.
        result = self._wrapper(partial(loss_fn, batch))
        self._reached.clear()
        return result

    def begin_without_a_pass(self) -> None:
        """So that `finish` sends the gradients which passes under `no_sync` have left."""
        self.call(lambda _: self._carrier.sum(), None)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._wrapper.no_sync()  # type: ignore[no-any-return]

    def can_carry(self, numbers: Any) -> bool:
        return bool(numbers.shape[0] <= _CARRIED)

    def finish(self, numbers: Any | None = None) -> Any:
        """Complete the last backward pass's averaging, and return the mean of `numbers`."""
        xp, carrier = self._tensors.framework, self._carrier
        for at in reversed(range(len(self._held))):
            if at not in self._reached:
                self._give_zeros(at)
        message, count = xp.zeros_like(carrier), 0 if numbers is None else numbers.shape[0]
        if count:
            message[:count] = numbers
        self.drop_gradient(carrier)
        xp.autograd.backward([carrier], [message])
        return carrier.grad[:count]

    def settle(self, with_gradient: Collection[int]) -> None:
        """Leave gradients only at the places in the optimizer where some rank had one."""
        parameters = self.parameters()
        if new := {at for at in with_gradient if id(parameters[at]) not in self._held_ids}:
            self.late |= new
            self._wrap()
        for at, parameter in enumerate(parameters):
            if at not in with_gradient:  # or weight decay and momentum would go on moving it
                self.drop_gradient(parameter)

    def begin(self) -> None:
        """Before an update, catch up with a `late` that a checkpoint has brought back."""
        if self.late != self._wrapped_late:
            self._wrap_between_updates()

    def _wrap_between_updates(self) -> None:
        self._wrap()
        for parameter in self._held:
            self.drop_gradient(parameter)

    def _wrap(self) -> None:
        """Build the wrapper, and average whatever gradients there are."""
        parameters = self.parameters()
        self._wrapped_late: frozenset[int] = self.late
        places = sorted(at for at in self._first | self.late if at < len(parameters))
        # The model's order, whose reverse is about that in which gradients become ready.
        order = {id(it): at for at, it in enumerate(self._weights.parameters().values())}
        held = {id(parameters[at]): parameters[at] for at in places}
        self._held_ids: set[int] = set(held)
        self._held: list[Any] = sorted(held.values(), key=lambda it: order.get(id(it), -1))
        self._carrier = self.new_parameter(_CARRIED)
        self._reached: set[int] = set()
        with self._tensors.framework.enable_grad(), self._trainable(self._held):
            self._wrapper = self.wrap([self._carrier, *self._held])
            self._listeners = [
                self.on_gradient(it, partial(self._reached.add, at))
                for at, it in enumerate(self._held)
            ]
            # A wrapper learns from its first pass. After a resume that would be another one, and
            # sums over three or more ranks would round differently, so this is always the first.
            self._wrapper(lambda: [it.sum() for it in (self._carrier, *self._held)])
            self.finish()

    def _give_zeros(self, at: int) -> None:
        parameter = self._held[at]
        with self._trainable([parameter]):
            self._tensors.framework.autograd.backward([parameter], [self.zero_gradient(parameter)])
        if at not in self._reached:
            raise ConfigError(
                "A parameter has changed its type or device since the trainer was built, so its "
                "gradient can no longer be averaged over ranks. Convert the model first."
            )

    @contextmanager
    def _trainable(self, parameters: list[Any]) -> Iterator[None]:
        frozen = [it for it in parameters if not self.is_trainable(it)]
        for parameter in frozen:
            self.set_trainable(parameter, True)
        try:
            yield
        finally:
            for parameter in frozen:
                self.set_trainable(parameter, False)
