"""Comparing runs that have no fingerprints, by their logs and checkpoints."""

import json
import zlib
from pathlib import Path
from typing import Any

from hookcore._checkpoint.manifest import Manifest
from hookcore._checkpoint.store import store_at
from hookcore._checkpoint.writers import writer_of
from hookcore._contracts.errors import abridge
from hookcore._diff.parting import Comparison, Parting, side_by_side
from hookcore._folder.logs import Row, rows_of

_BLOCK = 1 << 24


def compare(one: Path, other: Path, reads_weights: bool) -> Comparison | None:
    parting, logged_to = _in_logs(one, other)
    stores = store_at(one), store_at(other)
    first, second = (it.manifests() for it in stores)
    saved_to = None
    for step in sorted(first.keys() & second.keys()):
        if parting is not None and step >= parting.step:
            break
        pairs = (stores[0].path(step), first[step]), (stores[1].path(step), second[step])
        if (detail := _in_weights(pairs, reads_weights)) is None:
            continue
        if detail:
            parting = Parting(step, "weights", detail, saved_to)
            break
        saved_to = step
    if parting is not None:
        agreed = [it for it in (parting.agreed_at, saved_to) if it is not None]
        return Comparison([parting._replace(agreed_at=max(agreed, default=None))])
    found = {"logs": logged_to, "checkpoints": saved_to}
    known = [f"their {what} up to step {step}" for what, step in found.items() if step is not None]
    return Comparison([], f"The runs agree in {', and '.join(known)}.") if known else None


def _in_logs(one: Path, other: Path) -> tuple[Parting | None, int | None]:
    """A row has means since the one before, so those must be of the same steps too."""
    agreed_at = None
    for a, b in side_by_side(*(_with_spans(it / "metrics.jsonl") for it in (one, other))):
        names = [it for it in a if it in b and (it == "lr" or it.endswith("/loss"))]
        if a["since"] != b["since"]:
            names = [it for it in names if not it.startswith("train/")]
        for name in sorted(names, key=lambda it: it != "lr"):
            if a[name] != b[name]:
                detail = f"The logs have {name} {a[name]} and {b[name]}."
                return Parting(a["step"], "lr" if name == "lr" else "loss", detail, agreed_at), None
        agreed_at = a["step"] if names else agreed_at
    return None, agreed_at


def _with_spans(path: Path) -> Any:
    since = 0
    for row in rows_of(path):
        spanned: Row = {**row, "since": since}
        since = row["step"] if any(it.startswith("train/") for it in row) else since
        yield spanned


def _in_weights(pairs: tuple[tuple[Path, Manifest], ...], reads_weights: bool) -> str | None:
    """What differs; empty if nothing does, and None if that cannot be told."""
    files = [
        {
            k: it
            for k, it in manifest["files"].items()
            if k.startswith(manifest.get("weights", "model"))
        }
        for _, manifest in pairs
    ]
    if files[0] == files[1]:
        return ""
    try:
        one, other = (_checksums(*it) for it in pairs) if reads_weights else (None, None)
    except ModuleNotFoundError:
        one = other = None
    if one is None or other is None:
        # Only a single file is the same byte for byte whenever its tensors are.
        return "The checkpoints' weights differ." if all(len(it) == 1 for it in files) else None
    apart = [name for name in one | other if one.get(name) != other.get(name)]
    return f"These differ in the checkpoints: {abridge(apart, 10)}." if apart else ""


def _checksums(folder: Path, manifest: Manifest) -> dict[str, int]:
    stem = manifest.get("weights", "model")
    if f"{stem}.safetensors" not in manifest["files"]:
        import numpy as np

        tensors = writer_of(manifest["backend"]).read(folder, stem)
        return {
            name: zlib.crc32(
                np.asarray(it.float() if manifest["backend"] == "torch" else it).tobytes()
            )
            for name, it in tensors.items()
        }
    with (folder / f"{stem}.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        sums = dict.fromkeys(header, 0)
        for name in sorted(header, key=lambda it: header[it]["data_offsets"]):
            start, end = header[name]["data_offsets"]
            for at in range(start, end, _BLOCK):
                sums[name] = zlib.crc32(file.read(min(_BLOCK, end - at)), sums[name])
    return sums
