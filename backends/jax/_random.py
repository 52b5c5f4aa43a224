"""JAX has no global random state; this is the seed from which the trainer's keys come."""

import os
from typing import Any

from hookcore.engine import Random


class JaxRandom(Random):
    def __init__(self) -> None:
        self._seed = int.from_bytes(os.urandom(4), "little")

    def seed(self, seed: int) -> None:
        self._seed = seed % 2**32

    def get(self) -> Any:
        return self._seed

    def digest(self) -> int:
        return self._seed

    def set(self, state: Any) -> None:
        self._seed = state
