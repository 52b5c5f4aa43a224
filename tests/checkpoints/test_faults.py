"""A fault at each file operation of a save, one after another."""

import builtins
import errno
import io
import itertools
import os
import shutil

import pytest

from hookcore import CheckpointError
from hookcore._checkpoint.manifest import verify
from hookcore._checkpoint.store import Store
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, dot_trainer, ones, w_of
from hookcore.hooks import CheckpointHook

OPERATIONS = [
    *((os, name) for name in ("mkdir", "open", "fsync", "chmod", "rename", "unlink", "rmdir")),
    (io, "open"),
    (builtins, "open"),
]


class Disk:
    """Fails the operation numbered `at`, and unless it `recovers`, all that follow."""

    def __init__(self, folder, at, recovers):
        self._folder, self._at, self._recovers = str(folder), at, recovers
        self._count = itertools.count()
        self.failed = None

    def install(self, patch):
        for module, name in OPERATIONS:
            patch.setattr(module, name, self._faulty(name, getattr(module, name)))

    def _faulty(self, name, operation):
        def call(path, *arguments, **options):
            if name == "fsync" or options.get("dir_fd") or str(path).startswith(self._folder):
                at = next(self._count)
                if at == self._at or (at > self._at and not self._recovers):
                    self.failed = self.failed or name
                    raise OSError(errno.ENOSPC, "No space left on device")
            return operation(path, *arguments, **options)

        return call


@pytest.mark.parametrize(
    ("backend", "recovers"), [("torch", True), ("torch", False), ("paddle", True)]
)
def test_a_fault_at_each_operation_leaves_a_checkpoint_to_resume_from(backend, recovers, tmp_path):
    kit, run, failed = load_kit(backend), tmp_path / "run", set()

    def build(*hooks):
        hook = CheckpointHook(None, keep=1)
        return dot_trainer(kit, hook, *hooks, work_dir=run, default_hooks=False)

    build().fit(ones(9), max_iters=1)
    run.rename(tmp_path / "start")
    for at in itertools.count():
        shutil.copytree(tmp_path / "start", run)
        disk, raised = Disk(run, at, recovers), None
        with pytest.MonkeyPatch.context() as patch:
            try:
                trouble = On(after_train_iter=lambda _, disk=disk: disk.install(patch))
                build(trouble).fit(ones(9), max_iters=2)
            except CheckpointError as error:
                raised = error
        if disk.failed is None:
            break
        failed.add(disk.failed)
        assert raised is None or raised.errno == errno.ENOSPC
        trainer = build()
        trainer.fit(ones(9), max_iters=2)
        assert trainer.resume_step in ((1, 2) if raised else (2,)), (at, disk.failed)
        assert w_of(trainer) == pytest.approx(-0.2)
        assert not [name for name in os.listdir(run / "checkpoints") if name.startswith(".")]
        shutil.rmtree(run)
    assert failed >= {"mkdir", "open", "fsync", "rename", "unlink", "rmdir"}


@pytest.mark.parametrize("recovers", [True, False])
def test_a_fault_while_a_step_is_replaced_leaves_the_old_or_the_new(recovers, tmp_path):
    def save(store, text):
        staging = store.staging(1, len(text))
        staging.mkdir(parents=True)
        (staging / "state.json").write_text(text)
        store.commit(staging, {"backend": "none", "step": 1, "epoch": 0, "world_size": 1})

    found = []
    for at in itertools.count():
        store = Store(tmp_path / str(at))
        save(store, "old")
        disk = Disk(store.root, at, recovers)
        with pytest.MonkeyPatch.context() as patch:
            disk.install(patch)
            try:
                save(store, "newer")
            except OSError:
                assert disk.failed
        store.tidy()
        assert os.listdir(store.root) == ["step-00000001"]
        verify(store.path(1))
        found.append((store.path(1) / "state.json").read_text())
        if disk.failed is None:
            break
    assert [text for text, _ in itertools.groupby(found)] == ["old", "newer"]
