"""Finds the packages. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

packages, folders = find_packages("core"), {"": "core"}

# `core/hookcore` holds links to these. Where git cannot make links, it writes small text files.
for name in ("backends", "conformance"):
    if not Path("core/hookcore", name).is_dir():
        if not Path(name).is_dir():
            raise SystemExit(f"The folder {name}/ is missing. Build from a whole checkout.")
        folders[f"hookcore.{name}"] = name
        packages += [f"hookcore.{it}" for it in find_packages(include=[name, f"{name}.*"])]

setup(packages=packages, package_dir=folders)
