"""What is installed, and what importing it loads."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"torch", "paddle", "jax", "flax", "optax", "orbax"}


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_importing_loads_only_the_standard_library():
    result = python(
        "import sys; before = set(sys.modules)\n"
        "import hookcore._data.arrays, hookcore.hooks, hookcore.schedules\n"
        "from hookcore import *\n"
        "packages = {name.partition('.')[0] for name in sys.modules.keys() - before}\n"
        "print(packages - sys.stdlib_module_names)"
    )
    assert result.stdout == "{'hookcore'}\n", result.stderr


@pytest.mark.parametrize("backend", ["torch", "paddle", "jax"])
def test_a_missing_framework_gives_the_install_command(backend):
    result = python(
        f"import sys; sys.modules.update(dict.fromkeys({FRAMEWORKS}))\n"
        f"import hookcore.backends.{backend}"
    )
    assert f'pip install ".[{backend}]"' in result.stderr


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("core", set()),
        ("backends/torch", {"torch"}),
        ("backends/paddle", {"paddle"}),
        ("backends/jax", {"jax", "flax", "optax", "orbax"}),
        ("conformance/scenarios", set()),
    ],
)
def test_each_folder_imports_only_its_own_framework(folder, allowed):
    assert {name.partition(".")[0] for name in imports(folder)} & FRAMEWORKS == allowed


def test_the_wheel_is_whole_and_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("core", "backends", "conformance"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {name for name in archive.namelist() if name.startswith("hookcore/")}
    sources = [
        it.relative_to(source).as_posix() for it in source.glob("[cb][oa]*/**/*") if it.is_file()
    ]
    assert packed == {f"hookcore/{name.removeprefix('core/')}" for name in sources}

    shutil.copy(ROOT / "examples" / "digits.py", tmp_path / "site")
    result = python(
        "import sys, digits, hookcore.backends.paddle as backend\n"
        "print(digits.main(['paddle'])['paddle'] >= 0.95, backend.__file__)\n"
        f"print(sys.modules.keys() & {FRAMEWORKS})",
        cwd=tmp_path / "site",
    )
    assert f"True {tmp_path / 'site'}" in result.stdout, result.stderr
    assert result.stdout.endswith("{'paddle'}\n")
