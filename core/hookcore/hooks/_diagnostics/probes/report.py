"""One rank's value for one probe, as plain data that can be sent to another rank or saved."""

import math
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hookcore import ConfigError
from hookcore.hooks._diagnostics.probes import media
from hookcore.hooks._diagnostics.probes.data import ProbeData, Report

_DEEPEST = 32
_PLAIN, _IMAGE = ProbeData(None), ProbeData(None, is_image=True)

ToHost = Callable[[Any], Any]


class Reporter:
    """Copies one value to the host, and encodes its arrays as files in `folder`."""

    def __init__(
        self, folder: str, rank: int, to_host: ToHost, image_format: str, video_format: str
    ) -> None:
        self._folder, self._rank, self._to_host = folder, rank, to_host
        self._image_format, self._video_format = image_format, video_format
        self._report = Report(value=None, files=[], contents=[], gallery=False)

    def report(self, value: Any) -> Report:
        self._report["value"] = self._walk(value, _PLAIN, None, ())
        return self._report

    def _walk(self, value: Any, style: ProbeData, label: Any, place: tuple[int, ...]) -> Any:
        _check_depth(len(place))
        if isinstance(value, ProbeData):
            if value.view_distribute:
                raise ConfigError("counts cannot be part of another value. Offer them by name.")
            self._report["gallery"] |= bool(value.build_html)
            label = label if value.build_label is None else self._to_host(value.build_label)
            return self._walk(value.data, value, label, place)
        if isinstance(value, Mapping):
            if len(set(map(str, value))) < len(value):
                raise ConfigError(f"two of the keys {list(value)} are the same as text.")
            labels = _labels_by_key(label, list(value))
            return {
                str(key): self._walk(item, style, labels[at], (*place, at))
                for at, (key, item) in enumerate(value.items())
            }
        if isinstance(value, list | tuple):
            labels = _labels(label, len(value))
            return [self._walk(it, style, labels[at], (*place, at)) for at, it in enumerate(value)]
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            picture = value if value.mode in ("L", "RGB") else value.convert("RGBA")
            return self._media(np.atleast_3d(np.asarray(picture)), _IMAGE, label, place)
        value = _host_value(value, self._to_host)
        if isinstance(value, list):
            return self._walk(value, style, label, place)
        if not isinstance(value, np.ndarray):
            return str(value) if isinstance(value, float) and not math.isfinite(value) else value
        if style.is_image or style.is_video:
            return self._media(value, style, label, place)
        return self._add("array", "npy", media.encode_array(value), value.shape, label, place)

    def _media(self, array: Any, style: ProbeData, label: Any, place: tuple[int, ...]) -> Any:
        clips, is_batch = media.pixels(array, style)
        paths = []
        for at, own in enumerate(_labels(label, len(clips)) if is_batch else [label]):
            clip = clips[at]
            if len(clip) == 1:
                kind, extension, shape = "image", self._image_format, clip.shape[1:]
                content = media.encode_image(clip[0], extension)
            else:
                kind, extension, shape = "video", self._video_format, clip.shape
                content = media.encode_video(clip, extension, style.fps)
            paths.append(self._add(kind, extension, content, shape, own, (*place, at)))
        return paths if is_batch else paths[0]

    def _add(
        self, kind: str, suffix: str, content: bytes, shape: Any, label: Any, place: tuple[int, ...]
    ) -> str:
        files = self._report["files"]
        path = f"{self._folder}/rank{self._rank}-{len(files)}.{suffix}"
        if isinstance(label, list | tuple | np.ndarray) and np.ndim(label):
            label = ", ".join(map(str, label))
        files.append(
            {
                "kind": kind,
                "path": path,
                "rank": self._rank,
                "row": place[0] if place else 0,
                "shape": list(shape),
                "label": None if label is None else str(label),
            }
        )
        self._report["contents"].append(content)
        return path


def count(value: Any, to_host: ToHost) -> Counter[str]:
    """How often each value occurs, by its text."""
    return Counter(_categories(value, to_host, "", 0))


def _categories(value: Any, to_host: ToHost, prefix: str, depth: int) -> Iterator[str]:
    _check_depth(depth)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _categories(item, to_host, f"{prefix}{key}_", depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _categories(item, to_host, prefix, depth + 1)
    else:
        value = _host_value(value, to_host)
        items = np.ravel(value).tolist() if isinstance(value, list | np.ndarray) else [value]
        yield from (f"{prefix}{item}" for item in items)


def _host_value(value: Any, to_host: ToHost) -> Any:
    """A JSON scalar, an array of numbers, or a list for an array of anything else."""
    value = to_host(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.type.__module__ == "ml_dtypes":
            value = value.astype(np.float32)
        if value.dtype.kind in "OUTS":
            value = (value.astype(str) if value.dtype.kind == "S" else value).tolist()
        elif value.ndim or value.dtype.kind not in "biuf":
            return np.asarray(value)
        else:
            value = value.item()
    if value is None or isinstance(value, bool | str | list):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ConfigError(
        f"it holds a {type(value).__name__}. A probe may hold numbers, text, arrays, the "
        "framework's tensors, Pillow images, and lists, tuples and dicts of these."
    )


def _check_depth(depth: int) -> None:
    if depth > _DEEPEST:
        raise ConfigError(f"it is nested more than {_DEEPEST} deep, or contains itself.")


def _labels(label: Any, items: int) -> list[Any]:
    if isinstance(label, np.ndarray):
        label = label.tolist()
    if isinstance(label, Mapping):
        raise ConfigError("build_label has a dict where the data has a list or a batch.")
    if not isinstance(label, list | tuple):
        return [label] * items
    if len(label) != items:
        raise ConfigError(f"build_label has {len(label)} labels for {items} items.")
    return list(label)


def _labels_by_key(label: Any, keys: list[Any]) -> list[Any]:
    if label is None:
        return [str(key) for key in keys]
    if not isinstance(label, Mapping):
        return _labels(label, len(keys))
    if missing := [key for key in keys if key not in label]:
        raise ConfigError(f"build_label has no label for the key {missing[0]!r}.")
    return [label[key] for key in keys]
