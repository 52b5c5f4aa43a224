"""paddle.profiler over a window of iterations."""

from pathlib import Path
from typing import Any

import paddle.profiler

from hookcore import ConfigError


class PaddleProfiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / f"rank-{rank}.paddle_trace.json"
        self._profiler: Any = None

    def _export(self, profiler: paddle.profiler.Profiler) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export(str(self._path), "json")

    def start(self) -> None:
        profiler = paddle.profiler.Profiler(on_trace_ready=self._export)
        if profiler.profiler is None:
            raise ConfigError(
                "Paddle allows one profiler in a process, and another paddle.profiler.Profiler "
                "still exists. Stop it and delete it first."
            )
        profiler.start()
        self._profiler = profiler

    def step(self) -> None:
        self._profiler.step()

    def stop(self) -> None:
        # Let go of it at once: while it exists, Paddle cannot make another.
        profiler, self._profiler = self._profiler, None
        profiler.stop()
