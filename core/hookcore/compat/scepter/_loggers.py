"""scepter's stock hooks for logs, probes and the validation loss."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import hookcore
from hookcore import ConfigError, hooks
from hookcore._config.scalars import match
from hookcore.compat import _named_files
from hookcore.compat._adapter import first_of
from hookcore.compat.scepter._config import Config
from hookcore.compat.scepter._files import FS
from hookcore.compat.scepter._helpers import DATASETS
from hookcore.compat.scepter._stock import Loading, StockHook, Table, every


class LogHook(StockHook):
    """Reports through our `LogHook`."""

    _options: ClassVar[Table] = {
        "LOG_INTERVAL": ("int", 10),
        "INTERVAL": ("int", None),
        "SHOW_GPU_MEM": ("bool", False),
    }

    def __init__(self, cfg: Config | None = None, logger: Any = None) -> None:
        super().__init__(cfg, logger=logger)
        self.interval = self._cfg.get("INTERVAL", self.log_interval)

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        self._console = first_of(hooks.LogHook, earlier) or hooks.LogHook(None)
        return [self._console]

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode and (solver.iter + 1) % self.interval == 0:
            self._console.on_interval(solver.native)

    def after_all_iter(self, solver: Any) -> None:
        if solver.is_train_mode and solver.iter % self.interval:
            self._console.on_interval(solver.native)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        return loading.once(hooks.LogHook(every(self.interval))) if loading.mode == "train" else []


class TensorboardLogHook(StockHook):
    """Reports each iteration through our `TensorboardLogHook`."""

    _options: ClassVar[Table] = {"LOG_DIR": ("str", None), "LOG_INTERVAL": ("int", 1000)}
    _ignored = ("INTERVAL",)

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        board = first_of(hooks.TensorboardLogHook, earlier)
        self._board = board or hooks.TensorboardLogHook(None, log_dir=self.log_dir or None)
        return [self._board]

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode:
            self._board.on_interval(solver.native)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        interval = 1 if loading.mode == "train" else None  # scepter's only says when to flush
        return loading.once(hooks.TensorboardLogHook(interval, log_dir=self.log_dir or None))


class ProbeDataHook(StockHook):
    """Writes `solver.probe_data` into `{mode}_probe/{SAVE_NAME_PREFIX}-{step}`."""

    priority = 1000
    _options: ClassVar[Table] = {
        "PROB_INTERVAL": ("int", 1000),
        "SAVE_NAME_PREFIX": ("str", "step"),
        "SAVE_PROBE_PREFIX": ("str", None),
        "SAVE_LAST": ("bool", False),
        "SAVE_IMAGE_POSTFIX": ("str", "jpg"),
        "SAVE_VIDEO_POSTFIX": ("str", "mp4"),
    }

    def get_key_level_prefix(self, key: str, save_folder: str, total_iter: int) -> str:
        own = f"{key.replace('/', '_')}_step_{total_iter}"
        return os.path.join(save_folder, self.save_probe_prefix or own)

    def before_all_iter(self, solver: Any) -> None:
        if solver.is_eval_mode and hasattr(solver, "eval_interval"):
            solver.eval_interval = self.prob_interval

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode and solver.total_iter % self.prob_interval == 0:
            self._write(solver, solver.total_iter)

    def after_all_iter(self, solver: Any) -> None:
        if not solver.is_train_mode:
            self._write(solver, solver.native.step)

    def _write(self, solver: Any, step: int) -> None:
        stem = os.path.join(solver.work_dir, f"{solver.mode}_probe", self.save_name_prefix)
        probes, folder = solver.probe_data, f"{stem}-{step}"
        solver.clear_probe()
        if not solver.native.is_main:
            return
        endings = self.save_image_postfix, self.save_video_postfix
        logged = {
            key: probe.to_log(self.get_key_level_prefix(key, folder, step), *endings)
            for key, probe in probes.items()
        }
        kept = {key: it for key, it in logged.items() if it not in ([], {})}
        FS.put_object(json.dumps(kept), os.path.join(folder, "meta.json"))
        if self.save_last and not solver.is_train_mode and step == solver.max_steps:
            _named_files.link(f"{stem}-last", folder)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        modes = {"train": ("train",), "eval": ("val",), "test": ("val", "predict")}[loading.mode]
        earlier = loading.earlier(hooks.ProbeDataHook)
        if loading.mode == "eval" and loading.unit == "iter":  # as `before_all_iter` does
            loading.eval_interval = self.prob_interval
        hook = hooks.ProbeDataHook(
            every(self.prob_interval),
            self.save_name_prefix,
            self.save_last,
            image_format=self.save_image_postfix.lower(),
            video_format=self.save_video_postfix.lower(),
            modes=modes[1:] if any("val" in it.modes for it in earlier) else modes,
            name=f"ProbeDataHook {loading.mode}" if earlier else None,
        )
        return [hook]


class ValLossHook(StockHook):
    """Runs our `ValLossHook` on the `dataloader` of what `DATASETS` builds from DATA."""

    priority = 200
    _options: ClassVar[Table] = {
        "VAL_INTERVAL": ("int", 1000),
        "VAL_LIMITATION_SIZE": ("int", 1_000_000),
        "VAL_SEED": ("int", 2025),
        "META_FIELD": ("list []str str", ["edit_type", "data_type"]),
        "SAVE_FOLDER": ("str", "val_loss"),
    }
    _ignored = ("DATA", "VAL_DIM")
    _unused = ("compute_avg_loss", "save_record", "plot_results")

    @cached_property
    def data(self) -> Any:
        return DATASETS.build(self._cfg.DATA, logger=self.logger)

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        self._evaluator = self._val_loss_hook(
            self.data.dataloader, None, max_batches=self.val_limitation_size
        )
        return [self._evaluator]

    def _val_loss_hook(self, data: Any, interval: Any, **options: Any) -> hooks.ValLossHook:
        fields, label = self.meta_field or None, self.save_folder
        return hooks.ValLossHook(data, interval, self.val_seed, fields, label=label, **options)

    def get_val_loss(self, solver: Any, step: int) -> None:
        self._evaluator.on_interval(solver.native)

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode and solver.total_iter % self.val_interval == 0:
            self.get_val_loss(solver, solver.total_iter)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        data = loading.val_loss_data
        if data is None and not match(self._cfg.get("DATA", {}).get("NAME"), DATASETS.classes):
            raise ConfigError(
                "Its DATA names no class that is registered with DATASETS. Pass the batches as "
                "load_hooks(..., val_loss_data=...)."
            )
        data = self.data.dataloader if data is None else data
        limit = self.val_limitation_size if self.has_option("VAL_LIMITATION_SIZE") else None
        hook = self._val_loss_hook(data, every(self.val_interval), max_batches=limit, at_start=True)
        return loading.once(hook)
