"""PyTorch's random state."""

import zlib
from typing import Any

import torch

from hookcore.engine import Random

_HEAD_BYTES = 48
"""The seed, the place in the generator's block, and the block's first words."""


class TorchRandom(Random):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = (
            None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        )

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._module is not None:
            self._module.manual_seed(seed)

    def get(self) -> Any:
        state = {"cpu": torch.get_rng_state().numpy()}
        if self._module is not None:
            state[self._device.type] = self._module.get_rng_state(self._device).numpy()
        return state

    def digest(self) -> int:
        own = zlib.crc32(torch.get_rng_state().numpy()[:_HEAD_BYTES].data)
        return (
            own
            if self._module is None
            else zlib.crc32(self._module.get_rng_state(self._device).numpy(), own)
        )

    def set(self, state: Any) -> None:
        torch.set_rng_state(torch.from_numpy(state["cpu"]))
        if self._module is not None and self._device.type in state:
            self._module.set_rng_state(torch.from_numpy(state[self._device.type]), self._device)


class GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> Any:
        return self._generator.get_state().numpy()

    def load_state_dict(self, state: Any) -> None:
        self._generator.set_state(torch.from_numpy(state))
