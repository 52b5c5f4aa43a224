"""manifest.json: what a checkpoint is, and the proof that it is whole."""

import json
import os
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from hookcore._errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_FIELDS = {"backend": str, "step": int, "epoch": int, "world_size": int, "files": dict}

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A checkpoint is not what was written, so that an older one may take its place."""


def seal(folder: Path, facts: Manifest) -> None:
    """Sync every file in `folder`, and write the manifest that lists them."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in sorted(names):
            path = Path(parent, name)
            files[path.relative_to(folder).as_posix()] = _measure(path)
            sync(path)
        sync(Path(parent))
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    (folder / MANIFEST).write_bytes(_serialised(manifest))
    sync(folder / MANIFEST)
    sync(folder)


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, survive a power cut."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_manifest(folder: Path) -> Manifest:
    try:
        return parse_manifest((folder / MANIFEST).read_bytes(), str(folder))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"{folder} is not a whole checkpoint: it has no {MANIFEST}.") from None


def parse_manifest(content: bytes, where: str) -> Manifest:
    """Check a manifest by itself. `where` names its checkpoint in errors."""
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{where} is damaged: {MANIFEST} is not valid JSON ({error}).") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{where} has format version {version}, which is newer than this hookcore's "
            f"({FORMAT_VERSION}). Upgrade hookcore to load it."
        )
    if version != FORMAT_VERSION or not all(
        isinstance(manifest.get(field), kind) for field, kind in _FIELDS.items()
    ):
        raise Damaged(f"{where} is damaged: {MANIFEST} lacks its version or another field.")
    for name in manifest["files"]:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
            raise Damaged(f"{where} is unsafe: {MANIFEST} points outside its folder, at {name!r}.")
    facts = {key: value for key, value in manifest.items() if key != "crc32"}
    if content != _serialised(facts):
        raise Damaged(f"{where} is damaged: {MANIFEST} does not match its own checksum.")
    return facts


def verify(folder: Path) -> Manifest:
    """Check every file of a checkpoint, and return its manifest."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise Damaged(f"{folder} is unsafe: {name} is a link that points outside its folder.")
        if not path.is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        found = _measure(path)
        if found["size"] != expected["size"]:
            raise Damaged(
                f"{folder} is damaged: {name} has {found['size']} bytes, not {expected['size']}."
            )
        if found != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")
    return manifest


def _serialised(manifest: Manifest) -> bytes:
    checksum = zlib.crc32(json.dumps(manifest, indent=1).encode())
    return json.dumps({**manifest, "crc32": f"{checksum:08x}"}, indent=1).encode() + b"\n"


def _measure(path: Path) -> dict[str, Any]:
    size = checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            size += len(block)
            checksum = zlib.crc32(block, checksum)
    return {"size": size, "crc32": f"{checksum:08x}"}
