from __future__ import annotations

import json
import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, Hook, Priority
from hookcore.hooks._logging.logger import place
from hookcore.tools import fields_of, place_aside, replacing

_DONE = "done.json"


class PredictionWriterHook(Hook):
    """Writes predictions to disk batch by batch. Each batch goes to `batch-N.npz`, and `done.json`
    is written at the end.

    The file names sort in the order of the results, over all ranks. With
    `trainer.predict(data, keep=False)`, no more than one batch is held in memory.

    Args:
        folder: Where the files go. Those of an earlier prediction are moved to `set-aside/` in it.
            A prediction that a hook makes during another call, such as `fit`, goes to `step-N/`.

    Example:
        ```python
        hook = PredictionWriterHook("predictions")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.predict(val_loader, keep=False)
        ```
    """

    priority = Priority.LOW
    skips_trials = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        if (path := place(f"{self.name}'s folder", folder)) is None:
            raise ConfigError(f"{self.name} needs a folder to write to.")
        self.folder = self._target = path
        self._passes: Counter[Path] = Counter()
        self._batches, self._writes = 0, True

    def before_run(self, trainer: BaseTrainer) -> None:
        self._passes.clear()

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._passes.clear()

    def before_predict_epoch(self, trainer: BaseTrainer) -> None:
        home = self.folder if trainer.task == "predict" else self.folder / f"step-{trainer.step}"
        self._passes[home] += 1  # a host makes a pass for each loader
        self._target = home if self._passes[home] == 1 else home / f"pass-{self._passes[home]}"
        self._batches = 0
        try:
            self._target.mkdir(parents=True, exist_ok=True)
            if trainer.is_main:
                _set_aside(self._target)
        except OSError as error:
            raise ConfigError(f"{self.name} cannot write to {self._target}: {error}") from error
        # It is a barrier too. Of the ranks that work on the same samples, the first writes.
        self._writes = trainer.rank in trainer.all_gather(trainer.rank, by_data_rank=True)

    def after_predict_iter(self, trainer: BaseTrainer) -> None:
        import numpy as np

        # They take batches in turn.
        index = trainer.inner_iter * trainer.data_world_size + trainer.data_rank
        path = self._target / f"batch-{index:09d}.npz"
        arrays = list(_arrays(trainer.to_numpy(trainer.outputs), ""))
        if len(dict(arrays)) != len(arrays) or not arrays:
            raise ConfigError(
                f"{self.name} needs predictions with one name for each array, and has "
                f"{[name for name, _ in arrays] or 'none'}."
            )
        if not self._writes:
            return
        # Not `savez`, whose own parameters' names could not be keys.
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
        self._batches += 1

    def after_predict_epoch(self, trainer: BaseTrainer) -> None:
        batches = sum(trainer.all_gather(self._batches))
        if trainer.is_main:
            (self._target / _DONE).write_text(json.dumps({"batches": batches}) + "\n")
        trainer.barrier()  # any rank may read them now


def _set_aside(folder: Path) -> None:
    # The mark first, so that a kill in between leaves nothing that looks complete.
    kinds = _DONE, f"batch-{'[0-9]' * 9}.npz", "pass-[0-9]*"
    if old := [it for kind in kinds for it in folder.glob(kind)]:
        (aside := place_aside(folder, "predictions", None)).mkdir()
        for path in old:
            path.rename(aside / path.name)


def _arrays(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Named by their keys and places, as in "boxes/0". A lone one is "predictions"."""
    import numpy as np

    parts = value if isinstance(value, Mapping) else fields_of(value)
    if isinstance(value, tuple):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, list):
        # Texts or numbers, one for each sample, are one array. A mixture would all become texts.
        kinds = {isinstance(it, str) if np.isscalar(it) else None for it in value}
        parts = dict(enumerate(value)) if None in kinds or len(kinds) > 1 else None
    if parts is not None:
        for key, part in parts.items():
            yield from _arrays(part, f"{name}/{key}" if name else str(key))
    elif value is not None:
        if (array := np.asarray(value)).dtype.hasobject:
            raise ConfigError(
                f"Cannot write the prediction {name!r}, a {type(value).__name__} of Python "
                "objects. Return arrays, numbers and texts, in any dicts, lists and tuples."
            )
        yield name or "predictions", array
