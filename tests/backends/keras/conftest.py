import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def jobs():
    path = Path(__file__).with_name("jobs.py")
    return SimpleNamespace(**runpy.run_path(str(path)), path=path)
