from __future__ import annotations

import filecmp
import os
import shutil
from pathlib import Path, PurePath
from typing import Any

from hookcore import BaseTrainer, ConfigError, Hook, Priority, UnsupportedError
from hookcore.checks import nowhere_to_write
from hookcore.hooks._pretrained import check_model, model_with, scored_weights
from hookcore.tools import place_aside, sync

_OF_THE_RUN = ("checkpoints", "set-aside", "safetensors", "tensorboard", "wandb")


class SavePretrainedHook(Hook):
    """Saves a Hugging Face model or a LoRA adapter with `save_pretrained` when training ends.

    It saves the weights that were evaluated: the EMA weights with a `ModelEmaHook`, and the best
    weights after `restore_best` or transformers' `load_best_model_at_end`. A peft model saves only
    its adapter. The folder is never seen half written, and an existing one is moved aside.

    Args:
        extras: Other objects with a `save_pretrained`, such as a tokenizer, to save in the same
            folder.
        folder: Where to write, inside the `work_dir`.

    Example:
        ```python
        hook = SavePretrainedHook(tokenizer)  # writes runs/a/pretrained/
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.VERY_LOW  # after the hooks that give the model its final weights
    skips_trials = needs_weights = True

    def __init__(
        self,
        *extras: Any,
        folder: str | os.PathLike[str] = "pretrained",
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        for it in extras:
            if not callable(getattr(it, "save_pretrained", None)):
                hint = f" For a folder, write folder={it!r}." * isinstance(it, str | PurePath)
                raise ConfigError(
                    f"{self.name} cannot save a {type(it).__name__}, which has no "
                    f"save_pretrained.{hint}"
                )
        place = PurePath(folder if isinstance(folder, str | os.PathLike) else "")
        if place.anchor or ".." in place.parts or (*place.parts, "")[0] in ("", *_OF_THE_RUN):
            raise ConfigError(
                f"{self.name}'s folder must be one of its own inside the work_dir, such as "
                f'"pretrained", not {folder!r}.'
            )
        self.extras, self.folder = extras, place

    def after_init(self, trainer: BaseTrainer) -> None:
        check_model(trainer, "save_pretrained", self.name)

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit":
            return
        if trainer.work_dir is None:
            raise nowhere_to_write(self.name)
        model = model_with("save_pretrained", trainer.model, self.name)
        if trainer.backend == "torch" and any(
            hasattr(it, "full_tensor") for it in model.parameters()
        ):
            raise UnsupportedError(
                f"{self.name} needs whole weights, and this model is sharded. Use SafetensorsHook, "
                "and model.config.save_pretrained."
            )
        target = (trainer.work_dir / self.folder).resolve()
        for config in getattr(model, "peft_config", {}).values():
            base = config.base_model_name_or_path
            if base and Path(base).is_dir() and Path(base).resolve().is_relative_to(target):
                raise ConfigError(
                    f"{self.name} would put the adapter in the place of its base model, {base}. "
                    "Give it another folder."
                )

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and not (trainer.host and trainer.host.will_load_result()):
            self.save(trainer)

    def save(self, trainer: BaseTrainer) -> None:
        """Write the folder now, unless the run is only paused. All ranks call it."""
        if trainer.is_paused or trainer.work_dir is None:
            return
        with trainer.evaluating(scored_weights(trainer)) as model:
            if trainer.is_main:
                model = model_with("save_pretrained", model, self.name)
                self._write(trainer, trainer.work_dir, model)
        trainer.barrier()  # so that any rank can load it when training returns

    def _write(self, trainer: BaseTrainer, work_dir: Path, model: Any) -> None:
        target = work_dir / self.folder
        draft = target.with_name(f".{target.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            for it in (model, *self.extras):
                it.save_pretrained(str(draft))
            files = [str(it.relative_to(draft)) for it in draft.rglob("*") if it.is_file()]
            if filecmp.cmpfiles(draft, target, files, shallow=False)[0] == files:
                return  # a finished run has been started again
            for file in files:
                sync(draft / file)
            if os.path.lexists(target):
                target.rename(place_aside(work_dir, target.name, trainer.resume_step))
            draft.rename(target)
            sync(target.parent)
            trainer.note_written(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
