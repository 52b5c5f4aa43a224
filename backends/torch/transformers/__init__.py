"""hookcore's hooks as one callback of transformers' Trainer."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, Self

from hookcore import BaseTrainer, ConfigError, Hook
from hookcore._contracts.refusals import missing_framework

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise missing_framework("transformers", error) from error

from accelerate.utils.memory import should_reduce_batch_size

from hookcore.backends.torch._hosts.state import loaded_state
from hookcore.backends.torch.transformers import _private as private
from hookcore.backends.torch.transformers._fit import TransformersFit, state_in
from hookcore.backends.torch.transformers._passes import TransformersHost, hides_weights
from hookcore.hosts import Trainers, patched, wrapped

__all__ = ["HookCallback"]


class HookCallback(TrainerCallback):  # type: ignore[misc]
    """Runs hooks inside `train`, `evaluate` and `predict` of transformers' `Trainer`.

    ```python
    callback = HookCallback([EarlyStopHook("val/loss", "min")]).attach(hf_trainer)
    hf_trainer.train()
    ```

    Their state is in the host's checkpoints, and comes back with `resume_from_checkpoint=`.

    Args:
        hooks: Hook instances.
        work_dir: Where logs and probes go. Checkpoints go into the host's `output_dir`.
        eval_fn: `eval_fn(model, batch)`, for hooks that evaluate data of their own. It defaults
            to the host's `prediction_step`.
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
        self._call: dict[str, Any] | None = None
        self._fit: TransformersFit | None = None
        self._alone: TransformersHost | None = None
        """The run of an evaluation or a prediction outside `train`."""
        self._is_evaluating = False

    @property
    def trainer(self) -> BaseTrainer:
        """The hookcore trainer that hooks see, with `history`, `metrics` and `stop_reason`."""
        return self._trainers.latest()

    def attach(self, trainer: Any) -> Self:
        """Add this callback to `trainer`, and return the callback. This is needed because
        transformers passes callbacks neither the trainer nor the batch."""
        if not hasattr(trainer, "callback_handler"):
            raise ConfigError(f"attach takes transformers' Trainer, not {type(trainer).__name__}.")
        callbacks = trainer.callback_handler.callbacks
        if self._native not in (None, trainer):
            raise ConfigError("This HookCallback is attached to another Trainer. Make a new one.")
        if any(isinstance(it, HookCallback) and it is not self for it in callbacks):
            raise ConfigError("A Trainer takes one HookCallback. Give it all the hooks.")
        private.check(trainer)
        if trainer.model is not None:
            hides_weights(trainer)
        if self._native is None:
            self._native = trainer
            wrappers: dict[str, Callable[..., Any]] = {
                "train": self._train,
                private.TRAIN: self._attempt,
                "evaluate": self._evaluate,
                "evaluation_loop": self._pass,
                "save_model": self._save_model,
            }
            for name, wrapper in wrappers.items():
                original = getattr(trainer, name)
                setattr(trainer, name, wraps(original)(partial(wrapper, original)))
        if self not in callbacks:
            trainer.add_callback(self)
        return self

    @property
    def _is_attached(self) -> bool:
        return self in self._native.callback_handler.callbacks

    # Training

    def _train(self, train: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return train(*arguments, **options)
        except BaseException as error:
            self._close_fit(error)
            raise
        finally:
            self._close_fit(None)

    def _attempt(self, loop: Any, *arguments: Any, **options: Any) -> Any:
        """With `auto_find_batch_size` there is another attempt when memory has run out."""
        native = self._native
        self._call = inspect.signature(loop).bind(*arguments, **options).arguments
        try:
            with wrapped(native.callback_handler, "on_train_end", self._before_train_end):
                return loop(*arguments, **options)
        except BaseException as error:
            if not (native.args.auto_find_batch_size and should_reduce_batch_size(error)):
                self._close_fit(error)
            raise
        finally:
            self._call = None

    def on_train_begin(self, *_: Any, train_dataloader: Any = None, **__: Any) -> None:
        if self._call is None:
            raise ConfigError(
                "HookCallback needs the Trainer itself. Write HookCallback(hooks).attach(trainer)."
            )
        if self._fit is not None:
            if self._fit.try_again(train_dataloader):
                return
            self._close_fit(None)
        self._fit = TransformersFit(self._native, self._trainers, self._call)
        self._fit.begin(train_dataloader)

    def _before_train_end(self, event: Any, *arguments: Any, **options: Any) -> Any:
        """The host has loaded its best checkpoint, and its callbacks may now upload the model."""
        fit, folder = self._fit, self._native.state.best_model_checkpoint
        if fit is not None:
            fit.end()
            if fit.will_load_result():
                self._trainers.take_what_was_evaluated(loaded_state(fit, state_in(folder)))
                self._trainers.save_result()
            if fit.pruning is not None:
                raise fit.pruning
        return event(*arguments, **options)

    def _close_fit(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.bridge.close(error)

    def _save_model(self, save: Any, *arguments: Any, **options: Any) -> Any:
        """A result is the model that was scored. A checkpoint has the weights to train on."""
        trainer = self._trainers.current
        is_ours = self._is_attached and trainer is not None and trainer.model is self._native.model
        if not is_ours or (self._fit is not None and self._fit.is_saving):
            return save(*arguments, **options)
        with self._trainers.as_evaluated():
            return save(*arguments, **options)

    # Evaluation and prediction

    def _evaluate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        with self._ending_the_pass(), patched(self, "_is_evaluating", True):
            return evaluate(*arguments, **options)

    def _pass(self, loop: Any, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(loop).bind(*arguments, **options)
        given.apply_defaults()
        loader, prefix = given.arguments["dataloader"], given.arguments["metric_key_prefix"]
        mode = "predict" if given.arguments["description"] == "Prediction" else "val"
        run, trainer = partial(loop, *arguments, **options), self._trainers.current
        self._end_pass()  # a subclass's `evaluate` may run several loops
        is_logged = self._is_evaluating and mode == "val"
        with nullcontext() if is_logged else self._ending_the_pass():
            if self._fit is not None and self._fit.bridge.is_open:
                return self._fit.pass_within(run, loader, prefix, mode)
            if not self._is_attached or (trainer is not None and trainer.task is not None):
                return run()
            self._alone = alone = TransformersHost(self._native, self._trainers)
            alone.listen()
            alone.bridge.open("predict" if mode == "predict" else "evaluate")
            return alone.run_pass(run, loader, prefix, mode)

    @contextmanager
    def _ending_the_pass(self) -> Iterator[None]:
        outer, fit = self._alone, self._fit  # a hook may make the host evaluate
        was_deaf = fit is not None and fit.is_deaf
        try:
            yield
            if outer is None:
                self._end_pass()
        except BaseException as error:
            if outer is None and self._alone is not None:
                alone, self._alone = self._alone, None
                alone.bridge.close(error)
            raise
        finally:
            if fit is not None:
                fit.is_deaf = was_deaf

    def _end_pass(self) -> None:
        if self._fit is not None:
            self._fit.end_pass()
        if (alone := self._alone) is not None:
            alone.end_pass()
            if not alone.bridge.in_pass:
                self._alone = None
                alone.bridge.close()
