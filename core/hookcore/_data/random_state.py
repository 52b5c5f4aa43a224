"""The global random state of Python, NumPy and the framework, handled as one."""

from __future__ import annotations

import hashlib
import random
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Random

this_thread = threading.local()
"""A thread that runs beside training sets `before_fork` here, to wait until training pauses."""


def derive_seed(*parts: int) -> int:
    """A 32-bit seed from several numbers. Unlike a sum, near inputs give unrelated seeds."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed Python and NumPy."""
    import numpy as np

    random.seed(seed)
    np.random.seed(seed % 2**32)


class RandomState:
    def __init__(self, framework: Random) -> None:
        self._framework = framework

    def seed(self, seed: int) -> None:
        seed_host(seed)
        self._framework.seed(seed)

    def get(self) -> dict[str, Any]:
        import numpy as np

        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "framework": self._framework.get(),
        }

    def set(self, state: dict[str, Any]) -> None:
        import numpy as np

        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        self._framework.set(state["framework"])

    @contextmanager
    def forked(self, seed: int | None = None) -> Iterator[None]:
        """Undo the draws made inside, which start from `seed` if one is given."""
        getattr(this_thread, "before_fork", bool)()
        before = self.get()
        try:
            if seed is not None:
                self.seed(seed)
            yield
        finally:
            self.set(before)

    def side_stream(self) -> Callable[[], AbstractContextManager[None]]:
        """Like `forked`, but each block goes on drawing where the one before has left off."""
        left: list[dict[str, Any]] = []

        @contextmanager
        def entered() -> Iterator[None]:
            with self.forked():
                if left:
                    self.set(left.pop())
                yield
                left.append(self.get())

        return entered


def digests_of_generators(framework: Random) -> tuple[int, int, int]:
    """Of Python's, NumPy's and the framework's global one."""
    import numpy as np

    python, numpy = random.getstate()[1], np.random.get_state(legacy=False)
    # The place in a Mersenne Twister's block and one word of it say where it is.
    if numpy["bit_generator"] == "MT19937":
        of_numpy = int(numpy["state"]["key"][1]) ^ numpy["state"]["pos"]
    else:
        of_bits = {name: it for name, it in numpy.items() if "gauss" not in name}
        of_numpy = zlib.crc32(repr(of_bits).encode())
    return python[1] ^ python[-1], of_numpy, framework.digest()
