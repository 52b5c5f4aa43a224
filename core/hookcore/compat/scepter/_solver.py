"""The solver as scepter's hooks see it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from hookcore import BaseTrainer
from hookcore.compat._view import View
from hookcore.compat.scepter._ranks import follow

READER = "scepter solver"
"""The name under which the training epoch's means are collected."""


def mode_of(trainer: BaseTrainer) -> str | None:
    """scepter's name for the current pass; None for one that a hook makes for itself."""
    if trainer.mode == "train":
        return "train"
    if trainer.mode == "predict" or trainer.eval_name == "test":
        return "test"
    return "eval" if trainer.eval_name == "val" or trainer.task != "fit" else None


class SolverView(View):
    called = "solver"
    without_effect = ("eval_interval", "_epoch", "_iter", "_mode", "_max_epochs")
    num_folds = 1

    def enter(self, stage: str, caller: object) -> None:
        super().enter(stage, caller)
        follow(self.native)

    @property
    def mode(self) -> str | None:
        return mode_of(self.native)

    @property
    def is_train_mode(self) -> bool:
        return self.mode == "train"

    @property
    def is_eval_mode(self) -> bool:
        return self.mode == "eval"

    @property
    def is_test_mode(self) -> bool:
        return self.mode == "test"

    @property
    def epoch(self) -> int:
        """From 1. It moves at an epoch's first batch, so `before_epoch` sees the one before."""
        native = self.native
        if self._stage in ("before_run", "before_train_epoch"):
            return native.finished_epochs
        return native.epoch + 1 if native.step or self._stage == "before_train_iter" else 0

    @property
    def iter(self) -> int:
        """The index in the current pass; after the pass, its length."""
        native = self.native
        if native.mode == "train":
            return self._iters_done() - (native.epoch_start_step if native.max_epochs else 0)
        is_over = self._stage.startswith("after_") and not self._stage.endswith("_iter")
        return native.inner_iter + is_over

    @property
    def total_iter(self) -> int:
        """The index among all iterations of the current mode."""
        if self.native.mode == "train":
            return self._iters_done()
        return int(self._caller.earlier_iters + self.iter)

    @property
    def _total_iter(self) -> dict[str | None, int]:
        return {"train": self._iters_done(), self.mode: self.total_iter}

    @property
    def epoch_max_iter(self) -> int | None:
        native = self.native
        if native.mode == "train" or native.val_data is None:
            return native.iters_per_epoch
        return len(native.val_data) if hasattr(native.val_data, "__len__") else None

    @property
    def max_epochs(self) -> int:
        return self.native.max_epochs or -1

    @property
    def max_steps(self) -> int:
        return self.native.total_iters or -1

    @property
    def datas(self) -> dict[str, Any]:
        found = {}
        for mode, data in {"train": self.native.train_data, "eval": self.native.val_data}.items():
            if data is not None:
                size = {"batch_size": data.batch_size} if hasattr(data, "batch_size") else {}
                found[mode] = SimpleNamespace(dataloader=data, **size)
        return found

    @property
    def iter_outputs(self) -> dict[str, Any]:
        has_run = self._stage.endswith("_iter") and self._stage.startswith("after_")
        outputs = self.native.outputs if has_run else {}
        return dict(outputs) if isinstance(outputs, Mapping) else {"outputs": outputs}

    @property
    def loss(self) -> Any:
        return self.iter_outputs.get("loss")

    @property
    def backward_step(self) -> bool:
        """Whether the optimizer has stepped, as it has after every training iteration."""
        return self._stage == "after_train_iter"

    @property
    def agg_iter_outputs(self) -> dict[str, dict[str, float]]:
        """By mode, the means of this training epoch and of the latest evaluations."""
        means = self.native.metrics.take(READER, mode="train", clear=False)
        found = {
            "train": {name.removeprefix("train/"): value for name, value in means.items()},
            "eval": self._latest_of(self.native.eval_name if self.is_eval_mode else "val"),
            "test": self._latest_of("test"),
        }
        return defaultdict(dict, {mode: values for mode, values in found.items() if values})

    @agg_iter_outputs.setter
    def agg_iter_outputs(self, means: dict[str, float]) -> None:
        """scepter's own LogHook assigns these means, which we already have."""

    @property
    def epoch_outputs(self) -> dict[str, dict[str, float]]:
        return self.agg_iter_outputs

    def collect_log_vars(self) -> dict[str, float]:
        native, lr = self.native, self.native.lr
        if native.mode != "train" or lr is None:
            return {}
        bases = native.get_base_lrs()
        rates = [lr, *(base * lr / bases[0] if bases[0] else base for base in bases[1:])]
        return {f"pg{index}_lr": rate for index, rate in enumerate(rates)}

    def register_probe(self, probe_data: Mapping[str, Any]) -> None:
        for name, value in probe_data.items():
            self.native.probe(name, value)
