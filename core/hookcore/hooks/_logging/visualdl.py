from __future__ import annotations

import os
import struct
import time
from pathlib import Path
from typing import Any, BinaryIO

from hookcore import BaseTrainer, Every
from hookcore.hooks._logging.log_tail import records
from hookcore.hooks._logging.logger import LoggerHook, Row, place
from hookcore.tools import cut_log, missing_framework

# VisualDL shows one file of a folder, the last by name, so a resumed run must go on in the same.
_FILE = "vdlrecords.hookcore.log"
_LENGTH = struct.Struct("<Q")


class VisualDLHook(LoggerHook):
    """Logs metrics to VisualDL. It needs the "visualdl" extra, but not Paddle.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        log_dir: The folder for this run's log; by default `work_dir/visualdl`.

    Example:
        ```python
        hook = VisualDLHook(every=10)  # writes runs/a/visualdl/
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self.log_dir = place(f"{self.name}'s log_dir", log_dir)
        self._folder: Path | None = None
        self._file: BinaryIO | None = None

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        _record_class()
        self._folder = self._destination(trainer, "log_dir", "visualdl")

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        if (folder := self._folder) is not None:
            folder.mkdir(parents=True, exist_ok=True)
            kept = self._claim.take(trainer, folder, folder / ".hookcore.run", last_step)
            path, parse = folder / _FILE, _record_class().FromString
            self._file = path.open("ab")
            steps = records(path, lambda data: parse(data).values[0].id, _LENGTH)
            cut_log(path, steps, *kept, aside_as="records")

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        if self._file is None:
            return
        record, now = _record_class(), round(time.time() * 1000)
        for name, value in row.items():
            # VisualDL uses % in place of / in its addresses.
            tag = name.encode(errors="backslashreplace").decode().replace("%", "percent")
            point = record.Value(id=step, tag=tag, timestamp=now, value=value)
            data = record(values=[point]).SerializeToString()
            self._file.write(_LENGTH.pack(len(data)) + data)
        self._file.flush()

    def close(self, trainer: BaseTrainer) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _record_class() -> Any:
    try:
        from visualdl.proto.record_pb2 import Record
    except ModuleNotFoundError as error:
        raise missing_framework("visualdl", error) from error
    return Record
