"""Keras' kit on each of its backends. The first import of Keras fixes that for a whole process."""

from __future__ import annotations

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec
from multiprocessing import get_context

from hookcore.conformance._kit import Kit, load_kit
from hookcore.conformance._scenario import Outcome, all_scenarios


def on_jax() -> Kit:
    return _kit("jax")


def on_torch() -> Kit:
    return _kit("torch")


def on_any() -> Kit:
    """On the backend that Keras has or is set to have, or else on one that is installed."""
    if "keras" in sys.modules:
        return _kit(sys.modules["keras"].backend.backend())
    return _kit(os.environ.get("KERAS_BACKEND") or ("jax" if find_spec("jax") else "torch"))


def _kit(backend: str) -> Kit:
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = backend
    from hookcore.conformance.kits.hosts.keras_kit import KerasKit

    return KerasKit(backend, lambda name: _process(backend).submit(_run, backend, name).result())


@cache
def _process(backend: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def _run(backend: str, name: str) -> Outcome:
    kit = load_kit(f"keras-{backend}")
    if sys.modules["keras"].backend.backend() != backend:
        return Outcome("not tested", "The main script imports Keras with another backend.")
    return next(it for it in all_scenarios() if it.name == name).run(kit)
