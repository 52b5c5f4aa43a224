"""The folders `{mode}_probe/{prefix}-{step}`, which only rank 0 touches."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hookcore.hooks._diagnostics.probes.data import Report
from hookcore.hooks._diagnostics.probes.gallery import gallery
from hookcore.hooks._files import by_step, safe_name, write_json
from hookcore.tools import place_aside


def write_step(
    folder: Path,
    header: dict[str, Any],
    reports: Sequence[Mapping[str, Report]],
    counts: Mapping[str, Counter[str]],
    *,
    add: bool,
) -> None:
    """Write each rank's reports, in place of what `folder` holds unless told to `add` to it."""
    probes = _read_meta(folder).get("probes", {}) if add else {}
    if not add:
        _remove(folder)
    for name in sorted({name for own in reports for name in own}):
        by_rank = {rank: own[name] for rank, own in enumerate(reports) if name in own}
        probes[name] = _write_probe(folder, name, f"{header['mode']}, {folder.name}", by_rank)
    for name, counter in sorted(counts.items()):
        ordered = dict(sorted(counter.items(), key=lambda item: (-item[1], item[0])))
        total = counter.total()
        probes.setdefault(name, {"ranks": [], "values": [], "files": []}).update(
            counts=ordered, shares={category: it / total for category, it in ordered.items()}
        )
    # Last, so that a folder with a meta.json is complete.
    write_json(folder / "meta.json", {"version": 1, **header, "probes": probes})


def _write_probe(
    folder: Path, name: str, subtitle: str, reports: dict[int, Report]
) -> dict[str, Any]:
    own = folder / safe_name(name)
    _remove(own)
    files = [file for report in reports.values() for file in report["files"]]
    values = [report["value"] for report in reports.values()]
    entry: dict[str, Any] = {"ranks": list(reports), "values": values, "files": files}
    if files:
        own.mkdir(parents=True)
    for report in reports.values():
        for file, content in zip(report["files"], report["contents"], strict=True):
            (folder / file["path"]).write_bytes(content)
    if files and any(report["gallery"] for report in reports.values()):
        page = gallery(name, subtitle, files)
        (own / "index.html").write_text(page, encoding="utf-8", errors="replace")
        entry["html"] = f"{own.name}/index.html"
    return entry


def link_last(folder: Path, prefix: str) -> None:
    link = folder.with_name(f"{prefix}-last")
    _remove(link)
    try:
        link.symlink_to(folder.name, target_is_directory=True)
    except OSError:  # Windows without the privilege, and some network file systems
        shutil.copytree(folder, link)


def remove_after(parent: Path, prefix: str, last_step: int) -> None:
    """Set aside what training wrote in `parent` after `last_step`, and mend the link."""
    found = by_step(parent, prefix)
    later = [
        step
        for step, path in found.items()
        if step > last_step and _read_meta(path).get("task", "fit") == "fit"
    ]
    link = parent / f"{prefix}-last"
    is_stale = _read_meta(link).get("step") in later
    for step in later:
        path = found.pop(step)
        path.rename(place_aside(parent.parent, f"{parent.name}-{path.name}", last_step))
    if is_stale:
        _remove(link)
        if found:
            link_last(found[max(found)], prefix)


def _read_meta(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "meta.json").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
