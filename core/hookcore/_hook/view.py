"""The trainer as hooks see it: where the run is, and what they can ask of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hookcore._checkpoint.store import Store
from hookcore._contracts.errors import CheckpointError, ConfigError, abridge, warn
from hookcore._contracts.options import CheckpointPolicy
from hookcore._data.random_state import RandomState
from hookcore._state.clock import Clock
from hookcore._state.history import History
from hookcore._state.metrics import Metrics
from hookcore._state.rates import NativeScheduler, Rates
from hookcore.engine import Engine, Step, UpdateOptions, check_same_tensors, map_batch

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hookcore._data.feed import Feed
    from hookcore._hook.base import Hook
    from hookcore._hook.dispatch import Dispatcher
    from hookcore.engine import Average, Profiler, Scheduler

T = TypeVar("T")

MAIN = "main"
"""The name of the optimizer that the trainer was built with."""


class TrainerView:
    """The part of every `Trainer` that is meant for hooks. Counters are for reading."""

    hooks: tuple[Hook, ...]
    """The hooks, default ones included, in the order in which they run."""
    _dispatcher: Dispatcher

    def __init__(self, engine: Engine, work_dir: Path | None) -> None:
        self._engine = engine
        self._random = RandomState(engine.random)
        self._steps: dict[str, Step] = {}
        self._rates: dict[str, Rates] = {}
        self._update_options = UpdateOptions()
        self._checkpoint_policy = CheckpointPolicy()
        self._feed: Feed | None = None
        self._updating: Step | None = None
        self._own_outputs: Any = None
        self._raw_weights: dict[str, Any] | None = None
        self._train_phase = "train"
        self._is_last_batch: Callable[[], bool] = lambda: False

        self.backend = engine.name
        self.device = engine.tensors.device
        self.work_dir = work_dir
        self.rank = engine.ranks.rank
        self.world_size = engine.ranks.world_size
        self.is_main = self.rank == 0
        self.metrics = Metrics(engine.tensors)
        self.task: str | None = None
        """The call that is running: "fit", "evaluate" or "predict"."""
        self.mode = "train"
        """What the current pass does: "train", "val" or "predict"."""
        self.eval_name = "val"
        """The prefix of the current evaluation's metrics."""
        self.weights_version = 0
        """How often `set_weights` or `load_weights` has overwritten the weights."""
        self.train_data: Any = None
        self.val_data: Any = None
        self.max_epochs: int | None = None
        self.max_iters: int | None = None
        self.iters_per_epoch: int | None = None
        self.batches: list[Any] = []
        """The batches of this iteration, as the loader gave them or already on the device."""
        self._reset_progress()
        self._reset_requests()

    def _reset_progress(self) -> None:
        self.epoch = self.iter = self.inner_iter = 0
        self.step = 0
        """The number of finished iterations."""
        self.finished_epochs = 0
        self.epoch_start_step = 0
        """What `step` was when the current epoch began."""
        self.resume_step: int | None = None
        """The step from which this call of `fit` went on, or None if it started afresh."""
        self.clock = Clock()
        self.history = History()
        self._in_epoch = False
        self._windows = 0
        self._evaluated_step: int | None = None
        self._score: dict[str, Any] | None = None

    def _reset_requests(self) -> None:
        self.stop_reason: str | None = None
        self.rolled_back_from: int | None = None
        """While a rollback restores the run, the step that it had reached; otherwise None."""
        self._attention = self._eval_requested = self._checkpoint_requested = False
        self._skip_requested = False
        self._rollback_before: int | None = None
        self._excluded: set[tuple[int, int]] = set()

    # What the run is working on

    @property
    def model(self) -> Any:
        """The framework's own model, with the current weights."""
        return self._engine.weights.get_model()

    @model.setter
    def model(self, model: Any) -> None:
        self._engine.weights.set_model(model)

    @property
    def optimizer(self) -> Any:
        return self._steps[MAIN].optimizer if MAIN in self._steps else None

    @property
    def batch(self) -> Any:
        """The current batch on the device; with accumulation, the last of `batches`.

        A hook may replace it before the iteration.
        """
        if not self.batches:
            return None
        self.batches[-1] = self._engine.tensors.to_device(self.batches[-1])
        return self.batches[-1]

    @batch.setter
    def batch(self, batch: Any) -> None:
        self.batches[-1] = batch

    @property
    def outputs(self) -> Any:
        """What was returned for `batch`: a dict of native values, or any prediction."""
        step = self._updating or self._steps.get(MAIN)
        if self.mode != "train" or step is None:
            return self._own_outputs
        if self._updating or not self._own_outputs:
            return step.outputs()
        return {**step.outputs(), **self._own_outputs}

    @property
    def updates(self) -> int:
        """Finished iterations, without those whose update was skipped."""
        step = self._steps.get(MAIN)
        return self.step - step.skipped() if step else self.step

    @property
    def total_iters(self) -> int | None:
        """The number of iterations that the limits allow, if it is known."""
        per_epoch, epochs = self.iters_per_epoch, self.max_epochs
        limits = (self.max_iters, per_epoch * epochs if per_epoch and epochs else None)
        return min(filter(None, limits), default=None)

    @property
    def lr(self) -> float | None:
        """The first group's learning rate in this iteration; None if the optimizer hides it."""
        return self._rates[MAIN].lr() if MAIN in self._rates else None

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by in fp16, and 1 at other precisions."""
        return self._main_step().loss_scale()

    def data_exhausted(self, *, train: bool = False) -> bool:
        """Whether the current pass, or with `train` the training epoch, has no further batch."""
        if self.mode != "train" and not train:
            return self._is_last_batch()
        if self._feed is None:
            return self.inner_iter + 1 == self.iters_per_epoch
        return self._feed.exhausted()

    # Requests, which the loop serves at the next boundary, on all ranks alike

    def request_eval(self) -> None:
        """Evaluate `val_data`, unless this step has been evaluated."""
        self._attention = self._eval_requested = True

    def request_checkpoint(self) -> None:
        self._attention = self._checkpoint_requested = True

    def request_stop(self, reason: str = "a hook asked for it") -> None:
        """End the run normally. The first reason given becomes `stop_reason`."""
        self._attention = True
        self.stop_reason = self.stop_reason or str(reason) or "a hook asked for it"

    def request_rollback(self, before_step: int) -> None:
        """Restore the newest checkpoint from before `before_step`, and drop other requests."""
        self._attention, self._rollback_before = True, before_step

    def exclude_iteration(self, epoch: int, inner_iter: int) -> None:
        """Leave out the batches of one iteration, for the rest of this call of `fit`."""
        self._excluded.add((epoch, inner_iter))

    def score_checkpoint(self, metric: str, mode: str, value: float) -> None:
        """Give this step's checkpoint the score by which the best are kept."""
        self._score = {"metric": metric, "mode": mode, "value": float(value), "step": self.step}

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a committed checkpoint in `work_dir`, oldest first."""
        return [] if self.work_dir is None else Store(self.work_dir / "checkpoints").steps()

    # Metrics and probes

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers or scalar tensors. Tensors stay on the device until they are read."""
        self.metrics._log(values, "val" if self.mode == "val" else self._train_phase)

    def probe(self, name: str, value: Any) -> None:
        """Offer any value to the hooks that override `on_probe`. Nothing is copied."""
        self._dispatcher.fire("on_probe", name, value)

    # Weights

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """NumPy copies of the parameters and buffers, by name."""
        return self.to_numpy(self._engine.weights.tensors())  # type: ignore[no-any-return]

    def copy_weights(self) -> dict[str, Any]:
        """Native copies of the parameters and buffers, which stay on the device."""
        clone = self._engine.tensors.clone
        return {name: clone(value) for name, value in self._engine.weights.tensors().items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite some or all weights with arrays or native tensors."""
        self._overwrite(weights)
        self.weights_version += 1

    def evaluate_with(self, weights: Mapping[str, Any]) -> None:
        """From `before_val_epoch` or `before_predict_epoch`: use `weights` for this pass only."""
        if self.mode == "train":
            raise ConfigError("evaluate_with belongs in before_val_epoch or before_predict_epoch.")
        self._raw_weights = self._raw_weights or self.copy_weights()
        self._overwrite(weights)

    def average_weights(self, *, include_buffers: bool = False) -> Average:
        """Start a float32 moving average at the current weights, on the device."""
        return self._engine.weights.average(include_buffers=include_buffers)

    def save_weights(
        self, path: str | os.PathLike[str], weights: Mapping[str, Any] | None = None
    ) -> None:
        """Write the model's or the given native weights as safetensors. All ranks call it."""
        from hookcore._checkpoint.weights import write_weights

        tensors = self._engine.weights.tensors() if weights is None else dict(weights)
        write_weights(tensors, Path(path) if self.is_main else None, self._engine.writer)

    def load_weights(
        self, path: str | os.PathLike[str], *, strict: bool = True, ema: bool = False
    ) -> None:
        """Take the weights, and nothing else, from a checkpoint, a run or a safetensors file.

        Without `strict`, weights that are missing or of another shape are left as they are,
        with a warning. `ema` takes those of the run's `ModelEmaHook`.
        """
        from hookcore._checkpoint.weights import read_weights

        found = read_weights(Path(path).expanduser().absolute(), self._engine, ema=ema)
        shapes = {name: tuple(it.shape) for name, it in self._engine.weights.tensors().items()}
        fitting = {name: it for name, it in found.items() if tuple(it.shape) == shapes.get(name)}
        if strict or not fitting:
            message = f"{path} holds another model's weights; strict=False loads those that fit"
            check_same_tensors(found, self._engine.weights.tensors(), CheckpointError, message)
        elif len(fitting) < len(shapes):
            warn(f"{path} has no fitting weights for {abridge(shapes.keys() - fitting.keys())}.")
        self.set_weights(fitting)

    # The update; the first three belong in before_update

    def gradients(self) -> dict[str, NDArray[Any]]:
        """NumPy copies of the gradients, by parameter name."""
        return self.to_numpy(self._step_in_progress("gradients").gradients())  # type: ignore[no-any-return]

    def grad_norm(self) -> float:
        """The L2 norm over all gradients."""
        return self._step_in_progress("grad_norm").grad_norm()

    def skip_update(self) -> None:
        """Leave the weights and the optimizer as they are in this iteration, on all ranks."""
        self._step_in_progress("skip_update")
        self._skip_requested = True

    def configure_update(self, options: UpdateOptions) -> None:
        """From `after_init`: set how updates are made, as `BackwardHook` does."""
        if self.task is not None:
            raise ConfigError("configure_update belongs in after_init, before any run.")
        self._update_options = options
        for step in self._steps.values():
            step.configure(options)

    def configure_checkpoints(self, policy: CheckpointPolicy) -> None:
        """From `after_init`: set how checkpoints are kept, as `CheckpointHook` does."""
        self._checkpoint_policy = policy

    # Learning rates

    def set_lr_factor(self, owner: Hook, factor: float | Sequence[float] | None) -> None:
        """Set `owner`'s factor on the learning rate, or None. The factors of all hooks multiply.

        One number applies to every optimizer; a list has one for each group of the main one.
        """
        if isinstance(factor, list | tuple):
            self._main_rates().set_factor(owner.name, [float(it) for it in factor])
        else:
            for rates in self._rates.values():
                rates.set_factor(owner.name, None if factor is None else float(factor))  # type: ignore[arg-type]

    def get_base_lrs(self) -> list[float]:
        """Each group's rate before any factor; empty if the optimizer hides it."""
        return self._main_rates().base()

    def set_base_lrs(self, rates: float | Sequence[float]) -> None:
        self._main_rates().set_base(rates)

    def adapt_scheduler(self, scheduler: Any = None) -> Scheduler | None:
        """Wrap a native scheduler, or else the optimizer's own, to work on the base rates."""
        if scheduler is None and MAIN not in self._steps:
            return None
        adapted = self._main_step().scheduler(scheduler)
        return None if adapted is None else NativeScheduler(adapted, self._main_rates())

    # The device

    def to_numpy(self, value: Any) -> Any:
        """Copy the native tensors in a nested value to NumPy arrays."""
        tensors = self._engine.tensors
        return map_batch(lambda it: tensors.to_numpy(it) if tensors.is_tensor(it) else it, value)

    def synchronize(self) -> None:
        """Wait until the device has done all that it was given."""
        self._engine.tensors.synchronize()

    def peak_memory(self) -> int | None:
        """The most bytes ever in use on this rank's accelerator; None on a CPU."""
        return self._engine.tensors.peak_memory()

    def profiler(self, folder: str | os.PathLike[str]) -> Profiler:
        """The framework's own profiler, which writes its trace into `folder` when stopped."""
        return self._engine.profiler(Path(folder))

    # Other ranks: each of these must be called on all of them

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. It must be picklable."""
        return self._engine.ranks.all_gather(value)

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`."""
        return self._engine.ranks.broadcast(value)

    def barrier(self) -> None:
        self._engine.ranks.maximum([0.0])

    def _overwrite(self, weights: Mapping[str, Any]) -> None:
        message = "These weights do not fit the model"
        check_same_tensors(
            weights, self._engine.weights.tensors(), ConfigError, message, partial=True
        )
        self._engine.weights.load(weights)

    def _main_step(self) -> Step:
        if MAIN not in self._steps:
            raise ConfigError("This needs an optimizer, and the trainer was built without one.")
        return self._steps[MAIN]

    def _main_rates(self) -> Rates:
        self._main_step()
        return self._rates[MAIN]

    def _step_in_progress(self, tool: str) -> Step:
        if self._updating is None:
            raise ConfigError(f"trainer.{tool}() works only in a hook's before_update stage.")
        return self._updating
