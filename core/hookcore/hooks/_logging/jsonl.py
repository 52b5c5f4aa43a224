"""Files of one JSON object a line."""

import json
import math
from pathlib import Path
from typing import Any, BinaryIO

from hookcore.hooks._logging import log_tail as _log_tail


def append(file: BinaryIO, fields: dict[str, Any]) -> None:
    """Write one line. JSON has no NaN or infinity, so they become null."""
    try:
        line = json.dumps(fields, allow_nan=False)
    except ValueError:
        line = json.dumps({name: finite_or_none(value) for name, value in fields.items()})
    _log_tail.append(file, line.encode() + b"\n")


def finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def open_after(path: Path, last_step: float | None, resume_step: int | None = None) -> BinaryIO:
    return _log_tail.open_after(path, last_step, _step_of, resume_step=resume_step)


def _step_of(line: bytes) -> float | None:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        return None
