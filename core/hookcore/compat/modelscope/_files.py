"""modelscope's checkpoint files: the weights, and beside them the trainer's state."""

from __future__ import annotations

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from hookcore import ConfigError
from hookcore._contracts.errors import warn
from hookcore.compat import _named_files
from hookcore.compat.modelscope._names import EnhancedEncoder, ModelFile, is_master


def save_checkpoint(
    model: Any,
    filename: str,
    optimizer: Any = None,
    lr_scheduler: Any = None,
    meta: dict[str, Any] | None = None,
    with_meta: bool = True,
    with_model: bool = True,
) -> None:
    """Write a PyTorch model's weights, a trainer's state, or both, into one file."""
    if not (with_meta or with_model):
        raise ConfigError("save_checkpoint needs with_meta or with_model.")
    contents: dict[str, Any] = {}
    if with_meta:
        contents = _named_files.states_of(optimizer=optimizer, lr_scheduler=lr_scheduler)
        contents["meta"] = {**(meta or {}), "time": time.asctime()}
    if with_model:
        if isinstance(model, _named_files.torch().nn.parallel.DistributedDataParallel):
            model = model.module
        weights = {name: it.cpu() for name, it in model.state_dict().items()}
        contents = {**contents, "state_dict": weights} if with_meta else weights
    _named_files.save(contents, filename)


def load_checkpoint(
    filename: str, model: Any, optimizer: Any = None, lr_scheduler: Any = None
) -> Any:
    """Give each of the three that is not None its state, and return the file's `meta`."""
    contents = _named_files.load(filename)
    for name, thing in {"optimizer": optimizer, "lr_scheduler": lr_scheduler}.items():
        if thing is not None and name in contents:
            thing.load_state_dict(contents[name])
        elif thing is not None:
            warn(f"{filename} has no state for the {name}, which starts afresh.")
    if model is not None:
        model.load_state_dict(contents.get("state_dict", contents))
    return contents.get("meta", {})


def save_configuration(target_folder: str, config: Any) -> None:
    contents = config.to_dict() if hasattr(config, "to_dict") else dict(config)
    if contents.get("task"):
        contents.setdefault("pipeline", {"type": contents["task"]})
    with _named_files.replacing(Path(target_folder, ModelFile.CONFIGURATION)) as path:
        Path(path).write_text(json.dumps(_without_hub(contents), indent=4, cls=EnhancedEncoder))


def _without_hub(value: Any) -> Any:
    """The folder is meant to be shared, so a token must not be in it."""
    if isinstance(value, dict):
        return {key: _without_hub(it) for key, it in value.items() if key != "hub_token"}
    return [_without_hub(it) for it in value] if isinstance(value, list) else value


def file_names(prefix: str) -> tuple[str, str]:
    """The files of the weights and of the state. A score's decimals are no file ending."""
    stem, ending = os.path.splitext(prefix)
    if not ending[1:2].isalpha():
        stem, ending = prefix, ".pth"
    return stem + ending, f"{stem}_trainer_state{ending}"


class CheckpointProcessor:
    """Writes and reads the files for the checkpoint hooks. Only PyTorch has a state file."""

    def prepare_output(self, trainer: Any, output_dir: str) -> None:
        save_configuration(output_dir, trainer.cfg)
        for preprocessor in (trainer.train_preprocessor, trainer.eval_preprocessor):
            if preprocessor is not None:
                preprocessor.save_pretrained(output_dir, trainer.cfg)

    def should_save_on_rank(self, trainer: Any) -> bool:
        return is_master()

    def save_checkpoints(
        self,
        trainer: Any,
        checkpoint_path_prefix: str,
        output_dir: str,
        meta: dict[str, Any] | None = None,
        save_optimizers: bool = True,
    ) -> None:
        model, (weights, state) = (
            trainer.unwrap_module(trainer.model),
            file_names(checkpoint_path_prefix),
        )
        if _named_files.is_pickled(trainer.native):
            self.save_trainer_state(trainer, model, state, meta, save_optimizers)
            self.save_model_state(model, weights)
        elif trainer.native.world_size > 1 and trainer.native.backend == "torch":
            raise ConfigError(
                "One rank cannot save a sharded model. Use hookcore's CheckpointHook."
            )
        else:
            trainer.native.save_weights(weights)
        self.link(model, weights, output_dir)

    def save_trainer_state(
        self, trainer: Any, model: Any, train_state_file: str, meta: Any, save_optimizers: bool
    ) -> None:
        optimizer, scheduler = (
            (trainer.optimizer, trainer.lr_scheduler) if save_optimizers else (None, None)
        )
        save_checkpoint(model, train_state_file, optimizer, scheduler, meta=meta, with_model=False)

    def save_model_state(self, model: Any, model_file: str) -> None:
        save_checkpoint(model, model_file, with_meta=False)

    def link(self, model: Any, src_file: str, output_dir: str) -> None:
        """A hard link, which outlives the pruning of `src_file`."""
        with _named_files.replacing(Path(output_dir, ModelFile.TORCH_MODEL_BIN_FILE)) as path:
            try:
                os.link(src_file, path)
            except OSError:
                shutil.copyfile(src_file, path)

    def remove_checkpoints(self, trainer: Any, checkpoint_path_prefix: str) -> None:
        for path in file_names(checkpoint_path_prefix):
            Path(path).unlink(missing_ok=True)

    def load_checkpoints(
        self, checkpoint_path_prefix: str, trainer: Any, load_all_state: bool, strict: bool
    ) -> Any:
        weights, state = file_names(checkpoint_path_prefix)
        trainer.native.load_weights(weights)  # modelscope ignores `strict` too
        if not load_all_state:
            return {}
        if not os.path.isfile(state):
            warn(f"There is no {state}, so only the weights are loaded.")
            return {}
        return load_checkpoint(state, None, trainer.optimizer, trainer.lr_scheduler)
