"""The loss on fixed data with fixed noise."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    crash_after,
    dot_trainer,
    logged_rows,
    mlp_trainer,
    samples,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import CheckpointHook, LogHook, ValLossHook


def _on_x(model: Any, batch: Any) -> Any:
    return model(batch["x"]).mean()


def _column(*values: float) -> Any:
    return np.array(values, np.float32)[:, None]


class _Noisy:
    """One batch with new noise each time."""

    def __iter__(self) -> Any:
        yield {"x": np.random.normal(size=(2, 1)).astype("f4")}


@scenario
def groups_within_a_batch_get_their_own_means(kit: Kit, folder: Path) -> None:
    fixed = [
        {"x": kit.tensor(_column(1, 2, 5)), "kind": ["a", "b", "a"], "size": np.array([0, 0, 0])},
        {"x": kit.tensor(_column(12)), "kind": ["b"], "size": np.array([1])},
    ]
    hook = ValLossHook(fixed, every=2, group_by=["kind", "size"], at_start=True, curves=False)
    trainer = dot_trainer(kit, hook, w=[1.0], loss_fn=_on_x, work_dir=folder)
    history = trainer.fit([{"x": _column(1)}] * 3, max_epochs=1)
    means = {"all": 5, "kind=a": 3, "kind=b": 7, "size=0": 8 / 3, "size=1": 12}
    summary = json.loads((folder / "val_loss/history.json").read_text())["summary"]
    weights = {"0": 1.0, "2": 0.8, "3": 0.7}
    close(summary, {at: {it: w * means[it] for it in means} for at, w in weights.items()}, "means")
    close(history["val_loss/loss"], [5 * w for w in weights.values()], "the overall metric")
    close(history["val_loss/loss/kind=b"], [7 * w for w in weights.values()], "a group's metric")


@scenario
def the_noise_is_fixed_by_the_seed(kit: Kit, folder: Path) -> None:
    hooks = [ValLossHook(_Noisy(), 1, it, label=f"s{it}", name=f"s{it}") for it in (1, 2)]
    history = dot_trainer(kit, *hooks, lr=0.0, w=[1.0], loss_fn=_on_x).fit(_Noisy(), max_epochs=3)
    for seed in (1, 2):
        wanted = np.random.RandomState(seed).normal(size=2).mean()
        close(history[f"s{seed}/loss"], [wanted] * 3, f"the losses with seed {seed}")
    expect(len(set(history["train/loss"])) == 3, "training's noise repeats")


@scenario
def training_is_untouched_and_a_resume_is_exact(kit: Kit, folder: Path) -> None:
    def run(name: str | None, *hooks: Any) -> Any:
        if name is not None:
            hooks = *hooks, CheckpointHook(every=3, background=False), LogHook(every=1)
        trainer = mlp_trainer(kit, *hooks, kind="sgd", dropout=0.5, work_dir=name and folder / name)
        trainer.fit(ArrayLoader(samples(24), 4, shuffle=True), max_epochs=1)
        return trainer.get_weights()

    def fixed() -> ValLossHook:
        return ValLossHook(ArrayLoader(samples(4, seed=2), 4), every=2, curves=False)

    def files(name: str) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in folder.glob(f"{name}/val_loss/**/*.json")}

    equal(run("unbroken", fixed()), run(None), "the weights")
    with raises(Crash):
        run("resumed", fixed(), crash_after(5))
    run("resumed", fixed())
    equal(sorted(files("resumed")), ["history.json", "step-2.json", "step-4.json", "step-6.json"])
    equal(files("resumed"), files("unbroken"), "the files")
    equal(logged_rows(folder / "resumed"), logged_rows(folder / "unbroken"), "the log")


def _grouped_on_ranks(kit: Kit, rank: int, folder: Path) -> Any:
    fixed = ArrayLoader({"x": _column(1, 2, 3, 6, 8), "kind": np.array([0, 1, 0, 1, 1])}, 2)
    hook = ValLossHook(fixed, every=1, group_by="kind", curves=False)
    trainer = dot_trainer(kit, hook, lr=0.0, w=[1.0], loss_fn=_on_x, work_dir=folder)
    history = trainer.fit([{"x": _column(1)}] * 2, max_epochs=1)
    return {name: values for name, values in history.items() if name.startswith("val_loss/")}


@scenario
def ranks_share_the_data_and_count_each_sample_once(kit: Kit, folder: Path) -> None:
    wanted = {"val_loss/loss": [4], "val_loss/loss/kind=0": [2], "val_loss/loss/kind=1": [16 / 3]}
    for history in on_ranks(kit, _grouped_on_ranks, folder):
        close(history, wanted, "the history")
    detail = json.loads((folder / "val_loss/detail/step-1.json").read_text())
    equal([(it["rank"], it["weight"]) for it in detail], [(0, 1)] * 3 + [(1, 1)] * 2, "the parts")
