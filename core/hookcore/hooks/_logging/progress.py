from __future__ import annotations

import logging
import math
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from time import monotonic
from typing import Any

from hookcore import BaseTrainer, Hook, Priority
from hookcore.checks import printable
from hookcore.hooks._logging.live_curves import LiveCurves
from hookcore.hooks._logging.logger import NOT_SHOWN

_MOST_METRICS = 4


class ProgressHook(Hook):
    """Shows a tqdm progress bar in a terminal or a notebook. Elsewhere it costs nothing.

    The bar shows the first step's metrics, and after that the values that have already been read
    from the device, which happens every few seconds. In a notebook it also plots live curves, if
    matplotlib is installed.

    Args:
        enabled: True or False turns the bar on or off, wherever the output goes.

    Example:
        ```python
        hook = ProgressHook(enabled=True)  # also when the output goes to a file
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.LOWEST
    skips_trials = True

    def __init__(
        self,
        enabled: bool | None = None,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        self.enabled = enabled
        self._bar: Any = None
        self._curves: LiveCurves | None = None
        self._has_read, self._labelled_at = False, 0.0
        self._opened = ExitStack()

    def get_triggered_stages(self) -> list[str]:
        stages = super().get_triggered_stages()
        is_idle = self._bar is None and type(self).after_iter is ProgressHook.after_iter
        return [stage for stage in stages if not (is_idle and stage.endswith("_iter"))]

    def before_run(self, trainer: BaseTrainer) -> None:
        if not (trainer.is_main and (_is_watched() if self.enabled is None else self.enabled)):
            return
        from tqdm.auto import tqdm
        from tqdm.contrib import DummyTqdmFile

        is_fit = trainer.task == "fit"
        bar = tqdm(
            desc=trainer.task,
            total=trainer.total_iters if is_fit else None,
            unit="step" if is_fit else "batch",
            leave=is_fit,
            dynamic_ncols=True,
        )
        self._bar, self._has_read = self._opened.enter_context(bar), False
        if is_fit and _is_in_a_notebook() and find_spec("matplotlib"):
            self._curves = LiveCurves()
            self._opened.callback(self._curves.draw)
        for handler in _console_handlers():  # their lines would tear the bar
            self._opened.callback(handler.setStream, handler.stream)
            handler.setStream(DummyTqdmFile(handler.stream))

    def after_resume(self, trainer: BaseTrainer) -> None:
        if self._bar is not None:
            self._bar.initial = self._bar.last_print_n = self._bar.n = trainer.step
            self._label(trainer)
            self._bar.refresh()
        if self._curves is not None:
            self._curves.go_on_from(trainer.history)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        self.after_epoch(trainer)
        if self._curves is not None:
            self._curves.note(trainer, f"{trainer.eval_name}/")

    def after_iter(self, trainer: BaseTrainer) -> None:
        bar = self._bar
        if bar is None:
            return
        total = trainer.eval_batches
        if trainer.task != "fit":
            if trainer.inner_iter == 0 and bar.n:  # the next of several sets
                bar.reset()
            bar.total = total
            bar.update()
        elif trainer.mode != "train":
            place = f"{trainer.inner_iter + 1}{f'/{total}' if total else ''}"
            bar.set_description_str(f"{trainer.mode} batch {place}", refresh=False)
            bar.miniters = 0  # or an update by nothing is never drawn
            bar.update(0)
        else:
            if not self._has_read and trainer.world_size == 1:
                self._has_read, self._labelled_at = True, -math.inf
                trainer.metrics.read()
            if monotonic() - self._labelled_at >= bar.mininterval:
                self._labelled_at = monotonic()
                self._label(trainer)
                if self._curves is not None:
                    self._curves.note(trainer, "train/")
            bar.update()

    def before_epoch(self, trainer: BaseTrainer) -> None:
        self.after_epoch(trainer)

    def after_epoch(self, trainer: BaseTrainer) -> None:
        if self._bar is not None and trainer.task == "fit":
            self._label(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        if self._curves is not None:
            self._curves.note(trainer, "train/")

    def teardown(self, trainer: BaseTrainer) -> None:
        self._bar = self._curves = None
        self._opened.close()

    def _label(self, trainer: BaseTrainer) -> None:
        known = trainer.metrics.already_read().items()
        shown = [it for it in known if not it[0].startswith(NOT_SHOWN)][:_MOST_METRICS]
        self._bar.total = trainer.total_iters  # a hook may have changed the data
        self._bar.set_description_str(f"epoch {trainer.epoch + 1}", refresh=False)
        self._bar.set_postfix_str(
            printable(" ".join(f"{name}={it:.3g}" for name, it in shown)), refresh=False
        )


def _console_handlers() -> set[logging.StreamHandler[Any]]:
    return {
        handler
        for handler in (*logging.root.handlers, *logging.getLogger("hookcore").handlers)
        if isinstance(handler, logging.StreamHandler)
        and vars(handler).get("stream", False) in (sys.stdout, sys.stderr)
    }


def _is_in_a_notebook() -> bool:
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel")


def _is_watched() -> bool:
    return _is_in_a_notebook() or (sys.stderr is not None and sys.stderr.isatty())
