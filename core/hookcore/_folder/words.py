"""How `inspect` and the report say what has happened to a run."""

import datetime
from collections.abc import Iterable

from hookcore._folder.attempts import Attempt

TIME_LABELS = {
    "start": "starting",
    "train": "training",
    "data": "waiting for data",
    "evaluation": "evaluation",
    "checkpoint": "checkpoints",
    "lost": "lost steps",
}


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))


def moment(unix_time: float) -> str:
    return datetime.datetime.fromtimestamp(unix_time).strftime("%Y-%m-%d %H:%M:%S")


def ending(attempt: Attempt) -> str:
    if attempt.status == "failed" and (error := attempt.error):
        return f"failed at step {error.step} with {error.type}"
    return f"{attempt.status} ({attempt.reason})" if attempt.reason else attempt.status


def passed_over(paths: Iterable[object]) -> str:
    return f"hookcore: passed over, for they hold no run: {list(map(str, paths))!a}"


def slowest_rank(attempt: Attempt) -> str:
    if (it := attempt.slowest_rank) is None:
        return ""
    return f"Rank {it.rank} is the slowest, by {duration(it.seconds)} in this attempt."
