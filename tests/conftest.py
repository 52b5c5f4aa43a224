import multiprocessing
import os
import runpy
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before any framework or client is imported: one thread for each of the test workers, and
# nothing that reaches for a network.
os.environ.update(
    OMP_NUM_THREADS="1",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)

# Keras has one backend in a process. The tests that need the other one start their own.
os.environ.setdefault("KERAS_BACKEND", "jax")

# The scenarios build the same few JAX programs hundreds of times. Workers and child processes
# inherit this folder, and the process that made it removes it.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _compiled = tempfile.TemporaryDirectory(prefix="hookcore-jax-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--backend", help="of the tests that run on each backend, keep this one's")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_request: runs only when --backend names its backend")


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("backend") or given.get("kit")

    if chosen := config.getoption("backend"):
        if chosen not in map(backend_of, items):
            raise pytest.UsageError(f"None of these tests runs on the backend {chosen!r}.")
        items[:] = [it for it in items if backend_of(it) in (None, chosen)]
    else:
        items[:] = [it for it in items if not it.get_closest_marker("on_request")]


def pytest_sessionfinish():
    for worker in multiprocessing.active_children():  # Paddle's loaders leave some behind
        worker.kill()
        worker.join()


@pytest.fixture(scope="session", autouse=True)
def ranks_start_warm():
    with runpy.run_path(str(Path(__file__).with_name("warm_ranks.py")))["forking"]():
        yield


@pytest.fixture(scope="session", params=["torch", "paddle", "jax"])
def kit(request):
    from hookcore.conformance import load_kit

    return load_kit(request.param)


@pytest.fixture(scope="session")
def any_kit():
    """For tests of the core, where the backend does not matter."""
    from hookcore.conformance import load_kit

    return load_kit("torch")
