from __future__ import annotations

import importlib.util
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every, PeriodicHook, PerRank
from hookcore.checks import suggest, whole_number
from hookcore.hooks._files import safe_name, write_json
from hookcore.hooks._logging.jsonl import finite_or_none
from hookcore.tools import leading_size, missing_framework, place_aside

Field = str | int | Callable[[Any], Any]
Summary = dict[int, dict[str, float]]

_MOST_IN_LEGEND = 20


class ValLossHook(PeriodicHook):
    """Tracks a validation loss on fixed data with fixed noise, overall and by group.

    It logs `val_loss/loss` and `val_loss/loss/{field}={label}`, and writes
    `val_loss/history.json` and curves. It also runs at the end of training.

    Args:
        data: Batches for the trainer's `eval_fn`.
        every: How often to evaluate. None evaluates only at the end.
        seed: The random seed that every evaluation starts from.
        group_by: A key or index of the batch, a list of them, or a function of the batch as
            NumPy arrays. Each gives a label for each sample, or one for the whole batch.
        max_batches: Use only this many batches from the start of `data`.
        at_start: Also evaluate before the first update.
        curves: Whether to plot the curves. None plots them if matplotlib is installed.
        label: The prefix of the metrics, and the name of the folder.

    Example:
        ```python
        hook = ValLossHook(val_loader, every=100, group_by=1)  # by the labels in batch[1]
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, max_epochs=3)
        ```
    """

    same_on_all_ranks = True
    needs_weights = True

    def __init__(
        self,
        data: Any,
        every: int | str | Every | None = 1000,
        seed: int = 2025,
        group_by: Field | Sequence[Field] | None = None,
        *,
        max_batches: int | None = None,
        at_start: bool = False,
        curves: bool | None = None,
        label: str = "val_loss",
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        batches = data.data if isinstance(data, PerRank) else data
        is_iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
        columns = batches if type(batches) is tuple and len(batches) > 1 else [batches]
        is_arrays = all(hasattr(it, "shape") for it in columns)
        if not is_iterable or is_arrays or isinstance(batches, Iterator | Mapping | str):
            raise ConfigError(
                f"{self.name}'s data must be batches that can be iterated again, such as a list "
                f"or an ArrayLoader, not {type(batches).__name__}."
            )
        is_plain = isinstance(label, str) and re.fullmatch(r"\w[\w.-]{0,63}", label)
        if not is_plain or label in ("train", "val"):
            raise ConfigError(
                f'{self.name}\'s label must be a plain file name other than "train" and "val", '
                f"not {label!r}."
            )
        self.data, self.group_by, self.label = data, group_by, label
        self.seed = whole_number(f"{self.name}'s seed", seed, minimum=0)
        self.max_batches = (
            None if max_batches is None else whole_number(f"{self.name}'s max_batches", max_batches)
        )
        self.at_start, self.curves = at_start, curves
        self.owns = f"the label {label.lower()!r}"
        self._fields = _fields(self.name, group_by)
        self._summary: Summary = {}
        self._parts: list[dict[str, Any]] | None = None

    def after_init(self, trainer: BaseTrainer) -> None:
        if self.curves and trainer.work_dir is not None:
            _figure_class()  # now, and not hours into the run

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._summary = {}

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._set_later_files_aside(trainer)

    def _set_later_files_aside(self, trainer: BaseTrainer) -> None:
        folder = self._folder(trainer)
        if folder is not None and folder.exists():
            for path in folder.glob("detail/step-*.json"):
                step = path.stem.removeprefix("step-")
                if step.isdecimal() and (int(step) > trainer.step or trainer.resume_step is None):
                    path.rename(
                        place_aside(
                            folder.parent, f"{folder.name}-{path.name}", trainer.resume_step
                        )
                    )
            self._write_history(folder)

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        if trainer.step == 0 and not self._summary:  # any are an earlier run's
            self._set_later_files_aside(trainer)
        if self.at_start and trainer.step == 0:
            self.on_interval(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and not trainer.is_paused:
            self.on_interval(trainer)

    def on_interval(self, trainer: BaseTrainer) -> None:
        if trainer.step in self._summary:
            return
        trainer.metrics.read()  # raises if the run has diverged
        data = self.data
        if self._fields or self.max_batches:
            parts = _Reiterable(lambda: self._split(trainer))
            data = PerRank(parts) if isinstance(data, PerRank) else parts
        self._parts = []
        try:
            trainer.evaluate(data, name=self.label, seed=self.seed)
        finally:
            self._parts = None

    def after_val_iter(self, trainer: BaseTrainer) -> None:
        if self._parts is None or trainer.eval_name != self.label:
            return
        outputs, batch = trainer.outputs, trainer.batch
        if "loss" not in outputs:
            raise ConfigError(f'{self.name} needs a "loss", but eval_fn gave {list(outputs)}.')
        [groups, *_] = self._groups(trainer, batch)
        weight = outputs.get("weight", leading_size(batch))
        self._parts.append({"loss": outputs["loss"], "weight": weight, "groups": list(groups)})

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        if self._parts is None or trainer.eval_name != self.label:
            return
        own = [
            {**it, "loss": float(it["loss"]), "weight": float(it["weight"]), "rank": trainer.rank}
            for it in trainer.to_numpy(self._parts)
        ]
        parts = [part for theirs in trainer.all_gather(own, by_data_rank=True) for part in theirs]
        self._summary[trainer.step] = means = _means(parts)
        trainer.log({f"{self.label}/loss/{it}": means[it] for it in means if it != "all"})
        if (folder := self._folder(trainer)) is not None:
            detail = [{**part, "loss": finite_or_none(part["loss"])} for part in parts]
            write_json(folder / "detail" / f"step-{trainer.step}.json", detail)
            self._write_history(folder)

    def _split(self, trainer: BaseTrainer) -> Iterator[Any]:
        """The batches, in parts of one group each, since a loss is a mean over its batch."""
        import numpy as np

        for batch in islice(self.data, self.max_batches):
            by_groups: dict[tuple[str, ...], list[int]] = {}
            groups = self._groups(trainer, batch)
            for at, own in enumerate(groups):
                by_groups.setdefault(own, []).append(at)
            if len(by_groups) == 1:
                yield batch
            else:
                yield from (_select(batch, np.array(it), len(groups)) for it in by_groups.values())

    def _groups(self, trainer: BaseTrainer, batch: Any) -> list[tuple[str, ...]]:
        """Each sample's groups, one for each field."""
        import numpy as np

        size, columns = leading_size(batch), []
        for name, field in self._fields.items():
            given = field(trainer.to_numpy(batch)) if callable(field) else self._item(batch, field)
            labels = np.asarray(trainer.to_numpy(given))
            if labels.size not in (1, size):
                raise ConfigError(
                    f"{self.name}'s group_by {name!r} has the shape {labels.shape} in a batch of "
                    f"{size}. It must give one label for each sample, or one for the batch."
                )
            texts = [f"{name}={label}" for label in labels.ravel().astype(str)]
            columns.append(texts * (size // len(texts)))
        return list(zip(*columns, strict=True)) or [()]

    def _item(self, batch: Any, field: str | int) -> Any:
        if isinstance(batch, Mapping):
            if field in batch:
                return batch[field]
            has = f"the keys {list(batch)}.{suggest(str(field), map(str, batch))}"
        elif isinstance(batch, list | tuple):
            if isinstance(field, int) and -len(batch) <= field < len(batch):
                return batch[field]
            if field in getattr(batch, "_fields", ()):
                return getattr(batch, str(field))
            has = f"{len(batch)} items, which group_by takes by their index."
        else:
            has = f"no fields: it is a {type(batch).__name__}. Give group_by a function."
        raise ConfigError(f"{self.name} groups by {field!r}, but the batch has {has}")

    def _folder(self, trainer: BaseTrainer) -> Path | None:
        return trainer.work_dir / self.label if trainer.work_dir and trainer.is_main else None

    def _write_history(self, folder: Path) -> None:
        summary = {
            step: {group: finite_or_none(loss) for group, loss in means.items()}
            for step, means in self._summary.items()
        }
        write_json(folder / "history.json", {"summary": summary})
        if self.curves or (self.curves is None and importlib.util.find_spec("matplotlib")):
            groups = sorted({group for means in self._summary.values() for group in means})
            _draw(folder / "curve" / "summary.png", self._summary, ["all"])
            for name in self._fields:
                own = [group for group in groups if group.startswith(f"{name}=")]
                _draw(folder / "curve" / f"by-{safe_name(name)}.png", self._summary, own)

    def state_dict(self) -> dict[str, Any]:
        return {"summary": {step: dict(means) for step, means in self._summary.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._summary = {step: dict(means) for step, means in state["summary"].items()}


class _Reiterable:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _fields(owner: str, group_by: Any) -> dict[str, Field]:
    """The fields by the names that their groups carry."""
    listed = group_by if isinstance(group_by, list | tuple) else [group_by]
    fields: dict[str, Field] = {}
    for field in [] if group_by is None else listed:
        if not (callable(field) or type(field) in (str, int)):
            raise ConfigError(
                f"{owner}'s group_by must be a key or index of the batch, a function of it, or a "
                f"list of these, not {group_by!r}."
            )
        name = getattr(field, "__name__", "") if callable(field) else str(field)
        name = "group" if callable(field) and not name.isidentifier() else name
        if name in fields:
            raise ConfigError(f"{owner}'s group_by has two fields named {name!r}. Rename one.")
        fields[name] = field
    return fields


def _select(batch: Any, indices: Any, size: int) -> Any:
    """Some samples of a batch. What does not have one item for each sample stays whole."""
    if isinstance(batch, Mapping):
        return {key: _select(item, indices, size) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == size and all(isinstance(it, str | int | float) for it in batch):
            return [batch[at] for at in indices]
        items = [_select(item, indices, size) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch[indices] if tuple(getattr(batch, "shape", ()))[:1] == (size,) else batch


def _means(parts: list[dict[str, Any]]) -> dict[str, float]:
    totals = {"all": [0.0, 0.0]}
    for part in parts:
        for group in ("all", *part["groups"]) if part["weight"] else ():
            total = totals.setdefault(group, [0.0, 0.0])
            total[:] = total[0] + part["loss"] * part["weight"], total[1] + part["weight"]
    return {
        group: weighted / weight if weight else math.nan
        for group, (weighted, weight) in sorted(totals.items())
    }


def _figure_class() -> Any:
    try:
        # Not pyplot, which would choose a backend for the user's own plots.
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise missing_framework("plots", error) from error
    return Figure


def _draw(path: Path, summary: Summary, groups: list[str]) -> None:
    figure = _figure_class()(figsize=(8, 4.5))
    figure.subplots_adjust(left=0.1, right=0.75, top=0.95, bottom=0.12)
    axes = figure.subplots()
    lines = []
    for at, group in enumerate(groups):
        losses = [means.get(group, math.nan) for means in summary.values()]
        lines += axes.plot(list(summary), losses, ".--" if at // 10 % 2 else ".-")
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    if 0 < len(groups) <= _MOST_IN_LEGEND:
        texts = [group.replace("$", r"\$") for group in groups]  # or they would be formulas
        axes.legend(lines, texts, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path)
