"""The folder of a run's checkpoints. A kill between any two of its steps loses nothing."""

import itertools
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hookcore._checkpoint.manifest import (
    Damaged,
    Manifest,
    read_manifest,
    seal,
    sync_tree,
    verify,
)
from hookcore._checkpoint.retention import Retention, best_first
from hookcore._contracts.errors import CheckpointError, warn
from hookcore._io.files import sync

_COMMITTED = re.compile(r"step-(\d{8,})")
_EACH_COMMITTED = re.compile(f"/{_COMMITTED.pattern}(?=/)")


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    match = _COMMITTED.fullmatch(name)
    return int(match[1]) if match else None


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.is_held = True
        """False once the run has let go: a write that it left behind must then not commit."""
        self.gone_back_to: int | None = None
        """Until the next commit: the step after which the checkpoints are of another course."""

    def path(self, step: int) -> Path:
        return self.root / folder_name(step)

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return sorted(map(int, _EACH_COMMITTED.findall(f"/{'/'.join(self._names())}/")))

    def _names(self) -> list[str]:
        return os.listdir(self.root) if self.root.is_dir() else []

    def _starting(self, start: str | tuple[str, ...]) -> list[Path]:
        return [self.root / it for it in self._names() if it.startswith(start)]

    def manifests(self, known: Mapping[int, Manifest] | None = None) -> dict[int, Manifest]:
        """The manifests that can be read, by step. Those `known` are not read again."""
        found, known = {}, known or {}
        for step in self.steps():
            try:
                found[step] = known.get(step) or read_manifest(self.path(step))
            except CheckpointError:
                continue  # not ours to rank or delete; a resume reports it
        return found

    def staging(self, step: int, serial: int) -> Path:
        return self.root / f".partial-{step:08d}-{serial}"

    def superseded(self) -> list[Manifest]:
        found = []
        for folder in self._starting("superseded-"):
            with suppress(CheckpointError):
                found.append(read_manifest(folder))
        return found

    def scratch(self) -> Path:
        """A new name for a folder, which `tidy` removes if a kill leaves it behind."""
        return self.root / f".partial-copy-{os.urandom(4).hex()}"

    def adopt(self, folder: Path, step: int) -> None:
        """Take in a verified copy of a checkpoint, for a step that has none."""
        sync_tree(folder)
        os.rename(folder, self.path(step))
        sync(self.root)

    def tidy(self) -> None:
        """Finish or undo what a killed process left half done."""
        for replaced in self._starting(".replaced-step-"):
            original = self.root / replaced.name.removeprefix(".replaced-")
            if original.exists():
                self.discard(replaced)
            else:
                os.rename(replaced, original)
        for leftover in self._starting((".partial-", ".trash-")):
            shutil.rmtree(leftover, ignore_errors=True)

    def commit(self, staging: Path, facts: Manifest) -> Path:
        """Make `staging` the checkpoint of its step, in place of any that the step has."""
        seal(staging, facts)
        if self.gone_back_to is not None:
            for step in reversed(self.steps()):
                if step > self.gone_back_to:
                    self.set_aside(step, "superseded")
        final = self.path(facts["step"])
        replaced = self.root / f".replaced-{final.name}"
        if final.exists():
            os.rename(final, replaced)
        try:
            os.rename(staging, final)
        except OSError:
            if replaced.exists():
                os.rename(replaced, final)
            raise
        sync(self.root)
        if replaced.exists():
            self.discard(replaced)
        # Later steps belong to a course that the run has left, by a rollback or a chosen resume.
        for step in self.steps():
            if step > facts["step"]:
                self.set_aside(step, "superseded")
        return final

    def newest(self) -> Manifest | None:
        """The latest manifest that can be read."""
        for step in reversed(self.steps()):
            with suppress(CheckpointError):
                return read_manifest(self.path(step))
        return None

    def prune(self, retention: Retention) -> None:
        if retention.keep is not None:
            for step in retention.surplus(self.manifests()):
                self.discard(self.path(step))

    def set_aside(self, step: int, reason: str) -> Path:
        first = self.root / f"{reason}-{folder_name(step)}"
        names = itertools.chain([first], (Path(f"{first}.{n}") for n in itertools.count(2)))
        target = next(name for name in names if not name.exists())
        os.rename(self.path(step), target)
        return target

    def first_good(self, steps: list[int], *, set_aside: bool) -> Path:
        """The first of `steps` that verifies, with a warning for each one passed over."""
        damaged: dict[int, Damaged] = {}
        for step in steps:
            try:
                verify(self.path(step))
            except Damaged as error:
                damaged[step] = error
                continue
            for bad_step, fault in damaged.items():
                where = self.set_aside(bad_step, "damaged") if set_aside else None
                moved = f" It has been set aside as {where.name}." if where else ""
                warn(f"{fault}{moved} Using step {step} instead.")
            return self.path(step)
        # They stay in place, or the next start would take the folder for a new run.
        faults = " ".join(map(str, damaged.values()))
        raise CheckpointError(f"No checkpoint in {self.root} can be loaded. {faults}")

    def best(self) -> Path:
        """No other checkpoint stands in for a damaged best, since it has other weights."""
        manifests = self.manifests()
        first, *others = self.ranked(manifests)
        unread = [step for step in self.steps() if step not in manifests]  # any may be the best
        try:
            for step in (*unread, first):
                verify(self.path(step))
        except Damaged as fault:
            rest = [first] if unread else others
            instead = f" The next best is {self.path(rest[0])}; name it to use it." if rest else ""
            raise CheckpointError(f"The best checkpoint cannot be had. {fault}{instead}") from None
        return self.path(first)

    def ranked(self, manifests: Mapping[int, Manifest]) -> list[int]:
        """`best_first`, for when there must be a best."""
        ranked = best_first(manifests)
        if not ranked:
            raise CheckpointError(
                f'There is no "best" checkpoint in {self.root}: none has a score. '
                "CheckpointHook(monitor=..., mode=...) gives them one."
            )
        return ranked

    def discard(self, folder: Path) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        trash = self.root / f".trash-{os.urandom(4).hex()}"
        os.rename(folder, trash)
        shutil.rmtree(trash, ignore_errors=True)


def store_at(path: Path) -> Store:
    """The store of a run's folder, or `path` itself if it is the folder of checkpoints."""
    return Store(path / "checkpoints" if (path / "checkpoints").is_dir() else path)


def locate(path: Path) -> Path:
    """The verified checkpoint at `path`, or the newest good one if `path` is a run."""
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
    store = store_at(path)
    if store.steps():
        return store.first_good(store.steps()[::-1], set_aside=False)
    verify(path)
    return path
