"""Work that rank 0 does for all, however long it takes."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.protocols import Communicator

T = TypeVar("T")

_SECONDS_BETWEEN_SIGNS = 0.5


def on_main(ranks: Communicator, action: Callable[[], T]) -> T:
    """Do `action`, which sends no message, on rank 0. Every rank gets its result or its error.

    Meanwhile rank 0 gives signs of life, or a long transfer would run into the ranks' time-out.
    """
    if ranks.world_size == 1:
        return action()
    if ranks.rank != 0:
        while ranks.maximum([0.0])[0]:
            pass
        nothing: Any = None
        result, failure = ranks.broadcast((nothing, nothing))
        if failure is not None:
            raise failure
        return cast(T, result)
    try:
        outcome = _with_signs_of_life(ranks, action)
    except Exception as error:
        ours = isinstance(error, CheckpointError | ConfigError)
        ranks.broadcast((None, error if ours else CheckpointError(f"On rank 0: {error!r}")))
        raise
    return ranks.broadcast((outcome, None))[0]


def _with_signs_of_life(ranks: Communicator, action: Callable[[], T]) -> T:
    is_done = threading.Event()

    def give_signs() -> None:
        while not is_done.wait(_SECONDS_BETWEEN_SIGNS):
            ranks.maximum([1.0])

    thread = threading.Thread(target=give_signs, name="hookcore-busy", daemon=True)
    thread.start()
    try:
        return action()
    finally:
        is_done.set()
        thread.join()
        ranks.maximum([0.0])
