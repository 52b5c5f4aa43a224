"""Whose rows a log holds, where other runs can be given the same place."""

import errno
import sys
from pathlib import Path
from typing import BinaryIO

from hookcore import BaseTrainer, ConfigError


class Claim:
    """A file by the log that has the id of the run, and is locked while the run writes."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None

    def take(
        self, trainer: BaseTrainer, log: Path, record: Path, last_step: int | None
    ) -> tuple[int | None, int | None]:
        """Return `last_step` and `resume_step` for `cut_log`. No row of another run stays."""
        own, earlier = (trainer.run_id or "").encode(), b""
        is_at_home = trainer.work_dir is not None and log.is_relative_to(trainer.work_dir)
        if record.exists() or not is_at_home:
            self.release()
            record.parent.mkdir(parents=True, exist_ok=True)
            self._file = file = record.open("a+b", buffering=0)
            if not _lock(file):
                self.release()
                raise ConfigError(f"Another run is writing to {log}. Give each a place of its own.")
            file.seek(0)
            if (earlier := file.read()) != own:
                file.truncate(0)
                file.write(own)
        return (last_step, trainer.resume_step) if earlier in (b"", own) else (None, None)

    def release(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _lock(file: BinaryIO) -> bool:
    """False only if another process is known to hold it. A loader's workers do not inherit it."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # not every disk has locks
            return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
