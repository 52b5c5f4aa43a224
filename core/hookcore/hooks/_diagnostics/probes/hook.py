from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every, PeriodicHook
from hookcore.checks import nowhere_to_write, one_of, suggest, warn
from hookcore.hooks._diagnostics.probes.data import ProbeData, Report
from hookcore.hooks._diagnostics.probes.folder import link_last, remove_after, write_step
from hookcore.hooks._files import safe_name
from hookcore.tools import map_batch

Counts = dict[str, Counter[str]]

_MODES = ("train", "val", "predict")
_KINDS: dict[str, dict[str, Any]] = {
    "array": {},
    "image": {"is_image": True},
    "video": {"is_video": True},
    "counts": {"view_distribute": True},
}


class ProbeDataHook(PeriodicHook):
    """Saves images, videos and arrays from the run for you to inspect. They go to
    `{mode}_probe/{prefix}-{step}/`, with a `meta.json`.

    These values, called probes, are whatever is passed to `trainer.probe`, and the loss function's
    non-scalar outputs. They are written at an interval during training, and after each evaluation
    and prediction.

    Args:
        every: How often to write in training; None for never.
        prefix: The start of the folders' names.
        save_last: Keep the link `{prefix}-last` to the latest folder.
        outputs: True for all non-scalar outputs, as arrays; False for none; or a dict from the
            names to write to "array", "image", "video", "counts" or ProbeData's options.
        image_format: "png", "jpg", "jpeg", "webp", "gif" or "bmp".
        video_format: "mp4", "webm" or "gif".
        modes: Which of "train", "val" and "predict" to write in.

    Example:
        ```python
        hook = ProbeDataHook(every=100, outputs={"logits": "array"})
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = 1000  # after every hook that may offer a probe

    def __init__(
        self,
        every: int | str | Every | None = 1000,
        prefix: str = "step",
        save_last: bool = False,
        *,
        outputs: bool | Mapping[str, Any] = True,
        image_format: str = "png",
        video_format: str = "mp4",
        modes: Sequence[str] = _MODES,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        if not (isinstance(prefix, str) and re.fullmatch(r"\w[\w.-]{0,63}", prefix)):
            raise ConfigError(f"{self.name}'s prefix must be a plain file name, not {prefix!r}.")
        self.prefix, self.save_last = prefix, save_last
        images, videos = ("png", "jpg", "jpeg", "webp", "gif", "bmp"), ("mp4", "webm", "gif")
        self.image_format = one_of(f"{self.name}'s image_format", image_format, images)
        self.video_format = one_of(f"{self.name}'s video_format", video_format, videos)
        listed = modes if isinstance(modes, list | tuple) else [modes]
        self.modes = tuple(one_of(f"Each of {self.name}'s modes", it, _MODES) for it in listed)
        if not isinstance(outputs, bool | Mapping):
            raise ConfigError(
                f'{self.name}\'s outputs must be True, False or like {{"sample": "image"}}, '
                f"not {outputs!r}."
            )
        self.outputs = outputs
        named = outputs if isinstance(outputs, Mapping) else {}
        self._styles = {key: _style(f"{self.name}'s output {key!r}", named[key]) for key in named}
        self._counts_outputs = any(it.get("view_distribute") for it in self._styles.values())
        self._active_modes: tuple[str, ...] = self.modes
        self._seen_outputs: set[str] = set()
        self._has_begun = False
        # By folder, since a hook may start one pass within another.
        self._passes: dict[str, tuple[dict[str, Any], Counts]] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._reports: dict[str, Report] = {}
        self._reports_iter = 0
        self._own_counts: Counts = {}  # since the last write
        self._all_counts: Counts = {}  # of all ranks, up to the last write
        self._rank = 0
        self._timed_iter: int | None = None
        self._written_step: int | None = None

    def _shares_folders_with(self, other: ProbeDataHook) -> bool:
        modes = set(self._active_modes) & set(other._active_modes)
        return bool(modes) and other.prefix.lower() == self.prefix.lower()

    def after_init(self, trainer: BaseTrainer) -> None:
        modes = [it for it in self.modes if it != "train" or self.every is not None]
        self._active_modes = tuple(modes) if trainer.work_dir else ()
        alike = [hook for hook in trainer.hooks if isinstance(hook, ProbeDataHook)]
        for other in alike[: alike.index(self)] if self in alike else ():
            if self._shares_folders_with(other):
                raise ConfigError(
                    f"{other.name} and {self.name} would write the same folders. Give them "
                    "different prefixes, or different modes."
                )

    def get_triggered_stages(self) -> list[str]:
        idle = [f"after_{mode}_" for mode in _MODES if mode not in self._active_modes]
        return [it for it in super().get_triggered_stages() if not it.startswith(tuple(idle))]

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            if trainer.work_dir is None:
                raise nowhere_to_write(self.name)
            self._has_begun = False
            self._start_afresh()
            self._rank, self._seen_outputs = trainer.rank, set()

    def after_resume(self, trainer: BaseTrainer) -> None:
        if self._rank != trainer.rank:  # a new rank has been given rank 0's state
            self._rank, self._own_counts, self._reports = trainer.rank, {}, {}
        self._set_later_folders_aside(trainer)

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        if not self._has_begun:  # at step 0, all later ones are an earlier run's
            self._set_later_folders_aside(trainer)
        super().before_train_epoch(trainer)

    def _set_later_folders_aside(self, trainer: BaseTrainer) -> None:
        self._has_begun = True
        if trainer.is_main and trainer.work_dir is not None:
            for parent in trainer.work_dir.glob("*_probe"):
                mode = parent.name.removesuffix("_probe")
                if parent.is_dir() and (mode if mode in _MODES else "val") in self._active_modes:
                    remove_after(parent, self.prefix, trainer.step)

    def after_run(self, trainer: BaseTrainer) -> None:
        missing = sorted(self._styles.keys() - self._seen_outputs)
        if missing and self._seen_outputs and trainer.task == "fit":
            hint = suggest(missing[0], self._seen_outputs)
            warn(f"{self.name} found no output named {missing[0]!r} during fit.{hint}")

    def teardown(self, trainer: BaseTrainer) -> None:
        self._passes.clear()

    # Collecting

    def on_probe(self, trainer: BaseTrainer, name: str, value: Any) -> None:
        if trainer.mode not in self._active_modes:
            return
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A probe's name must be a text, not {name!r}.")
        is_training = trainer.mode == "train"
        if _is_count(value):
            from hookcore.hooks._diagnostics.probes.report import count

            counts = self._own_counts if is_training else self._pass(trainer)[1]
            with _blaming(name):
                counts.setdefault(name, Counter()).update(count(value.data, trainer.to_numpy))
        elif not is_training:
            self._pass(trainer)[0][name] = value
        elif self._is_due(trainer):
            # At once, because the update may change the tensor or, on JAX, delete it.
            self._current_reports(trainer)[name] = self._report(trainer, name, value)

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        assert self.every is not None
        if self._is_due(trainer):
            self._offer_outputs(trainer, skip=self._current_reports(trainer))
            # Ranks with streams of different lengths agree on an epoch's end only afterwards.
            if self.every.unit != "epoch":
                self.on_interval(trainer)
        elif self._counts_outputs:
            self._offer_outputs(trainer, only_counts=True)
        if self.every.unit == "second" and self.every.due_after_iter(trainer):
            self._timed_iter = trainer.step  # what this iteration offered is gone

    def after_val_iter(self, trainer: BaseTrainer) -> None:
        if trainer.inner_iter == 0 or self._counts_outputs:
            held = self._pass(trainer)[0]
            self._offer_outputs(trainer, skip=held, only_counts=trainer.inner_iter > 0)

    def after_predict_iter(self, trainer: BaseTrainer) -> None:
        if self._styles:  # the caller gets all results anyway
            self.after_val_iter(trainer)

    def _is_due(self, trainer: BaseTrainer) -> bool:
        """Whether this iteration's probes are written; the same before and after its update."""
        assert self.every is not None
        if self.every.unit == "iter":
            return (trainer.iter + 1) % self.every.n == 0
        if self.every.unit == "epoch":
            return self.every.due_after_epoch(trainer) and trainer.data_exhausted()
        return trainer.iter == self._timed_iter

    def _offer_outputs(
        self, trainer: BaseTrainer, *, skip: Mapping[str, Any] = {}, only_counts: bool = False
    ) -> None:
        outputs = trainer.outputs if self.outputs else None
        if not isinstance(outputs, Mapping):
            return
        for key, value in outputs.items():
            self._seen_outputs.add(name := str(key))
            style = self._styles.get(name)
            if style is None and not (self.outputs is True and _holds_arrays(value)):
                continue
            is_count = style.get("view_distribute") if style else _is_count(value)
            if not is_count and (only_counts or name in skip):
                continue
            if trainer.world_size > 1 and _spans_ranks(value):
                value = trainer.to_numpy(value)  # every rank takes part, and gets all of it
                if not trainer.is_main:
                    continue
            self.on_probe(trainer, name, ProbeData(value, **style) if style else value)

    def _pass(self, trainer: BaseTrainer) -> tuple[dict[str, Any], Counts]:
        return self._passes.setdefault(_mode_name(trainer), ({}, {}))

    def _current_reports(self, trainer: BaseTrainer) -> dict[str, Report]:
        if self._reports_iter != trainer.iter:  # offered too late for their own step
            self._reports, self._reports_iter = {}, trainer.iter
        return self._reports

    def _report(self, trainer: BaseTrainer, name: str, value: Any) -> Report:
        from hookcore.hooks._diagnostics.probes.report import Reporter

        formats = self.image_format, self.video_format
        with _blaming(name):
            return Reporter(safe_name(name), trainer.rank, trainer.to_numpy, *formats).report(value)

    # Writing

    def on_interval(self, trainer: BaseTrainer) -> None:
        reports, self._reports = self._current_reports(trainer), {}
        counts, self._own_counts = self._own_counts, {}
        is_again = self._written_step == trainer.step
        self._write(trainer, reports, counts, self._all_counts, add=is_again)
        self._written_step = trainer.step

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        assert self.every is not None
        if self.every.due_after_epoch(trainer) or self._written_step == trainer.step:
            self.on_interval(trainer)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        values, counts = self._passes.pop(_mode_name(trainer), ({}, {}))
        reports = {name: self._report(trainer, name, value) for name, value in values.items()}
        self._write(trainer, reports, counts, {}, add=False)

    def after_predict_epoch(self, trainer: BaseTrainer) -> None:
        self.after_val_epoch(trainer)

    def _write(
        self,
        trainer: BaseTrainer,
        reports: dict[str, Report],
        counts: Counts,
        totals: Counts,
        *,
        add: bool,
    ) -> None:
        # One message whatever the names are, so that ranks with different ones cannot hang.
        everyone = trainer.all_gather((reports, counts), by_data_rank=True)
        for _, theirs in everyone:
            for name, counter in theirs.items():
                totals.setdefault(name, Counter()).update(counter)
        has_news = any(map(any, everyone)) or (totals and not add)
        if not (has_news and trainer.is_main and trainer.work_dir):
            return
        mode = _mode_name(trainer)
        header = {
            "mode": mode,
            "task": trainer.task,
            "step": trainer.step,
            "epoch": trainer.epoch,
            "world_size": trainer.world_size,
        }
        folder = trainer.work_dir / f"{safe_name(mode)}_probe" / f"{self.prefix}-{trainer.step}"
        write_step(folder, header, [theirs for theirs, _ in everyone], totals, add=add)
        if self.save_last:
            link_last(folder, self.prefix)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rank": self._rank,
            "own counts": _copied(self._own_counts),
            "all counts": _copied(self._all_counts),
            "reports": dict(self._reports),  # if saved between an epoch's last update and its end
            "reports iter": self._reports_iter,
            "seen outputs": sorted(self._seen_outputs),
            "timed iter": self._timed_iter,
            "written step": self._written_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rank, self._own_counts = state["rank"], _copied(state["own counts"])
        self._all_counts = _copied(state["all counts"])
        self._seen_outputs = set(state["seen outputs"])
        self._reports, self._reports_iter = dict(state["reports"]), state["reports iter"]
        self._timed_iter, self._written_step = state["timed iter"], state["written step"]


def _style(what: str, given: Any) -> dict[str, Any]:
    """ProbeData's options for one output, checked."""
    if not isinstance(given, Mapping):
        return _KINDS[one_of(what, given, _KINDS)]
    known = list(inspect.signature(ProbeData).parameters)[1:]
    for option in given:
        if option not in known:
            raise ConfigError(f"{what} has no option {option!r}.{suggest(str(option), known)}")
    ProbeData(None, **given)
    return dict(given)


def _is_count(value: Any) -> bool:
    return isinstance(value, ProbeData) and value.view_distribute


def _spans_ranks(value: Any) -> bool:
    """Whether an output covers all ranks' batches, as that of a step over a global mesh does."""
    found: list[Any] = []
    map_batch(found.append, value)
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in found)


def _holds_arrays(value: Any) -> bool:
    """Whether an output is worth writing unasked. Others are metrics, or the model's own types."""
    if isinstance(value, Mapping | list | tuple):
        items = list(value.values() if isinstance(value, Mapping) else value)
        return any(it is not None for it in items) and all(map(_is_writable, items))
    return isinstance(value, ProbeData) or bool(getattr(value, "ndim", 0))


def _is_writable(value: Any) -> bool:
    is_scalar = value is None or isinstance(value, str | int | float) or hasattr(value, "ndim")
    return is_scalar or _holds_arrays(value)


def _mode_name(trainer: BaseTrainer) -> str:
    return trainer.eval_name if trainer.mode == "val" else trainer.mode


def _copied(counts: Counts) -> Counts:
    return {name: Counter(counter) for name, counter in counts.items()}


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"Cannot write the probe {name!r}: {error}") from None
