"""Turning what a host does into the hooks' stages, and the hooks' requests into calls of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from hookcore._contracts.errors import NonFiniteError
from hookcore._contracts.host import Concern, Host
from hookcore._contracts.options import UpdateOptions
from hookcore._run.driven import Place
from hookcore._run.driver import Driver
from hookcore._run.run import run_of
from hookcore._state.optimizers import MAIN
from hookcore._state.run_state import RunState
from hookcore._trainer import BaseTrainer
from hookcore.hosts._checkpoints import RequestedCheckpoints

T = TypeVar("T")


class Bridge:
    """One run of the hooks, from opening to close. `Trainers.bridge` makes one.

    It adds to `run`, the `Driver`, what all hosts need. A host that owns the data reports each
    iteration here; one that does not takes its batches from `run.next_iter`.
    """

    run: Driver

    def __init__(self, host: Host, trainer: BaseTrainer, kept: dict[str, Any]) -> None:
        self.host, self.trainer, self._kept = host, trainer, kept
        self._state, self._hooks = run_of(trainer).state, run_of(trainer).hooks
        self._hosting, self._progress = self._state.hosting, self._state.progress
        self._hosting.host, self.engine = host, self._state.engine
        self.patches, self._session = ExitStack(), ExitStack()
        """`patches` is closed with the run."""
        self.shows_gradients = False
        """Whether a hook waits for `before_update`."""
        self.is_serving = False
        """Whether the host is evaluating or saving because a hook has asked."""
        self._rates = self._state.optimizers.rates.get(MAIN)
        self._skipped_at: int | None = None
        self._pass_began = 0.0
        self._rng_before: Any = None
        self._is_hosts_evaluation = False
        self._latest_checkpoint: str | None = None

    def kept(self, name: str, make: Callable[[], T]) -> T:
        """An object that lasts as long as the trainer, and is saved with the hooks' state."""
        if name not in self._kept:
            self._kept[name] = make()
            self.trainer.register_state(name, self._kept[name], per_rank=True)
        return self._kept[name]  # type: ignore[no-any-return]

    # Where the run is

    @property
    def _place(self) -> Place:
        return self.run.place if hasattr(self, "run") else Place.OUTSIDE

    @property
    def is_open(self) -> bool:
        return self._place is not Place.OUTSIDE

    @property
    def in_iter(self) -> bool:
        """Whether a training iteration has begun and not ended."""
        return self._place is Place.ITERATION

    @property
    def in_pass(self) -> bool:
        return self._place in (Place.PASS, Place.BATCH_OF_PASS)

    @property
    def in_epoch(self) -> bool:
        return self._progress.in_epoch

    @property
    def finished_epochs(self) -> int:
        return self._progress.finished_epochs

    @property
    def evaluated_step(self) -> int | None:
        """The latest step at which the validation data has been evaluated."""
        return self._progress.evaluated_step

    @property
    def is_evaluation_requested(self) -> bool:
        return self._state.requests.evaluation and self.evaluated_step != self._progress.step

    # What the hooks want

    def has_stage(self, stage: str) -> bool:
        return bool(self._hooks.calls[stage])

    @property
    def wants_all_outputs(self) -> bool:
        """Whether a hook reads more of a training step's outputs than the scalars."""
        return self._state.optimizers.keeps_outputs

    # Opening and closing

    def open(self, task: str) -> None:
        """For "evaluate" or "predict" by itself."""
        self.run = self.trainer.drive(task=task)
        self._session.enter_context(self.run)

    def open_fit(
        self,
        val_data: Any,
        *,
        saved: Mapping[str, Any] | None = None,
        position: tuple[int, int, int] = (0, 0, 0),
        accumulate: int = 1,
        before_update: bool = True,
        **options: Any,
    ) -> None:
        """Start training. `options` are those of `drive`.

        If the host owns the checkpoints, `saved` is what `state` gave for the one that it has
        loaded, and `position` its step, its completed epochs and the iterations done in this one.
        Unless it owns the data, `run.next_iter` gives `accumulate` batches at a time.
        `before_update` is False for a host that cannot show its gradients.
        """
        if Concern.CHECKPOINTS in self.host.owns:
            self._saved = self.kept("the host", lambda: _SavedState(self._state))
            self._saved.reset()
            self._hosting.save = self._save
            options["resume"] = saved or (position[0] > 0 and {"position": position})
        self._state.optimizers.configure(UpdateOptions(accumulate))
        self.shows_gradients = before_update and self.has_stage("before_update")
        evaluate = None if val_data is None else self._evaluate
        self.run = self.trainer.drive(
            val_data, evaluate=evaluate, before_update=self.shows_gradients, **options
        )
        self._session.enter_context(self.run)  # which may evaluate and save already

    def settle(self, *, is_evaluation_due: bool = False) -> None:
        """After `open_fit` from a host's checkpoint, run the evaluation that its step still lacks.

        `is_evaluation_due` says that the host saved just before one of its own, and skips that.
        """
        if self._saved.owes_evaluation or is_evaluation_due:
            self.trainer.request_eval()
        self._is_hosts_evaluation = is_evaluation_due
        if not self.run.is_over:
            self.run.boundary()
        self._is_hosts_evaluation = self._saved.owes_evaluation = False
        if self.run.is_over:
            self.host.stop()

    def close(self, error: BaseException | None = None) -> None:
        """End the run, with `on_error` if there is an error, and undo the patches."""
        if isinstance(error, NonFiniteError) and self.is_open:
            error.add_note(
                f"In {self.host.name} a hook can leave out such an update: call "
                "trainer.skip_update() in before_update."
            )
        with self.patches:
            self.end_step()
            if error is None:
                with self._session:
                    if self.is_open and self.trainer.is_paused and not self.run.is_over:
                        self.run.boundary()  # leaving the block would finish the run
                self.send_logs()
            else:
                self._session.__exit__(type(error), error, error.__traceback__)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Calls `close`, whichever way the block is left."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
        self.close()

    # Training

    def skip_to_epoch(self, epoch: int) -> None:
        """The host has been told to begin with this one. A run that is further stays there."""
        if not self.in_epoch and epoch > self._progress.finished_epochs:
            self._progress.finished_epochs = self._progress.epoch = epoch

    def begin_epoch(self) -> None:
        self.forget_used_rates()
        self._state.phase.is_epochs_last = False
        self.run.begin_epoch()

    def end_epoch(self) -> None:
        self.run.end_epoch(boundary=False)

    def begin_iter(self, batches: list[Any]) -> None:
        """Afterwards `trainer.batches` has the batches to train on, which a hook may replace."""
        self.forget_used_rates()
        self.run.begin_iter(batches=batches)

    def take_back_iter(self, **limits: int | None) -> None:
        """The host will try the iteration that has failed again, with other `max_epochs`,
        `max_iters` and `iters_per_epoch`."""
        self.end_step()
        self.run.abandon()
        vars(self._progress).update(limits)

    def note_last_batch(self) -> None:
        """The batch that is next, or that is being trained on, is the last of its epoch."""
        self._state.phase.is_epochs_last = True

    def record(self, outputs: Any, samples: int | None = None) -> None:
        """Report one batch, in training or in a pass, as to `run.record`."""
        self.run.record(outputs, samples=samples)

    def before_update(self) -> bool:
        """As `run.before_update`. False if a hook wants no update."""
        if not (goes_ahead := self.run.before_update()):
            self._skipped_at = self._progress.step
        return goes_ahead

    def begin_step(self) -> None:
        """Just before the optimizer's step, if the host owns the schedule or the checkpoints.

        The optimizer holds the hooks' factors only until `end_step`, so that no scheduler
        compounds one, and none is in the host's checkpoint.
        """
        if self._rates is not None:
            self._rates.begin_step()

    def end_step(self) -> None:
        if self._rates is not None:
            self._rates.end_step()

    def forget_used_rates(self) -> None:
        """Forget the learning rates of the last update. Call it before `run.next_iter` if the host
        owns the schedule."""
        if self._rates is not None:
            self._rates.used = None

    def count_skipped(self, flag: Any = True) -> None:
        """The host has left out this update, which a hook may have skipped as well.

        For a loss scaler, `flag` may be a tensor, which is read only when someone needs the count.
        """
        if self._rates is not None and self._skipped_at != self._progress.step:
            if flag is True:
                self._skipped_at = self._progress.step
            self._state.optimizers.count_skipped(flag)
            self._state.metrics.excuse(self._progress.step + 1)

    def end_iter(self) -> None:
        self.run.end_iter(boundary=False)

    def boundary(self, *, always: bool = False) -> None:
        """Carry out the hooks' requests, once the host has made its own evaluation and checkpoint
        of this step. Pass `always` at an epoch's end, where a limit may have been reached."""
        is_due = (always or self.run.is_boundary_due) and not self.run.is_over
        if is_due and not self.run.boundary() and self.trainer.stop_reason is not None:
            self.host.stop()
        self.send_logs()

    # Logs

    def send_logs(self) -> None:
        """Give the host what hooks have logged."""
        if values := self._hosting.unsent:
            self._hosting.unsent = {}
            self.host.log(values)

    def take_unsent(self, names: Any) -> list[str]:
        """Those of `names` that hooks have logged. The host sends them with its own."""
        unsent = self._hosting.unsent
        return [name for name in names if unsent.pop(name, None) is not None]

    def record_values(self, values: Mapping[str, Any]) -> None:
        """Values of the host's that belong to the pass or the epoch that is about to end."""
        self._state.log(values)

    def after_host_log(self, values: Mapping[str, Any]) -> None:
        """The host has logged these between two iterations. They have their full names."""
        metrics = self._state.metrics
        metrics.log({k: it for k, it in values.items() if not metrics.is_averaged(k)}, "host")
        with self._state.random.forked():
            self._hooks.fire("after_host_log")

    # Evaluation and prediction

    def begin_pass(self, mode: str, name: str, length: int | None, data: Any = None) -> None:
        self._pass_began = perf_counter()
        self.run.begin_pass(mode, name=name, length=length, data=data)

    def end_batch(self, outputs: Any, samples: int | None = None) -> None:
        """Report and end a batch of a pass. In an evaluation, hooks get no outputs of one without
        `samples` of its own, which a sampler has filled with repeats."""
        if samples == 0 and self.trainer.mode == "val":
            self.run.place = Place.PASS
        else:
            self.run.record(outputs, samples=samples)
            self.run.end_iter()

    def end_pass(self, results: Mapping[str, float] | None = None) -> dict[str, float]:
        """`results` are the host's own figures. Returns them with those of the hooks."""
        means = self.run.end_pass(results)
        if self.trainer.task == "fit" and not self.is_serving:  # a boundary counts its own time
            self.trainer.clock.paused_seconds += perf_counter() - self._pass_began
        return means

    def note_evaluation(self) -> None:
        """This step has its evaluation, whatever the names of the sets."""
        self._progress.evaluated_step = self._progress.step

    def hold_modes(self, modes: dict[str, bool] | None) -> None:
        """Until None is given, checkpoints get these in the place of the layers' present modes."""
        self._hosting.training_modes = modes

    def _evaluate(self) -> None:
        if Concern.SEEDING in self.host.owns and not self._is_hosts_evaluation:
            self._rng_before = self._state.random.get()  # the host alone would not draw here
        with self._serving():
            self.host.evaluate()
        self._undo_draws()

    def keep_draws(self) -> None:
        """Keep the RNG state that this evaluation leaves. Call it within `Host.evaluate` if the
        host would also evaluate here without hooks."""
        self._rng_before = None

    def _undo_draws(self) -> None:
        if self._rng_before is not None:
            self._state.random.set(self._rng_before)
        self._rng_before = None

    @contextmanager
    def _serving(self) -> Iterator[None]:
        before, self.is_serving = self.is_serving, True
        try:
            yield
        finally:
            self.is_serving = before

    # The host's checkpoints

    def state(self) -> dict[str, Any]:
        """For each checkpoint that the host writes: `run.portable_state`."""
        self._undo_draws()  # the host may save from the end of an evaluation that a hook asked for
        return self.run.portable_state()

    def saving(self) -> AbstractContextManager[None]:
        """Surrounds the host's writing of a checkpoint, so that its time counts as that."""
        return self._progress.spent.on("checkpoint")

    def after_checkpoint(self, path: str) -> None:
        """The host has written a checkpoint that has `state`."""
        if not self.is_serving:
            self._saved.requested.release(path)
        self._latest_checkpoint = path
        self.run.after_checkpoint(path if "://" in path else Path(path))

    def _save(self) -> None:
        """A run's end is no reason by itself: the user has told the host when to save."""
        trainer, requested = self.trainer, self._saved.requested
        has_policy = any(it.owns == "the checkpoints" for it in trainer.hooks)
        is_wanted = any(trainer.all_gather(self.run.was_save_requested or has_policy))
        if not is_wanted or (path := self.host.checkpoint_path()) is None:
            return
        is_this_runs = path == self._latest_checkpoint or trainer.step == trainer.resume_step
        requested.claim(path, is_this_runs=is_this_runs, is_main=trainer.is_main)
        trainer.barrier()
        with self._serving():
            self.host.save(path)
        if has_policy and (keep := self._state.checkpoint_policy.keep):
            requested.prune(keep, self.host, is_main=trainer.is_main)


class _SavedState:
    """What a run in a host saves besides the state of any run."""

    def __init__(self, state: RunState) -> None:
        self._requests, self._progress = state.requests, state.progress
        self.reset()

    def reset(self) -> None:
        self.owes_evaluation, self.requested = False, RequestedCheckpoints()

    def state_dict(self) -> dict[str, Any]:
        # The host may save before the hooks' requests of that step are served.
        is_evaluated = self._progress.evaluated_step == self._progress.step
        owes = (self.owes_evaluation or self._requests.evaluation) and not is_evaluated
        return {"owes evaluation": owes, "requested checkpoints": list(self.requested.paths)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owes_evaluation = state["owes evaluation"]
        self.requested.paths = list(state.get("requested checkpoints", ()))
