"""torch.profiler over a window of iterations."""

from pathlib import Path

import torch


class TorchProfiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / f"rank-{rank}.pt.trace.json"
        self._profile = torch.profiler.profile(record_shapes=True)

    def start(self) -> None:
        self._profile.start()

    def step(self) -> None:
        self._profile.step()

    def stop(self) -> None:
        self._profile.stop()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(self._path))
