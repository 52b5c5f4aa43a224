"""A run's `work_dir` and its mirror, from taking them to letting them go."""

from __future__ import annotations

import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookcore._checkpoint.choice import Choice, Resume, check_resume, choose
from hookcore._checkpoint.lock import is_held, locked
from hookcore._checkpoint.mirror import Mirror
from hookcore._checkpoint.on_main import on_main
from hookcore._checkpoint.recovery import Recovery
from hookcore._checkpoint.remote import Remote
from hookcore._checkpoint.restart import move_aside, set_results_aside
from hookcore._checkpoint.retention import Retention, is_planned
from hookcore._checkpoint.store import Store
from hookcore._contracts.config import RUN_CONFIG, stored_config
from hookcore._contracts.errors import CheckpointError, ConfigError, Preempted, warn
from hookcore._io.files import place_aside

if TYPE_CHECKING:
    from hookcore._contracts.options import CheckpointPolicy
    from hookcore._contracts.protocols import Communicator

TRIAL_PREFIX = ".trial-"
_SECONDS_TO_APPEAR = 65  # NFS caches a listing for up to a minute


class RunFolder:
    def __init__(
        self, work_dir: Path | None, ranks: Communicator, policy: CheckpointPolicy | None
    ) -> None:
        """Without a `policy` the folder is for logs alone."""
        self._work_dir, self._ranks = work_dir, ranks
        self.store = Store(work_dir / "checkpoints") if work_dir and policy else None
        self._remote: Remote | None = None
        self._recovery: Recovery | None = None
        self._has_monitor = bool(policy and policy.monitor)
        self.mirror: Mirror | None = None
        """Only on rank 0, whichever rank commits."""
        self.mirror_fault: str | None = None
        """After `mirroring`: why the mirror lacks the run's result."""
        if self.store and policy and policy.remote:
            self._remote = Remote(policy.remote, policy.storage_options)
            self._recovery = Recovery(self._remote, self.store)
            if ranks.rank == 0:
                self.mirror = Mirror(self._remote, self.store, policy.remote_timeout)

    def open(self, resume: Resume, cleanup: ExitStack) -> Choice:
        """Take the folder until `cleanup` closes, and find what `resume` means."""
        check_resume(resume)

        def take_and_choose() -> Choice:
            self._take(cleanup)
            return choose(resume, self._work_dir, self.store, self._recovery)

        self._cleanup = cleanup
        choice = on_main(self._ranks, take_and_choose)
        self._check_is_shared()
        if self.store:
            cleanup.callback(setattr, self.store, "is_held", False)
        return choice

    @contextmanager
    def on_approval(self, choice: Choice) -> Iterator[None]:
        """Surrounds the check that the chosen run is this script's. A refusal leaves no trace."""
        try:
            yield
        except CheckpointError:
            if choice.is_fetched and choice.checkpoint and self.store and self._ranks.rank == 0:
                self.store.discard(choice.checkpoint)
            raise
        if choice.displaces and (folder := self._work_dir):
            on_main(self._ranks, lambda: move_aside(folder, None))
        may_lack_the_best = choice.newest and (choice.is_fetched or self._has_monitor)
        if may_lack_the_best and (recovery := self._recovery):
            on_main(self._ranks, lambda: recovery.fetch_the_best(choice.newest))

    def set_earlier_results_aside(self) -> None:
        """For a run that starts at step 0 because its host does, wherever another has run."""
        if folder := self._work_dir:
            on_main(self._ranks, lambda: set_results_aside(folder))

    def holds(self, checkpoint: Path | None) -> bool:
        return bool(
            self.store and checkpoint and checkpoint.resolve().parent == self.store.root.resolve()
        )

    def note_start(self, checkpoint: Path | None, step: int) -> None:
        if self.store and checkpoint:
            self.store.gone_back_to = step if self.holds(checkpoint) else -1

    def _check_is_shared(self) -> None:
        ranks, folder = self._ranks, self._work_dir if self.store else None
        if ranks.world_size == 1:
            return
        name = ranks.broadcast(f".shared-{os.urandom(4).hex()}")
        paths, hosts = zip(*ranks.all_gather((folder, socket.gethostname())), strict=True)
        is_far = len(set(paths)) == 1 and len(set(hosts)) > 1
        if not any(paths):
            return
        on_main(ranks, lambda: (folder / name).touch() if folder else None)
        deadline = time.monotonic() + (_SECONDS_TO_APPEAR if is_far else 1)
        while not (is_seen := _lists(folder, name)) and time.monotonic() < deadline:
            time.sleep(0.1)  # a network disk shows a new file to other machines late
        blind = [rank for rank, sees in enumerate(ranks.all_gather(is_seen)) if not sees]
        if ranks.rank == 0 and folder:
            (folder / name).unlink(missing_ok=True)
        if blind:
            raise ConfigError(
                f"Rank {blind[0]}'s work_dir, {paths[blind[0]]}, is not the folder that rank 0 has "
                f"at {paths[0]}. work_dir must be on storage that all ranks share."
            )

    def check_is_there(self) -> None:
        if self._work_dir and self._ranks.rank == 0 and not is_held(self._work_dir):
            self._work_dir.mkdir(parents=True, exist_ok=True)
            self._cleanup.enter_context(locked(self._work_dir))
            warn(
                f"The work_dir {self._work_dir} has been removed or replaced during the run. "
                "Checkpoints continue in a new one, but its logs are lost until the next fit."
            )

    def note_config(self, config: dict[str, Any] | None, *, is_new_run: bool) -> None:
        if self._work_dir is None or self._ranks.rank != 0:
            return
        path = self._work_dir / RUN_CONFIG
        if is_new_run and path.exists() and stored_config(path) != config:
            path.rename(place_aside(self._work_dir, RUN_CONFIG, None))
        if config is not None:
            path.write_text(json.dumps(config, indent=1) + "\n")

    @contextmanager
    def mirroring(
        self,
        wake: Callable[[], None],
        is_impatient: Callable[[], bool],
        retention: Retention,
        seen_step: int,
    ) -> Iterator[None]:
        """Upload while the block runs, and afterwards wait for the last upload."""
        if self._remote is None:
            yield
            return
        mirror = self.mirror

        def finish() -> str | None:
            return mirror.finish() if mirror and not is_impatient() else None

        try:
            if mirror:
                mirror.start(wake, retention, seen_step)
            try:
                yield
            except BaseException as error:  # which stays the reason for the run's end
                is_agreed = isinstance(error, Preempted)
                if (fault := on_main(self._ranks, finish) if is_agreed else finish()) and mirror:
                    warn(fault)
                raise
            # All wait, since a launcher ends all ranks once one has exited.
            self.mirror_fault = on_main(self._ranks, finish)
        finally:
            if mirror:
                mirror.close()

    def newest_before(self, step: int, *, is_rollback: bool) -> Path:
        """The newest good checkpoint of an earlier step than `step`. A rollback goes where the
        unbroken run's would, so it takes one that was not planned only for want of another."""

        def first_good() -> Path:
            earlier = [it for it in self.store.steps()[::-1] if it < step] if self.store else []
            if self.store is None or not earlier:
                raise CheckpointError(
                    f"There is no checkpoint from before step {step} to go back to."
                )
            if is_rollback:
                manifests = self.store.manifests()
                earlier.sort(key=lambda it: not is_planned(manifests.get(it, {})))
            return self.store.first_good(earlier, set_aside=is_rollback)

        return on_main(self._ranks, first_good)

    def _take(self, cleanup: ExitStack) -> None:
        if self._work_dir is None:
            return
        try:
            self._work_dir.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked(self._work_dir))
        except OSError as error:
            raise ConfigError(f"Cannot write to the work_dir {self._work_dir}: {error}") from error
        remove_abandoned_trials(self._work_dir)
        if self.store:
            self.store.tidy()
        if self.store and self._remote:
            self._remote.check()
            if self._remote.is_inside(self.store.root):
                raise ConfigError(f"remote={self._remote.name!r} is this run's own folder.")


def remove_abandoned_trials(work_dir: Path) -> None:
    """A trial holds the lock of its folder, so a free one is left from a process that has died."""
    for trial in work_dir.glob(f"{TRIAL_PREFIX}*"):
        with suppress(CheckpointError, OSError):
            with locked(trial):
                pass
            shutil.rmtree(trial)


def _lists(folder: Path | None, name: str) -> bool:
    return folder is not None and folder.is_dir() and name in os.listdir(folder)
