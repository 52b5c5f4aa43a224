"""Probes as scepter's hooks collect and write them."""

from __future__ import annotations

import copy
import html
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hookcore
from hookcore import BaseTrainer, ConfigError
from hookcore.compat._named_files import replacing
from hookcore.compat._ranks import latest

_PREFIX = "BaseSolver_"


class ProbeData(hookcore.ProbeData):
    """hookcore's `ProbeData`, which can also write itself under scepter's file names."""

    def to_log(
        self,
        prefix: str | None = None,
        image_postfix: str = "jpg",
        video_postfix: str = "mp4",
        rank: int = 0,
    ) -> Any:
        """Return plain data as it is. Arrays become files, whose paths are returned."""
        data = trainer.to_numpy(self.data) if (trainer := latest()) else self.data
        if not _has_arrays(data):
            return data
        if prefix is None:
            raise ConfigError("to_log needs a prefix for the files of a probe's arrays.")
        endings = image_postfix, video_postfix
        if isinstance(data, Mapping):
            parts = {os.path.join(prefix, f"{key}_"): it for key, it in data.items()}
        elif isinstance(data, list | tuple):
            parts = {os.path.join(prefix, str(at)): it for at, it in enumerate(data)}
        elif isinstance(written := self._write(data, prefix, endings, rank), str):
            return written
        else:
            return self._listed([written], prefix, [self.build_label])
        rows = [self._write(it, own, endings, rank) for own, it in parts.items()]
        labels = self.build_label
        if isinstance(labels, Mapping):
            labels = [labels.get(key) for key in data]
        rows = [[it] if isinstance(it, str) else it for it in rows]
        return self._listed(
            rows, prefix, labels if isinstance(labels, list) else [labels] * len(rows)
        )

    def _write(self, data: Any, prefix: str, endings: tuple[str, str], rank: int) -> Any:
        import numpy as np

        from hookcore.hooks._diagnostics.probes import media

        if isinstance(data, list | tuple):
            own = (f"{prefix}_{rank}_{at}" for at in range(len(data)))
            return [
                self._write(it, name, endings, rank) for it, name in zip(data, own, strict=True)
            ]
        array = np.asarray(data)
        shape = "_".join(map(str, array.shape))
        if not (self.is_image or self.is_video):
            return _put(f"{prefix}_{rank}_{shape}.npy", media.encode_array(array))
        clips, is_batch = media.pixels(array, self)
        paths = []
        for at, clip in enumerate(clips):
            ending = endings[len(clip) > 1]
            stem = (
                os.path.join(prefix, f"probe_{rank}_{at}") if is_batch else f"{prefix}_probe_{rank}"
            )
            if len(clip) > 1:
                content = media.encode_video(clip, ending, self.fps)
            else:
                content = media.encode_image(clip[0], ending)
            paths.append(_put(f"{stem}_[{shape}].{ending}", content))
        return paths if is_batch else paths[0]

    def _listed(self, rows: list[Any], prefix: str, labels: list[Any]) -> dict[str, Any]:
        if not (self.build_html and (self.is_image or self.is_video)):
            return {"ori_file": rows}
        tag, lines = "video controls" if self.is_video else "img", ['<meta charset="utf-8"><table>']
        for row, label in zip(rows, labels, strict=False):
            paths = (os.path.relpath(it, os.path.dirname(prefix)) for it in _leaves(row))
            cells = "".join(f'<td><{tag} src="{html.escape(it)}"></td>' for it in paths)
            lines.append(f"<tr><th>{html.escape(str(label or ''))}</th>{cells}</tr>")
        page = "\n".join([*lines, "</table>"]).encode(errors="replace")
        return {"ori_file": rows, "html": _put(f"{prefix}_probe.html", page)}


def _put(path: str, content: bytes) -> str:
    with replacing(path) as temporary:
        Path(temporary).write_bytes(content)
    return path


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _leaves(item)
    else:
        yield data


def _has_arrays(data: Any) -> bool:
    return any(not isinstance(it, str | int | float | None) for it in _leaves(data))


class Probes:
    """One mode's probes since they were last cleared, and its counts of categories."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer
        self.offered: dict[str, Any] = {}
        self._counts: dict[str, Counter[str]] = {}

    def offer(self, name: str, value: Any) -> None:
        probe = ProbeData(value)
        if isinstance(value, hookcore.ProbeData):
            vars(probe).update(vars(value))
        self.offered[_PREFIX + name] = probe
        if probe.view_distribute:
            data = self._trainer.to_numpy(probe.data)
            items = data.items() if isinstance(data, Mapping) else [(None, data)]
            self._counts.setdefault(_PREFIX + name, Counter()).update(
                f"{it}" if key is None else f"{key}_{it}"
                for key, part in items
                for it in _leaves(part.tolist() if hasattr(part, "tolist") else part)
            )

    def gather(self) -> dict[str, ProbeData]:
        """Every rank's, in one message. Lists are joined; anything else is listed by rank."""
        own = {name: copy.copy(it) for name, it in self.offered.items()}
        for probe in own.values():
            probe.data = self._trainer.to_numpy(probe.data)
        everyone = self._trainer.all_gather((own, self._counts))
        found, counts = {}, dict[str, Counter[str]]()
        for name in sorted({name for probes, _ in everyone for name in probes}):
            probes = [theirs[name] for theirs, _ in everyone if name in theirs]
            found[name] = copy.copy(probes[0])
            if len(everyone) > 1:
                for field in ("data", "build_label"):
                    parts = [getattr(it, field) for it in probes]
                    if field == "data" or not isinstance(parts[0], str | None):
                        is_list = isinstance(probes[0].data, list)
                        joined = [it for part in parts for it in part] if is_list else parts
                        setattr(found[name], field, joined)
        for _, theirs in everyone:
            for name, counter in theirs.items():
                counts.setdefault(name, Counter()).update(counter)
        if counts:
            shares = {
                name: {key: count / it.total() for key, count in it.items()}
                for name, it in counts.items()
            }
            found[f"{_PREFIX}distribute"] = ProbeData(
                {name: dict(it) for name, it in counts.items()}
            )
            found[f"{_PREFIX}norm_distribute"] = ProbeData(shares)
        return found
