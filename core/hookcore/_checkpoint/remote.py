"""Checkpoints in a file system of fsspec, where nothing is atomic but one small file.

A folder counts only while it has its manifest, so that is written last and removed first.
"""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hookcore._checkpoint.manifest import MANIFEST, Manifest, parse_manifest, run_id, verify
from hookcore._checkpoint.store import step_of
from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.secrets import is_secret, without_these

SPARE = ".new"
"""Ends the name of the copy that stands in for a step while the step is being replaced."""

# These have no folders, and asking for one would create a misspelt bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "oss"}
# Their `put_file` reports no progress, so a large file would be taken for a stalled one.
_SILENT_UPLOADERS = {"sftp", "ssh"}
_USER = re.compile(r"://([^/].*)@")  # greedy, since a secret key may hold / and @
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string", re.IGNORECASE)

# s3fs sends ten parts at once, and tells of each at its end. These are the smallest that S3 takes.
_SMALLEST_PART, _MOST_PARTS = 5 * 2**20, 10_000

Held = dict[str, Manifest | CheckpointError | None]
"""By a folder's name: its manifest, a fault, or None if it is unfinished."""


def step_in(name: str) -> int | None:
    return step_of(name.removesuffix(SPARE))


def _secrets(url: str, options: Mapping[str, Any]) -> Iterator[str]:
    for part in url.split("::"):
        user = found[1] if (found := _USER.search(part)) else ""
        for secret in (user, user.partition(":")[2], part.partition("?")[2]):
            yield from (secret, unquote(secret))
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets("", value)
        elif isinstance(value, str) and len(value) > 3:
            is_whole = _SECRET_OPTION.search(name) or is_secret(name, value)
            yield from [value] if is_whole else _secrets(value, {}) if "://" in value else ()


class Remote:
    """Its methods raise whatever the file system does; `describe` makes that fit to show."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        self._secrets = list(filter(None, _secrets(url, self._options)))
        self.name = re.sub(r"\?.*", "", _USER.sub("://", url)).rstrip("/")
        self._is_local = "://" not in url or url.startswith(("file:", "local:"))
        self._connection: tuple[Any, str] | None = None

    def describe(self, error: BaseException) -> str:
        return without_these(f"{type(error).__name__}: {error}", self._secrets)

    def check(self) -> None:
        """Refuse a URL that could never work, without reaching for the network."""
        try:
            import fsspec

            for part in self._url.split("::"):
                if "://" in part:
                    fsspec.get_filesystem_class(part.partition("://")[0])
        except ImportError as error:
            extra = "s3" if self._url.startswith("s3") else "remote"
            raise ConfigError(
                f"remote={self.name!r} needs a package that is not installed ({error}). "
                f'Start with: pip install "hookcore[{extra}]".'
            ) from None
        except ValueError as error:
            raise ConfigError(f"Cannot use remote={self.name!r}. {self.describe(error)}") from None
        if not self._is_local and re.search(r"[*[]", re.sub(r"://[^/]*", "", self.name)):
            raise ConfigError(f"remote={self.name!r} has * or [ in it, which fsspec would expand.")

    def _connected(self) -> tuple[Any, str]:
        if self._connection is None:
            import fsspec

            uncached = {"skip_instance_cache": True, "use_listings_cache": False}
            self._connection = fsspec.core.url_to_fs(self._url, **{**self._options, **uncached})
        return self._connection

    def disconnect(self) -> None:
        """Some file systems connect only once, and would go on using a dead connection."""
        self._connection = None

    @property
    def _fs(self) -> Any:
        return self._connected()[0]

    def _path(self, *parts: str) -> str:
        return posixpath.join(self._connected()[1], *parts)

    def is_inside(self, folder: Path) -> bool:
        """Whether this is `folder` of the local disk, or lies within it."""
        return self._is_local and Path(self._path()).resolve().is_relative_to(folder.resolve())

    def _names(self) -> list[str]:
        try:
            paths = self._fs.ls(self._path(), detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def survey(
        self, since: int = 0, *, known: Held | None = None, with_newest: bool = False
    ) -> Held:
        """The checkpoints from that step on, and `with_newest` the latest whole one in any case.

        Manifests that are `known` are not read again.
        """
        found: Held = {}
        steps = {name: step for name in self._names() if (step := step_in(name)) is not None}
        for name in sorted(steps, key=steps.__getitem__, reverse=True):
            if steps[name] < since and not with_newest:
                break
            try:
                found[name] = (known or {}).get(name) or self._manifest(name)[1]
                with_newest = False
            except FileNotFoundError:
                found[name] = None
            except CheckpointError as fault:
                found[name] = fault
        return found

    def has_held(self, run: str) -> bool:
        """Whether a restart has set checkpoints of that run aside here."""
        with suppress(Exception):  # each file system has errors of its own
            for name in (it for it in self._names() if it.startswith("previous-")):
                with suppress(FileNotFoundError, CheckpointError):
                    if run_id(self._manifest(name)[1]) == run:
                        return True
        return False

    def of_another_run(self, manifest: Manifest) -> CheckpointError:
        return CheckpointError(
            f"The mirror {self.name} belongs to another run ({run_id(manifest)}, at step "
            f"{manifest['step']}), which is left as it is. Give each run a remote of its own."
        )

    def _manifest(self, name: str) -> tuple[bytes, Manifest]:
        content = self._fs.cat_file(self._path(name, MANIFEST))
        return content, parse_manifest(content, f"{self.name}/{name}", step_in(name))

    def probe(self) -> None:
        """Write and remove a file. A listing cannot tell an empty bucket from a missing one."""
        self._make_folder(self._path())
        self._fs.pipe_file(self._path(".probe"), b"")
        self._fs.rm_file(self._path(".probe"))

    def download(self, name: str, folder: Path) -> None:
        """Copy a checkpoint into the new `folder`, and verify it there."""
        where = f"{self.name}/{name}"
        content, manifest = self._manifest(name)  # which refuses paths that leave the folder
        for file in manifest["files"]:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # `verify` names it
                self._fs.get_file(self._path(name, file), str(folder / file))
        (folder / MANIFEST).write_bytes(content)
        verify(folder, where)

    def upload(
        self, folder: Path, manifest: Manifest, name: str, on_progress: Callable[[], None]
    ) -> None:
        from fsspec.callbacks import Callback

        self.remove(name)
        progress = Callback(hooks={"progress": lambda *_, **__: on_progress()})
        for file in (*manifest["files"], MANIFEST):
            on_progress()
            self._make_folder(posixpath.dirname(self._path(name, file)))
            if _SILENT_UPLOADERS.isdisjoint(self._protocols()):
                options: dict[str, Any] = {"callback": progress}
                if "s3" in self._protocols():
                    size = (folder / file).stat().st_size
                    options["chunksize"] = max(_SMALLEST_PART, size // _MOST_PARTS + 1)
                self._fs.put_file(str(folder / file), self._path(name, file), **options)
                continue
            with (
                (folder / file).open("rb") as own,
                self._fs.open(self._path(name, file), "wb") as theirs,
            ):
                while block := own.read(1 << 18):
                    theirs.write(block)
                    on_progress()

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name, MANIFEST))
        with suppress(FileNotFoundError):
            self._fs.rm(self._path(name), recursive=True)

    def set_aside(self, name: str, reason: str) -> str:
        taken, first = set(self._names()), f"{reason}-{name}"
        names = itertools.chain([first], (f"{first}.{n}" for n in itertools.count(2)))
        target = next(it for it in names if it not in taken)
        content = self._fs.cat_file(self._path(name, MANIFEST))
        self._fs.rm_file(self._path(name, MANIFEST))
        # One by one: s3fs fails to move a folder, which it takes for one more object.
        for file in self._fs.find(self._path(name)):
            moved = self._path(target, posixpath.relpath(file, self._path(name)))
            self._make_folder(posixpath.dirname(moved))
            self._fs.mv(file, moved)
        self._make_folder(self._path(target))
        self._fs.pipe_file(self._path(target, MANIFEST), content)
        self.remove(name)
        return target

    def _make_folder(self, path: str) -> None:
        if _OBJECT_STORES.isdisjoint(self._protocols()):
            self._fs.makedirs(path, exist_ok=True)

    def _protocols(self) -> list[str]:
        protocols = self._fs.protocol
        return [protocols] if isinstance(protocols, str) else list(protocols)
