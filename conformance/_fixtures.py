"""Small models, data and hooks that scenarios share."""

from __future__ import annotations

import copy
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from hookcore import BaseTrainer, Hook
from hookcore.conformance._kit import Kit, Layer


class Crash(Exception):
    """Stands for whatever ends a run early."""


def mean_output(model: Any, batch: Any) -> Any:
    """For a `dot` model. Its gradient is the mean of the batch's rows."""
    return model(batch).mean()


def squared_error(model: Any, batch: Any) -> Any:
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def rows(*values: float, size: int = 1) -> list[Any]:
    """One batch of `size` rows for each value: a `dot` model's gradient on it is that value."""
    return [np.full((size, 1), value, np.float32) for value in values]


def ones(count: int) -> list[Any]:
    return rows(*[1.0] * count)


def dot_trainer(
    kit: Kit, *hooks: Hook, lr: float = 0.1, w: Sequence[float] = (0.0,), **options: Any
) -> BaseTrainer:
    """SGD on `w`, so that results follow from arithmetic."""
    model = kit.dot(w)
    loss_fn = options.pop("loss_fn", mean_output)
    return kit.trainer(model, kit.optimizer(model, "sgd", lr), loss_fn, hooks=hooks, **options)


def w_of(trainer: BaseTrainer) -> float:
    return float(trainer.get_weights()["w"][0])


def pair_trainer(kit: Kit, *hooks: Hook, kind: str = "sgd", **options: Any) -> BaseTrainer:
    """Two `dot` models at 0, `a` and `b`, each with the gradient that one has alone."""
    model = kit.group(a=kit.dot([0.0]), b=kit.dot([0.0]))
    optimizer = kit.optimizer(model, kind, 0.1)
    return kit.trainer(model, optimizer, _sum_of_pair, hooks=hooks, **options)


def _sum_of_pair(model: Any, batch: Any) -> Any:
    return (model.a(batch) + model.b(batch)).mean()


def pair_values(trainer: BaseTrainer) -> list[float]:
    return [float(trainer.get_weights(name)[name][0]) for name in ("a.w", "b.w")]


def layers(*widths: int, seed: int = 0) -> list[Layer]:
    draw = np.random.default_rng(seed).normal
    return [
        (draw(0, inputs**-0.5, (inputs, outputs)).astype("f4"), draw(0, 0.1, outputs).astype("f4"))
        for inputs, outputs in itertools.pairwise(widths)
    ]


def samples(count: int, seed: int = 1) -> tuple[Any, Any]:
    """Inputs of width 4 and targets of width 2, for `mlp_trainer`."""
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype("f4")
    return x, np.sin(x[:, :2] + x[:, 2:])


def mlp_trainer(
    kit: Kit, *hooks: Hook, dropout: float = 0.0, batchnorm: bool = False, **options: Any
) -> BaseTrainer:
    """AdamW on a 4-8-2 network."""
    model = kit.mlp(layers(4, 8, 2), dropout=dropout, batchnorm=batchnorm)
    optimizer = kit.optimizer(model, options.pop("kind", "adamw"), 0.01)
    loss_fn = options.pop("loss_fn", squared_error)
    return kit.trainer(model, optimizer, loss_fn, hooks=hooks, **{"seed": 0, **options})


class Saves:
    """Gives a class a state: copies of the attributes that `saved` names."""

    saved: tuple[str, ...]

    def state_dict(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, copy.copy(state[name]))


class On(Hook):
    """Runs a function of the trainer at each given stage, and keeps what it returns in `seen`."""

    def __init__(self, priority: float | str | None = None, **stages: Callable[..., Any]) -> None:
        super().__init__(priority=priority)
        self.seen: list[Any] = []
        for stage, function in stages.items():
            setattr(self, stage, lambda *args, call=function: self.seen.append(call(*args)))


class Transfers(Hook):
    """Keeps in `values` all that hooks give to `trainer.to_numpy`, and in `steps` when."""

    def after_init(self, trainer: BaseTrainer) -> None:
        self.values: list[Any] = []
        self.steps: set[int] = set()
        convert = trainer.to_numpy

        def to_numpy(value: Any) -> Any:
            self.values.append(value)
            self.steps.add(trainer.step)
            return convert(value)

        vars(trainer)["to_numpy"] = to_numpy


def at_step(step: int, action: Callable[[BaseTrainer], Any], stage: str = "after_train_iter") -> On:
    return On(None, **{stage: lambda trainer: action(trainer) if trainer.step == step else None})


def crash(trainer: BaseTrainer) -> NoReturn:
    raise Crash


def kill(trainer: BaseTrainer) -> None:
    os.kill(os.getpid(), 9)  # SIGKILL, whose name Windows lacks


def crash_after(step: int) -> On:
    """Ends the run once the boundary after `step` has been served."""
    return at_step(step, crash, "before_train_iter")


def scores(values: Iterable[float], name: str = "val/score") -> On:
    """Logs the value of each step, from step 1 on, in that step's evaluation."""
    listed = list(values)
    return On(after_val_epoch=lambda trainer: trainer.log({name: listed[trainer.step - 1]}))


class Stream:
    """Batches with no length, which can be iterated again."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = list(batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def logged_rows(work_dir: Path) -> list[dict[str, Any]]:
    """metrics.jsonl without the measured times."""
    lines = (work_dir / "metrics.jsonl").read_text().splitlines()
    return [
        {
            name: it
            for name, it in json.loads(line).items()
            if not name.startswith(("time/", "memory/"))
        }
        for line in lines
    ]


def contents_of(folder: Path) -> dict[str, bytes]:
    """Every file but the lock, by its relative path."""
    files = (it for it in folder.rglob("*") if it.is_file() and it.name != ".lock")
    return {it.relative_to(folder).as_posix(): it.read_bytes() for it in files}
