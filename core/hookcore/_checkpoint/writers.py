"""A backend's writer, for the commands that read a checkpoint without a trainer."""

import importlib
import pkgutil
from typing import Any

from hookcore._contracts.errors import CheckpointError
from hookcore._contracts.protocols import Communicator, Writer


def writer_of(backend: str) -> Writer:
    """The name comes from a file, so it only selects among the backends that are installed."""
    package = importlib.import_module("hookcore.backends")
    known = [it.name for it in pkgutil.iter_modules(package.__path__) if it.ispkg]
    if backend not in known:
        raise CheckpointError(
            f"The checkpoint is of the backend {backend!r}, and this command knows "
            f"{', '.join(known)}. With that backend, use trainer.load_weights and save_weights."
        )
    module = importlib.import_module(f"{package.__name__}.{backend}._writer")
    kind: Any = next(it for it in Writer.__subclasses__() if it.__module__ == module.__name__)
    writer: Writer = kind(Communicator())
    return writer
