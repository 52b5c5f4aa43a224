"""A batch's size, metrics over a whole set, and several sets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, ConfigError
from hookcore.conformance._expect import close, equal, raises, warns
from hookcore.conformance._fixtures import On, dot_trainer, ones, rows
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook, EarlyStopHook, MetricHook


@dataclass(frozen=True)
class _Fields:
    x: Any


class _Named(NamedTuple):
    x: Any


def _three_zeros_and_a_four() -> list[Any]:
    return rows(0, size=3) + rows(4)


@scenario
def containers_are_counted_in_samples(kit: Kit, folder: Path) -> None:
    def loss_of(loss_fn: Any, wrap: Any) -> float:
        data = list(map(wrap, _three_zeros_and_a_four()))
        return dot_trainer(kit, w=[1.0], loss_fn=loss_fn).evaluate(data)["val/loss"]

    def detection(x: Any) -> Any:
        images = [np.full((3, 2 + at, 4), it, "f4") for at, it in enumerate(x[:, 0])]
        return images, [{"boxes": np.zeros((5 + at, 4), "f4")} for at in range(len(x))]

    for kind in (_Fields, _Named):
        close(loss_of(lambda model, it: model(it.x).mean(), kind), 1.0, kind.__name__)
    close(loss_of(lambda _, it: sum(x.mean() for x in it[0]) / len(it[0]), detection), 1.0)


@scenario
def what_hooks_log_in_an_evaluation_is_averaged_and_returned(kit: Kit, folder: Path) -> None:
    each = On(after_val_iter=lambda it: it.log({"val/x": [1, 2, 8][it.inner_iter]}))
    last = On(after_val_epoch=lambda it: it.log({"val/f1": 0.5, "other": 1}))
    trainer, data = dot_trainer(kit, each, last), rows(0, 0, size=2) + rows(0, size=1)
    close(trainer.evaluate(data), {"val/loss": 0, "val/x": 2.8, "val/f1": 0.5})
    close(trainer.fit(ones(1), data, max_epochs=1)["val/x"], [2.8])


@scenario
def a_nested_evaluation_leaves_the_outer_one_alone(kit: Kit, folder: Path) -> None:
    def nest(trainer: BaseTrainer) -> Any:
        return trainer.evaluate(rows(100))["val/loss"] if trainer.eval_name == "val" else None

    hook = On(0, after_val_epoch=nest)
    with warns("nested"):
        history = dot_trainer(kit, hook, w=[1.0]).fit(rows(0), rows(3), max_epochs=1)
    close([*history["val/loss"], hook.seen[-1]], [3, 100])


def _with_outputs(model: Any, x: Any) -> Any:
    return {"loss": model(x).mean() * 0, "x": x[:, 0], "score": model(x)}


def _spread(x: Any, score: Any) -> dict[str, float]:
    return {"count": len(x), "median": float(np.median(score)), "sum": float(x.sum())}


def fit_with_a_metric(kit: Kit, rank: int, folder: Path | None, limit: int, size: int) -> Any:
    metric = MetricHook(_spread, ("x", "score"), name="m", modes=("train", "val"))
    trainer = dot_trainer(
        kit, metric, BackwardHook(2), w=[2.0], loss_fn=_with_outputs, work_dir=folder
    )
    data = ArrayLoader(np.array([[1], [2], [3], [4], [5], [6], [7], [8], [100]], "f4"), size)
    return {
        name: it for name, it in trainer.fit(data, data, max_iters=limit).items() if "/m/" in name
    }


def wanted(evaluations: int) -> dict[str, list[float]]:
    own = {"count": 9.0, "median": 10.0, "sum": 136.0}
    return {
        f"{mode}/m/{name}": [it] * count
        for mode, count in (("train", 1), ("val", evaluations))
        for name, it in own.items()
    }


@scenario
def a_metric_sees_each_sample_once_also_after_a_resume(kit: Kit, folder: Path) -> None:
    fit_with_a_metric(kit, 0, folder, 1, 2)
    equal(fit_with_a_metric(kit, 0, folder, 3, 2), wanted(2))
    wrong = dot_trainer(kit, MetricHook(len, "scores", name="n"), loss_fn=_with_outputs)
    with raises(ConfigError, "needs 'scores'", "Did you mean 'score'"):
        wrong.evaluate(ones(1))


@scenario
def several_sets_have_a_prefix_each_and_can_stop_the_run(kit: Kit, folder: Path) -> None:
    def loss_fn(model: Any, x: Any) -> Any:
        return {"loss": model(x).mean(), "score": model(x)}

    def fit(limit: int) -> BaseTrainer:
        hooks = MetricHook(np.max, "score", name="top"), EarlyStopHook("shifted/top", "min", 2)
        trainer = dot_trainer(kit, *hooks, loss_fn=loss_fn, work_dir=folder)
        trainer.fit(ones(1), {"val": rows(1), "shifted": rows(-1, -3)}, max_epochs=limit)
        return trainer

    fit(2)
    trainer = fit(9)
    close(trainer.history["val/loss"], [-0.1, -0.2, -0.3])
    close(trainer.history["shifted/loss"], [0.2, 0.4, 0.6])
    close(trainer.history["shifted/top"], [0.3, 0.6, 0.9])
    equal(
        sorted(trainer.evaluate({"a": ones(1), "b": ones(1)})),
        ["a/loss", "a/top", "b/loss", "b/top"],
    )
