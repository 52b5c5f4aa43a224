"""Keeping a remote copy of the committed checkpoints, on a thread of its own."""

import logging
import math
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hookcore._checkpoint.manifest import MANIFEST, Damaged, Manifest, run_id, verify
from hookcore._checkpoint.remote import SPARE, Held, Remote, step_in
from hookcore._checkpoint.retention import Retention, best_first
from hookcore._checkpoint.store import Store, folder_name
from hookcore._contracts.errors import warn
from hookcore._io.worker import RetryingWorker

_log = logging.getLogger("hookcore")


class _Conflict(Exception):
    """The mirror holds what this run must not displace, so trying again would not help."""


class Mirror:
    """Works from what the store holds rather than from a queue, so it cannot fall behind by
    more than the kept checkpoints, and it makes up for what an earlier process left undone."""

    def __init__(self, remote: Remote, store: Store, patience: float) -> None:
        self._remote, self._store, self._patience = remote, store, patience
        self._worker = RetryingWorker(self._work, "hookcore-mirror", on_failure=self._note_failure)
        self._lock = threading.Lock()
        self._reports: list[str] = []
        self._course: dict[int, Any] = {}
        """The score of each step that this run has committed and has not gone back on."""
        self._held: Held = {}
        self.conflict: str | None = None
        """Why the run must save and end."""
        self._unsound: list[Manifest] = []
        self._settled: dict[int, Manifest] = {}
        """What the last round has left in both places, which the next need not look at."""
        self._changed_from, self._seen_step = math.inf, -1

    # On the training thread

    def start(self, wake: Callable[[], None], retention: Retention, seen_step: int) -> None:
        """`wake` asks the training thread to call `report`. No step after `seen_step` was to be
        seen when the run started."""
        self._wake, self._retention, self._seen_step = wake, retention, seen_step
        self._worker.ask()
        self._worker.start()

    def committed(self, facts: Manifest) -> None:
        with self._lock:
            earlier = {step: it for step, it in self._course.items() if step < facts["step"]}
            self._course = {**earlier, facts["step"]: facts["score"]}
            self._changed_from = min(self._changed_from, facts["step"])
            self._seen_step = max(self._seen_step, facts["step"])
        self._worker.ask()

    def report(self) -> None:
        while self._reports:
            warn(self._reports.pop(0))

    def finish(self) -> str | None:
        """Wait for the uploads, for as long as they make headway. Return what is wrong."""
        self._worker.ask()
        is_behind = not self._worker.finish(self._patience)
        fault = self._worker.fault and self._remote.describe(self._worker.fault)
        self.close()
        self.report()
        if self.conflict:
            return f"{self.conflict} This run has been saved in {self._store.root}."
        if self._store.newest() in self._unsound:
            return f"The run's last checkpoint is damaged, so {self._remote.name} lacks it."
        if is_behind:
            return (
                f"The mirror {self._remote.name} is not up to date: it made no headway for "
                f"{self._patience:g} s ({fault or 'no answer'}). The checkpoints in "
                f"{self._store.root} are whole, and the next fit on that folder uploads them."
            )
        return None

    def close(self) -> None:
        """The run has stopped waiting, and another may have its folder by now."""
        self._worker.close()

    # On the mirror's thread

    def _work(self) -> None:
        try:
            self._catch_up()
        except _Conflict as conflict:
            self.conflict = str(conflict)
            self.close()
            return self._wake()
        if self._worker.fault is not None:
            _log.info("The mirror %s is up to date again.", self._remote.name)

    def _note_failure(self, error: Exception) -> None:
        self._held = {}  # whatever failed may have been half done
        self._remote.disconnect()
        if self._worker.fault is None:
            why = self._remote.describe(error)
            self._tell(
                f"Cannot upload to the mirror {self._remote.name} ({why}). Training and local "
                "checkpoints go on, and the upload is retried."
            )

    def _tell(self, message: str) -> None:
        self._reports.append(message)
        self._wake()

    def _catch_up(self) -> None:
        with self._lock:  # a run that fails may replace the newest without a word
            since = min(self._changed_from, max(self._settled, default=0))
            self._changed_from = math.inf
        settled, self._settled = {at: it for at, it in self._settled.items() if at < since}, {}
        local = self._store.manifests(settled)
        if not local:
            return
        self._held = self._remote.survey(known=self._held)  # another run may have come since
        held, newest = self._held, max(local)
        self._check_is_ours(newest)
        urgent = [newest, *best_first(local)[: self._retention.keep_best]]
        when_tidy = None
        for step in dict.fromkeys([*urgent, *sorted(local.keys() - settled.keys(), reverse=True)]):
            if local[step] not in self._unsound:
                self._put(local[step], held)
            if when_tidy is None and held.get(folder_name(newest)) == local[newest]:
                self._tidy(newest, held)  # at once, to make room
                when_tidy = dict(held)
        if when_tidy not in (None, held):
            self._tidy(newest, held)
        self._settled = {
            at: it for at, it in local.items() if at in settled or held.get(folder_name(at)) == it
        }

    def _check_is_ours(self, newest: int) -> None:
        for entry in (it for it in self._held.values() if isinstance(it, dict)):
            if run_id(entry) != self._retention.run:
                raise _Conflict(self._remote.of_another_run(entry))
            is_unseen = entry["step"] > max(self._seen_step, newest)
            if is_unseen and entry not in self._store.superseded():
                raise _Conflict(
                    f"The mirror {self._remote.name} has step {entry['step']} of this run, which "
                    "was not visible when fit started. Call fit again to resume from there."
                )

    def _put(self, manifest: Manifest, held: dict[str, Any]) -> None:
        name = folder_name(manifest["step"])
        if held.get(name) != manifest:
            # Links keep the files while pruning goes on, or a slow upload would never finish.
            pinned = self._store.scratch()
            try:
                try:
                    for file in (*manifest["files"], MANIFEST):
                        _link_or_copy(self._store.root / name / file, pinned / file)
                    if verify(pinned, str(self._store.root / name)) != manifest:
                        return  # replaced meanwhile, which has asked for another round
                except (OSError, Damaged) as error:
                    self._note_unreadable(manifest, error)
                    return
                is_replacement = isinstance(held.get(name), dict)
                for target in (name + SPARE, name) if is_replacement else (name,):
                    self._remote.upload(pinned, manifest, target, self._worker.note_progress)
                    held[target] = manifest
            finally:
                shutil.rmtree(pinned, ignore_errors=True)
        self._remove([name + SPARE], held)

    def _note_unreadable(self, manifest: Manifest, error: Exception) -> None:
        if self._store.manifests().get(manifest["step"]) != manifest:
            return  # pruned meanwhile
        if not isinstance(error, Damaged):
            raise error
        self._unsound.append(manifest)
        self._tell(f"{error} It has not been mirrored.")

    def _tidy(self, newest: int, held: dict[str, Any]) -> None:
        """With step `newest` safe in the mirror, drop what the mirror should not hold."""
        course, local = self._course, set(self._store.steps())
        whole = {name: it for name, it in held.items() if isinstance(it, dict)}
        gone = {name: it for name, it in whole.items() if it["step"] not in local}
        left = self._store.superseded() if gone else []
        for name, entry in gone.items():
            is_redone = any(at <= entry["step"] for at in course)
            if entry in left or (
                is_redone and course.get(entry["step"], "left") != entry.get("score")
            ):
                self._worker.note_progress()
                self._remote.set_aside(name, "superseded")
                del held[name], whole[name]
        # Later steps are not this run's to rank, until a commit supersedes them.
        ranked = {it["step"]: it for it in whole.values() if it["step"] <= newest}
        old = self._retention.surplus(ranked)
        self._remove(
            [name for name, it in held.items() if it is None or (old and step_in(name) in old)],
            held,
        )

    def _remove(self, names: list[str], held: dict[str, Any]) -> None:
        for name in names:
            if name in held:
                self._worker.note_progress()
                self._remote.remove(name)
                del held[name]


def _link_or_copy(source: Path, target: Path) -> None:
    """`verify` names a file that is missing."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        return os.link(source, target)
    with suppress(FileNotFoundError):
        shutil.copyfile(source, target)
