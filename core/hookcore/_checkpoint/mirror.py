"""Keeping a remote copy of the committed checkpoints, on a thread of its own."""

import logging
import math
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from hookcore._checkpoint.manifest import MANIFEST, Damaged, Manifest, run_id, verify
from hookcore._checkpoint.remote import SPARE, Held, Remote, step_in
from hookcore._checkpoint.retention import Retention, best_first
from hookcore._checkpoint.store import Store, folder_name
from hookcore._contracts.errors import warn

_log = logging.getLogger("hookcore")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_LAST_TRIES = 3


class _Abandoned(Exception):
    """The run has stopped waiting, and another may have its folder by now."""


class _Conflict(Exception):
    """The mirror holds what this run must not displace, so trying again would not help."""


class Mirror:
    """Works from what the store holds rather than from a queue, so it cannot fall behind by
    more than the kept checkpoints, and it makes up for what an earlier process left undone."""

    def __init__(self, remote: Remote, store: Store, patience: float) -> None:
        self._remote, self._store, self._patience = remote, store, patience
        self._changed = threading.Condition()
        self._asked, self._served, self._failures = 1, 0, 0
        self._is_closed = self._is_hurried = False
        self._progress_at = 0.0
        self._fault: str | None = None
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
        threading.Thread(target=self._serve, name="hookcore-mirror", daemon=True).start()

    def committed(self, facts: Manifest) -> None:
        with self._changed:
            earlier = {step: it for step, it in self._course.items() if step < facts["step"]}
            self._course = {**earlier, facts["step"]: facts["score"]}
            self._changed_from = min(self._changed_from, facts["step"])
            self._seen_step = max(self._seen_step, facts["step"])
            self._asked += 1
            self._changed.notify_all()

    def report(self) -> None:
        while self._reports:
            warn(self._reports.pop(0))

    def finish(self) -> str | None:
        """Wait for the uploads, for as long as they make headway. Return what is wrong."""
        patience, started = self._patience, monotonic()
        with self._changed:
            self._asked += 1
            self._is_hurried, last_failure = True, self._failures + _LAST_TRIES
            self._changed.notify_all()
            while self._served != self._asked and not self.conflict:
                # An upload that keeps starting and failing is not making headway.
                if self._failures < last_failure:
                    started = max(started, self._progress_at)
                if monotonic() > started + patience:
                    break
                self._changed.wait(0.1)
            is_behind, fault = self._served != self._asked, self._fault
        self.close()
        self.report()
        if self.conflict:
            return f"{self.conflict} This run has been saved in {self._store.root}."
        if self._store.newest() in self._unsound:
            return f"The run's last checkpoint is damaged, so {self._remote.name} lacks it."
        if is_behind:
            return (
                f"The mirror {self._remote.name} is not up to date: it made no headway for "
                f"{patience:g} s ({fault or 'no answer'}). The checkpoints in {self._store.root} "
                "are whole, and the next fit on that folder uploads them."
            )
        return None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    # On the mirror's thread

    def _serve(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._served != self._asked)
                asked = self._asked
            try:
                self._note_progress()
                self._catch_up()
            except _Conflict as conflict:
                self.conflict = str(conflict)
                return self._wake()
            except Exception as error:  # each file system has errors of its own
                if self._is_closed:
                    return
                self._note_failure(error, pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                continue
            if self._fault is not None:
                _log.info("The mirror %s is up to date again.", self._remote.name)
            with self._changed:
                self._served, self._fault, pause = asked, None, _FIRST_PAUSE
                self._changed.notify_all()

    def _note_progress(self) -> None:
        if self._is_closed:
            raise _Abandoned
        self._progress_at = monotonic()

    def _note_failure(self, error: Exception, pause: float) -> None:
        self._held = {}  # whatever failed may have been half done
        self._remote.disconnect()
        is_news, self._fault = self._fault is None, self._remote.describe(error)
        if is_news:
            self._tell(
                f"Cannot upload to the mirror {self._remote.name} ({self._fault}). Training and "
                "local checkpoints go on, and the upload is retried."
            )
        with self._changed:
            self._failures += 1
            was_hurried = self._is_hurried
            self._changed.wait_for(
                lambda: self._is_closed or self._is_hurried != was_hurried,
                min(pause, 2.0) if was_hurried else pause,
            )

    def _tell(self, message: str) -> None:
        self._reports.append(message)
        self._wake()

    def _catch_up(self) -> None:
        with self._changed:  # a run that fails may replace the newest without a word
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
                    "was not to be seen when fit started. Call fit again to go on from there."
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
                    self._remote.upload(pinned, manifest, target, self._note_progress)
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
                self._note_progress()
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
                self._note_progress()
                self._remote.remove(name)
                del held[name]


def _link_or_copy(source: Path, target: Path) -> None:
    """`verify` names a file that is missing."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        return os.link(source, target)
    with suppress(FileNotFoundError):
        shutil.copyfile(source, target)
