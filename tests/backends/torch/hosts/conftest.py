"""One small regression job, for each host alone, for each with hooks, and for our own Trainer."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def jobs():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("jobs.py"))))


@pytest.fixture(params=["lightning", "transformers"])
def job(request, jobs, tmp_path):
    """Makes a `Job` of each host in turn."""
    kind = {"lightning": jobs.LightningJob, "transformers": jobs.TransformersJob}[request.param]
    count = iter(range(1000))

    def make(hooks=None, **options):
        return kind(tmp_path / f"host-{next(count)}", hooks, **options)

    make.name = request.param
    return make
