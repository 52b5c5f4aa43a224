"""Telling an attempt that a launcher has started again from a job of its own."""

import os
import socket
import time
from typing import Any

_ID_AND_ATTEMPT = (
    ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ("AWS_BATCH_JOB_ID", "AWS_BATCH_JOB_ATTEMPT"),
    ("HOOKCORE_JOB_ID", None),
    ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
"""The outermost launcher first. Where none counts attempts, each new process is a later one."""
_PROCESS_START = time.time()

Job = list[list[Any]]
"""For each launcher, the job's name and the number of the attempt."""


def this_job() -> Job:
    job: Job = []
    for name, attempt in _ID_AND_ATTEMPT:
        if name in os.environ:
            count = os.environ.get(attempt, "0") if attempt else ""
            number = int(count) if count.isdecimal() else _PROCESS_START
            job.append([f"{name}={os.environ[name]}", number])
    if "PADDLE_LOG_DIR" in os.environ:  # Paddle's launcher names no job, and is the parent
        job.append([f"paddle={socket.gethostname()}:{os.getppid()}", _PROCESS_START])
    return job


def is_started_again(job: Job, earlier: Job) -> bool:
    """Whether `job` is a later attempt of `earlier`. Within one attempt, each call is meant."""
    for (name, attempt), (earlier_name, earlier_attempt) in zip(job, earlier, strict=False):
        if (name, attempt) != (earlier_name, earlier_attempt):
            return bool(name == earlier_name and attempt > earlier_attempt)
    return False


def _requests(record: dict[str, Any] | None) -> list[list[Any]]:
    return [*record.get("before", ()), [record["asked"], record["attempt"]]] if record else []


def has_asked_before(record: dict[str, Any] | None, asked: object) -> bool:
    """Whether an earlier attempt of this job has passed that `resume`, by a manifest's `job`."""
    return any(it == asked and is_started_again(this_job(), job) for it, job in _requests(record))


def with_request(record: dict[str, Any] | None, asked: object) -> dict[str, Any]:
    """A manifest's `job`. A script may call `fit` several times, each with its own `resume`."""
    now = this_job()
    before = [
        [it, job]
        for it, job in _requests(record)
        if it != asked and now and (job == now or is_started_again(now, job))
    ]
    return {"asked": asked, "attempt": now} | ({"before": before} if before else {})
