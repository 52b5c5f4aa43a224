"""One run at a time in a folder."""

import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hookcore._contracts.errors import CheckpointError, warn

_held: set[int] = set()


def _release_in_child() -> None:
    # A loader's worker would otherwise keep the lock after its parent was killed.
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


@contextmanager
def locked(work_dir: Path) -> Iterator[None]:
    """Hold `work_dir`. The operating system lets go when the process dies, however it dies."""
    descriptor = os.open(work_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        _acquire(descriptor, work_dir)
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def is_held(work_dir: Path) -> bool:
    """False once the folder that was locked has been removed or replaced."""
    try:
        found = os.stat(work_dir / ".lock")
    except FileNotFoundError:
        return False
    return any(os.path.samestat(found, os.fstat(it)) for it in _held)


def _acquire(descriptor: int, work_dir: Path) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            warn(f"{work_dir} cannot be locked ({error}). Make sure that no other run uses it.")
            return
        holder = "" if sys.platform == "win32" else os.read(descriptor, 200).decode(errors="ignore")
        raise CheckpointError(
            f"{work_dir} is locked, in use by another run ({holder or 'another process'}). "
            "Wait for it to end, or choose another work_dir."
        ) from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
