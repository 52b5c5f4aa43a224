"""What is installed, and what importing it loads."""

import ast
import graphlib
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ("backends", "conformance")
FRAMEWORKS = {"torch", "paddle", "jax", "flax", "optax", "orbax", "keras"}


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


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("keras", 'pip install ".[keras]"'), ("tensorflow", "Set KERAS_BACKEND=jax")],
)
def test_keras_without_itself_or_a_backend_says_what_to_do(missing, advice):
    result = python(
        f"import os, sys; sys.modules[{missing!r}] = None\n"
        "os.environ['KERAS_BACKEND'] = 'tensorflow'\n"
        "from hookcore.backends.keras import HookCallback"
    )
    assert advice in result.stderr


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
        ("backends/keras", {"keras", "jax", "torch"}),
        ("conformance/scenarios", set()),
    ],
)
def test_each_folder_imports_only_its_own_framework(folder, allowed):
    assert {name.partition(".")[0] for name in imports(folder)} & FRAMEWORKS == allowed


def checkout(folder, *, links):
    """What a build needs, as git checks it out with and without `core.symlinks`."""
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("core", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=leftovers)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in () if links else LINKED:
        (folder / "core/hookcore" / name).unlink()
        (folder / "core/hookcore" / name).write_text(f"../../{name}")
    return folder


def build(kind, source):
    """Calls the build backend as pip does."""
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist/{kind}')"
    result = python(code, cwd=source)
    assert result.returncode == 0, result.stderr
    [built] = (source / "dist" / kind).iterdir()
    return built


def unpack_whole(wheel, site):
    """Fails unless the wheel holds the whole source and nothing else."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        f"hookcore/{it.relative_to(ROOT).as_posix().removeprefix('core/hookcore/')}"
        for folder in ("core", *LINKED)
        for it in (ROOT / folder).rglob("*.py")
    }
    assert packed == sources | {"hookcore/py.typed"}


with_and_without_links = pytest.mark.parametrize("links", [True, False])


@with_and_without_links
def test_a_wheel_from_the_sdist_is_whole(tmp_path, links):
    with tarfile.open(build("sdist", checkout(tmp_path / "source", links=links))) as archive:
        archive.extractall(tmp_path / "sdist", filter="data")
    [source] = (tmp_path / "sdist").iterdir()
    unpack_whole(build("wheel", source), tmp_path / "site")


@with_and_without_links
def test_an_editable_install_reads_the_checkout(tmp_path, links):
    source = checkout(tmp_path / "source", links=links)
    shutil.unpack_archive(build("editable", source), tmp_path / "site", "zip")
    code = (
        "import importlib.util, os, site; site.addsitedir('site')\n"
        "for name in ('hooks', 'backends.jax', 'conformance'):\n"
        "    print(os.path.realpath(importlib.util.find_spec('hookcore.' + name).origin))"
    )
    # Isolated from the hookcore that is being tested.
    found = subprocess.check_output([sys.executable, "-IS", "-c", code], cwd=tmp_path, text=True)
    folders = ("core/hookcore/hooks", "backends/jax", "conformance")
    assert found.splitlines() == [str(source / it / "__init__.py") for it in folders]


def test_a_wheel_from_a_checkout_without_links_is_whole(tmp_path):
    unpack_whole(build("wheel", checkout(tmp_path / "source", links=False)), tmp_path / "site")


def test_a_build_names_a_missing_folder(tmp_path):
    shutil.rmtree(checkout(tmp_path, links=True) / "backends")
    result = python("from setuptools import build_meta; build_meta.build_wheel('.')", cwd=tmp_path)
    assert result.returncode and "backends/ is missing" in result.stderr


def test_the_wheel_is_whole_and_trains_outside_the_checkout(tmp_path):
    unpack_whole(build("wheel", checkout(tmp_path / "source", links=True)), tmp_path / "site")
    shutil.copy(ROOT / "examples" / "digits.py", tmp_path / "site")
    result = python(
        "import sys, digits, hookcore.backends.paddle as backend\n"
        "print(digits.main(['paddle'])['paddle'] >= 0.95, backend.__file__)\n"
        f"print(sys.modules.keys() & {FRAMEWORKS})",
        cwd=tmp_path / "site",
    )
    assert f"True {tmp_path / 'site'}" in result.stdout, result.stderr
    assert result.stdout.endswith("{'paddle'}\n")


def test_no_imports_go_in_a_circle():
    """Those inside functions and those for type checkers count too."""
    graph = pytest.importorskip("grimp").build_graph("hookcore", cache_dir=None)
    imports = {it: graph.find_modules_directly_imported_by(it) for it in graph.modules}
    # The layers' two exceptions: the list of public names, and the stages' annotations.
    imports["hookcore"] = set()
    imports["hookcore._hook.base"].remove("hookcore._trainer")
    graphlib.TopologicalSorter(imports).prepare()
