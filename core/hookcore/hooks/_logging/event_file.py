"""TensorBoard's event files, written with its own record format and messages."""

import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hookcore.hooks._logging.log_tail import records
from hookcore.tools import cut_log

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
        last_kept = max(first_step - 1, -1 if resume_step is None else resume_step)
        for path in _from_the_last_that_stays(earlier, first_step, last_kept):
            steps = self._carrying_media(path, first_step, last_kept)
            # Under a name that TensorBoard does not take for part of the run.
            if not cut_log(path, steps, last_step, resume_step, aside_as="events"):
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

    def _carrying_media(
        self, path: Path, first_step: int, last_kept: int
    ) -> Iterator[tuple[int, int]]:
        """An earlier file's records for `cut_log`. Media that must outlast the cut are copied."""
        for end, event in _summaries(path, last_kept):
            is_media = not event.summary.value[0].HasField("simple_value")
            if is_media and first_step <= event.step <= last_kept:
                self._write_media(event)
            yield end, event.step

    def _write_media(self, event: Any) -> None:
        if event.step != self._media_step:
            self._media_step, self._media_tags = event.step, set()
        if (tag := event.summary.value[0].tag) not in self._media_tags:
            self._media_tags.add(tag)
            self._write(event)

    def _write(self, event: Any) -> None:
        self._records.write(event.SerializeToString())
        self._records.flush()


def _from_the_last_that_stays(paths: list[Path], first_step: int, last_kept: int) -> list[Path]:
    """The files before those were cut when that one was begun."""
    for at in reversed(range(len(paths))):
        if any(event.step < first_step for _, event in _summaries(paths[at], last_kept)):
            return paths[at:]
    return paths


def _summaries(path: Path, last_kept: int) -> Iterator[tuple[int, Any]]:
    """Each with where it ends, up to the first of a later step, since all that follows it goes."""
    for end, event in records(path, Event.FromString, _HEADER, _FOOTER):
        if event.summary.value:
            yield end, event
            if event.step > last_kept:
                return


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
