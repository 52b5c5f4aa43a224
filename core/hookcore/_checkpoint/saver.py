"""Saving in the background: one write at a time, committed once every rank has written."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from hookcore._checkpoint.contents import Snapshot
from hookcore._checkpoint.manifest import Manifest
from hookcore._checkpoint.mirror import Mirror
from hookcore._checkpoint.retention import Retention
from hookcore._checkpoint.store import Store
from hookcore._contracts.contents import Contents
from hookcore._contracts.errors import CheckpointError, HookcoreError, NonFiniteError
from hookcore._contracts.protocols import Engine

_PATIENCE = 30  # seconds for a write that may be waiting for a rank that has failed


class _WriteError(CheckpointError, OSError):
    """Both, so that a handler for a full disk and a handler for checkpoints each see it."""


class _Write(threading.Thread):
    def __init__(
        self, work: Callable[[_Write], None], snapshot: Snapshot, staging: Path, facts: Manifest
    ) -> None:
        super().__init__(target=work, args=[self], name="hookcore-checkpoint", daemon=True)
        self.snapshot, self.staging, self.facts, self.step = snapshot, staging, facts, facts["step"]
        self.error: BaseException | None = None
        self.committed = self.done = False


class Saver:
    """`wake` is called from another thread, to have `poll` called; `on_commit` from `poll`."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        mirror: Mirror | None,
        wake: Callable[[], None],
        on_commit: Callable[[Path], None],
    ) -> None:
        self._engine, self._ranks, self._store, self._mirror = engine, engine.ranks, store, mirror
        self._wake, self._on_commit = wake, on_commit
        self._write: _Write | None = None
        self._serial = 0

    def status(self) -> tuple[bool, bool]:
        """Whether this rank is still writing, and whether it has failed."""
        write = self._write
        return (False, False) if write is None else (not write.done, write.error is not None)

    def save(
        self,
        collect: Callable[[], Contents],
        facts: Manifest,
        retention: Retention,
        add_files: Callable[[Path], None] | None = None,
    ) -> None:
        """Start a write. The one before it must have been waited for."""
        self._serial, self._retention, step = self._serial + 1, retention, facts["step"]
        staging = self._store.staging(step, self._serial)
        try:
            staging.mkdir(parents=True, exist_ok=True)
            if add_files is not None:
                add_files(staging)
                self._ranks.maximum([0.0])  # all have written before any looks at the folder
            snapshot = Snapshot(collect(), step, self._engine, staging, has_files=bool(add_files))
        except BaseException as error:
            shutil.rmtree(staging, ignore_errors=True)
            if isinstance(error, OSError):
                raise _explained(error, step) from error
            raise
        self._write = _Write(
            self._work, snapshot, staging, facts | {"weights": snapshot.weights_stem}
        )
        self._write.start()

    def _work(self, write: _Write) -> None:
        try:
            write.snapshot.write()
            if self._store.is_held and self._is_last_rank(write):
                self._commit(write)
        except BaseException as error:  # raised on the training thread
            write.error = error
        write.done = True
        self._wake()

    def _is_last_rank(self, write: _Write) -> bool:
        """Whoever finishes last commits, so that no rank has to wait for another."""
        if self._ranks.world_size == 1:
            return True
        marks = Path(f"{write.staging}-ranks")
        (marks / str(self._ranks.rank)).mkdir(parents=True)
        try:
            if len(list(marks.iterdir())) != self._ranks.world_size:
                return False
            (marks / "claimed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def _commit(self, write: _Write) -> None:
        ranks = self._ranks.world_size
        if len(list(write.staging.glob("rank-*.json"))) != ranks:
            raise CheckpointError(
                f"The files of some of the {ranks} ranks are not in {write.staging}. "
                "work_dir must be on storage that all ranks share."
            )
        self._store.commit(write.staging, write.facts)
        write.committed = True
        self._store.prune(self._retention)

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

    def join(self) -> None:
        """Wait for this rank's write, and leave the rest to `poll`."""
        if self._write is not None:
            self._write.join()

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
                    self._commit(write)
                except Exception as error:
                    write.error = error
            self._raise_any_error(write)
        self._clean_up(write)
        self._store.gone_back_to = None
        if self._mirror:
            self._mirror.committed(write.facts)
        self._on_commit(self._store.path(write.step))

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
