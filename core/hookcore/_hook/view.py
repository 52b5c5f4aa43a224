"""The trainer as hooks see it: where the run is, and what they can ask of it."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hookcore._checkpoint.retention import best_first
from hookcore._checkpoint.store import Store
from hookcore._contracts.errors import (
    ConfigError,
    one_of,
    real_number,
    whole_number,
)
from hookcore._contracts.host import Concern, Host
from hookcore._contracts.options import CheckpointPolicy, UpdateOptions, given
from hookcore._contracts.protocols import Replayable
from hookcore._hook.dispatch import Dispatcher
from hookcore._hook.steering import Steering
from hookcore._state.optimizers import MAIN
from hookcore._state.rates import NativeScheduler

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Profiler, Scheduler
    from hookcore._hook.base import Hook
    from hookcore._state.history import History
    from hookcore._state.metrics import Metrics
    from hookcore._state.progress import Clock
    from hookcore._state.run_state import RunState

T = TypeVar("T")
Options = TypeVar("Options", UpdateOptions, CheckpointPolicy)


def _view(path: str, doc: str) -> Any:
    """An attribute that one of the owners holds. Reading it makes no Python call."""
    return property(attrgetter(f"_state.{path}"), doc=doc)


class TrainerView(Steering):
    """The part of every `Trainer` that is meant for hooks. Read the counters; do not set them."""

    hooks: tuple[Hook, ...]
    """The hooks, default ones included, in the order in which they run."""

    step: int = _view("progress.step", "The number of completed iterations.")
    iter: int = _view("progress.iter", "The index of the current iteration, from 0.")
    epoch: int = _view("progress.epoch", "The index of the current epoch, from 0.")
    finished_epochs: int = _view("progress.finished_epochs", "The number of completed epochs.")
    epoch_start_step: int = _view(
        "progress.epoch_start_step", "The value of `step` when this epoch began."
    )
    resume_step: int | None = _view(
        "progress.resume_step", "The step from which this `fit` resumed, if it did."
    )
    has_new_course: bool = _view(
        "progress.has_new_course", "Whether the run resumed with changed settings or weights."
    )
    eval_batches: int | None = _view(
        "phase.length", "This rank's number of batches in this evaluation or prediction, if known."
    )
    max_epochs: int | None = _view("progress.max_epochs", "The limit on epochs given to `fit`.")
    max_iters: int | None = _view("progress.max_iters", "The limit on iterations given to `fit`.")
    clock: Clock = _view("progress.clock", "The time that the run has taken.")
    task: str | None = _view("phase.task", 'The running call: "fit", "evaluate" or "predict".')
    mode: str = _view("phase.mode", 'What is running now: "train", "val" or "predict".')
    eval_name: str = _view("phase.eval_name", "The prefix of the current evaluation's metrics.")
    is_trial: bool = _view("phase.is_trial", "True in `dry_run`, `find_lr` and `replay`.")
    stop_reason: str | None = _view("requests.stop_reason", "Why a hook has stopped the run.")
    is_paused: bool = _view(
        "requests.is_paused", "Whether the stop is a pause, which the next `fit` continues."
    )
    rollback_before: int | None = _view(
        "requests.rollback_before", "The `before_step` of a requested rollback, if there is one."
    )
    rolled_back_from: int | None = _view(
        "requests.rolled_back_from", "While a rollback restores the run, the step it had reached."
    )
    train_data: Any = _view("data.train", "The training data given to `fit`.")
    val_data: Any = _view("data.val", "The validation data given to `fit`.")
    config: dict[str, Any] | None = _view(
        "config", "The trainer's `config` as plain data, with secrets masked."
    )
    run_id: str | None = _view(
        "identity.run_id", "The run's ID. It is made at step 0, and kept by every resume."
    )
    seed: int | None = _view("seed", "The seed given to the trainer.")
    host: Host | None = _view(
        "hosting.host", "The trainer that the hooks run inside, such as Lightning, if any."
    )

    def __init__(self, state: RunState, work_dir: Path | None, *, time_hooks: bool) -> None:
        super().__init__(state)
        self._requests, self._phase = state.requests, state.phase
        self._dispatcher = Dispatcher(self, self.hooks, timed=time_hooks)
        self.backend, self.device = self._engine.name, self._engine.tensors.device
        self.rank, self.world_size = self._engine.ranks.rank, self._engine.ranks.world_size
        shares = self._engine.data_ranks
        self.data_rank, self.data_world_size = shares.rank, shares.world_size
        self.is_main, self.work_dir = self.rank == 0, work_dir
        self.metrics: Metrics = state.metrics

    @property
    def inner_iter(self) -> int:
        """The index of the iteration in its epoch, or of the batch in an evaluation or
        prediction."""
        phase = self._state.phase
        return self._state.progress.inner_iter if phase.mode == "train" else phase.index

    @property
    def history(self) -> History:
        """The `History` that `fit` will return, as recorded so far."""
        return self._state.progress.history

    @history.setter
    def history(self, history: History) -> None:
        self._state.progress.history = history

    @property
    def iters_per_epoch(self) -> int | None:
        """The number of iterations in an epoch, or None if it is not known. A loop that reads its
        own data may set it for each epoch."""
        return self._state.progress.iters_per_epoch

    @iters_per_epoch.setter
    def iters_per_epoch(self, count: int | None) -> None:
        self._state.progress.iters_per_epoch = count

    def host_owns(self, concern: str) -> bool:
        """Whether the trainer that the hooks run inside, such as Lightning's, does this job itself:
        "checkpoints", "data", "schedule" and so on."""
        return Concern(one_of("The concern", concern, tuple(Concern))) in self._state.hosting.owns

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
        """The framework's own optimizer."""
        return self._optimizers.steps[MAIN].optimizer if MAIN in self._optimizers.steps else None

    @property
    def batches(self) -> list[Any]:
        """All batches of this iteration, which may not be on the device yet."""
        self._phase.was_window_read = True
        return self._phase.batches

    @batches.setter
    def batches(self, batches: list[Any]) -> None:
        self._phase.batches = batches

    @property
    def batch(self) -> Any:
        """The current batch, on the device. With gradient accumulation, the last of `batches`.

        A hook may replace it before the iteration.
        """
        if not (batches := self._phase.batches):
            return None
        if Concern.DATA not in self._state.hosting.owns:
            batches[-1] = self._engine.tensors.to_device(batches[-1])
        return batches[-1]

    @batch.setter
    def batch(self, batch: Any) -> None:
        self._phase.batches[-1] = batch

    @property
    def outputs(self) -> Any:
        """What the model step returned for `batch`: a dict of native values, or any prediction."""
        step = self._optimizers.updating or self._optimizers.steps.get(MAIN)
        own = self._state.phase.outputs
        if self.mode != "train" or step is None:
            return own
        return {**step.outputs(), **own} if own else step.outputs()

    @property
    def all_outputs(self) -> list[Any]:
        """The `outputs` for each of this rank's `batches`. It needs `keep_all_outputs`."""
        step, reported = self._optimizers.steps.get(MAIN), self._phase.reported
        if self.mode != "train" or reported is None:
            return [self.outputs]
        own = step.window_outputs() if step else []
        return (
            [{**it, **reported[-1]} for it in own]
            if len(own) == 1 and reported
            else own or list(reported)
        )

    def keep_all_outputs(self) -> None:
        """Keep every batch's outputs during gradient accumulation. Call it in `after_init`."""
        self._phase.reported, self._optimizers.keeps_outputs = [], True
        for step in self._optimizers.steps.values():
            step.keep_window_outputs()

    @property
    def updates(self) -> int:
        """The number of completed iterations, not counting those whose update was skipped."""
        return self.step - self._optimizers.skipped()

    @property
    def total_iters(self) -> int | None:
        """The number of iterations that the limits allow, if it is known."""
        return self._state.progress.total_iters()

    @property
    def lr(self) -> float | None:
        """The first parameter group's current learning rate; None if the optimizer hides it."""
        return self._optimizers.rates[MAIN].lr() if MAIN in self._optimizers.rates else None

    @property
    def loss_scale(self) -> float:
        """The current loss scale in fp16 mixed precision, and 1 at other precisions."""
        return (self.host and self.host.loss_scale()) or self._optimizers.main().loss_scale()

    def data_exhausted(self, *, train: bool = False) -> bool:
        """Whether the current epoch, evaluation or prediction has no more batches. With `train`,
        whether the training epoch has none."""
        if self.mode != "train" and not train:
            return self._state.phase.is_last_batch()
        return self._state.is_epoch_exhausted()

    # Requests, which the loop serves at the next boundary, on all ranks alike

    def request_eval(self) -> None:
        """Ask for an evaluation on `val_data`, unless this step has already had one."""
        self._note_request("request_eval")
        self._requests.evaluation = True

    def request_checkpoint(self, *, planned: bool = True) -> None:
        """Ask for a checkpoint of this step. Pass `planned=False` if an uninterrupted run would not
        save here, as before a time limit: a rollback then skips that checkpoint."""
        self._note_request("request_checkpoint")
        if not self._requests.is_too_late:
            self._requests.checkpoint = True
            self._requests.is_planned |= bool(planned)

    def request_stop(self, reason: str = "a hook asked for it", *, pause: bool = False) -> None:
        """Ask the run to end normally. The first reason given becomes `stop_reason`.

        `pause` ends only this call of `fit`. It saves without a last evaluation, so that the next
        call continues as if the run had not been interrupted.
        """
        self._note_request("request_stop")
        self._requests.stop(str(reason) or "a hook asked for it", pause=bool(pause))

    def request_rollback(self, before_step: int) -> None:
        """Restore the newest checkpoint from before `before_step`, and drop other requests."""
        self._state.hosting.refuse("rollback")
        step = whole_number("request_rollback's before_step", before_step, minimum=0)
        self._note_request("request_rollback")
        earlier = self._requests.rollback_before
        self._requests.rollback_before = step if earlier is None else min(step, earlier)

    def _note_request(self, tool: str) -> None:
        self._requests.attention = True
        if self.task is None:
            raise ConfigError(
                f"trainer.{tool}() works only during a run, from before_run on. Outside one, use "
                "trainer.save_weights or trainer.evaluate."
            )
        is_lost = self.task == "fit" and self._requests.is_too_late and self.mode == "train"
        if is_lost and tool in ("request_checkpoint", "request_rollback"):
            self._requests.too_late = tool

    def exclude_iteration(self, epoch: int, inner_iter: int) -> None:
        """Skip the batches of one iteration, for the rest of this call of `fit`."""
        self._state.hosting.refuse("rollback")
        epoch = whole_number("exclude_iteration's epoch", epoch, minimum=0)
        inner_iter = whole_number("exclude_iteration's inner_iter", inner_iter, minimum=0)
        self._requests.excluded.add((epoch, inner_iter))

    def score_checkpoint(self, metric: str, mode: str, value: float) -> None:
        """Give this step's checkpoint the score by which the best are kept."""
        self._state.hosting.refuse("checkpoint options")
        one_of("score_checkpoint's mode", mode, ("min", "max"))
        if not isinstance(metric, str):
            raise ConfigError(f"score_checkpoint's metric must be a name, not {metric!r}.")
        earlier = self._state.progress.score
        if earlier and earlier["step"] == self.step and earlier["metric"] != metric:
            raise ConfigError(
                f"A checkpoint has one score, and step {self.step} has been given "
                f"{earlier['metric']!r} and {metric!r}. Let only one hook score checkpoints."
            )
        score = {"metric": metric, "mode": mode, "value": float(value), "step": self.step}
        if version := self.data_version(metric):
            score["data version"] = version
        self._state.progress.score = score | self._state.weights.lender()

    def data_version(self, metric: str) -> int:
        """How many times the run has continued with different validation data for `metric`. The
        metric's values are comparable only within one version."""
        return self._state.identity.data_version(metric)

    @property
    def best_checkpoint(self) -> Path | None:
        """The committed checkpoint in `work_dir` that has the best score, if any has one."""
        store = (
            not self.host_owns("checkpoints")
            and self.work_dir
            and Store(self.work_dir / "checkpoints")
        )
        return next(map(store.path, best_first(store.manifests())), None) if store else None

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a committed checkpoint in `work_dir`, oldest first."""
        self._state.hosting.refuse("checkpoint options")
        return [] if self.work_dir is None else Store(self.work_dir / "checkpoints").steps()

    def wait_for_checkpoint(self) -> None:
        """Wait until a checkpoint that is being written is complete. Call it on all ranks."""
        self._state.join_write()
        self.barrier()

    # Metrics and probes

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers or scalar tensors. Tensors stay on the device until they are read."""
        kept, hosting = self._state.log(values), self._state.hosting
        if Concern.LOGS in hosting.owns:
            hosting.unsent.update(kept)

    def probe(self, name: str, value: Any) -> None:
        """Offer any value to the hooks that override `on_probe`. Nothing is copied."""
        self._dispatcher.fire("on_probe", name, value)

    # Configuration

    def configure_update(self, options: UpdateOptions) -> None:
        """Set the options of the optimizer step, as `BackwardHook` does. Call it in
        `after_init`."""
        if self.task is not None:
            raise ConfigError("configure_update belongs in after_init, before any run.")
        if options != UpdateOptions():
            self._state.hosting.refuse("update options")
        self._optimizers.configure(self._merged("the update", self._optimizers.options, options))

    def configure_checkpoints(self, policy: CheckpointPolicy) -> None:
        """Set how checkpoints are kept, as `CheckpointHook` does. Call it in `after_init`."""
        state = self._state
        if policy.rolls_back:
            state.hosting.refuse("rollback")
        if given(policy).keys() - {"keep", "background", "rolls_back"}:
            state.hosting.refuse("checkpoint options")
        state.checkpoint_policy = self._merged("the checkpoints", state.checkpoint_policy, policy)

    def configure_evaluation(self, *, max_batches: int | None) -> None:
        """Limit `fit`'s evaluations to the first batches of each validation set, counted over all
        ranks, as `EvalHook` does. Call it in `after_init`."""
        if self.task is not None:
            raise ConfigError("configure_evaluation belongs in after_init, before any run.")
        limit = None if max_batches is None else whole_number("max_batches", max_batches)
        self._state.data.max_val_batches = limit

    def _merged(self, what: str, before: Options, now: Options) -> Options:
        """While the trainer is built, each hook adds the options that it gives."""
        if not self._dispatcher.is_building:
            return now
        earlier, own = given(before), given(now)
        for name in earlier.keys() & own.keys():
            if earlier[name] != own[name]:
                raise ConfigError(
                    f"Two hooks configure {what}, and give {name} two values. Set it in one."
                )
        return now._replace(**earlier)

    # Learning rates

    def set_lr_factor(self, owner: Hook, factor: float | Sequence[float] | None) -> None:
        """Set `owner`'s factor on the learning rate; None removes it. All hooks' factors multiply.

        One number applies to every optimizer; a list has one for each parameter group of the main
        optimizer.
        """
        key = self._dispatcher.keys.get(id(owner), owner.name)
        what = f"{key}'s factor on the learning rate"
        if isinstance(factor, list | tuple):
            factors = [real_number(what, float(it), minimum=0) for it in factor]
            self._optimizers.main_rates().set_factor(key, factors)
            return
        number = None if factor is None else float(factor)  # type: ignore[arg-type]
        if number is not None and not 0 <= number < math.inf:
            real_number(what, number, minimum=0)
        for rates in self._optimizers.rates.values():
            rates.set_factor(key, number)

    def get_base_lrs(self) -> list[float]:
        """Each parameter group's learning rate before any factor; empty if the optimizer
        hides it."""
        return self._optimizers.main_rates().base()

    def set_base_lrs(self, rates: float | Sequence[float]) -> None:
        """Set each parameter group's learning rate before any factor."""
        now = self.get_base_lrs()
        if (list(rates) if isinstance(rates, Sequence) else [rates] * len(now)) != now:
            self._state.hosting.refuse("base learning rate")
        self._optimizers.main_rates().set_base(rates)

    def adapt_scheduler(
        self, scheduler: Any = None, *, saves_only: bool = False
    ) -> Scheduler | None:
        """Wrap a native scheduler, or else the optimizer's own, so that it sets the base learning
        rates.

        `saves_only` is for one that the caller steps itself; None if it is not the framework's.
        """
        if saves_only:
            stateful: Any = self._engine.stateful(scheduler)
            return stateful if isinstance(stateful, Replayable) else None  # type: ignore[return-value]
        if scheduler is not None:
            self._state.hosting.refuse("scheduler")
        if scheduler is None and MAIN not in self._optimizers.steps:
            return None
        adapted = self._optimizers.main().scheduler(scheduler)
        return None if adapted is None else NativeScheduler(adapted, self._optimizers.main_rates())

    # The device

    def synchronize(self) -> None:
        """Wait until the device has finished all queued work."""
        self._engine.tensors.synchronize()

    def peak_memory(self) -> int | None:
        """The peak memory use of this rank's accelerator, in bytes; None on a CPU."""
        return self._engine.tensors.peak_memory()

    def accelerator_use(self) -> dict[str, float]:
        """This rank's present "memory_bytes" and, where known, "busy_percent"; empty on a CPU."""
        return self._engine.tensors.accelerator_use()

    def profiler(self, folder: str | os.PathLike[str]) -> Profiler:
        """The framework's own profiler, which writes its trace into `folder` when stopped."""
        return self._engine.profiler(Path(folder))

    # Other ranks: each of these must be called on all of them

    def all_gather(self, value: T, *, by_data_rank: bool = False) -> list[T]:
        """Return every rank's `value`, in rank order. It must be picklable. With `by_data_rank`,
        ranks that work on the same samples give one value between them, so that no sample counts
        twice."""
        return (self._engine.data_ranks if by_data_rank else self._engine.ranks).all_gather(value)

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        return self._engine.ranks.broadcast(value)

    def barrier(self) -> None:
        """Wait until all ranks have reached this call."""
        self._engine.ranks.maximum([0.0])
