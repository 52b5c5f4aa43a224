"""A folder holds one experiment: another is refused, and an unchanged script never is."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, CheckpointError, ConfigError, Hook
from hookcore._run.run import run_of
from hookcore.conformance._expect import close, equal, expect, raises, warns
from hookcore.conformance._fixtures import (
    Crash,
    On,
    contents_of,
    crash_after,
    dot_trainer,
    layers,
    mlp_trainer,
    ones,
    rows,
    samples,
    scores,
    squared_error,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import CheckpointHook, EarlyStopHook


class _Rows:
    def __init__(self, x: Any, indices: Any = None) -> None:
        self.x, self.indices = x, list(range(len(x))) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.x[self.indices[index]]


class _Augmented:
    def __init__(self, fold: Any) -> None:
        self.fold = fold

    def __len__(self) -> int:
        return len(self.fold)

    def __getitem__(self, index: int) -> Any:
        return 2 * self.fold[index]


def _refused(trainer: BaseTrainer, *data: Any, cause: str, max_epochs: int = 2) -> None:
    assert trainer.work_dir is not None
    before = trainer.get_weights(), contents_of(trainer.work_dir)
    with raises(CheckpointError, cause, '"latest"', '"restart"', "another work_dir"):
        trainer.fit(*data, max_epochs=max_epochs)
    equal((trainer.get_weights(), contents_of(trainer.work_dir)), before, "all after the refusal")


@about("data", "checkpoints")
def other_training_data_is_refused_if_one_value_differs(kit: Kit, folder: Path) -> None:
    x = np.arange(1000, dtype="f4")[:, None] / 1000
    mended = x.copy()
    mended[417] = 0
    swapped = [1, 0, *range(2, 1000)]
    cases: list[tuple[Any, Any]] = [
        (ArrayLoader(x, 500), ArrayLoader(mended, 500)),
        (list(x.reshape(10, -1, 1)), list(mended.reshape(10, -1, 1))),
        (kit.loader(_Rows(x), 500), kit.loader(_Rows(mended), 500)),
        (kit.loader(_Rows(x), 500), kit.loader(_Rows(x, swapped), 500)),
        (kit.loader(_Augmented(_Rows(x)), 500), kit.loader(_Augmented(_Rows(x, swapped)), 500)),
    ]
    for at, (first, other) in enumerate(cases):
        build = partial(dot_trainer, kit, work_dir=folder / str(at))
        build().fit(first, max_epochs=1)
        _refused(build(), other, cause="training data is other data")
        with warns("training data is other data"):
            build().fit(other, max_epochs=2, resume="latest")
        (trainer := build()).fit(other, max_epochs=3)  # it is now the folder's experiment
        equal(trainer.finished_epochs, 3)


@about("checkpoints")
def another_seed_layer_or_base_model_is_refused(kit: Kit, folder: Path) -> None:
    data = ArrayLoader(samples(8), 8)
    build = partial(mlp_trainer, kit, work_dir=folder / "a")
    build(dropout=0.2).fit(data, max_epochs=1)
    _refused(build(dropout=0.2, seed=1), data, cause="seed was 0 and is 1")
    _refused(build(dropout=0.5), data, cause=r"layer \S*2 .Dropout. had \w+=0.2 and has \w+=0.5")

    def from_base(name: str) -> BaseTrainer:
        trainer = dot_trainer(kit, work_dir=folder / "b")
        trainer.load_weights(folder / name)
        return trainer

    for name, value in (("one", 1.0), ("two", 2.0)):
        dot_trainer(kit, w=[value]).save_weights(folder / name)
    from_base("one").fit(ones(1), max_epochs=1)
    _refused(from_base("two"), ones(1), cause="load_weights")
    shutil.copy(folder / "one", folder / "copy")
    own = from_base("copy")
    own.load_weights(folder / "b")
    for limit, trainer in enumerate((own, dot_trainer(kit, work_dir=folder / "b")), 2):
        trainer.fit(ones(1), max_epochs=limit)
        close(w_of(trainer), 1 - 0.1 * limit)


@about("checkpoints")
def a_dotted_key_hides_no_nested_one(kit: Kit, folder: Path) -> None:
    def build(lr: int) -> BaseTrainer:
        return dot_trainer(kit, work_dir=folder, config={"opt": {"lr": lr}, "opt.lr": 1})

    build(1).fit(ones(1), max_epochs=1)
    _refused(build(5), ones(1), cause="opt.lr was 1 and is 5")


@about("checkpoints")
def limits_are_totals(kit: Kit, folder: Path) -> None:
    for work_dir, error in ((None, ConfigError), (folder, CheckpointError)):
        trainer = dot_trainer(kit, work_dir=work_dir)
        trainer.fit(ones(2), max_epochs=2)
        trainer.fit(ones(2), max_epochs=2)
        with raises(error, "totals"):
            trainer.fit(rows(2, 2), max_epochs=2)
        close(w_of(trainer), -0.4)


@about("checkpoints")
def other_validation_data_starts_the_monitors_afresh(kit: Kit, folder: Path) -> None:
    def build() -> BaseTrainer:
        hooks = (
            scores([2, 1, 3, 9, 8, 7, 7.5, 7.6, 7.7, 7.8]),
            EarlyStopHook("val/score", "min", patience=2),
            CheckpointHook(keep=1, monitor="val/score", mode="min"),
        )
        return dot_trainer(kit, *hooks, work_dir=folder)

    build().fit(ones(1), ones(1), max_epochs=3)
    _refused(build(), ones(1), rows(2), cause="validation data", max_epochs=10)
    with warns("validation data"):
        build().fit(ones(1), rows(2), max_epochs=5, resume="latest")
    (trainer := build()).fit(ones(1), rows(2), max_epochs=10)
    equal(trainer.checkpoint_steps(), [2, 6, 8], "the old best, the new best and the last")
    equal(trainer.best_checkpoint and trainer.best_checkpoint.name, "step-00000006")


@about("checkpoints")
def edited_weights_go_on_under_auto_alone(kit: Kit, folder: Path) -> None:
    for resume, wanted in (("auto", 6.9), ("latest", -0.2)):
        trainer = dot_trainer(kit, work_dir=folder / resume)
        trainer.fit(ones(1), max_epochs=1)
        trainer.set_weights({"w": np.array([7.0], "f4")})
        for limit in (1, 2):  # the first of these saves nothing
            trainer.fit(ones(1), max_epochs=limit, resume=resume)
        close([trainer.step, w_of(trainer)], [2, wanted], resume)


@about("checkpoints")
def a_script_of_several_stages_may_be_started_again(kit: Kit, folder: Path) -> None:
    def script(*hooks: Hook) -> float:
        dot_trainer(kit, lr=0.1, work_dir=folder).fit(ones(2), max_epochs=1)
        trainer = dot_trainer(kit, *hooks, lr=0.5, work_dir=folder)
        trainer.fit(ones(2), max_epochs=2)
        trainer.set_weights({"w": trainer.get_weights()["w"] * 10})
        trainer.fit(ones(2), max_epochs=4)
        return w_of(trainer)

    with raises(Crash):
        script(crash_after(7))
    close([script(), script()], [(-0.2 - 1) * 10 - 2] * 2)


class _Cached(_Rows):
    def __init__(self, x: Any) -> None:
        super().__init__(x)
        self.ready, self.seen = np.zeros_like(x), [False] * len(x)

    def __getitem__(self, index: int) -> Any:
        self.ready[index], self.seen[index] = self.x[index], True
        return self.ready[index]


class _Files:
    def __init__(self, root: Path) -> None:
        self.root, self.files = root, [(str(it), 0) for it in sorted(root.glob("*/*.npy"))]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        return np.load(self.files[index][0])


@about("data", "checkpoints")
def a_cache_or_a_scratch_folder_is_no_other_data(kit: Kit, folder: Path) -> None:
    x = np.ones((4, 1), "f4")
    filled = _Cached(x)
    for limit, dataset in enumerate((filled, filled, _Cached(x), filled), 1):
        (trainer := dot_trainer(kit, work_dir=folder / "a")).fit(
            kit.loader(dataset, 2), max_epochs=limit
        )
        close(w_of(trainer), -0.2 * limit)
    for limit in (1, 2):
        for name in ("cat", "dog"):
            (path := folder / f"job-{limit}" / name).mkdir(parents=True)
            np.save(path / "0.npy", x[0])
        data = kit.loader(_Files(folder / f"job-{limit}"), 2)
        (trainer := dot_trainer(kit, work_dir=folder / "b")).fit(data, max_epochs=limit)
        close(w_of(trainer), -0.1 * limit)
    (folder / "job-2" / "dog").rename(folder / "job-2" / "fox")
    data = kit.loader(_Files(folder / "job-2"), 2)
    _refused(dot_trainer(kit, work_dir=folder / "b"), data, cause="files", max_epochs=3)


def _anneal(trainer: BaseTrainer) -> None:
    for layer in run_of(trainer).state.engine.weights.layers().values():
        if "Dropout" in type(layer).__name__:
            setattr(layer, "rate" if hasattr(layer, "rate") else "p", 0.5 / (2 + trainer.epoch))


@about("checkpoints")
def what_differs_in_each_process_is_no_other_model(kit: Kit, folder: Path) -> None:
    def new_model() -> Any:
        model = kit.mlp(layers(4, 8, 2, seed=time.time_ns()), dropout=0.5)
        model.squash, model.scratch, model.built_at = lambda x: x, tempfile.mktemp(), time.time()
        model.local_rank, model.tag = os.urandom(1)[0], os.urandom(8).hex()
        return model

    annealed, ids = new_model(), set()
    for limit, model in ((1, annealed), (2, annealed), (3, new_model()), (3, new_model())):
        options: dict[str, Any] = {"work_dir": folder, "config": {"token": os.urandom(8).hex()}}
        optimizer, hooks = kit.optimizer(model, "sgd", 0.1), [On(before_train_epoch=_anneal)]
        trainer = kit.trainer(model, optimizer, squared_error, hooks=hooks, **options)
        trainer.fit(ArrayLoader(samples(8), 8), max_epochs=limit)
        equal(trainer.step, limit)
        ids.add(trainer.run_id)
    trainer.fit(ArrayLoader(samples(8), 8), max_epochs=1, resume="restart")
    expect(len(ids) == 1 and trainer.run_id not in ids, f"The ids are {ids} and {trainer.run_id}.")


def _own_share(kit: Kit, rank: int, folder: Path, limit: int, offset: float) -> str | None:
    trainer = dot_trainer(kit, work_dir=folder)
    x = np.arange(8, dtype="f4")[rank :: trainer.world_size, None] + offset * rank
    try:
        trainer.fit(ArrayLoader(x, 2), max_epochs=limit)
    except CheckpointError:
        return None
    return trainer.run_id


@about("data", "checkpoints")
def one_ranks_other_data_is_refused_on_all(kit: Kit, folder: Path) -> None:
    ids = on_ranks(kit, _own_share, folder, 1, 0.0)
    equal(on_ranks(kit, _own_share, folder, 2, 1.0), [None, None])
    ids += on_ranks(kit, _own_share, folder, 2, 0.0)
    with warns("world size was 2 and is 1"):
        ids.append(_own_share(kit, 0, folder, 3, 0.0))
    expect(len(set(ids)) == 1 and ids[0], f"The ids are {ids}.")
