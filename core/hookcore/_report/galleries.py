"""The probes of runs, embedded in the page as far as a budget allows."""

import base64
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any

from PIL import Image

from hookcore._report.runs import Run

_MOST_STEPS = 8
_MOST_MEDIA = 32
_MOST_COUNTS = 20
_LONGEST_TEXT = 2000
_LONGEST_SIDE = 512
_SMALL_FILE = 40_000
_TYPES = {
    **{it: f"image/{it}" for it in ("png", "jpeg", "webp", "gif", "bmp")},
    **{it: f"video/{it}" for it in ("mp4", "webm")},
    "jpg": "image/jpeg",
}
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class Galleries:
    def __init__(self, runs: Sequence[Run], budget: int) -> None:
        self._budget = budget
        self._over_budget = f"over the {budget / 1e6:g} MB for probes (see --media-mb)"
        self.left_out: Counter[str] = Counter()
        """How many of each kind of thing are not on the page, and why."""
        groups = [
            (index, folder)
            for index, run in enumerate(runs)
            for folder in sorted(run.folder.glob("*_probe"))
        ]
        shown: list[list[str]] = [[] for _ in groups]
        # In turns, so that each group gets its newest step before any gets its second.
        for turn in zip_longest(*(self._chosen(folder) for _, folder in groups)):
            for steps, path in zip(shown, turn, strict=True):
                if path is not None and (text := self._step(path, is_open=not steps)):
                    steps.append(text)
        self.html = "".join(
            f'<div class="card gallery run-{index}"><h3><i class="dot"></i>'
            f"{escape(runs[index].name)}"
            f"<small>{escape(folder.name.removesuffix('_probe'))}</small></h3>{''.join(steps)}</div>"
            for (index, folder), steps in zip(groups, shown, strict=True)
            if steps
        )

    def _chosen(self, folder: Path) -> list[Path]:
        """The newest step, then others spread back to the first. `-last` only repeats one."""
        found = sorted(
            (
                (int(match[1]), path)
                for path in folder.glob("*/meta.json")
                if (match := re.fullmatch(r"[^.].*-(\d+)", path.parent.name))
            ),
            reverse=True,
        )
        if (extra := len(found) - _MOST_STEPS) > 0:
            self.left_out[f"probe steps beyond {_MOST_STEPS} for each run and mode"] += extra
            found = [found[at * (len(found) - 1) // (_MOST_STEPS - 1)] for at in range(_MOST_STEPS)]
        return [path for _, path in found]

    def _step(self, path: Path, *, is_open: bool) -> str:
        try:
            meta = json.loads(path.read_bytes())
            title = f"step {int(meta['step']):,}"
            probes = [self._probe(path.parent, *it) for it in meta["probes"].items()]
        except (*_DAMAGE, OverflowError):
            self.left_out["probe steps whose meta.json cannot be read"] += 1
            return ""
        if not any(probes):
            return ""
        return f"<details{' open' * is_open}><summary>{title}</summary>{''.join(probes)}</details>"

    def _probe(self, folder: Path, name: str, probe: dict[str, Any]) -> str:
        files = probe.get("files", [])
        media = [it for it in files if it["kind"] != "array"]
        self.left_out["arrays, which are .npy files in the run's folder"] += len(files) - len(media)
        extra = len(media[_MOST_MEDIA:])
        self.left_out[f"images and videos beyond {_MOST_MEDIA} for each probe"] += extra
        paths = {it["path"] for it in files}
        values = [_without(value, paths) for value in probe.get("values", [])]
        text = "".join(self._text(it) for it in values if it is not None)
        text += self._counts(probe.get("counts") or {})
        heading = f"<h4>{escape(name[:_LONGEST_TEXT])}</h4>"
        if not (text or media) or not self._fits(heading + text, "probes"):
            return ""
        figures = "".join(self._figure(folder, it) for it in media[:_MOST_MEDIA])
        return f'{heading}{text}<div class="media">{figures}</div>' if text or figures else ""

    def _text(self, value: Any) -> str:
        is_texts = isinstance(value, list) and all(isinstance(it, str) for it in value)
        if is_texts:
            value = "\n\n".join(value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > _LONGEST_TEXT:
            self.left_out[f"ends of texts longer than {_LONGEST_TEXT:,} characters"] += 1
            text = f"{text[:_LONGEST_TEXT]}…"
        return f"<pre>{escape(text)}</pre>"

    def _counts(self, counts: dict[str, float]) -> str:
        total, commonest = sum(counts.values()) or 1, Counter(counts).most_common(_MOST_COUNTS)
        extra = len(counts) - len(commonest)
        self.left_out[f"categories beyond the {_MOST_COUNTS} commonest"] += extra
        rows = "".join(
            f"<tr><th>{escape(label[:200])}<td>{count:,}"
            f'<td><meter value="{count / total:.4f}"></meter>'
            for label, count in commonest
        )
        return f'<table class="counts">{rows}</table>' if rows else ""

    def _figure(self, folder: Path, file: dict[str, Any]) -> str:
        try:
            path = (folder / file["path"]).resolve()
            path.relative_to(folder.resolve())  # a page that is shared must not carry other files
            kind = _TYPES[path.suffix.lower().removeprefix(".")]
            if file["kind"] == "image" and path.stat().st_size > _SMALL_FILE and self._budget > 0:
                kind, content = "image/jpeg", _thumbnail(path)
            elif path.stat().st_size > self._budget:
                self.left_out[f"images and videos {self._over_budget}"] += 1
                return ""
            else:
                content = path.read_bytes()
        except (*_DAMAGE, Image.DecompressionBombError):
            self.left_out["images and videos that cannot be read"] += 1
            return ""
        source = f"data:{kind};base64,{base64.b64encode(content).decode()}"
        label = "" if file.get("label") is None else escape(str(file["label"])[:_LONGEST_TEXT])
        if kind.startswith("video"):
            shown = f'<video src="{source}" controls loop muted></video>'
        else:
            shown = f'<img src="{source}" alt="">'
        figure = f"<figure>{shown}<figcaption>{label}</figcaption></figure>"
        return figure if self._fits(figure, "images and videos") else ""

    def _fits(self, html: str, what: str) -> bool:
        size = len(html.encode(errors="replace"))
        if size > self._budget:
            self.left_out[f"{what} {self._over_budget}"] += 1
            return False
        self._budget -= size
        return True


def _thumbnail(path: Path) -> bytes:
    with Image.open(path) as image:
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    encoded = io.BytesIO()
    flat.convert("RGB").save(encoded, "JPEG", quality=88)
    return encoded.getvalue()


def _without(value: Any, paths: set[str]) -> Any:
    """`value` without the paths that stand for its arrays; None if nothing else is in it."""
    if isinstance(value, dict):
        kept = {key: _without(it, paths) for key, it in value.items()}
        return {key: it for key, it in kept.items() if it is not None} or None
    if isinstance(value, list):
        return [it for it in (_without(it, paths) for it in value) if it is not None] or None
    return None if isinstance(value, str) and value in paths else value
