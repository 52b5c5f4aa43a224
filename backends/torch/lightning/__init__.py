"""hookcore's hooks as one callback of Lightning's Trainer."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from hookcore import BaseTrainer, ConfigError, Hook
from hookcore._contracts.refusals import missing_framework
from hookcore._data.feed import Feed
from hookcore.backends.torch._hosts.state import loaded_state
from hookcore.backends.torch.lightning import _private as private
from hookcore.backends.torch.lightning._data import DataPosition, WrappedLoader
from hookcore.backends.torch.lightning._fit import LightningFit
from hookcore.backends.torch.lightning._passes import LightningHost, hides_weights
from hookcore.hosts import Trainers, patched, wrapped

__all__ = ["HookCallback"]

_KEY = "hookcore"


def _callback_classes() -> list[type]:
    """Lightning is published under two names, and each checks for its own `Callback`."""
    found, errors = [], []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(importlib.import_module(package).Callback)
        except ModuleNotFoundError as error:
            errors.append(error)
    if not found:
        raise missing_framework("lightning", errors[0]) from errors[0]
    return found


_Callback: Any = type("Callback", tuple(_callback_classes()), {"__module__": __name__})


class HookCallback(_Callback):  # type: ignore[misc]
    """Runs hooks inside `fit`, `validate`, `test` and `predict` of Lightning's `Trainer`.

    ```python
    L.Trainer(callbacks=[HookCallback([EarlyStopHook("val/loss", "min")])]).fit(module, ...)
    ```

    Their state is in Lightning's checkpoints, and comes back with `ckpt_path=`.

    Args:
        hooks: Hook instances.
        work_dir: Where logs and probes go. Checkpoints go where Lightning puts them.
        eval_fn: `eval_fn(module, batch)`, for hooks that evaluate data of their own. It defaults
            to the module's `validation_step`.
        default_hooks: Add a `HistoryHook`, and with `work_dir` a `LogHook`.
        time_hooks: As in `Trainer`.
        config: As in `Trainer`, for the logs and the report.
    """

    def __init__(
        self,
        hooks: Iterable[Hook] = (),
        *,
        work_dir: str | os.PathLike[str] | None = None,
        eval_fn: Callable[..., Any] | None = None,
        default_hooks: bool = True,
        time_hooks: bool = False,
        config: Any = None,
    ) -> None:
        self._trainers = Trainers(
            hooks,
            work_dir=work_dir,
            eval_fn=eval_fn,
            default_hooks=default_hooks,
            time_hooks=time_hooks,
            config=config,
        )
        self._native: Any = None
        self._fit: LightningFit | None = None
        self._passes: LightningHost | None = None
        self._source: tuple[Any, DataPosition] | None = None
        self._loaded_early: Feed | None = None
        self._to_evaluate: Any = None
        self._saved: dict[str, Any] | None = None
        self._is_shown = self._has_failed = False
        self._patches = ExitStack()

    @property
    def trainer(self) -> BaseTrainer:
        """The hookcore trainer that hooks see, with `history`, `metrics` and `stop_reason`."""
        return self._trainers.latest()

    def wrap(self, loader: Any) -> Any:
        """Wrap the training loader, so that resuming is exact in the middle of an epoch too.

        Its position and the global RNG state are then saved. On several processes it is divided
        among them as in hookcore's own `Trainer`.
        """
        return WrappedLoader(loader, self._data_source, self._is_tuning)

    def _data_source(self) -> tuple[Any, DataPosition] | None:
        return None if self._is_tuning() else self._source

    def _is_tuning(self) -> bool:
        """Lightning's tuners take the callbacks out, and undo their runs afterwards."""
        return self._native is not None and self not in self._native.callbacks

    # Around a call

    def setup(self, native: Any, module: Any, stage: str) -> None:
        if sum(isinstance(it, HookCallback) for it in native.callbacks) > 1:
            raise ConfigError("A Trainer takes one HookCallback. Give it all the hooks.")
        private.check(native)
        hides_weights(native.strategy)
        self._native = native
        if stage == "fit":
            # A second fit of the same Trainer goes on, with new optimizers.
            earlier, self._saved, self._has_failed = self._fit, None, False
            if earlier is not None and earlier.native is native and native.global_step:
                self._saved = earlier.state_for_checkpoint(of_all_ranks=True)
            self._fit = None
            self._patches.enter_context(
                wrapped(*private.loading(native), partial(self._load, native))
            )

    def _load(self, native: Any, load: Any) -> None:
        """Before there are optimizers, and so a trainer, a wrapped loader needs its true length."""
        if self._source is not None or self._is_tuning():
            load()
            return
        position = DataPosition(LightningHost(native, Trainers([], default_hooks=False)).engine)
        with patched(self, "_source", (native, position)):
            load()
        self._loaded_early = position.feed
        position.reset()

    def on_load_checkpoint(self, native: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if native.state.fn == "fit":
            self._saved = checkpoint.get(_KEY)
        else:
            self._to_evaluate = checkpoint.get(_KEY)

    def on_save_checkpoint(self, native: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if (
            self._fit is not None
            and self._fit.native is native
            and hasattr(self._fit.bridge, "run")
        ):
            # After an error the other ranks may never answer.
            checkpoint[_KEY] = self._fit.state_for_checkpoint(of_all_ranks=not self._has_failed)
        elif self._saved is not None and self._saved["step"] == native.global_step:
            checkpoint[_KEY] = self._saved

    def on_fit_start(self, native: Any, module: Any) -> None:
        self._next_fit = LightningFit(native, self._trainers)
        self._source = native, self._next_fit.data
        if self._loaded_early is not None:
            self._next_fit.data.read_from(self._loaded_early.data)
        self._patches.enter_context(
            wrapped(*private.all_epochs(native), partial(self._train, native))
        )

    def _train(self, native: Any, train: Any) -> None:
        if self._is_tuning():
            train()
            return
        self._patches.close()
        if self._saved is not None and self._saved["open epoch"] is not None and self._source:
            private.load_train_data(native)
            if self._source[1].feed is not None:
                private.reopen_epoch(native, self._saved["open epoch"])
        train()
        if self._fit is None and self._saved is not None:  # finished: the hooks still get restored
            self.on_train_start(native, native.lightning_module)
            self.on_train_end(native, native.lightning_module)

    def on_train_start(self, native: Any, module: Any) -> None:
        saved = self._saved if self._saved and self._saved["step"] == native.global_step else None
        self._saved, self._fit, self._passes = None, self._next_fit, self._next_fit
        self._next_fit.begin(saved)

    def on_before_optimizer_step(self, native: Any, module: Any, optimizer: Any) -> None:
        if self._fit is not None:
            self._fit.before_optimizer_step(optimizer)

    def on_train_epoch_start(self, native: Any, module: Any) -> None:
        if self._fit is not None:
            self._fit.begin_epoch()

    def on_train_end(self, native: Any, module: Any) -> None:
        if self._fit is not None:
            self._fit.end()

    def on_exception(self, native: Any, module: Any, exception: BaseException) -> None:
        self._has_failed = True
        if self._passes is not None:
            self._passes.bridge.close(exception)
        self.teardown(native, module, "")

    def teardown(self, native: Any, module: Any, stage: str) -> None:
        self._patches.close()
        if self._source is not None and (feed := self._source[1].feed) is not None:
            feed.close()
        self._native = self._passes = self._source = self._loaded_early = None

    # Validation, test and prediction

    def _begin_loop(self, native: Any, stage: str) -> None:
        if native.state.fn != "fit":
            self._passes = alone = LightningHost(native, self._trainers)
            if native.ckpt_path is not None:
                self._trainers.take_what_was_evaluated(loaded_state(alone, self._to_evaluate))
                self._to_evaluate = None
            alone.bridge.open("predict" if stage == "predict" else "evaluate")
        passes = self._passes
        # The sanity check is no evaluation. Nor is one that a stop forces into an update.
        self._is_shown = not (passes is None or native.sanity_checking or passes.bridge.in_iter)
        if passes is not None and self._is_shown:
            passes.begin_loop(stage)

    def _begin_batch(
        self, native: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._passes is not None and self._is_shown:
            self._passes.begin_batch(batch, dataloader_idx)

    def _end_batch(self, native: Any, module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if self._passes is not None and self._is_shown:
            self._passes.end_batch(outputs)

    def _end_loop(self, native: Any, module: Any) -> None:
        if self._passes is not None and self._is_shown:
            self._passes.end_loop()
            if native.state.fn != "fit":
                self._passes.close()

    def on_validation_start(self, native: Any, module: Any) -> None:
        self._begin_loop(native, "val")

    def on_test_start(self, native: Any, module: Any) -> None:
        self._begin_loop(native, "test")

    def on_predict_start(self, native: Any, module: Any) -> None:
        self._begin_loop(native, "predict")

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_end = on_test_end = on_predict_end = _end_loop
