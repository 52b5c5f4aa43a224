"""The trainer as hooks see it: where the run is, and what they can ask of it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hookcore._checkpoint.store import Store
from hookcore._contracts.errors import CheckpointError, ConfigError, abridge, warn
from hookcore._contracts.options import CheckpointPolicy, UpdateOptions
from hookcore._contracts.refusals import check_same_tensors
from hookcore._data.batches import on_host
from hookcore._hook.dispatch import Dispatcher
from hookcore._state.optimizers import MAIN
from hookcore._state.rates import NativeScheduler

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hookcore._contracts.protocols import Average, Profiler, Scheduler
    from hookcore._hook.base import Hook
    from hookcore._state.history import History
    from hookcore._state.metrics import Metrics
    from hookcore._state.progress import Clock
    from hookcore._state.run_state import RunState

T = TypeVar("T")


def _view(path: str, doc: str) -> Any:
    """An attribute that one of the owners holds. Reading it makes no Python call."""
    owner, _, name = f"_state.{path}".rpartition(".")
    read = attrgetter(f"{owner}.{name}")
    return property(read, lambda it, value: setattr(attrgetter(owner)(it), name, value), doc=doc)


class TrainerView:
    """The part of every `Trainer` that is meant for hooks. Counters are for reading."""

    hooks: tuple[Hook, ...]
    """The hooks, default ones included, in the order in which they run."""

    step: int = _view("progress.step", "The number of finished iterations.")
    iter: int = _view("progress.iter", "The index of the current iteration, from 0.")
    epoch: int = _view("progress.epoch", "The index of the current epoch, from 0.")
    finished_epochs: int = _view("progress.finished_epochs", "Those that have had their end.")
    epoch_start_step: int = _view("progress.epoch_start_step", "`step` when this epoch began.")
    resume_step: int | None = _view("progress.resume_step", "Where this `fit` went on from.")
    max_epochs: int | None = _view("progress.max_epochs", "As given to `fit`.")
    max_iters: int | None = _view("progress.max_iters", "As given to `fit`.")
    iters_per_epoch: int | None = _view("progress.iters_per_epoch", "None if it is not known.")
    clock: Clock = _view("progress.clock", "The time that the run has taken.")
    history: History = _view("progress.history", "What `fit` returns, so far.")
    task: str | None = _view("phase.task", 'The running call: "fit", "evaluate" or "predict".')
    mode: str = _view("phase.mode", 'What the current pass does: "train", "val" or "predict".')
    eval_name: str = _view("phase.eval_name", "The prefix of the current evaluation's metrics.")
    batches: list[Any] = _view("phase.batches", "This iteration's, perhaps not yet on the device.")
    stop_reason: str | None = _view("requests.stop_reason", "Why a hook has stopped the run.")
    rolled_back_from: int | None = _view(
        "requests.rolled_back_from", "While a rollback restores the run, the step it had reached."
    )
    train_data: Any = _view("data.train", "As given to `fit`.")
    val_data: Any = _view("data.val", "As given to `fit`.")
    weights_version: int = _view("weights.version", "How often the weights have been overwritten.")
    seed: int | None = _view("seed", "As given to the trainer.")

    def __init__(self, state: RunState, work_dir: Path | None, *, time_hooks: bool) -> None:
        self._state, self._engine = state, state.engine
        self._requests, self._optimizers = state.requests, state.optimizers
        self._dispatcher = Dispatcher(self, self.hooks, timed=time_hooks)
        self.backend, self.device = self._engine.name, self._engine.tensors.device
        self.rank, self.world_size = self._engine.ranks.rank, self._engine.ranks.world_size
        self.is_main, self.work_dir = self.rank == 0, work_dir
        self.metrics: Metrics = state.metrics

    @property
    def inner_iter(self) -> int:
        """The index of the iteration in its epoch, or of the batch in its pass."""
        phase = self._state.phase
        return self._state.progress.inner_iter if phase.mode == "train" else phase.index

    @inner_iter.setter
    def inner_iter(self, index: int) -> None:
        self._state.progress.inner_iter = index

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
        return self._optimizers.steps[MAIN].optimizer if MAIN in self._optimizers.steps else None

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
        step = self._optimizers.updating or self._optimizers.steps.get(MAIN)
        own = self._state.phase.outputs
        if self.mode != "train" or step is None:
            return own
        return {**step.outputs(), **own} if own else step.outputs()

    @property
    def updates(self) -> int:
        """Finished iterations, without those whose update was skipped."""
        step = self._optimizers.steps.get(MAIN)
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
        return self._optimizers.rates[MAIN].lr() if MAIN in self._optimizers.rates else None

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by in fp16, and 1 at other precisions."""
        return self._optimizers.main().loss_scale()

    def data_exhausted(self, *, train: bool = False) -> bool:
        """Whether the current pass, or with `train` the training epoch, has no further batch."""
        if self.mode != "train" and not train:
            return self._state.phase.is_last_batch()
        return self._state.is_epoch_exhausted()

    # Requests, which the loop serves at the next boundary, on all ranks alike

    def request_eval(self) -> None:
        """Evaluate `val_data`, unless this step has been evaluated."""
        self._requests.attention = self._requests.evaluation = True

    def request_checkpoint(self) -> None:
        self._requests.attention = self._requests.checkpoint = True

    def request_stop(self, reason: str = "a hook asked for it") -> None:
        """End the run normally. The first reason given becomes `stop_reason`."""
        self._requests.attention = True
        self.stop_reason = self.stop_reason or str(reason) or "a hook asked for it"

    def request_rollback(self, before_step: int) -> None:
        """Restore the newest checkpoint from before `before_step`, and drop other requests."""
        self._requests.attention, self._requests.rollback_before = True, before_step

    def exclude_iteration(self, epoch: int, inner_iter: int) -> None:
        """Leave out the batches of one iteration, for the rest of this call of `fit`."""
        self._requests.excluded.add((epoch, inner_iter))

    def score_checkpoint(self, metric: str, mode: str, value: float) -> None:
        """Give this step's checkpoint the score by which the best are kept."""
        score = {"metric": metric, "mode": mode, "value": float(value), "step": self.step}
        self._state.progress.score = score

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a committed checkpoint in `work_dir`, oldest first."""
        return [] if self.work_dir is None else Store(self.work_dir / "checkpoints").steps()

    # Metrics and probes

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers or scalar tensors. Tensors stay on the device until they are read."""
        self._state.log(values)

    def probe(self, name: str, value: Any) -> None:
        """Offer any value to the hooks that override `on_probe`. Nothing is copied."""
        self._dispatcher.fire("on_probe", name, value)

    # Weights

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """NumPy copies of the parameters and buffers, by name."""
        return self.to_numpy(self._engine.weights.tensors())  # type: ignore[no-any-return]

    def copy_weights(self) -> dict[str, Any]:
        """Native copies of the parameters and buffers, which stay on the device."""
        return self._state.weights.copy()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite some or all weights with arrays or native tensors."""
        self._state.weights.overwrite(weights)

    def evaluate_with(self, weights: Mapping[str, Any]) -> None:
        """From `before_val_epoch` or `before_predict_epoch`: use `weights` for this pass only."""
        if self.mode == "train":
            raise ConfigError("evaluate_with belongs in before_val_epoch or before_predict_epoch.")
        self._state.weights.stand_in(weights)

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

        It also reads what cpu, modelscope, scepter and `paddle.Model.save` have written.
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
        return self.to_numpy(self._optimizers.in_update("gradients").gradients())  # type: ignore[no-any-return]

    def grad_norm(self) -> float:
        """The L2 norm over all gradients."""
        return self._optimizers.in_update("grad_norm").grad_norm()

    def skip_update(self) -> None:
        """Leave the weights and the optimizer as they are in this iteration, on all ranks."""
        self._optimizers.in_update("skip_update")
        self._optimizers.skip_requested = True

    def configure_update(self, options: UpdateOptions) -> None:
        """From `after_init`: set how updates are made, as `BackwardHook` does."""
        if self.task is not None:
            raise ConfigError("configure_update belongs in after_init, before any run.")
        self._optimizers.configure(options)

    def configure_checkpoints(self, policy: CheckpointPolicy) -> None:
        """From `after_init`: set how checkpoints are kept, as `CheckpointHook` does."""
        self._state.checkpoint_policy = policy

    # Learning rates

    def set_lr_factor(self, owner: Hook, factor: float | Sequence[float] | None) -> None:
        """Set `owner`'s factor on the learning rate, or None. The factors of all hooks multiply.

        One number applies to every optimizer; a list has one for each group of the main one.
        """
        if isinstance(factor, list | tuple):
            self._optimizers.main_rates().set_factor(owner.name, [float(it) for it in factor])
        else:
            for rates in self._optimizers.rates.values():
                rates.set_factor(owner.name, None if factor is None else float(factor))  # type: ignore[arg-type]

    def get_base_lrs(self) -> list[float]:
        """Each group's rate before any factor; empty if the optimizer hides it."""
        return self._optimizers.main_rates().base()

    def set_base_lrs(self, rates: float | Sequence[float]) -> None:
        self._optimizers.main_rates().set_base(rates)

    def adapt_scheduler(self, scheduler: Any = None) -> Scheduler | None:
        """Wrap a native scheduler, or else the optimizer's own, to work on the base rates."""
        if scheduler is None and MAIN not in self._optimizers.steps:
            return None
        adapted = self._optimizers.main().scheduler(scheduler)
        return None if adapted is None else NativeScheduler(adapted, self._optimizers.main_rates())

    # The device

    def to_numpy(self, value: Any) -> Any:
        """Copy the native tensors in a nested value to NumPy arrays."""
        return on_host(value, self._engine.tensors)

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
