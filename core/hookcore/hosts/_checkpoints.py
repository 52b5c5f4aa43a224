"""The checkpoints that hooks have asked a host for. The host's own are never touched."""

from __future__ import annotations

import itertools
import os
from typing import Any

from hookcore._contracts.host import Host
from hookcore._io.files import SET_ASIDE


class RequestedCheckpoints:
    """Their paths may be URLs, so they are handled through fsspec, as the hosts do."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        """Oldest first."""

    def claim(self, path: str, *, is_this_runs: bool, is_main: bool) -> None:
        """Before the host writes `path`. Whatever another run has left there is set aside."""
        folder, name = os.path.split(path)
        # A run that goes on in another folder leaves the earlier one as it is.
        self.paths = [it for it in self.paths if os.path.dirname(it) == folder]
        if path in self.paths or is_this_runs:
            return
        self.paths.append(path)
        files, place = _opened(folder)
        if is_main and files.exists(f"{place}/{name}"):
            files.makedirs(f"{place}/{SET_ASIDE}", exist_ok=True)
            free = (f"{place}/{SET_ASIDE}/replaced-{it}.{name}" for it in itertools.count(1))
            target = next(it for it in free if not files.exists(it))
            files.mv(f"{place}/{name}", target, recursive=True)

    def release(self, path: str) -> None:
        """The host has written `path` for reasons of its own."""
        self.paths = [it for it in self.paths if it != path]

    def prune(self, keep: int, host: Host, *, is_main: bool) -> None:
        surplus = [it for it in self.paths[:-keep] if not host.needs_checkpoint(it)]
        self.paths = [it for it in self.paths if it not in surplus]
        for files, place in map(_opened, surplus if is_main else ()):
            if files.exists(place):
                files.rm(place, recursive=True)


def _opened(path: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    files, place = url_to_fs(path)
    return files, place
