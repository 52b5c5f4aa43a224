"""TensorBoard's event files, written with its own record format and messages."""

import os
import shutil
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hookcore.tools import place_aside

_PATTERN = "events.out.tfevents.*.hookcore"
_HEADER, _FOOTER = struct.Struct("<QI"), 4


class EventFile:
    """A new file in `folder`, after which nothing of the run is left beyond `last_step`.

    Images and text up to `resume_step` stay, because a resumed run does not offer them again.
    """

    def __init__(self, folder: Path, last_step: int | None, resume_step: int | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob(_PATTERN))
        first_step = 0 if last_step is None else last_step + 1
        # Readers go by name, so each file's must be later than the one before.
        stamp = max([int(time.time()), *(int(it.name.split(".")[3]) + 1 for it in earlier)])
        self._records = RecordWriter((folder / _PATTERN.replace("*", f"{stamp:010d}")).open("xb"))
        self._media_step = -1
        self._media_tags: set[str] = set()
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This tells a TensorBoard that is already running to forget the steps that are cut.
        start = SessionLog(status=SessionLog.START)
        self._write(Event(wall_time=time.time(), step=first_step, session_log=start))
        cuts = {}
        for path in reversed(earlier):
            cuts[path] = _cut(path, first_step, -1 if resume_step is None else resume_step)
            if cuts[path][0]:
                break
        for path, (size, media, has_later) in reversed(cuts.items()):
            for event in media:
                self._write_media(event)
            if has_later:  # under a name that TensorBoard does not take for part of the run
                with (
                    path.open("rb") as own,
                    place_aside(folder, "events", resume_step).open("xb") as aside,
                ):
                    own.seek(size)
                    shutil.copyfileobj(own, aside)
            if size:
                os.truncate(path, size)
            else:
                path.unlink()

    def add_scalars(self, step: int, row: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=_utf8(name), simple_value=it) for name, it in row.items()]
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def add_text(self, step: int, tag: str, text: str) -> None:
        summary = text_pb(_utf8(tag), _utf8(text))
        self._write_media(Event(wall_time=time.time(), step=step, summary=summary))

    def add_image(self, step: int, tag: str, png: bytes, shape: tuple[int, int, int]) -> None:
        height, width, channels = shape
        image = Summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=png
        )
        summary = Summary(value=[Summary.Value(tag=_utf8(tag), image=image)])
        self._write_media(Event(wall_time=time.time(), step=step, summary=summary))

    def close(self) -> None:
        self._records.close()

    def _write_media(self, event: Any) -> None:
        if event.step != self._media_step:
            self._media_step, self._media_tags = event.step, set()
        if (tag := event.summary.value[0].tag) not in self._media_tags:
            self._media_tags.add(tag)
            self._write(event)

    def _write(self, event: Any) -> None:
        self._records.write(event.SerializeToString())
        self._records.flush()


def _cut(path: Path, first_step: int, resume_step: int) -> tuple[int, list[Any], bool]:
    """The bytes before `first_step`, the later media that stay, and whether more follows."""
    size = 0
    media: list[Any] = []
    for event, end in _events(path):
        if not event.HasField("summary"):
            continue
        if event.step < first_step:
            size = end
        elif event.step > resume_step:
            return size, media, True
        elif not event.summary.value[0].HasField("simple_value"):
            media.append(event)
    return size, media, False


def _events(path: Path) -> Iterator[tuple[Any, int]]:
    """Each event and where it ends, up to one that a kill or a power cut has torn."""
    size, end = path.stat().st_size, 0
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length = _HEADER.unpack(header)[0]
            end += _HEADER.size + length + _FOOTER
            if not length or end > size:
                return
            try:
                event = Event.FromString(file.read(length + _FOOTER)[:length])
            except Exception:  # protobuf's DecodeError; tensorboard does not export it
                return
            yield event, end


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
