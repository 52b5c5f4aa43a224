"""Keras has one backend in a process, so this folder's tests run again in another."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

FILES = sorted({*Path(__file__).parent.glob("test_*.py")} - {Path(__file__)})


@pytest.mark.parametrize("file", FILES, ids=lambda it: it.stem)
def test_on_the_other_backend(file):
    other = {"jax": "torch", "torch": "jax"}[keras.backend.backend()]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file],
        env=os.environ | {"KERAS_BACKEND": other},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout[-4000:]
