"""hookcore's hooks as one callback of transformers' Trainer."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, Self

from hookcore import BaseTrainer, ConfigError, Hook, UnsupportedError
from hookcore._contracts.refusals import missing_framework
from hookcore.backends.torch._hosts.bridge import Trainers, take_what_was_evaluated
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.backends.torch.transformers import _private as private
from hookcore.backends.torch.transformers._fit import TransformersFit, state_in
from hookcore.backends.torch.transformers._passes import TransformersPasses, loss_as_eval_fn

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise missing_framework("transformers", error) from error

__all__ = ["HookCallback"]


class HookCallback(TrainerCallback):  # type: ignore[misc]
    """Runs hooks inside `train`, `evaluate` and `predict` of transformers' `Trainer`::

        callback = HookCallback([EarlyStopHook("val/loss", "min")]).attach(hf_trainer)
        hf_trainer.train()

    Their state is in the host's checkpoints, and comes back with `resume_from_checkpoint=`.

    Args:
        hooks: Hook instances.
        work_dir: Where logs and probes go. Checkpoints go into the host's `output_dir`.
        eval_fn: `eval_fn(model, batch)`, for hooks that evaluate data of their own. It defaults
            to the host's `compute_loss`.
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
        self._host: Any = None
        self._call: dict[str, Any] | None = None
        self._fit: TransformersFit | None = None

    @property
    def trainer(self) -> BaseTrainer:
        """What the hooks get, with `history`, `metrics` and `stop_reason`."""
        return self._trainers.latest()

    def attach(self, trainer: Any) -> Self:
        """Join `trainer`, which gives a callback neither itself nor a batch. Returns this one."""
        if not hasattr(trainer, "callback_handler"):
            raise ConfigError(f"attach takes transformers' Trainer, not {type(trainer).__name__}.")
        callbacks = trainer.callback_handler.callbacks
        if self._host not in (None, trainer):
            raise ConfigError("This HookCallback is attached to another Trainer. Make a new one.")
        if any(isinstance(it, HookCallback) and it is not self for it in callbacks):
            raise ConfigError("A Trainer takes one HookCallback. Give it all the hooks.")
        scheme = trainer.accelerator.distributed_type.value
        if trainer.is_fsdp_enabled or not (scheme == "NO" or scheme.startswith("MULTI_")):
            raise UnsupportedError(
                f"Hooks need whole weights and gradients, which {scheme} does not keep. Use one "
                "device or DDP, or hookcore's Trainer with fully_shard."
            )
        if self._host is None:
            self._host = trainer
            for name, wrapper in {
                private.TRAIN: self._train,
                "evaluation_loop": self._pass,
            }.items():
                original = getattr(trainer, name)
                setattr(trainer, name, wraps(original)(partial(wrapper, original)))
        if self not in callbacks:
            trainer.add_callback(self)
        return self

    def _trainer_for(self, optimizer: Any) -> HostedTrainer:
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        optimizers = None if optimizer is None else [optimizer]
        eval_fn = loss_as_eval_fn(self._host)
        return self._trainers.get(self._host.model, optimizers, is_scheduled=True, eval_fn=eval_fn)

    def _train(self, train: Any, *arguments: Any, **options: Any) -> Any:
        self._call = inspect.signature(train).bind(*arguments, **options).arguments
        try:
            result = train(*arguments, **options)
            if self._fit is not None:
                self._fit.end()
        except BaseException as error:
            if self._fit is not None:
                self._fit.close(error)
            raise
        finally:
            fit, self._fit, self._call = self._fit, None, None
            if fit is not None and self not in self._host.callback_handler.callbacks:
                self._host.add_callback(self)
        host = self._host
        if fit and host.args.load_best_model_at_end and host.state.best_model_checkpoint:
            take_what_was_evaluated(fit.trainer, state_in(host.state.best_model_checkpoint))
        return result

    def _pass(self, loop: Any, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(loop).bind(*arguments, **options)
        given.apply_defaults()
        loader, prefix = given.arguments["dataloader"], given.arguments["metric_key_prefix"]
        mode = "predict" if given.arguments["description"] == "Prediction" else "val"
        run, fit = partial(loop, *arguments, **options), self._fit
        if fit is not None and fit.is_open:
            return fit.pass_within(run, loader, prefix, mode)
        if fit is None and self not in self._host.callback_handler.callbacks:
            return run()
        passes = TransformersPasses(self._trainer_for(None), self._host)
        passes.open("predict" if mode == "predict" else "evaluate")
        try:
            output = passes.run_pass(run, loader, prefix, mode)
        except BaseException as error:
            passes.close(error)
            raise
        passes.close()
        return output

    def on_train_begin(self, *_: Any, train_dataloader: Any = None, **__: Any) -> None:
        if self._call is None:
            raise ConfigError(
                "HookCallback needs the Trainer itself. Write HookCallback(hooks).attach(trainer)."
            )
        self._fit = TransformersFit(self._trainer_for(self._host.optimizer), self._host, self._call)
        # The host takes microseconds for each event of each callback, and no more are needed.
        handler = self._host.callback_handler
        handler.callbacks = [it for it in handler.callbacks if it is not self]
        self._fit.begin(train_dataloader)
