"""jax.profiler over a window of iterations."""

from pathlib import Path

import jax

from hookcore.engine import Tensors


class JaxProfiler:
    def __init__(self, folder: Path, tensors: Tensors) -> None:
        self._folder, self._tensors = folder, tensors

    def start(self) -> None:
        self._tensors.synchronize()
        jax.profiler.start_trace(self._folder)

    def step(self) -> None:
        return None

    def stop(self) -> None:
        try:
            self._tensors.synchronize()  # or the last steps would be missing
        finally:
            jax.profiler.stop_trace()
