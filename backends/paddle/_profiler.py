"""paddle.profiler over a window of iterations."""

from pathlib import Path

import paddle.profiler


class PaddleProfiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / f"rank-{rank}.paddle_trace.json"
        self._profiler = paddle.profiler.Profiler(on_trace_ready=self._export)

    def _export(self, profiler: paddle.profiler.Profiler) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export(str(self._path), "json")

    def start(self) -> None:
        self._profiler.start()

    def step(self) -> None:
        self._profiler.step()

    def stop(self) -> None:
        self._profiler.stop()
