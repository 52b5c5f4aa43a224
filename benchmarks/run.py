"""Runs each benchmark in a process of its own. `python run.py small` runs only those so named."""

import os
import subprocess
import sys
from pathlib import Path

BACKENDS = ("torch", "paddle", "jax")
JOBS = [
    *(f"{job} {backend}" for job in ("small", "transformer", "saving") for backend in BACKENDS),
    "small jax async",
    "small jax async two-cores",
    "bridges",
    "bridges_keras jax",
    "bridges_keras torch",
    "fused jax",
    "fused jax async two-cores",
    *(f"prefetch {backend}" for backend in BACKENDS),
    *(f"growth {part}" for part in ("saves", "evaluations", "resumes", "uploads", "tensors")),
    "growth report",
    *(f"fingerprints {backend}" for backend in BACKENDS),
    "importing",
    "hooks",
    "ema",
    "long_runs",
    "two_processes",
    "sharded_resume",
    "sharded_resume_jax",
]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "KERAS_BACKEND": "jax"}
# The loops take turns on threads. glibc would give those heaps of unequal speed, where a real loop
# has the main one.
ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}

if __name__ == "__main__":
    for job in JOBS:
        if " ".join(sys.argv[1:]) in job:
            name, *arguments = job.split()
            command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]
            subprocess.run(command, env={**os.environ, **ONE_THREAD, **ONE_HEAP}, check=True)
