"""scepter's `FS`, for local paths."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from hookcore import ConfigError
from hookcore.compat._named_files import link, replacing
from hookcore.compat._view import not_provided

_Path = str | os.PathLike[str]


def _local(path: _Path) -> Path:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise ConfigError(
            f"hookcore's FS takes local paths only, not {text.partition('://')[0]}:// addresses. "
            "Use fsspec, or CheckpointHook(remote=...) for checkpoints."
        )
    return Path(text)


class _Readable(str):
    """A path that also serves in a `with` statement."""

    def __enter__(self) -> str:
        return str(self)

    def __exit__(self, *error: object) -> None:
        return None


class _Contents(bytes):
    """Bytes that also serve in a `with` statement."""

    def __enter__(self) -> bytes:
        return bytes(self)

    def __exit__(self, *error: object) -> None:
        return None


class _FileSystem:
    def exists(self, target_path: _Path) -> bool:
        return _local(target_path).exists()

    def isfile(self, target_path: _Path) -> bool:
        return _local(target_path).is_file()

    def isdir(self, target_path: _Path) -> bool:
        return _local(target_path).is_dir()

    def size(self, target_path: _Path) -> int:
        return _local(target_path).stat().st_size

    def is_local_client(self, target_path: _Path) -> bool:
        return "://" not in os.fspath(target_path).removeprefix("file://")

    def make_dir(self, target_dir: _Path) -> bool:
        _local(target_dir).mkdir(parents=True, exist_ok=True)
        return True

    def walk_dir(self, target_dir: _Path, recurse: bool = True) -> Iterator[str]:
        found = sorted(_local(target_dir).glob("**/*" if recurse else "*"))
        return (str(path) for path in found if path.is_file())

    def map_to_local(self, target_path: _Path) -> tuple[str, bool]:
        """The path itself, and that it is no temporary copy."""
        return str(_local(target_path)), False

    def get_from(
        self, target_path: _Path, local_path: _Path | None = None, wait_finish: bool = False
    ) -> _Readable:
        if local_path is not None:
            self.put_object_from_local_file(target_path, local_path)
        return _Readable(_local(local_path or target_path))

    def get_dir_to_local_dir(
        self, target_path: _Path, local_path: _Path | None = None, **options: Any
    ) -> _Readable:
        if local_path is not None:
            self.put_dir_from_local_dir(target_path, local_path)
        return _Readable(_local(local_path or target_path))

    def get_object(self, target_path: _Path) -> _Contents:
        return _Contents(_local(target_path).read_bytes())

    def put_to(self, target_path: _Path) -> AbstractContextManager[str]:
        """A path to write to. The file gets its real name only if the block succeeds."""
        return replacing(_local(target_path))

    def put_object(self, local_data: bytes | str, target_path: _Path) -> bool:
        data = local_data.encode() if isinstance(local_data, str) else local_data
        with self.put_to(target_path) as temporary:
            Path(temporary).write_bytes(data)
        return True

    def put_object_from_local_file(self, local_path: _Path, target_path: _Path) -> bool:
        if _local(local_path).resolve() != _local(target_path).resolve():
            with self.put_to(target_path) as temporary:
                shutil.copyfile(_local(local_path), temporary)
        return True

    def put_dir_from_local_dir(
        self, local_dir: _Path, target_dir: _Path, multi_thread: bool = False
    ) -> bool:
        if _local(local_dir).resolve() != _local(target_dir).resolve():
            shutil.copytree(_local(local_dir), _local(target_dir), dirs_exist_ok=True)
        return True

    def delete_object(self, target_path: _Path) -> bool:
        _local(target_path).unlink(missing_ok=True)
        return True

    # A client is the same object here.

    def get_fs_client(
        self, target_path: _Path, safe: bool = False
    ) -> AbstractContextManager[_FileSystem]:
        _local(target_path)
        return nullcontext(self)

    def convert_to_local_path(self, target_path: _Path) -> str:
        self.make_dir(_local(target_path).parent)
        return str(_local(target_path))

    def make_link(self, target_link_path: _Path, target_path: _Path) -> bool:
        link(_local(target_link_path), _local(target_path))
        return True

    def __getattr__(self, name: str) -> Any:
        raise not_provided("FS", name, self)


FS = _FileSystem()
