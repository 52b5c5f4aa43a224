"""Checkpoints that are damaged, unsafe or another run's, and state that cannot be saved."""

import json
import os
import pickle
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from hookcore import BaseTrainer, CheckpointError, Hook
from hookcore._checkpoint.manifest import MANIFEST, read_manifest, seal
from hookcore.conformance._expect import close, equal, expect, raises, warns
from hookcore.conformance._fixtures import dot_trainer, mean_output, ones, w_of
from hookcore.conformance._kit import Kit, NotTested
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.own_loop.checkpoint_files import Keeps, listed, saved_at
from hookcore.hooks import CheckpointHook


def _saved(kit: Kit, folder: Path, *hooks: Hook) -> Path:
    dot_trainer(kit, *hooks, work_dir=folder).fit(ones(9), max_iters=1)
    return saved_at(folder, 1)


def _refused(trainer: BaseTrainer, *patterns: str) -> None:
    before = trainer.get_weights()
    with raises(CheckpointError, *patterns):
        trainer.fit(ones(9), max_iters=2)
    equal(trainer.get_weights(), before, "the weights after the refusal")


def _reseal(checkpoint: Path, **changes: Any) -> None:
    """Make the checksums fit, as someone who forges a checkpoint would."""
    facts = {**read_manifest(checkpoint), **changes}
    (checkpoint / MANIFEST).unlink()
    seal(checkpoint, {key: it for key, it in facts.items() if key != "files"})


def _flipped(content: bytes, at: int) -> bytes:
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@about("checkpoints")
def damage_is_set_aside_and_an_older_checkpoint_is_used(kit: Kit, folder: Path) -> None:
    def cut(name: str) -> None:
        os.truncate(folder / "checkpoints" / name, 10)

    dot_trainer(kit, CheckpointHook(1), work_dir=folder).fit(ones(9), max_iters=3)
    cut("step-00000003/manifest.json")
    cut("step-00000002/state.json")
    trainer = dot_trainer(kit, CheckpointHook(None), work_dir=folder)
    with warns("00003 is damaged.*Using step 1", "state.json has 10 bytes.*set aside"):
        trainer.fit(ones(9), max_iters=3)
    equal(trainer.resume_step, 1, "the step")
    close(w_of(trainer), -0.3, "w")
    names = ["damaged-step-00000002", "damaged-step-00000003", "step-00000001", "step-00000003"]
    equal(listed(folder), names, "the folder")

    cut("step-00000001/state.json")
    cut("step-00000003/state.json")
    for _ in range(2):  # or a job that restarts itself would begin again at step 0
        _refused(trainer, "No checkpoint .* can be loaded", "00001 is damaged", "00003 is damaged")


@about("checkpoints")
def a_flipped_bit_a_cut_or_a_loss_of_any_file_is_noticed(kit: Kit, folder: Path) -> None:
    checkpoint = _saved(kit, folder, Keeps([np.ones(3), kit.tensor(np.ones(3, "f4"))]))
    trainer = dot_trainer(kit, Keeps(None), work_dir=folder)
    for path in [it for it in checkpoint.rglob("*") if it.is_file()]:
        good = path.read_bytes()
        flips = [_flipped(good, at) for at in {0, len(good) // 2, len(good) - 1} if good]
        for bad in {*flips, good[:-1], b"", good + b"\n"} - {good}:
            path.write_bytes(bad)
            _refused(trainer, "is damaged|is unsafe", path.name)
        path.unlink()
        _refused(trainer, path.name)
        path.write_bytes(good)
    trainer.fit(ones(9), max_iters=1)
    equal(trainer.resume_step, 1, "the step once all is mended")


@about("checkpoints")
def a_manifest_from_the_future_or_pointing_outside_is_refused(kit: Kit, folder: Path) -> None:
    checkpoint = _saved(kit, folder)
    trainer, good = dot_trainer(kit, work_dir=folder), (checkpoint / MANIFEST).read_bytes()
    manifest, outside = json.loads(good), folder / "outside.json"
    shutil.copy(checkpoint / "state.json", outside)
    for name in ("../../outside.json", str(outside), "a\\..\\..\\outside.json"):
        files = {**manifest["files"], name: manifest["files"]["state.json"]}
        (checkpoint / MANIFEST).write_text(json.dumps({**manifest, "files": files}))
        _refused(trainer, "points outside its folder", "outside.json")
    (checkpoint / MANIFEST).write_text(json.dumps({**manifest, "format_version": 9}))
    _refused(trainer, "format version 9", "Upgrade hookcore")
    (checkpoint / MANIFEST).write_bytes(good)
    (checkpoint / "state.json").unlink()
    try:
        (checkpoint / "state.json").symlink_to(outside)
    except OSError:
        raise NotTested("This system or user cannot make symbolic links.") from None
    _refused(trainer, "state.json is a link that points outside")


@about("checkpoints")
def another_models_optimizers_or_backends_checkpoint_is_refused(kit: Kit, folder: Path) -> None:
    def trainer_of(model: Any, kind: str) -> BaseTrainer:
        return kit.trainer(model, kit.optimizer(model, kind, 0.1), mean_output, work_dir=folder)

    checkpoint = _saved(kit, folder)
    _refused(trainer_of(kit.dot([1.0, 2.0]), "sgd"), "another model", r"w \(1,\) for \(2,\)")
    renamed = kit.group(inner=kit.dot([1.0]))
    _refused(trainer_of(renamed, "sgd"), "another model", "missing: inner.w", "unexpected: w")
    _refused(trainer_of(kit.dot([1.0]), "adamw"), "another optimizer", "load_weights")
    _reseal(checkpoint, backend="abacus")
    _refused(trainer_of(kit.dot([1.0]), "sgd"), "written by the abacus backend", "hookcore export")
    equal(os.listdir(checkpoint.parent), [checkpoint.name], "the folder")


@about("checkpoints")
def state_that_cannot_be_stored_is_reported_with_hook_and_key(kit: Kit, folder: Path) -> None:
    hook = Keeps({"fine": 1, "parts": [0, {"handle": object()}]})
    with raises(CheckpointError, "hook Keeper", r"\['parts'\]\[1\]\['handle'\] is an? object"):
        (trainer := dot_trainer(kit, hook, work_dir=folder)).fit(ones(9), max_iters=1)
    equal((trainer.step, trainer.checkpoint_steps()), (0, []), "it is said before any update")


class _Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)

    def __reduce__(self) -> Any:
        return os.mkdir, (self._path,)


@about("checkpoints")
def loading_runs_no_code_from_the_files(kit: Kit, folder: Path) -> None:
    state = {"scalar": np.float32(0.5), "tensor": kit.tensor(np.ones(2, "f4"))}
    checkpoint, hook = _saved(kit, folder, Keeps(state)), Keeps(None)
    trainer, trap = dot_trainer(kit, hook, work_dir=folder), _Trap(folder / "sprung")
    refuse = mock.Mock(side_effect=AssertionError("Plain pickle was used."))
    with mock.patch.multiple(pickle, load=refuse, loads=refuse):
        trainer.fit(ones(9), max_iters=1)
    equal(trainer.to_numpy(hook.state), {**state, "tensor": np.ones(2, "f4")}, "the state")

    for path in [it for it in checkpoint.iterdir() if it.is_file() and it.name != MANIFEST]:
        good = path.read_bytes()
        if path.suffix == ".npz":
            np.savez(path, **{"0": np.array([trap])})  # type: ignore[arg-type]
        else:
            path.write_bytes(pickle.dumps(trap))
        _reseal(checkpoint)
        with suppress(CheckpointError):
            trainer.fit(ones(9), max_iters=1)
        expect(not (folder / "sprung").exists(), f"Loading ran code from {path.name}.")
        path.write_bytes(good)
