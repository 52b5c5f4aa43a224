"""What every writer of a run's files does alike."""

import errno
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SET_ASIDE = "set-aside"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, survive a power cut, if the disk can."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
            import fcntl

            with suppress(OSError):  # not every file system has it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:  # as on some FUSE and SMB mounts
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, draft_name: str | None = None) -> Iterator[Path]:
    """Give a path to write to, whose file takes the place of `path` if the block succeeds.

    So neither a reader nor a power cut finds half a file. The draft lies beside `path`; name it
    if several processes may write at once, or if the writer goes by the file's ending.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name or f".{path.name}.partial")
    draft.unlink(missing_ok=True)  # a kill may have left one
    try:
        yield draft
        if draft.exists():
            sync(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def place_aside(folder: Path, name: str, last_step: int | None) -> Path:
    """A free path in `folder` for what a run has left behind by going back to `last_step`."""
    (folder / SET_ASIDE).mkdir(parents=True, exist_ok=True)
    why = "restarted" if last_step is None else f"superseded-after-step-{last_step}"
    paths = (folder / SET_ASIDE / f"{why}-{count}.{name}" for count in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))
