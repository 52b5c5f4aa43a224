"""modelscope's stock hooks for checkpoints, to be used as they are or subclassed."""

from __future__ import annotations

import json
import math
import os
import sys
from pathlib import Path
from typing import Any, Literal

from hookcore import ConfigError, Priority, hooks
from hookcore._contracts.errors import one_of, suggest
from hookcore.compat.modelscope._files import CheckpointProcessor
from hookcore.compat.modelscope._hook import Hook
from hookcore.compat.modelscope._loading import Loading, every
from hookcore.compat.modelscope._mapped import NamedBest
from hookcore.compat.modelscope._names import ModelFile, is_master, no_hub, strategy_of


def score_of(trainer: Any, key: str) -> float | None:
    """The latest evaluation's value; None before the first."""
    values = trainer.metric_values
    if values is not None and key not in values:
        raise ConfigError(
            f"The evaluation has no {key!r}, only {list(values)}.{suggest(key, values)}"
        )
    return None if values is None else float(values[key])


def _with_state(trainer: Any) -> dict[str, Any]:
    hooks = [
        it for it in trainer.hooks if isinstance(it, Hook) and getattr(it, "_should_save", True)
    ]
    return {f"{type(hook)}-{at}": hook for at, hook in enumerate(hooks)}


class CheckpointHook(Hook):
    """Writes `epoch_N.pth` or `iter_N.pth`, and has hookcore save a checkpoint to resume from."""

    PRIORITY = Priority.LOW
    EVAL_RESULT_FILE = "eval_result.txt"
    _OUTPUT_SUB_DIR = ModelFile.TRAIN_OUTPUT_DIR

    def __init__(
        self,
        save_strategy: Literal["by_epoch", "by_step", "no"] | None = "by_epoch",
        interval: int = 0,
        save_dir: str | None = None,
        output_dir: str | None = None,
        save_last: bool = True,
        max_checkpoint_num: int | None = None,
        push_to_hub: bool = False,
        hub_repo_id: str | None = None,
        hub_token: str | None = None,
        private_hub: bool = True,
        hub_revision: str | None = "master",
        upload_strategy: str | None = "cancel",
        save_trainer_state: bool = True,
        *,
        by_epoch: bool | None = None,
        output_sub_dir: str | None = None,
        **kwargs: Any,
    ) -> None:
        if push_to_hub:
            no_hub()
        self.save_strategy, self.interval = strategy_of(save_strategy, by_epoch), interval
        self.save_dir, self.output_dir, self.save_last = save_dir or "", output_dir or "", save_last
        self.output_sub_dir = output_sub_dir or self._OUTPUT_SUB_DIR
        self._names_a_folder = bool(save_dir or output_dir or output_sub_dir)
        self.max_checkpoint_num = None if max_checkpoint_num is None else max(max_checkpoint_num, 1)
        self.save_trainer_state, self.processor = save_trainer_state, CheckpointProcessor()
        self.history_checkpoints: list[str] = []

    def set_processor(self, processor: Any) -> None:
        self.processor = processor

    def before_run(self, trainer: Any) -> None:
        self.logger, self.save_dir = trainer.logger, self.save_dir or trainer.work_dir
        self.output_dir = self.output_dir or os.path.join(self.save_dir, self.output_sub_dir)
        if is_master():
            self.processor.prepare_output(trainer, self.output_dir)

    def after_train_iter(self, trainer: Any) -> None:
        if self.save_strategy == "by_step" and self._should_save(trainer):
            self._do_save(trainer, "by_step")

    def after_train_epoch(self, trainer: Any) -> None:
        if self.save_strategy == "by_epoch" and self._should_save(trainer):
            self._do_save(trainer, "by_epoch")

    def _should_save(self, trainer: Any) -> bool:
        by_epoch = self.save_strategy == "by_epoch"
        is_last = self.is_last_epoch if by_epoch else self.is_last_iter
        is_due = self.every_n_epochs if by_epoch else self.every_n_iters
        return is_due(trainer, self.interval) or (self.save_last and is_last(trainer))

    def generate_prefix(self, trainer: Any, save_strategy: str) -> str:
        by_epoch = save_strategy == "by_epoch"
        return f"epoch_{trainer.epoch + 1}" if by_epoch else f"iter_{trainer.iter + 1}"

    def _do_save(self, trainer: Any, save_strategy: str) -> None:
        trainer.native.request_checkpoint()
        if self.processor.should_save_on_rank(trainer):
            self._save_checkpoint(trainer, self.generate_prefix(trainer, save_strategy))

    def _save_checkpoint(self, trainer: Any, prefix: str) -> str:
        path, meta = os.path.join(self.save_dir, prefix), self._create_training_state(trainer)
        self.processor.save_checkpoints(
            trainer, path, self.output_dir, meta, self.save_trainer_state
        )
        self.save_evaluate_results(trainer)
        self.history_checkpoints = [*(it for it in self.history_checkpoints if it != path), path]
        self._remove_obsolete_checkpoints(trainer)
        return prefix

    def _create_training_state(self, trainer: Any) -> dict[str, Any]:
        counters = {"epoch": trainer.epoch, "iter": trainer.iter + 1}
        states = {key: hook.state_dict() for key, hook in _with_state(trainer).items()}
        return {**counters, "inner_iter": trainer.inner_iter + 1, **states}

    def save_evaluate_results(self, trainer: Any) -> None:
        Path(self.output_dir, self.EVAL_RESULT_FILE).write_text(json.dumps(trainer.metric_values))

    def _remove_obsolete_checkpoints(self, trainer: Any) -> None:
        while len(self.history_checkpoints) > (self.max_checkpoint_num or math.inf):
            self.processor.remove_checkpoints(trainer, self.history_checkpoints.pop(0))

    def state_dict(self) -> dict[str, Any]:
        return {"written": [os.path.basename(it) for it in self.history_checkpoints]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.save_dir:  # it is not known yet if LoadCheckpointHook brings the state
            written = state_dict.get("written", ())
            self.history_checkpoints = [os.path.join(self.save_dir, it) for it in written]

    def as_configured(self, loading: Loading) -> list[Any]:
        if self._names_a_folder:
            return [self]
        loading.saving["every"] = every(self.interval, self.save_strategy)
        loading.saving["keep"] = self.max_checkpoint_num
        return []


class BestCkptSaverHook(CheckpointHook):
    """Saves after each evaluation whose `metric_key` is the best so far."""

    _OUTPUT_SUB_DIR = ModelFile.TRAIN_BEST_OUTPUT_DIR

    def __init__(
        self,
        metric_key: str,
        save_best: bool = True,
        rule: Literal["max", "min"] = "max",
        save_file_name: str | None = None,
        restore_best: bool = False,
        max_checkpoint_num: int | None = 1,
        save_trainer_state: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.update(max_checkpoint_num=max_checkpoint_num, save_trainer_state=save_trainer_state)
        super().__init__(**kwargs)
        self.metric_key, self.rule = metric_key, one_of("rule", rule, ("max", "min"))
        self.save_best, self.save_file_name = save_best, save_file_name
        self.restore_best = restore_best
        self._best_metric: float | None = None

    def after_train_iter(self, trainer: Any) -> None:
        self._save_if_best(trainer, "by_step")

    def after_train_epoch(self, trainer: Any) -> None:
        self._save_if_best(trainer, "by_epoch")

    def _save_if_best(self, trainer: Any, save_strategy: str) -> None:
        if trainer.evaluated_step == trainer.native.step and self._should_save(trainer):
            self._do_save(trainer, save_strategy)

    def _should_save(self, trainer: Any) -> bool:
        score_of(trainer, self.metric_key)
        return self.save_best and self._is_best_metric(trainer.metric_values)

    def _is_best_metric(self, metric_values: Any) -> bool:
        value, best = (metric_values or {}).get(self.metric_key, math.nan), self._best_metric
        is_best = best is None or (value > best if self.rule == "max" else value < best)
        if is_best := is_best and not math.isnan(value):
            self._best_metric = value
        return bool(is_best)

    def generate_prefix(self, trainer: Any, save_strategy: str) -> str:
        where = super().generate_prefix(trainer, save_strategy).replace("_", "")
        return self.save_file_name or f"best_{where}_{self.metric_key}{self._best_metric}"

    def after_run(self, trainer: Any) -> None:
        best = trainer.native.broadcast(self.history_checkpoints[-1:])
        if self.restore_best and best:
            LoadCheckpointHook.load_checkpoint(best[0], trainer, load_all_state=False)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "best_metric": self._best_metric}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best_metric = state_dict.get("best_metric")

    def as_configured(self, loading: Loading) -> list[Any]:
        if self._names_a_folder:
            return [self]
        found: list[Any] = []
        monitor, mode, keep = f"val/{self.metric_key}", self.rule, self.max_checkpoint_num
        if self.save_best:
            loading.saving |= {"monitor": monitor, "mode": mode, "keep_best": keep or 1}
            if self.save_file_name:
                found.append(NamedBest(monitor, mode, self.save_file_name))
        if self.restore_best:
            never = sys.maxsize
            found.append(
                hooks.EarlyStopHook(monitor, mode, never, restore_best=True, name="RestoreBest")
            )
        return found


class LoadCheckpointHook(Hook):
    """Starts from one of modelscope's checkpoints: its weights, and with `load_all_state` its
    optimizer, scheduler, counters and hooks' states. Random draws start afresh."""

    PRIORITY = Priority.HIGH
    _should_save = False

    def __init__(
        self, checkpoint_file: str | None = None, load_all_state: bool = True, strict: bool = False
    ) -> None:
        self.checkpoint_file, self.load_all_state = checkpoint_file, load_all_state
        self.strict, self.processor = strict, CheckpointProcessor()

    def before_run(self, trainer: Any) -> None:
        if self.checkpoint_file is not None:
            self.load_checkpoint(self.checkpoint_file, trainer, self.load_all_state, self.strict)

    @classmethod
    def load_checkpoint(
        cls, filename: str, trainer: Any, load_all_state: bool = True, strict: bool = False
    ) -> Any:
        meta = cls().processor.load_checkpoints(
            os.fspath(filename), trainer, load_all_state, strict
        )
        for counter in meta.keys() & {"epoch", "iter", "inner_iter"}:
            setattr(trainer, f"_{counter}", meta[counter])
        # The keys hold a module and a place in the list, and a move changes both.
        saved = [(key.rpartition("'>-")[0].rpartition(".")[2], it) for key, it in meta.items()]
        for hook in _with_state(trainer).values():
            if found := next((it for it in saved if it[0] == type(hook).__name__), None):
                saved.remove(found)
                hook.load_state_dict(found[1])
        return meta

    def as_configured(self, loading: Loading) -> list[Any]:
        return [self]
