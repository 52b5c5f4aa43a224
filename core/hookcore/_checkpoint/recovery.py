"""Choosing the checkpoint to resume from among those of the local folder and of its mirror."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hookcore._checkpoint.manifest import Damaged, Manifest, run_id, verify
from hookcore._checkpoint.remote import Remote, step_in
from hookcore._checkpoint.retention import best_first
from hookcore._checkpoint.store import Store
from hookcore._contracts.errors import CheckpointError, warn

_log = logging.getLogger("hookcore")


class Recovery:
    """If the mirror cannot be reached, only a run with local checkpoints starts:
    any other would begin again at step 0 and then take the mirrored run's place."""

    def __init__(self, remote: Remote, store: Store) -> None:
        self.remote, self._store = remote, store
        self._faults: list[tuple[Damaged, Callable[[], str]]] = []
        self._held: dict[str, Any] = {}
        self._seen_since = math.inf
        self.has_fetched = False

    def _look(self, since: int = 0) -> None:
        remote, store = self.remote, self._store
        if since >= self._seen_since:
            return
        self._seen_since = since
        try:
            found = remote.survey(since, with_newest=True)
            if not found:
                remote.probe()
        except Exception as error:  # each file system has errors of its own
            trouble = f"Cannot reach the mirror {remote.name} ({remote.describe(error)})"
            if not store.steps():
                # Without the cause, whose text may hold credentials.
                raise CheckpointError(
                    f"{trouble}, so it is unknown whether it holds a run to resume. Try again, or "
                    "leave out remote= to start without it."
                ) from None
            warn(f"{trouble}. Only the checkpoints in {store.root} are considered.")
            self._seen_since = 0
            return
        # The process that left these may have died before it could tell the mirror.
        left = store.superseded()
        self._held = {name: it for name, it in found.items() if it is not None and it not in left}

    def mirrored_steps(self, since: int = 0) -> list[int]:
        self._look(since)
        return sorted({step for name in self._held if (step := step_in(name)) is not None})

    def newest(self) -> Manifest | None:
        """The mirror's latest manifest, which says whose mirror it is."""
        self._look(max(self._store.steps(), default=0))
        whole = (it for it in self._held.values() if isinstance(it, dict))
        return max(whole, key=lambda it: it["step"], default=None)

    def manifests(self) -> dict[int, Manifest]:
        self._look()
        whole = (it for _, it in sorted(self._held.items()) if isinstance(it, dict))
        return {it["step"]: it for it in whole} | self._store.manifests()

    def newest_good(self) -> Path | None:
        """The mirror's earlier checkpoints are looked at only if the newest here is damaged."""
        local = self._store.steps()
        since = max(local, default=0)
        later = (it for it in self.mirrored_steps(since) if it >= since)
        recent = sorted({*local[-1:], *later}, reverse=True)

        def earlier() -> Iterator[int]:
            yield from sorted({*local, *self.mirrored_steps()}.difference(recent), reverse=True)

        return self.first_good(chain(recent, earlier())) if recent else None

    def first_good(self, steps: Iterable[int]) -> Path:
        """The first of `steps` that verifies here, or else there, as a local checkpoint."""
        for step in steps:
            if self._is_good_here(step) or self._fetched(step):
                return self._store.path(step)
        faults = " ".join(str(fault) for fault, _ in self._faults)
        raise CheckpointError(
            f"No checkpoint in {self._store.root} or {self.remote.name} can be loaded. {faults}"
        )

    def fetch_the_best(self, newest: Manifest) -> None:
        """Those that the run keeps, so that the folder's best checkpoint is the run's."""
        own = {at: it for at, it in self.manifests().items() if run_id(it) == run_id(newest)}
        for step in best_first(own)[: newest.get("keep", (None, 1))[1]]:
            if not (self._store.path(step).exists() or self._fetched(step)):
                self._settle("the next best")

    def _is_good_here(self, step: int) -> bool:
        store = self._store
        if not store.path(step).exists():
            return False
        try:
            verify(store.path(step))
        except Damaged as fault:
            self._faults.append((fault, lambda: store.set_aside(step, "damaged").name))
            return False
        self._settle(f"step {step}")
        return True

    def _fetched(self, step: int) -> bool:
        remote = self.remote
        for name in sorted((it for it in self._held if step_in(it) == step), reverse=True):
            scratch = self._store.scratch()
            try:
                self._download(name, scratch)
            except Damaged as fault:
                self._faults.append((fault, partial(self._set_aside_there, name)))
            else:
                self._settle(f"the mirror's step {step}")
                self._store.adopt(scratch, step)
                self.has_fetched = True
                _log.info("Fetched step %d from %s", step, remote.name)
                return True
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        return False

    def _download(self, name: str, folder: Path) -> None:
        try:
            self.remote.download(name, folder)
        except CheckpointError:
            raise
        except Exception as error:  # not damage: falling back would lose good work
            raise CheckpointError(
                f"Could not fetch {self.remote.name}/{name} ({self.remote.describe(error)})."
            ) from None

    def _set_aside_there(self, name: str) -> str:
        with suppress(Exception):  # the run can do without
            return self.remote.set_aside(name, "damaged")
        return ""

    def _settle(self, instead: str) -> None:
        faults, self._faults = self._faults, []
        for fault, set_aside in faults:
            where = set_aside()
            moved = f" It has been set aside as {where}." if where else ""
            warn(f"{fault}{moved} Using {instead} instead.")
