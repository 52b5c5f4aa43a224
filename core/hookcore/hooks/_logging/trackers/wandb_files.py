"""Reading W&B's offline files, for which its client has no function."""

import json
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

# They are LevelDB logs after a header of 7 bytes.
_START, _BLOCK, _PART = 7, 32768, struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def offline_records(folder: Path, run_id: str = "*") -> Iterator[Any]:
    """What `wandb sync` would upload, up to where a kill has torn each file."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob(f"offline-run-*/run-{run_id}.wandb")):
        with path.open("rb") as file, suppress(DecodeError, struct.error):
            file.seek(_START)
            record = b""
            while True:
                if (rest := -file.tell() % _BLOCK) < _PART.size:
                    file.read(rest)
                _, length, kind = _PART.unpack(file.read(_PART.size))
                if len(part := file.read(length)) < length:
                    break
                record += part
                if kind in (_WHOLE, _LAST):
                    yield Record.FromString(record)
                    record = b""


def history_row(record: Any) -> dict[str, Any]:
    """The values in a record of `run.log`; empty for any other record."""
    items = record.history.item
    return {".".join(it.nested_key) or it.key: json.loads(it.value_json) for it in items}
