"""The results of an iteration and of a pass, as scepter's hooks read and write them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hookcore import BaseTrainer, ConfigError
from hookcore._data.outputs import host_scalar
from hookcore._run.run import run_of
from hookcore.compat._handover import FOR_THE_UPDATE
from hookcore.compat._outputs import FixedDict, Watched
from hookcore.compat._view import NotProvided, View

READER = "scepter solver"
"""The name under which the training epoch's means are collected."""


def mode_of(trainer: BaseTrainer) -> str | None:
    """scepter's name for the current pass; None for one that a hook makes for itself."""
    if trainer.mode == "train":
        return "train"
    if trainer.mode == "predict" or trainer.eval_name == "test":
        return "test"
    return "eval" if trainer.eval_name == "val" or trainer.task != "fit" else None


class _ByMode(dict[str, Any]):
    """Like a `defaultdict`, but what is assigned under a mode is not lost with it."""

    def __init__(self, of_mode: Any, modes: list[str]) -> None:
        super().__init__({mode: of_mode(mode) for mode in modes})
        self._of_mode = of_mode

    def __missing__(self, mode: str) -> Any:
        return self._of_mode(mode)

    def __setitem__(self, mode: str, values: Mapping[str, Any]) -> None:
        self[mode].update(values)


class Results(View):
    def __init__(self, trainer: BaseTrainer) -> None:
        super().__init__(trainer)
        self._of_iteration: tuple[int, dict[str, Any]] = -1, {}
        self._of_pass: dict[str | None, tuple[Any, dict[str, Any]]] = {}

    # An iteration's results

    @property
    def iter_outputs(self) -> dict[str, Any]:
        if self._stage.endswith("_iter") and self._stage.startswith("after_"):
            return self._outputs()
        return FixedDict({}, "solver.iter_outputs outside after_iter")

    def _notice_output(self, name: str, value: Any) -> None:
        """A number that a hook adds is averaged and logged, like the loss function's."""
        native = self.native
        if isinstance(native.outputs, Mapping) and name in native.outputs:
            return
        if getattr(value, "ndim", 0) or (number := host_scalar(native.to_numpy(value))) is None:
            return
        values = self._kept("added").setdefault(name, {"sum": 0.0, "count": 0, "at": None})
        if values["at"] == native.inner_iter:  # assigned again
            values["sum"], values["count"] = values["sum"] - values["last"], values["count"] - 1
        values.update(sum=values["sum"] + number, count=values["count"] + 1)
        values.update(at=native.inner_iter, last=number)
        if native.mode == "train":
            native.log({f"train/{name}": number})
        elif native.mode == "val":
            native.log({f"{native.eval_name}/{name}": values["sum"] / values["count"]})

    def _this_iteration(self) -> dict[str, Any]:
        if self._of_iteration[0] != self.native.step:
            self._of_iteration = self.native.step, {}
        return self._of_iteration[1]

    @property
    def loss(self) -> Any:
        own = self._this_iteration() if self._stage == "after_train_iter" else {}
        return own["loss"] if "loss" in own else self.iter_outputs.get("loss")

    @loss.setter
    def loss(self, loss: Any) -> None:
        self._assign("loss", loss)

    @property
    def backward_step(self) -> bool:
        """Whether the optimizer has stepped in this training iteration."""
        has_run = self._stage == "after_train_iter"
        return has_run and bool(self._this_iteration().get("backward_step", True))

    @backward_step.setter
    def backward_step(self, has_stepped: bool) -> None:
        self._assign("backward_step", has_stepped)

    def _assign(self, name: str, value: Any) -> None:
        if self._stage != "after_train_iter" or not self._outputs().is_live:
            raise NotProvided(f"hookcore does not let a hook set solver.{name}. {FOR_THE_UPDATE}")
        self._this_iteration()[name] = value

    # A pass's results

    def _kept(self, what: str, mode: str | None = None) -> dict[str, Any]:
        """What hooks have written about the latest pass of a mode."""
        native, mode = self.native, mode or mode_of(self.native)
        place: Any = native.step
        if mode == "train":
            place = native.epoch if native.max_epochs else None, native.resume_step
        elif mode != mode_of(native) and mode in self._of_pass:
            place = self._of_pass[mode][0]
        if mode not in self._of_pass or self._of_pass[mode][0] != place:
            self._of_pass[mode] = place, defaultdict(dict)
        kept: dict[str, Any] = self._of_pass[mode][1][what]
        return kept

    def _means(self, what: str) -> dict[str, dict[str, float]]:
        """By mode, the means of this training epoch and of the latest evaluations."""
        means = self.native.metrics.take(READER, mode="train", clear=False)
        found = {
            "train": {name.removeprefix("train/"): value for name, value in means.items()},
            "eval": self._latest_of(self.native.eval_name if self.is_eval_mode else "val"),
            "test": self._latest_of("test"),
        }
        added = self._kept("added", "train").items()
        found["train"] |= {name: it["sum"] / it["count"] for name, it in added}

        def watched(mode: str) -> Watched:
            def notice(name: str, value: Any) -> None:
                kept[name] = value
                with suppress(ConfigError):  # not a number
                    self.native.log({f"{'val' if mode == 'eval' else mode}/{name}": value})

            kept = self._kept(what, mode)
            return Watched({**found.get(mode, {}), **kept}, notice)

        return _ByMode(watched, [it for it in found if watched(it)])

    @property
    def agg_iter_outputs(self) -> dict[str, dict[str, float]]:
        return self._means("aggregated")

    @agg_iter_outputs.setter
    def agg_iter_outputs(self, means: dict[str, float]) -> None:
        self._kept("aggregated").update(means)

    @property
    def epoch_outputs(self) -> dict[str, dict[str, float]]:
        return self._means("of the epoch")

    def current_means(self) -> dict[str, float]:
        """The means of training, and over them those of an evaluation of these weights."""
        native, progress = self.native, run_of(self.native).state.progress
        is_due = native.val_data is not None and progress.evaluated_step != native.step
        if native.mode == "train" and is_due:
            progress.evaluated_step = native.step
            native.evaluate(native.val_data)
        return {**self.epoch_outputs["train"], **self.epoch_outputs["eval"]}
