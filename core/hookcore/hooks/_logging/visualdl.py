from __future__ import annotations

import math
import os
import shutil
import struct
import time
from pathlib import Path
from typing import Any, BinaryIO

from hookcore import BaseTrainer, Every
from hookcore.hooks._logging.logger import LoggerHook, Row, place
from hookcore.tools import missing_framework, place_aside

# VisualDL shows one file of a folder, the last by name, so a resumed run must go on in the same.
_FILE = "vdlrecords.hookcore.log"
_LENGTH = struct.Struct("<Q")


class VisualDLHook(LoggerHook):
    """Writes metrics for VisualDL. It needs the "visualdl" extra, but not Paddle.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        log_dir: The folder for this run's log; by default `work_dir/visualdl`.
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
        self._folder = self.log_dir or (trainer.work_dir and trainer.work_dir / "visualdl")
        self._lacks = None if self._folder else "log_dir"

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder / _FILE).open("a+b")
            end = 0 if last_step is None else _end_of(self._file, last_step)
            resumed = trainer.resume_step
            if _end_of(self._file, math.inf) > (
                0 if resumed is None else _end_of(self._file, resumed)
            ):
                with place_aside(self._folder, "records", resumed).open("xb") as aside:
                    self._file.seek(end)
                    shutil.copyfileobj(self._file, aside)
            self._file.truncate(end)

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


def _end_of(file: BinaryIO, last_step: float) -> int:
    """Where the records up to `last_step` end, or else where a kill has torn one."""
    record, size = _record_class(), file.seek(0, os.SEEK_END)
    end = file.seek(0)
    while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
        [length] = _LENGTH.unpack(header)
        if not 0 < length <= size - file.tell():
            break
        try:
            if record.FromString(file.read(length)).values[0].id > last_step:
                break
        except Exception:  # protobuf's DecodeError, or a record without a value
            break
        end = file.tell()
    return end
