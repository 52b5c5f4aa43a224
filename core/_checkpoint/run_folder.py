"""A run's `work_dir`: taking it, and choosing the checkpoint to start from."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hookcore._checkpoint.lock import locked
from hookcore._checkpoint.store import Store, locate
from hookcore._errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from hookcore.engine import Communicator

T = TypeVar("T")

Resume = str | os.PathLike[str] | bool


def on_main(ranks: Communicator, action: Callable[[], T]) -> T:
    """Do `action` on rank 0, and give every rank its result or its error."""
    if ranks.rank != 0:
        result, error = ranks.broadcast((None, None))
        if error is not None:
            raise error
        return result
    try:
        outcome = action()
    except Exception as error:
        ours = isinstance(error, CheckpointError | ConfigError)
        ranks.broadcast((None, error if ours else CheckpointError(f"On rank 0: {error!r}")))
        raise
    return ranks.broadcast((outcome, None))[0]


class RunFolder:
    def __init__(self, work_dir: Path | None, ranks: Communicator) -> None:
        self._work_dir, self._ranks = work_dir, ranks
        self.store = None if work_dir is None else Store(work_dir / "checkpoints")

    def open(self, resume: Resume, cleanup: ExitStack) -> Path | None:
        """Take the folder until `cleanup` closes, and return the checkpoint that `resume` means."""
        if not isinstance(resume, str | os.PathLike | bool):
            raise ConfigError(f'resume must be "auto", "best", False or a path, not {resume!r}.')

        def take_and_choose() -> Path | None:
            self._take(cleanup)
            return self._choose(resume)

        return on_main(self._ranks, take_and_choose)

    def newest_before(self, step: int) -> Path:
        """The newest good checkpoint of an earlier step than `step`."""

        def choose() -> Path:
            earlier = [it for it in self.store.steps() if it < step] if self.store else []
            if self.store is None or not earlier:
                raise CheckpointError(
                    f"There is no checkpoint from before step {step} to go back to."
                )
            return self.store.first_good(earlier[::-1], set_aside=True)

        return on_main(self._ranks, choose)

    def _take(self, cleanup: ExitStack) -> None:
        if self._work_dir is None or self.store is None:
            return
        try:
            self._work_dir.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked(self._work_dir))
        except OSError as error:
            raise ConfigError(f"Cannot write to the work_dir {self._work_dir}: {error}") from error
        self.store.tidy()

    def _choose(self, resume: Resume) -> Path | None:
        steps = self.store.steps() if self.store else []
        if resume is False:
            if steps:
                raise CheckpointError(
                    f"{self._work_dir} already holds a run, at step {steps[-1]}, and resume=False "
                    "would overwrite it. Choose another work_dir, or remove this one."
                )
            return None
        if resume is True or resume == "auto":
            return (
                self.store.first_good(steps[::-1], set_aside=True) if self.store and steps else None
            )
        if resume == "best":
            if self.store is None:
                raise ConfigError('resume="best" needs the work_dir of the run to resume.')
            return self.store.best()
        return locate(Path(resume).expanduser().absolute())
