from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookcore import BaseTrainer, ConfigError, Every, ProbeData
from hookcore.checks import warn
from hookcore.hooks._logging.logger import LoggerHook, Row, place
from hookcore.tools import missing_framework

if TYPE_CHECKING:
    from hookcore.hooks._logging.event_file import EventFile

_MOST_IMAGES = 32
_DEEPEST = 8


class TensorboardLogHook(LoggerHook):
    """Logs metrics, images and text to TensorBoard. Images and text come from `trainer.probe`.

    It needs the "tensorboard" extra, but neither PyTorch nor TensorFlow. A probe stays on
    the device until a report is due; then the latest value under each name is written.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        log_dir: The folder for this run's event files; by default `work_dir/tensorboard`.

    Example:
        ```python
        hook = TensorboardLogHook(every=10)  # tensorboard --logdir runs/a/tensorboard
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self.log_dir = place(f"{self.name}'s log_dir", log_dir)
        self._folder: Path | None = None
        self._file: EventFile | None = None
        self._offered: dict[str, dict[str, tuple[int, Any]]] = {"train": {}, "val": {}}

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        try:
            import hookcore.hooks._logging.event_file  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_framework("tensorboard", error) from error
        self._folder = self._destination(trainer, "log_dir", "tensorboard")

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        from hookcore.hooks._logging.event_file import EventFile

        if (folder := self._folder) is not None:
            steps = self._claim.take(trainer, folder, folder / ".hookcore.run", last_step)
            self._file = EventFile(folder, *steps)
            if trainer.config is not None and trainer.rolled_back_from is None:
                self._file.add_text(trainer.step, "config", json.dumps(trainer.config, indent=1))

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        if self._file is not None:
            self._file.add_scalars(step, row)

    def close(self, trainer: BaseTrainer) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def on_probe(self, trainer: BaseTrainer, name: str, value: Any) -> None:
        is_wanted = trainer.is_main and trainer.task == "fit" and self._folder is not None
        if is_wanted and trainer.mode in self._offered:
            prefix = trainer.eval_name if trainer.mode == "val" else "train"
            self._offered[trainer.mode][f"{prefix}/{name}"] = (trainer.step, value)

    def on_interval(self, trainer: BaseTrainer) -> None:
        super().on_interval(trainer)
        self._write_probes(trainer, "train")

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        super().before_train_epoch(trainer)
        self._write_probes(trainer, "val")  # of an evaluation before the first iteration

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        super().after_train_epoch(trainer)
        self._write_probes(trainer, "train", since=trainer.step)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        super().after_val_epoch(trainer)
        self._write_probes(trainer, "val")

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._forget_probes()
        super().after_resume(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        super().after_run(trainer)
        self._write_probes(trainer, "train")

    def teardown(self, trainer: BaseTrainer) -> None:
        self._forget_probes()
        super().teardown(trainer)

    def _forget_probes(self) -> None:
        for offered in self._offered.values():
            offered.clear()

    def _write_probes(self, trainer: BaseTrainer, mode: str, since: int = 0) -> None:
        offered, file = self._offered[mode], self._file
        if file is None:
            return
        for name in [name for name, (step, _) in offered.items() if step >= since]:
            for tag, value, style in _leaves(name, offered.pop(name)[1]):
                if isinstance(value, str):
                    file.add_text(trainer.step, tag, value)
                    continue
                try:
                    images = list(_encoded(tag, trainer.to_numpy(value), style))
                except (ConfigError, RuntimeError) as error:  # JAX may have deleted the array
                    warn(f"{self.name} leaves out the probe {tag!r}: {error}")
                    continue
                for image in images:
                    file.add_image(trainer.step, *image)


def _leaves(
    tag: str, value: Any, style: Any = None, depth: int = 0
) -> Iterator[tuple[str, Any, Any]]:
    """The texts and the images in a probe, each with the `ProbeData` that describes it."""
    if depth > _DEEPEST:
        return
    if isinstance(value, ProbeData):
        if not value.view_distribute:
            yield from _leaves(tag, value.data, value, depth + 1)
    elif isinstance(value, list | tuple) and value and all(isinstance(it, str) for it in value):
        yield tag, "\n\n".join(value), style
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value[:_MOST_IMAGES])
        for key, item in items:
            yield from _leaves(f"{tag}/{key}", item, style, depth + 1)
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        yield tag, value.convert("RGBA"), ProbeData(None, is_image=True)
    elif isinstance(value, str) or (style and style.is_image and value is not None):
        yield tag, value, style


def _encoded(tag: str, array: Any, style: Any) -> Iterator[tuple[str, bytes, Any]]:
    import numpy as np

    from hookcore.hooks._diagnostics.probes.media import encode_image, pixels

    array = np.asarray(array)
    if array.dtype.type.__module__ == "ml_dtypes":  # bfloat16
        array = array.astype(np.float32)
    clips, is_batch = pixels(array, style)
    for index, [image] in enumerate(clips[:_MOST_IMAGES]):
        yield f"{tag}/{index}" if is_batch else tag, encode_image(image, "png"), image.shape
