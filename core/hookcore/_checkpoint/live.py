"""The files through which a live run says where it is, and takes requests from other processes.

A request is an empty file whose name has the run's token, so that no later run can take it.
"""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

STATUS = ".live"
COMMANDS = ("stop", "save", "eval")
_SECONDS_OF_SILENCE = 60
_FIELDS: dict[str, Any] = {
    "token": str,
    "host": str,
    "process": int,
    "folder": int,
    "time": int | float,
    "step": int,
    "total": int | None,
    "seconds left": int | float | None,
}


def request_path(folder: Path, token: str, name: str, command: str) -> Path:
    return folder / f".request-{token}-{name}-{command}"


def answer_path(folder: Path, name: str) -> Path:
    return folder / f".answer-{name}"


def status_of(folder: Path) -> dict[str, Any] | None:
    """What the run in `folder` last said of itself; None if none is alive."""
    for _ in range(3):  # it may be in the middle of being rewritten
        try:
            status: dict[str, Any] = json.loads((folder / STATUS).read_bytes())
            if not all(isinstance(status[name], kind) for name, kind in _FIELDS.items()):
                raise TypeError
            return status if _is_alive(status, folder) else None
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            time.sleep(0.05)
    return None


def _is_alive(status: dict[str, Any], folder: Path) -> bool:
    if time.time() - status["time"] > _SECONDS_OF_SILENCE:
        return False
    if status["host"] != socket.gethostname() or os.name == "nt":
        return True
    try:
        os.kill(status["process"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    return bool(status["folder"] == folder.stat().st_ino)  # and not a copy of its folder
