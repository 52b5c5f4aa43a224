"""Saving in the background: one write at a time, committed once every rank has written."""

from __future__ import annotations

import shutil
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookcore._checkpoint.contents import Snapshot
from hookcore._checkpoint.store import Store
from hookcore._contracts.errors import CheckpointError, HookcoreError, NonFiniteError

if TYPE_CHECKING:
    from hookcore._checkpoint.mirror import Mirror
    from hookcore._trainer import BaseTrainer

_PATIENCE = 30  # seconds for a write that may be waiting for a rank that has failed


class _WriteError(CheckpointError, OSError):
    """Both, so that a handler for a full disk and a handler for checkpoints each see it."""

    __str__ = Exception.__str__


class _Write(threading.Thread):
    def __init__(self, trainer: BaseTrainer, store: Store, staging: Path, data: Any) -> None:
        super().__init__(name="hookcore-checkpoint", daemon=True)
        self._trainer, self._store, self.staging = trainer, store, staging
        self._snapshot = Snapshot(trainer, data, staging)
        self.step, self.facts = trainer.step, self._snapshot.facts
        self.error: BaseException | None = None
        self.committed = self.done = False

    def run(self) -> None:
        try:
            self._snapshot.write()
            if self._store.is_held and self._is_last_rank():
                self.commit()
        except BaseException as error:  # raised on the training thread
            self.error = error
        self.done = self._trainer._attention = True

    def _is_last_rank(self) -> bool:
        """Whoever finishes last commits, so that no rank has to wait for another."""
        if self._trainer.world_size == 1:
            return True
        marks = Path(f"{self.staging}-ranks")
        (marks / str(self._trainer.rank)).mkdir(parents=True)
        try:
            if len(list(marks.iterdir())) != self._trainer.world_size:
                return False
            (marks / "claimed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def commit(self) -> None:
        ranks = self._trainer.world_size
        if len(list(self.staging.glob("rank-*.json"))) != ranks:
            raise CheckpointError(
                f"The files of some of the {ranks} ranks are not in {self.staging}. "
                "work_dir must be on storage that all ranks share."
            )
        policy = self._trainer._checkpoint_policy
        self._store.commit(self.staging, self.facts)
        self.committed = True
        self._store.prune(policy.keep, policy.keep_best)


class Saver:
    def __init__(self, trainer: BaseTrainer, store: Store, mirror: Mirror | None = None) -> None:
        self._trainer, self._store, self._ranks = trainer, store, trainer._engine.ranks
        self._write: _Write | None = None
        self._serial, self._mirror = 0, mirror

    def status(self) -> tuple[bool, bool]:
        """Whether this rank is still writing, and whether it has failed."""
        write = self._write
        return (False, False) if write is None else (not write.done, write.error is not None)

    def save(self, data: Any) -> None:
        """Start a write. The one before it must have been waited for."""
        self._serial += 1
        staging = self._store.staging(self._trainer.step, self._serial)
        try:
            staging.mkdir(parents=True, exist_ok=True)
            self._write = _Write(self._trainer, self._store, staging, data)
        except BaseException as error:
            shutil.rmtree(staging, ignore_errors=True)
            if isinstance(error, OSError):
                raise _explained(error, self._trainer.step) from error
            raise
        self._write.start()
        if not self._trainer._checkpoint_policy.background:
            self.wait()

    def poll(self, any_busy: bool, any_failed: bool) -> bool:
        """Act on what the ranks have agreed about their `status`. True if a write has ended."""
        if self._mirror:
            self._mirror.report()
        if self._write is None or (any_busy and not any_failed):
            return False
        write, self._write = self._write, None
        self._conclude(write)
        return True

    def wait(self) -> None:
        while self._write is not None:
            # Not for ever: a write that involves all ranks stalls if one of them has failed.
            self._write.join(0.05)
            self.poll(*map(bool, self._ranks.maximum(self.status())))

    def wait_alone(self) -> None:
        """Finish writing while the run ends with an error, when other ranks cannot be asked."""
        if self._ranks.world_size == 1:
            self.wait()
        elif self._write is not None:
            self._write.join(_PATIENCE)

    def _conclude(self, write: _Write) -> None:
        write.join(_PATIENCE)  # if another rank has failed, this one may still be writing
        committed = self._raise_any_error(write)
        if not committed:  # a network file system can hide one rank's mark from another
            if self._ranks.rank == 0:
                try:
                    write.commit()
                except Exception as error:
                    write.error = error
            self._raise_any_error(write)
        self._clean_up(write)
        if self._mirror:
            self._mirror.committed(write.facts)
        self._trainer._dispatcher.fire("after_checkpoint", self._store.path(write.step))

    def _raise_any_error(self, write: _Write) -> bool:
        error = write.error
        fault = error and (isinstance(error, NonFiniteError), f"{type(error).__name__}: {error}")
        reports = self._ranks.all_gather((fault, write.committed))
        for rank, (their_fault, _) in enumerate(reports):
            if their_fault:
                self._clean_up(write)
                if error is not None:
                    raise _explained(error, write.step)
                message = f"Rank {rank} could not save step {write.step}. {their_fault[1]}"
                raise (NonFiniteError if their_fault[0] else CheckpointError)(message)
        return any(committed for _, committed in reports)

    def _clean_up(self, write: _Write) -> None:
        if self._ranks.rank == 0:
            shutil.rmtree(write.staging, ignore_errors=True)
            shutil.rmtree(f"{write.staging}-ranks", ignore_errors=True)


def _explained(error: BaseException, step: int) -> BaseException:
    if isinstance(error, HookcoreError):
        return error
    if not isinstance(error, OSError):
        error.add_note(f"Raised while saving the checkpoint of step {step}.")
        return error
    explained = _WriteError(f"Could not save the checkpoint of step {step}: {error}")
    explained.errno, explained.__cause__ = error.errno, error
    return explained
