"""Building a trainer, and its three calls: fit, evaluate and predict."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, one_of, whole_number
from hookcore._data.feed import Feed
from hookcore._data.random_state import derive_seed
from hookcore._data.sources import is_one_shot, source_for, unwrapped
from hookcore._hook import registration as _registration
from hookcore._hook.base import Hook
from hookcore._hook.dispatch import Dispatcher
from hookcore._hook.view import MAIN, TrainerView
from hookcore._run import passes as _passes
from hookcore._run.updater import Updater
from hookcore._state.clock import Clock
from hookcore._state.history import History
from hookcore._state.rates import Rates
from hookcore.engine import Engine, EngineOptions, Row, Source, Stateful

if TYPE_CHECKING:
    from hookcore._checkpoint.run_folder import Resume
    from hookcore._run.driver import Driver

_COUNTERS = ("epoch", "iter", "inner_iter", "step", "finished_epochs", "epoch_start_step")
_PRIVATE_PROGRESS = ("in_epoch", "windows", "evaluated_step", "score")


class BaseTrainer(TrainerView):
    """Trains a native model with hooks. Use the `Trainer` of a backend.

    Args:
        model: The framework's own model.
        optimizer: The framework's own optimizer; None to evaluate and predict only.
        loss_fn: `loss_fn(model, batch)` returns the batch's mean loss, or a dict with "loss"
            and more. Scalars become metrics; "weight" replaces the batch's size as its weight.
        eval_fn: Like `loss_fn`, for evaluation. It defaults to `loss_fn`.
        hooks: Hook instances.
        default_hooks: Add each default hook of whose class `hooks` has none.
        work_dir: Where logs and checkpoints go. Without it nothing is written.
        seed: Seeds Python, NumPy and the framework, differently on each rank.
        device: "auto", or a device as the framework names it.
        precision: "fp32", "bf16" or "fp16"; the weights keep their own type.
        compile: Compile the loss function with the framework's compiler. JAX always does.
        time_hooks: Have `describe` show where the time goes. It waits for the device.
        step_fn: `step_fn(trainer)` replaces what an iteration does. It may call
            `trainer.update`, and may return metrics.
        trains: The start of the names of the parameters that `optimizer` trains. An optax
            transformation has no other way of saying so.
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
        time_hooks: bool = False,
        step_fn: Callable[[Any], Any] | None = None,
        trains: str | Sequence[str] | None = None,
    ) -> None:
        from hookcore.hooks._defaults import with_defaults

        listed = _registration.listed(hooks)
        self.hooks = _registration.in_order(with_defaults(listed) if default_hooks else listed)
        for what, function in {"loss_fn": loss_fn, "eval_fn": eval_fn, "step_fn": step_fn}.items():
            if function is not None and not callable(function):
                raise ConfigError(f"{what} must be a function, not {function!r}.")
        self.precision = one_of("precision", precision, ("fp32", "bf16", "fp16"))
        self.seed = None if seed is None else whole_number("seed", seed, minimum=0)
        folder = None if work_dir is None else Path(work_dir).expanduser().absolute()
        super().__init__(self.make_engine(model, EngineOptions(device, precision, compile)), folder)
        self._seed_random_state()
        self._eval_fn = eval_fn or loss_fn
        self._evaluate_batch: Callable[[Any, int], tuple[dict[str, Any], Row]] | None = None
        self._registered: dict[str, tuple[Stateful, bool]] = {}
        self._data_state: dict[str, Any] = {}
        self._can_train = step_fn is not None or (optimizer is not None and loss_fn is not None)
        self._updater = Updater(self, step_fn)
        if optimizer is not None:
            self.add_optimizer(MAIN, optimizer, loss_fn, trains=trains)
        self._dispatcher = Dispatcher(self, self.hooks, timed=time_hooks)
        self._check_ranks_agree("hooks", [(hook.name, type(hook).__name__) for hook in self.hooks])
        self._dispatcher.fire("after_init")
        self._dispatcher.refresh()

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        """The one method that a backend's `Trainer` supplies."""
        raise NotImplementedError("Use the Trainer of a backend, such as hookcore.backends.torch.")

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        *,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        resume: Resume = "auto",
    ) -> History:
        """Train until a limit is reached or a hook stops the run.

        The limits are totals, so a finished run goes on when they are raised. `resume` is
        "auto" (the newest good checkpoint, or else where this trainer is), "best", the path of
        a checkpoint or of a run, or False to start at step 0.
        """
        from hookcore._run.loop import Run

        if not self._can_train:
            raise ConfigError("fit needs an optimizer and a loss_fn, or else a step_fn.")
        if max_epochs is None and max_iters is None:
            raise ConfigError("fit was given no limit. Pass max_epochs=... or max_iters=....")
        self._begin_training(max_epochs, max_iters)
        self._take_data(train_data, val_data)
        feed = self._feed_for(train_data)
        run = Run(self, feed, self._val_source(val_data))
        with run.session(resume):
            run.train(feed)
        return self.history

    def drive(
        self,
        val_data: Any = None,
        *,
        train_data: Any = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        iters_per_epoch: int | None = None,
        resume: Resume = "auto",
        evaluate: Callable[[], object] | None = None,
        task: str = "fit",
    ) -> Driver:
        """Run the hooks from a loop that you keep. See `Driver`."""
        from hookcore._run.driver import Driver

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
        )

    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        """Return the weighted means over `data`, as `{name}/loss` and so on.

        `seed` fixes the random draws. A hook may call this during `fit`, on all ranks.
        """
        _passes.check_name(name)
        self._evaluator()
        source = source_for(data, "The data to evaluate", self._engine, training=False)
        with self._running_unless_nested("evaluate"):
            return _passes.evaluate(self, data, source, name, seed)

    def predict(
        self, data: Any, fn: Callable[..., Any] | None = None, *, seed: int | None = None
    ) -> list[Any]:
        """Return `fn(model, batch)` for each batch, with its tensors as NumPy arrays.

        Without `fn`, the model gets the batch, its first item if it is a tuple or a list, or
        its items as keywords if it is a dict. Every rank gets all results, in order.
        """
        source = source_for(data, "The data to predict", self._engine, training=False)
        with self._running_unless_nested("predict"):
            return _passes.predict(self, data, source, fn or _call_model, seed)

    def describe(self) -> str:
        """The hooks that run at each stage, in order; with `time_hooks`, their times too."""
        return self._dispatcher.describe()

    # More than one loss and one optimizer

    def add_optimizer(
        self,
        name: str,
        optimizer: Any,
        loss_fn: Callable[..., Any] | None,
        *,
        trains: str | Sequence[str] | None = None,
    ) -> None:
        """Train a part of the model with another optimizer and loss, as in a GAN.

        Without a `step_fn`, each iteration makes one update with each optimizer, in the order
        in which they were added. Its metrics are named `train/{name}/...`.
        """
        if name in self._steps or self.task is not None:
            raise ConfigError(f"Add the optimizer {name!r} once, under a new name, before fit.")
        prefixes = (trains,) if isinstance(trains, str) else tuple(trains or ())
        step = self._engine.step(optimizer, loss_fn, prefixes or None)
        step.configure(self._update_options)
        self._steps[name], self._rates[name] = step, Rates(step)

    def update(self, name: str = MAIN, batches: Sequence[Any] | None = None) -> dict[str, Any]:
        """From a `step_fn`: make one update with an optimizer, and return its loss's outputs."""
        return self._updater.update(name, self.batches if batches is None else list(batches))

    def register_state(self, name: str, thing: Any, *, per_rank: bool = False) -> None:
        """Save `thing` in checkpoints: a native model or optimizer, or any with a `state_dict`.

        Unless `per_rank`, rank 0's state stands for all ranks.
        """
        stateful = self._engine.stateful(thing) or thing
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise ConfigError(
                f"Cannot register {name!r}: a {type(thing).__name__} is no {self.backend} model "
                "or optimizer, and has no state_dict and load_state_dict."
            )
        if name in self._registered:
            raise ConfigError(f"Something is already registered as {name!r}. Use another name.")
        self._registered[name] = (stateful, per_rank)

    # What the loop and the checkpoints use

    @contextmanager
    def _running(self, task: str) -> Iterator[None]:
        """`before_run`, then `after_run` or `on_error`, and always `teardown`."""
        dispatcher, self.task = self._dispatcher, task
        self.mode = {"fit": "train", "evaluate": "val", "predict": "predict"}[task]
        try:
            try:
                dispatcher.fire("before_run")
                dispatcher.refresh()
                yield
                dispatcher.fire("after_run")
                if task != "fit":
                    self.metrics._pass_over()
            except BaseException as error:
                self._engine.ranks.abandon()
                later = dispatcher.fire_all("on_error", error) + dispatcher.fire_all("teardown")
                _attach(later, error)
                raise
            if failures := dispatcher.fire_all("teardown"):
                _attach(failures[1:], failures[0])
                raise failures[0]
        finally:
            self.task, self.mode = None, "train"

    def _running_unless_nested(self, task: str) -> AbstractContextManager[None]:
        return self._running(task) if self.task is None else nullcontext()

    def _begin_training(self, max_epochs: int | None, max_iters: int | None) -> None:
        if self.task is not None:
            raise ConfigError(f"Training cannot start while the trainer is in {self.task}.")
        self.max_epochs = None if max_epochs is None else whole_number("max_epochs", max_epochs)
        self.max_iters = None if max_iters is None else whole_number("max_iters", max_iters)
        self._check_ranks_agree("limits", (max_epochs, max_iters, self._update_options))

    def _take_data(self, train_data: Any, val_data: Any) -> None:
        for what, data in {"train_data": train_data, "val_data": val_data}.items():
            if is_one_shot(data) and (self.max_epochs or 1) > 1:
                raise ConfigError(
                    f"{what} is a one-shot iterator ({type(data).__name__}), which would be empty "
                    f"after the first of {self.max_epochs} epochs. Pass something that can be "
                    "iterated again, such as a list or a loader."
                )
        self.train_data, self.val_data = unwrapped(train_data), unwrapped(val_data)

    def _feed_for(self, data: Any) -> Feed:
        feed = self._feed
        # A one-shot iterator keeps its feed, which may hold a batch that was read ahead.
        if feed is None or feed.data is not data or not is_one_shot(data):
            feed = self._feed = Feed(data, self._update_options.accumulate, self._engine)
        self.iters_per_epoch = feed.iters_per_epoch
        return feed

    def _val_source(self, data: Any) -> Source | None:
        if data is None:
            return None
        self._evaluator()
        source = source_for(data, "val_data", self._engine, training=False)
        is_empty = source.length() == 0 and source.exact
        if all(self.all_gather(is_empty)):
            raise ConfigError("val_data is empty. Pass data with at least one batch, or None.")
        return source

    def _evaluator(self) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        if self._eval_fn is None:
            raise ConfigError("Evaluation needs an eval_fn or a loss_fn; the trainer has neither.")
        if self._evaluate_batch is None:
            self._evaluate_batch = self._engine.evaluator(self._eval_fn)
        return self._evaluate_batch

    def _check_ranks_agree(self, what: str, own: Any) -> None:
        everyone = self.all_gather(own)
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0]:
                raise ConfigError(
                    f"The ranks have different {what}: rank 0 has {everyone[0]}, and rank {rank} "
                    f"has {theirs}. Give all ranks the same, and use trainer.is_main in a hook "
                    "for what only one should do."
                )

    def _seed_random_state(self) -> None:
        if self.seed is not None:
            self._random.seed(derive_seed(self.seed, self.rank) if self.rank else self.seed)

    def _start_afresh(self) -> None:
        self._reset_progress()
        self.metrics._reset()
        self._seed_random_state()
        for name, step in self._steps.items():
            step.forget_skipped()
            self._rates[name].forget_factors()

    def _stateful_hooks(self) -> dict[str, Any]:
        return {hook.name: hook for hook in self.hooks if hook.checkpointable}

    def _progress(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _COUNTERS},
            **{name: getattr(self, f"_{name}") for name in _PRIVATE_PROGRESS},
            "elapsed": self.clock.elapsed,
        }

    def _load_progress(self, progress: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, progress[name])
        for name in _PRIVATE_PROGRESS:
            setattr(self, f"_{name}", progress[name])
        self.clock = Clock(progress["elapsed"])


def _attach(later_errors: list[Exception], error: BaseException) -> None:
    for later in later_errors:
        where = " ".join(getattr(later, "__notes__", ()))
        error.add_note(f"Clean-up then failed with {later!r}. {where}")


def _call_model(model: Any, batch: Any) -> Any:
    if not callable(model):
        raise ConfigError(
            "The model cannot be called, so predict needs fn=lambda model, batch: ..."
        )
    if isinstance(batch, dict):
        return model(**batch)
    return model(batch[0] if isinstance(batch, tuple | list) else batch)
