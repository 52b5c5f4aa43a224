"""Building a trainer, and its three calls: fit, evaluate and predict."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from hookcore._contracts.config import plain_config, secrets_of
from hookcore._contracts.console import print_lines
from hookcore._contracts.errors import (
    ConfigError,
    UnsupportedError,
    one_of,
    real_number,
    whole_number,
)
from hookcore._contracts.host import Host
from hookcore._contracts.options import EngineOptions
from hookcore._contracts.protocols import Engine
from hookcore._data.sources import source_for
from hookcore._hook import registration
from hookcore._hook.base import Hook
from hookcore._hook.steering import needs_weights
from hookcore._hook.view import TrainerView
from hookcore._run import passes, statistics, trials
from hookcore._run.boundary import Boundary
from hookcore._run.driver import Driver
from hookcore._run.lr_range import LrRange
from hookcore._run.run import Run
from hookcore._run.session import Session
from hookcore._run.training import Training
from hookcore._run.updater import Updater
from hookcore._state.history import History
from hookcore._state.optimizers import MAIN
from hookcore._state.registry import Part
from hookcore._state.run_state import RunState

if TYPE_CHECKING:
    from hookcore._checkpoint.choice import Resume


class BaseTrainer(TrainerView):
    """Trains a model with hooks. This is the base class: use a backend's `Trainer`.

    Args:
        model: The framework's own model.
        optimizer: The framework's own optimizer, or a list of optimizers that share one backward
            pass. Pass None to only evaluate and predict.
        loss_fn: `loss_fn(model, batch)` returns the batch's mean loss, or a dict with "loss" and
            other outputs. Scalars become metrics; "weight" replaces the batch size as the batch's
            weight in means. The function also gets `train` and `values`, and on JAX `state` and
            `key`, if it declares them.
        eval_fn: Like `loss_fn`, for evaluation. It defaults to `loss_fn`.
        hooks: Hook instances.
        default_hooks: Add the default hooks, except those whose class is already in `hooks`.
        work_dir: Where logs and checkpoints go. Without it nothing is written.
        seed: Seeds Python, NumPy and the framework: with the same seed on all ranks when the
            trainer is built, and with a different one on each rank when `fit` starts.
        device: "auto", or a device as the framework names it.
        precision: "fp32", or "bf16" or "fp16" for mixed precision. The weights keep their dtype.
        compile: Compile the loss function with the framework's compiler. JAX always does.
        deterministic: Make results on an accelerator bit-for-bit reproducible, at some cost in
            speed. On PyTorch and Paddle this applies to the whole process from now on.
        time_hooks: Have `describe` show where the time goes. It waits for the device.
        step_fn: A custom training step: `step_fn(trainer)` replaces what an iteration does. It may
            call `trainer.update`, and may return metrics.
        trains: The names of the parameters that `optimizer` trains, or of modules that contain
            them. An optax transformation has no other way of saying so.
        state: On JAX, the model's state that no gradient trains, such as `batch_stats`.
        config: The experiment's hyperparameters, as plain data. They are saved and logged, with
            secrets masked. A checkpoint with a different config is resumed only if you ask for it.
        fuse: On JAX, queue up to this many iterations and run them as one compiled call. Hooks
            still see each iteration. The other backends accept this option and ignore it.
        local_sgd: Set this if the weights are meant to differ between ranks. They are then not
            compared, and each rank's weights and optimizer state are saved.
        host: Used by `hookcore.hosts`, which builds the trainer that hooks see inside another
            trainer, such as Lightning's.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss_fn: Callable[..., Any] | None,
        *,
        eval_fn: Callable[..., Any] | None = None,
        hooks: Iterable[Hook] = (),
        default_hooks: bool = True,
        work_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        device: Any = "auto",
        precision: str = "fp32",
        compile: bool = False,
        deterministic: bool = False,
        time_hooks: bool = False,
        step_fn: Callable[[Any], Any] | None = None,
        trains: Any = None,
        state: Any = None,
        config: Any = None,
        fuse: int | None = None,
        local_sgd: bool = False,
        host: Host | None = None,
    ) -> None:
        from hookcore.hooks._defaults import with_defaults

        began = perf_counter()
        print_lines()
        listed = registration.listed(hooks)
        if default_hooks:
            listed += host.default_hooks(listed) if host else []
            listed = with_defaults(listed, host.owns if host else (), has_work_dir=bool(work_dir))
        self.hooks = registration.in_order(listed)
        for what, function in {"loss_fn": loss_fn, "eval_fn": eval_fn, "step_fn": step_fn}.items():
            if function is not None and not callable(function):
                raise ConfigError(f"{what} must be a function, not {function!r}.")
        self.precision = one_of("precision", precision, ("fp32", "bf16", "fp16"))
        seed = None if seed is None else whole_number("seed", seed, minimum=0)
        folder = None if work_dir is None else Path(work_dir).expanduser().absolute()
        config, secrets = plain_config(config), secrets_of(config)
        fuse = 1 if fuse is None else whole_number("fuse", fuse)
        options = EngineOptions(device, precision, compile, state, fuse, bool(deterministic))
        engine = (host or self).make_engine(model, options)
        owners = RunState(engine, seed, config, local_sgd=bool(local_sgd), host=host)
        owners.secrets = secrets
        owners.hosting.check_hooks(self.hooks)
        super().__init__(owners, folder, time_hooks=time_hooks)
        owners.seed_random_state(by_rank=False)  # so that a split of the data is the same on all
        self._run = Run(
            owners,
            self._dispatcher,
            Updater(owners, self._dispatcher, step_fn and partial(step_fn, self)),
            owners.registry(self._dispatcher.parts, set(self._dispatcher.keys.values())),
            cache(partial(_evaluator, engine, eval_fn or loss_fn)),
            folder,
        )
        self._forward_fn = loss_fn or eval_fn
        self._can_train = step_fn is not None or (optimizer is not None and loss_fn is not None)
        owners.own_generators.add(step_fn, is_traced=False)
        for holder in (eval_fn, self.model) if host is None else ():
            owners.own_generators.add(holder)
        if optimizer is not None:
            self.add_optimizer(MAIN, optimizer, loss_fn, trains=trains)
        has_own_step = loss_fn is None and not (optimizer is None and step_fn is None)
        if has_own_step and self.world_size > 1 and host is None:
            engine.weights.copy_from_main()
        self._run.check_ranks_agree("hooks", [(it.name, type(it).__name__) for it in self.hooks])
        self._dispatcher.fire("after_init")
        self._dispatcher.is_building = False
        self._dispatcher.refresh()
        owners.progress.spent.before_fit = perf_counter() - began

    def __hookcore_run__(self) -> Run:
        return self._run

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        """Build the backend's `Engine`. It is the only method that a backend's `Trainer` adds."""
        raise NotImplementedError("Use the Trainer of a backend, such as hookcore.backends.torch.")

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        *,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        resume: Resume = "auto",
        prefetch: int = 0,
    ) -> History:
        """Train until a limit is reached or a hook stops the run, and return the `History`.

        The limits are totals, so a finished run continues when they are raised.

        Args:
            train_data: The training batches.
            val_data: The validation batches, or a dict of validation sets, whose names become the
                prefixes of their metrics.
            max_epochs: The total number of epochs.
            max_iters: The total number of iterations.
            resume: "auto" resumes from the newest good checkpoint, or else continues from this
                trainer's current state. "latest" does the same, even if the checkpoint is from
                another experiment. "best" resumes from the best checkpoint, and a path from that
                checkpoint or run. "restart" moves the folder's run aside and starts at step 0.
                False starts at step 0, in a folder that has no run.
            prefetch: How many training batches to read ahead on a thread and send to the device.
        """
        self._check_can_train("fit")
        if max_epochs is None and max_iters is None:
            raise ConfigError("fit was given no limit. Pass max_epochs=... or max_iters=....")
        training = Training(self._run, max_epochs, max_iters)
        self._state.data.take(train_data, val_data, max_epochs)
        training.read_from(train_data, whole_number("prefetch", prefetch, minimum=0))
        evaluate, session = passes.validation(self._run, val_data), Session(self._run)
        training.save_if_reading_fails(session)
        with self._state.part_sizes.advising(), session.open(resume, replays=True):
            training.loop(Boundary(self._state, session, evaluate))
        return self.history

    def drive(
        self,
        val_data: Any = None,
        *,
        train_data: Any = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        iters_per_epoch: int | None = None,
        resume: Resume | Mapping[str, Any] = "auto",
        evaluate: Callable[[], object] | None = None,
        task: str = "fit",
        before_update: bool = False,
        save: Callable[[dict[str, Any]], Path | None] | None = None,
        before_checkpoint: bool = False,
        signals: bool = True,
        seeding: bool = True,
    ) -> Driver:
        """Run the hooks from your own training loop. See `Driver`."""
        return Driver(
            self,
            val_data,
            train_data=train_data,
            max_epochs=max_epochs,
            max_iters=max_iters,
            iters_per_epoch=iters_per_epoch,
            resume=resume,
            evaluate=evaluate,
            task=task,
            before_update=before_update,
            save=save,
            before_checkpoint=before_checkpoint,
            signals=signals,
            seeding=seeding,
        )

    @needs_weights
    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        """Evaluate on `data`, and return the metrics' weighted means as `{name}/loss` and so on.

        The result includes what hooks log under that prefix. In a dict of sets, each set has its
        own prefix. `seed` fixes the RNG state. A hook may call this during `fit`, on all ranks.
        """
        host, is_usual = self.host, data is self.val_data and (name, seed) == ("val", None)
        if host and is_usual and self.task == "fit" and (means := host.evaluate_for_hook()):
            return means
        evaluation = passes.evaluate_for_user(self._run, data, name, seed)
        advising = nullcontext() if host else self._state.part_sizes.advising()
        with advising, self._call_unless_nested("evaluate"):
            return evaluation()

    @needs_weights
    def predict(
        self,
        data: Any,
        fn: Callable[..., Any] | None = None,
        *,
        seed: int | None = None,
        keep: bool = True,
    ) -> list[Any]:
        """Return `fn(model, batch)` for each batch, with its tensors as NumPy arrays.

        Without `fn`, the model gets the batch, its first item if it is a tuple or a list, or
        its items as keywords if it is a mapping. Every rank gets all results, in order.
        With `keep=False` only hooks see them, such as `PredictionWriterHook`; the list is empty.
        """
        source = source_for(data, "The data to predict", self._engine, training=False)
        with self._call_unless_nested("predict"):
            return passes.predict(self._run, data, source, fn or call_model, seed, keeps=keep)

    @needs_weights
    def recompute_statistics(self, data: Any, *, max_batches: int | None = None) -> None:
        """Recompute running statistics, such as BatchNorm's, as plain means over `data`.

        The loss function runs as in training, but without gradients or hooks. A layer that is kept
        in evaluation mode is not changed, and for a model without statistics no data is read.
        `max_batches` counts on each rank, and 0 only checks the arguments. Call it on all ranks.
        """
        limit = None if max_batches is None else whole_number("max_batches", max_batches, minimum=0)
        statistics.recompute(self._state, self._forward_fn, data, limit)

    def count_flops(self, batch: Any) -> float:
        """Count the FLOPs of the forward and backward passes on `batch`. This calls the loss
        function and changes nothing. With None, it only raises if they cannot be counted."""
        state = self._state
        if not self._can_train or self._run.updater.has_step_fn or len(state.optimizers.steps) > 1:
            raise UnsupportedError("FLOPs can be counted only where one loss_fn makes the step.")
        count = state.engine.flop_counter(self._forward_fn, state.optimizers.main())
        with state.random.forked():
            return 0.0 if batch is None else state.part_sizes.total(count, batch)

    def device_names(self) -> list[str]:
        """The kind of each device that this process computes on, such as "NVIDIA H200"."""
        return self._state.engine.device_names()

    # Trials. Hooks with `skips_trials` do not run in them, and the others get a folder that goes.

    def dry_run(self, train_data: Any, val_data: Any = None) -> dict[str, float]:
        """Check the setup with an epoch of two iterations, a short evaluation, a save and a load,
        and return the metrics. All state is then restored, so `fit` gives bit-for-bit the same
        results as without it."""
        self._check_can_train("dry_run")
        return trials.dry_run(self, train_data, val_data)

    def find_lr(
        self, train_data: Any, *, start: float = 1e-7, end: float = 10.0, iters: int = 100
    ) -> LrRange:
        """Run a learning-rate range test: train with a learning rate that grows from `start` to
        `end`, until the loss diverges. All state is then restored."""
        self._check_can_train("find_lr")
        ratio = real_number("end", end, above=real_number("start", start, above=0)) / start
        last = whole_number("iters", iters, minimum=2) - 1
        return trials.find_lr(
            self, train_data, [start * ratio ** (it / last) for it in range(iters)]
        )

    def replay(
        self,
        train_data: Any,
        step: int,
        *,
        val_data: Any = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
    ) -> list[Any]:
        """Reproduce the iteration that ends with `step`: return its batches, and leave the model
        and the RNG state as they were just before its update. Nothing is written.

        It trains from the newest checkpoint before that step, under the limits saved there. If
        there is none, a trainer that has not trained starts from its model.
        """
        self._check_can_train("replay")
        step = whole_number("step", step)
        return trials.replay(self, train_data, step, val_data, [max_epochs, max_iters])

    def _check_can_train(self, call: str) -> None:
        self._state.hosting.refuse("training")
        if not self._can_train:
            raise ConfigError(f"{call} needs an optimizer and a loss_fn, or else a step_fn.")

    def describe(self) -> str:
        """List the hooks that run at each stage, in order; with `time_hooks`, also their times."""
        return self._dispatcher.describe()

    # More than one loss and one optimizer

    def add_optimizer(
        self,
        name: str,
        optimizer: Any,
        loss_fn: Callable[..., Any] | None,
        *,
        trains: Any = None,
    ) -> None:
        """Train a part of the model with another optimizer and loss, as in a GAN.

        Without a `step_fn`, each iteration makes one update with each optimizer, in the order
        in which they were added. Its metrics are named `train/{name}/...`.
        """
        if name in self._optimizers.steps or self.task is not None:
            raise ConfigError(f"Add the optimizer {name!r} once, under a new name, before fit.")
        if isinstance(optimizer, list) and not optimizer:
            raise ConfigError("The list of optimizers is empty.")
        is_several = isinstance(trains, Iterable) and not isinstance(trains, str | type | Mapping)
        prefixes = tuple(trains) if is_several else () if trains is None else (trains,)
        self._optimizers.add(name, self._engine.step(optimizer, loss_fn, prefixes or None))
        self._state.own_generators.add(loss_fn if self.host is None else None)

    def update(self, name: str = MAIN, batches: Sequence[Any] | None = None) -> dict[str, Any]:
        """In a `step_fn`, make one update with the named optimizer, and return the outputs of its
        loss function."""
        return self._run.updater.update(name, self.batches if batches is None else list(batches))

    def register_state(self, name: str, thing: Any, *, per_rank: bool = False) -> None:
        """Save `thing` in checkpoints: a model, an optimizer, or any object with a `state_dict`.

        Rank 0's state is used for all ranks, unless `per_rank` is set.
        """
        stateful = self._engine.stateful(thing) or thing
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise ConfigError(
                f"Cannot register {name!r}: a {type(thing).__name__} is no {self.backend} model "
                "or optimizer, and has no state_dict and load_state_dict."
            )
        if name in self._state.registered:
            raise ConfigError(f"Something is already registered as {name!r}. Use another name.")
        if MAIN in self._optimizers.rates:
            self._optimizers.main_rates().follow(stateful)
        self._state.registered[name] = Part(stateful.state_dict, stateful.load_state_dict, per_rank)

    def _call_unless_nested(self, task: str) -> AbstractContextManager[None]:
        return self._run.call(task) if self.task is None else nullcontext()


def _evaluator(engine: Engine, eval_fn: Any) -> Any:
    if eval_fn is None:
        raise ConfigError("Evaluation needs an eval_fn or a loss_fn; the trainer has neither.")
    return engine.evaluator(eval_fn)


def call_model(model: Any, batch: Any) -> Any:
    if not callable(model):
        raise ConfigError(
            "The model cannot be called, so predict needs fn=lambda model, batch: ..."
        )
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, tuple | list) else batch)
