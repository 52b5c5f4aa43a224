"""PyTorch's random state."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from hookcore.engine import Random

_HEAD_BYTES = 48
"""The seed, the place in the generator's block, and the block's first words."""


class TorchRandom(Random):
    def __init__(self, device: torch.device, others: Sequence[torch.device] = ()) -> None:
        """`others` are the further devices of a model that is spread over several."""
        self._module: Any = None
        self._devices: dict[str, torch.device] = {}
        if device.type not in ("cpu", "meta"):
            self._module = torch.get_device_module(device)
            further = {f"{device.type} {at}": it for at, it in enumerate(others, 1)}
            self._devices = {device.type: device, **further}

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._module is not None:  # all alike, as `torch.manual_seed` does
            getattr(self._module, "manual_seed_all", self._module.manual_seed)(seed)

    def get(self) -> Any:
        state = {"cpu": torch.get_rng_state().numpy()}
        for name, device in self._devices.items():
            state[name] = self._module.get_rng_state(device).numpy()
        return state

    def digest(self) -> int:
        digest = zlib.crc32(torch.get_rng_state().numpy()[:_HEAD_BYTES].data)
        for device in self._devices.values():
            digest = zlib.crc32(self._module.get_rng_state(device).numpy(), digest)
        return digest

    def set(self, state: Any) -> None:
        torch.set_rng_state(torch.from_numpy(state["cpu"]))
        for name, device in self._devices.items():
            if name in state:
                self._module.set_rng_state(torch.from_numpy(state[name]), device)


class GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> Any:
        return self._generator.get_state().numpy()

    def load_state_dict(self, state: Any) -> None:
        self._generator.set_state(torch.from_numpy(state))
