"""manifest.json: what a checkpoint is, and the proof that it is whole."""

import json
import math
import re
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from hookcore._contracts.contents import UNNAMED
from hookcore._contracts.errors import CheckpointError
from hookcore._io.files import sync

FORMAT_VERSION = 3
_VERSIONS = range(1, FORMAT_VERSION + 1)
MANIFEST = "manifest.json"
WEIGHT_STEMS = ("model", "hookcore-model")
"""The second is for when a hook has written a `model` of its own."""
_FIELDS = {"backend": str, "step": int, "epoch": int, "world_size": int, "files": dict}

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A checkpoint is not what was written, so that an older one may take its place."""


def run_id(manifest: Manifest) -> str:
    return str(manifest.get("run", UNNAMED))


def seal(folder: Path, facts: Manifest) -> None:
    """Sync every file in `folder`, and write the manifest that lists them."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): _measure(path) for path in paths}
    sync_tree(folder)
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    (folder / MANIFEST).write_bytes(_serialised(manifest))
    sync(folder / MANIFEST)
    sync(folder)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def read_manifest(folder: Path, where: str | None = None) -> Manifest:
    try:
        return parse_manifest((folder / MANIFEST).read_bytes(), where or str(folder))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"{folder} is not a whole checkpoint: it has no {MANIFEST}.") from None


def parse_manifest(content: bytes, where: str, step: int | None = None) -> Manifest:
    """Check a manifest by itself. `where` names its checkpoint in errors, and `step` is the one
    that its folder's name claims."""
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{where} is damaged: {MANIFEST} is not valid JSON ({error}).") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        for ours in _VERSIONS:
            as_ours = re.sub(rb'(?<="format_version": )\d', b"%d" % ours, content, count=1)
            if as_ours == _serialised(_facts({**manifest, "format_version": ours})):
                # A flipped bit, which must not stand in the way of falling back.
                raise Damaged(
                    f"{where} is damaged: {MANIFEST} claims the newer format version {version}, "
                    f"but has the checksum of version {ours}."
                )
        raise CheckpointError(
            f"{where} has format version {version}, which is newer than this hookcore's "
            f"({FORMAT_VERSION}). Upgrade hookcore to load it."
        )
    if version not in _VERSIONS or not all(
        isinstance(manifest.get(field), kind) for field, kind in _FIELDS.items()
    ):
        raise Damaged(f"{where} is damaged: {MANIFEST} lacks its version or another field.")
    for name in manifest["files"]:
        if not is_safe(name):
            raise Damaged(f"{where} is unsafe: {MANIFEST} points outside its folder, at {name!r}.")
    facts = _facts(manifest)
    if content != _serialised(facts):
        raise Damaged(f"{where} is damaged: {MANIFEST} does not match its own checksum.")
    if not _is_well_formed(facts):
        raise Damaged(f"{where} is damaged: {MANIFEST} has a malformed score or list of files.")
    if step not in (None, facts["step"]):
        raise Damaged(f"{where} is damaged: {MANIFEST} is that of step {facts['step']}.")
    return facts


def is_safe(name: str) -> bool:
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", name))


def _facts(manifest: Manifest) -> Manifest:
    return {key: value for key, value in manifest.items() if key != "crc32"}


def _is_well_formed(manifest: Manifest) -> bool:
    match manifest.get("score"):
        case None:
            pass
        case {"metric": str(), "mode": "min" | "max", "value": float(value)} if math.isfinite(
            value
        ):
            pass
        case _:
            return False
    files = manifest["files"]
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
    is_known = manifest.get("weights", "model") in WEIGHT_STEMS and isinstance(
        manifest.get("config") or {}, dict
    )
    return (
        is_known
        and "state.json" in files
        and all(
            name == str(PurePosixPath(name))
            and name not in folders
            and isinstance(entry, dict)
            and entry.keys() == {"size", "crc32"}
            for name, entry in files.items()
        )
    )


def verify(folder: Path, where: str | None = None) -> Manifest:
    """Check every file of a checkpoint, and return its manifest. `where` names it in errors."""
    where = where or str(folder)
    manifest = read_manifest(folder, where)
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise Damaged(f"{where} is unsafe: {name} is a link that points outside its folder.")
        if not path.is_file():
            raise Damaged(f"{where} is damaged: {name} is missing.")
        found = _measure(path)
        if found["size"] != expected["size"]:
            raise Damaged(
                f"{where} is damaged: {name} has {found['size']} bytes, not {expected['size']}."
            )
        if found != expected:
            raise Damaged(f"{where} is damaged: {name} does not match its checksum.")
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
