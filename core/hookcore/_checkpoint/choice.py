"""What `resume` means in a folder and its mirror: which run goes on, and from which checkpoint."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from hookcore._checkpoint.jobs import has_asked_before, with_request
from hookcore._checkpoint.manifest import Manifest, read_manifest, run_id
from hookcore._checkpoint.recovery import Recovery
from hookcore._checkpoint.restart import move_aside
from hookcore._checkpoint.store import Store, locate
from hookcore._contracts.errors import CheckpointError, ConfigError

Resume = str | os.PathLike[str] | bool

_WORDS = ("auto", "latest", "best", "restart", False)


class Choice(NamedTuple):
    checkpoint: Path | None
    newest: Manifest
    """That of the folder's run if this one continues it, and otherwise empty."""
    lineage: dict[str, Any]
    """How the run came here, for its manifests: its `origin`, its `job` and what it `replaces`."""
    seen_step: int = -1
    """The latest step that was to be seen, here or in the mirror."""
    is_fetched: bool = False
    displaces: bool = False
    """Whether `work_dir` holds another run, which is to be moved aside once this one may start."""


def check_resume(resume: object) -> None:
    if resume is True or not isinstance(resume, str | os.PathLike | bool):
        raise ConfigError(
            f'resume must be "auto", "latest", "best", "restart", False or a path, not {resume!r}.'
        )


def choose(
    resume: Resume, work_dir: Path | None, store: Store | None, recovery: Recovery | None
) -> Choice:
    path = None if resume in _WORDS else Path(resume).expanduser().absolute()  # type: ignore[arg-type]
    if work_dir is None or store is None:
        if resume == "best":
            raise ConfigError('resume="best" needs the work_dir of the run to resume.')
        if resume == "restart" and work_dir:
            move_aside(work_dir, None)
        return Choice(path and locate(path), {}, {})
    return _Chooser(work_dir, store, recovery).choose(resume, path)


class _Chooser:
    def __init__(self, work_dir: Path, store: Store, recovery: Recovery | None) -> None:
        self._work_dir, self._store, self._recovery = work_dir, store, recovery
        self._remote = recovery.remote if recovery else None
        self._steps = store.steps()
        self._here = store.newest()
        self._there = self._recovery.newest() if self._recovery else None

    def choose(self, resume: Resume, path: Path | None) -> Choice:
        newest = self._newest_of_one_run()
        asked = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16] if path else resume
        homes = self._work_dir.resolve(), self._store.root.resolve()  # the latter may be a link
        is_outside = path is not None and not any(map(path.resolve().is_relative_to, homes))
        job = with_request(newest.get("job"), asked)
        lineage = {name: newest.get(name) for name in ("origin", "replaces", "job")}
        if resume not in ("auto", "latest"):
            lineage["job"] = job
        # A job that is started again must not go back to where it first came from.
        has_acted = has_asked_before(newest.get("job"), asked)
        if resume in ("auto", "latest") or has_acted or (is_outside and lineage["origin"] == asked):
            return self._made(self._newest_good(), newest, lineage)
        if resume == "best":
            return self._made(self._best(), newest, lineage)
        if path is None:
            if resume is False:
                self._refuse_a_run()
            else:
                move_aside(self._work_dir, self._remote)
            return Choice(None, {}, {"job": job, "replaces": run_id(newest) if newest else None})
        checkpoint = locate(path)
        if is_outside:
            lineage["origin"] = asked
        if self._here and run_id(self._here) == run_id(read_manifest(checkpoint)):
            return self._made(checkpoint, newest, lineage)
        if self._there:
            raise self._foreign_mirror()
        lineage["replaces"] = run_id(newest) if newest else None
        is_elsewhere = not checkpoint.resolve().is_relative_to(self._store.root.resolve())
        return Choice(checkpoint, {}, lineage, displaces=bool(self._steps) and is_elsewhere)

    def _made(self, checkpoint: Path | None, newest: Manifest, lineage: dict[str, Any]) -> Choice:
        seen = max([*self._steps, newest.get("step", -1)])
        is_fetched = bool(self._recovery and self._recovery.has_fetched)
        return Choice(checkpoint, newest, lineage, seen, is_fetched)

    def _newest_of_one_run(self) -> Manifest:
        here, there = self._here, self._there
        if here and there and run_id(here) != run_id(there):
            assert self._remote is not None
            if there.get("replaces") != run_id(here) and not self._remote.has_held(run_id(here)):
                raise self._foreign_mirror()
            move_aside(self._work_dir, None)  # the run has been restarted on another machine
            self._steps, self._here = [], None
        return max(filter(None, (self._here, there)), key=lambda it: it["step"], default={})

    def _foreign_mirror(self) -> CheckpointError:
        assert self._remote is not None and self._there is not None
        return self._remote.of_another_run(self._there)

    def _newest_good(self) -> Path | None:
        if self._recovery:
            return self._recovery.newest_good()
        return self._store.first_good(self._steps[::-1], set_aside=True) if self._steps else None

    def _best(self) -> Path:
        if self._recovery:
            return self._recovery.first_good(self._store.ranked(self._recovery.manifests())[:1])
        return self._store.best()

    def _refuse_a_run(self) -> None:
        places: list[tuple[list[int], object, str]] = [(self._steps, self._work_dir, "work_dir")]
        if self._recovery and self._remote:
            places += [
                (self._recovery.mirrored_steps(), f"The mirror {self._remote.name}", "remote")
            ]
        for steps, where, option in places:
            if steps:
                raise CheckpointError(
                    f"{where} already holds a run, at step {steps[-1]}, and resume=False would "
                    f"overwrite it. Choose another {option}, or remove this one."
                )
