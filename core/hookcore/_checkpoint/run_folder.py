"""A run's `work_dir`: taking it, and choosing the checkpoint to start from."""

from __future__ import annotations

import hashlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hookcore._checkpoint.lock import is_held, locked
from hookcore._checkpoint.manifest import read_manifest
from hookcore._checkpoint.mirror import Mirror
from hookcore._checkpoint.recovery import Recovery
from hookcore._checkpoint.remote import Remote
from hookcore._checkpoint.restart import move_aside
from hookcore._checkpoint.store import Store, locate
from hookcore._contracts.errors import CheckpointError, ConfigError, Preempted, warn

if TYPE_CHECKING:
    from hookcore._contracts.options import CheckpointPolicy
    from hookcore._contracts.protocols import Communicator

T = TypeVar("T")

RUN_CONFIG = "run-config.json"
_SECONDS_TO_APPEAR = 65  # NFS caches a listing for up to a minute

Resume = str | os.PathLike[str] | bool


def on_main(ranks: Communicator, action: Callable[[], T]) -> T:
    """Do `action` on rank 0, and give every rank its result or its error."""
    if ranks.rank != 0:
        nothing: Any = None
        result, failure = ranks.broadcast((nothing, nothing))
        if failure is not None:
            raise failure
        return cast(T, result)
    try:
        outcome = action()
    except Exception as error:
        ours = isinstance(error, CheckpointError | ConfigError)
        ranks.broadcast((None, error if ours else CheckpointError(f"On rank 0: {error!r}")))
        raise
    return ranks.broadcast((outcome, None))[0]


class RunFolder:
    def __init__(
        self, work_dir: Path | None, ranks: Communicator, policy: CheckpointPolicy | None
    ) -> None:
        """Without a `policy` the folder is for logs alone."""
        self._work_dir, self._ranks = work_dir, ranks
        self.store = Store(work_dir / "checkpoints") if work_dir and policy else None
        self._remote: Remote | None = None
        self.origin: str | None = None
        """A digest of the path outside `work_dir` from which this run was started."""
        self.mirror: Mirror | None = None
        """Only on rank 0, whichever rank commits."""
        if self.store and policy and policy.remote:
            self._remote = Remote(policy.remote, policy.storage_options)
            self.mirror = Mirror(self._remote, self.store, policy) if ranks.rank == 0 else None

    def open(self, resume: Resume, cleanup: ExitStack) -> Path | None:
        """Take the folder until `cleanup` closes, and return the checkpoint that `resume` means."""
        if not isinstance(resume, str | os.PathLike | bool):
            raise ConfigError(
                'resume must be "auto", "latest", "best", "restart", False or a path, '
                f"not {resume!r}."
            )

        def take_and_choose() -> tuple[Path | None, str | None]:
            self._take(cleanup)
            checkpoint = self._choose(resume)
            return checkpoint, read_manifest(checkpoint).get("origin") if checkpoint and self.holds(
                checkpoint
            ) else self.origin

        self._cleanup = cleanup
        checkpoint, self.origin = on_main(self._ranks, take_and_choose)
        self._check_is_shared()
        if self.store:
            cleanup.callback(setattr, self.store, "is_held", False)
        return checkpoint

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
                "Checkpoints go on in a new one, but its logs are lost until the next fit."
            )

    def note_config(self, config: dict[str, Any] | None) -> None:
        if config is not None and self._work_dir and self._ranks.rank == 0:
            (self._work_dir / RUN_CONFIG).write_text(json.dumps(config, indent=1) + "\n")

    @contextmanager
    def mirroring(
        self, wake: Callable[[], None], is_impatient: Callable[[], bool]
    ) -> Iterator[None]:
        """Upload while the block runs, and afterwards wait for the last upload."""
        if self._remote is None:
            yield
            return
        if self.mirror:
            self.mirror.start(wake)
        is_agreed = True
        try:
            yield
        except BaseException as error:
            is_agreed = isinstance(error, Preempted)
            raise
        finally:
            try:
                if self.mirror and not is_impatient():
                    self.mirror.finish()
            finally:
                if self.mirror:
                    self.mirror.close()
            if is_agreed:  # a launcher ends all ranks once one has exited
                self._ranks.maximum([0.0])

    def newest_before(self, step: int, *, sets_aside: bool = True) -> Path:
        """The newest good checkpoint of an earlier step than `step`."""

        def choose() -> Path:
            earlier = [it for it in self.store.steps() if it < step] if self.store else []
            if self.store is None or not earlier:
                raise CheckpointError(
                    f"There is no checkpoint from before step {step} to go back to."
                )
            return self.store.first_good(earlier[::-1], set_aside=sets_aside)

        return on_main(self._ranks, choose)

    def _take(self, cleanup: ExitStack) -> None:
        if self._work_dir is None:
            return
        try:
            self._work_dir.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(locked(self._work_dir))
        except OSError as error:
            raise ConfigError(f"Cannot write to the work_dir {self._work_dir}: {error}") from error
        if self.store:
            self.store.tidy()
        if self.store and self._remote:
            self._remote.check()
            if self._remote.is_inside(self.store.root):
                raise ConfigError(f"remote={self._remote.name!r} is this run's own folder.")

    def _choose(self, resume: Resume) -> Path | None:
        if resume in ("latest", "restart") and not os.path.isdir(resume):
            if resume == "restart" and self._work_dir:
                move_aside(self._work_dir, self._remote)
            resume = resume == "latest"
        if resume not in (False, True, "auto", "best"):
            return self._choose_from(Path(resume).expanduser().absolute())  # type: ignore[arg-type]
        steps = self.store.steps() if self.store else []
        if resume is False:
            _refuse_a_run(steps, self._work_dir, "work_dir")
        if self._remote and self.store:
            return _choose_with_mirror(resume, self._remote, self.store)
        if resume is False:
            return None
        if resume != "best":
            return (
                self.store.first_good(steps[::-1], set_aside=True) if self.store and steps else None
            )
        if self.store is None:
            raise ConfigError('resume="best" needs the work_dir of the run to resume.')
        return self.store.best()

    def _choose_from(self, path: Path) -> Path:
        """A job that is started again must not go back to where it first came from."""
        if self._work_dir is None or path.resolve().is_relative_to(self._work_dir.resolve()):
            return locate(path)
        self.origin = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        with suppress(CheckpointError):
            if (own := self._choose("auto")) and read_manifest(own).get("origin") == self.origin:
                return own
        return locate(path)


def _lists(folder: Path | None, name: str) -> bool:
    return folder is not None and folder.is_dir() and name in os.listdir(folder)


def _choose_with_mirror(resume: Resume, remote: Remote, store: Store) -> Path | None:
    recovery = Recovery(remote, store)
    if resume is False:
        _refuse_a_run(recovery.mirrored_steps(), f"The mirror {remote.name}", "remote")
        return None
    if resume == "best":
        return recovery.first_good(store.ranked(recovery.manifests()))
    return recovery.newest_good()


def _refuse_a_run(steps: list[int], where: object, option: str) -> None:
    if steps:
        raise CheckpointError(
            f"{where} already holds a run, at step {steps[-1]}, and resume=False would "
            f"overwrite it. Choose another {option}, or remove this one."
        )
