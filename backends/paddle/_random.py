"""Paddle's random state."""

from typing import Any

import paddle

from hookcore.backends.paddle import _private
from hookcore.engine import Random


class PaddleRandom(Random):
    def __init__(self, device: str) -> None:
        self._devices = {"cpu": "cpu", device.partition(":")[0]: device}
        self._next_draw = _private.next_draw_on_cpu()

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def get(self) -> Any:
        return {
            kind: [_private.generator_state_to_plain(it) for it in paddle.get_rng_state(device)]
            for kind, device in self._devices.items()
        }

    def digest(self) -> int:
        return self._next_draw() % 2**32 if len(self._devices) == 1 else super().digest()

    def set(self, state: Any) -> None:
        for kind in state.keys() & self._devices.keys():
            states = paddle.get_rng_state(self._devices[kind])  # the machine may have more or fewer
            restored = map(_private.generator_state_from_plain, state[kind][: len(states)])
            states[: len(state[kind])] = restored
            paddle.set_rng_state(states, self._devices[kind])
