"""What the Lightning and transformers bridges share: one run of hooks, from opening to close."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

from hookcore import ConfigError, Driver, Hook, NonFiniteError
from hookcore._data.batches import map_batch
from hookcore._data.random_state import RandomState
from hookcore._data.sizes import leading_size
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.hooks import ModelEmaHook

Position = tuple[int, int, int]
"""The host's step, its finished epochs, and the iterations done in the present one."""


@contextmanager
def patched(owner: Any, method: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """For a while, this one object has `wrap(method)` in the place of its method."""
    original, was_own = getattr(owner, method), method in vars(owner)
    setattr(owner, method, wrap(original))
    try:
        yield
    finally:
        setattr(owner, method, original) if was_own else delattr(owner, method)


class Trainers:
    """Builds a callback's trainer, and anew when the host has another model or optimizer."""

    def __init__(self, hooks: Iterable[Hook], **options: Any) -> None:
        if isinstance(hooks, str | dict) or not isinstance(hooks, Iterable):
            raise ConfigError(f"hooks must be a list of hooks, not {hooks!r}. Write [...].")
        self._options = {"hooks": list(hooks), **options}
        self._built_for: list[Any] = []
        self.current: HostedTrainer | None = None

    def latest(self) -> HostedTrainer:
        if self.current is None:
            raise ConfigError(
                "HookCallback has a trainer only once the host has run it in this process."
            )
        return self.current

    def get(self, model: Any, optimizers: Sequence[Any] | None, **options: Any) -> HostedTrainer:
        """Without `optimizers`, any trainer of this model will do."""
        wanted = [model, *(optimizers or ())]
        known = self._built_for[: 1 if optimizers is None else None]
        if self.current is None or list(map(id, known)) != list(map(id, wanted)):
            options.update({name: it for name, it in self._options.items() if it is not None})
            self.current = HostedTrainer(model, optimizers or (), **options)
            self._built_for = wanted
        return self.current


class Bridge:
    """One call of the host. A subclass tells `run` what the host does."""

    run: Driver

    def __init__(self, trainer: HostedTrainer) -> None:
        self.trainer = trainer
        self.random = RandomState(trainer.hosted.random)
        self.patches, self._session = ExitStack(), ExitStack()
        self.is_open = self.in_iter = self.in_pass = False
        self.shows_gradients = self.may_edit_batches = False
        self._pass_began = 0.0
        self.in_boundary = self.surrounds_step = False
        self._skipped_at: int | None = None
        self.has_closure = False
        """Whether the user's code runs within the step. The subclass then applies the factors."""
        self._before_draws: Any = None
        self._sized_by: Any = ()
        self._size = -1

    # For subclasses

    def evaluate_in_host(self) -> None:
        raise NotImplementedError

    def save_in_host(self) -> None:
        raise NotImplementedError

    def stop_host(self) -> None:
        raise NotImplementedError

    def send_logs(self, *, now: bool) -> None:
        """Give the host `trainer.unsent`. Unless `now`, it may wait for the host's interval."""
        raise NotImplementedError

    # Opening and closing

    def open(self, task: str) -> None:
        """For an evaluation or a prediction by itself."""
        self.run = self._session.enter_context(self.trainer.drive(task=task))
        self.is_open = True

    def open_fit(self, saved: Any, position: Position, val_data: Any, **limits: Any) -> None:
        """`saved` is what `state` gave for the host's checkpoint, if it has that."""
        trainer = self.trainer
        resume: Any = position[0] > 0 and {"position": position}
        if saved is not None:
            resume = _loaded(saved, trainer.rank)
        trainer.rates.load_state_dict({"factors": {}, "used": None})
        trainer.owes_evaluation = trainer.is_at_last_batch = False
        trainer.evaluated_at = None
        self.shows_gradients = limits.pop("before_update") and trainer.has_stage("before_update")
        self.run = trainer.drive(
            val_data,
            resume=resume,
            evaluate=None if val_data is None else self._evaluate,
            before_update=self.shows_gradients,
            save=self._save,
            signals=False,
            seeding=False,
            **limits,
        )
        self.is_open = True  # entering may evaluate and save already
        self._session.enter_context(self.run)
        self.may_edit_batches = trainer.has_stage("before_train_iter")

    def settle(self) -> None:
        """After `open_fit`: make the evaluation that the saved step had not had yet."""
        if self.trainer.owes_evaluation:
            self.trainer.request_eval()
        if not self.run.is_over:
            self.run.boundary()
        self.trainer.owes_evaluation = False
        if self.run.is_over:
            self.stop_host()

    def close(self, error: BaseException | None = None) -> None:
        if isinstance(error, NonFiniteError):
            error.add_note(
                "With HookCallback those three are not available. A hook can leave out such an "
                "update: call trainer.skip_update() in before_update."
            )
        with self.patches:
            try:
                if error is None:
                    self._session.close()
                    self.send_logs(now=True)
                else:
                    self._session.__exit__(type(error), error, error.__traceback__)
            finally:
                self.is_open = self.in_pass = self.trainer.hosted.weights.is_hosts_pass = False
                self.trainer.rates.restore()

    # Training

    def samples_in(self, batch: Any) -> int:
        """`leading_size`, which is found anew only when the size of one part has changed."""
        try:
            if self._size > 0 and batch[self._sized_by].shape[0] == self._size:
                return self._size
        except (LookupError, TypeError, AttributeError):
            pass
        size, self._sized_by, self._size = leading_size(batch), (), -1
        if type(size) is int and isinstance(batch, dict | tuple | list):  # not if it is in doubt
            for key, part in batch.items() if isinstance(batch, dict) else enumerate(batch):
                if isinstance(part, torch.Tensor) and part.shape[:1] == (size,):
                    self._sized_by, self._size = key, size
        return size

    def surround_step(self, owner: Any, method: str) -> None:
        """From now on, the optimizer's step has the hooks' factors, and an overflow is counted."""
        self.surrounds_step = True
        self.patches.enter_context(patched(owner, method, partial(partial, self._step_optimizer)))

    def _step_optimizer(self, step: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self.trainer
        scale = trainer.loss_scale
        if not self.has_closure:
            trainer.rates.apply()
        result = step(*arguments, **options)
        trainer.rates.restore()
        if trainer.loss_scale < scale:
            self.count_skipped()
        return result

    def before_update(self) -> None:
        if not self.run.before_update():
            self._skipped_at = self.trainer.step
            # PyTorch's optimizers pass over a parameter that has no gradient.
            self.trainer.hosted.main_step.zero_gradients()  # type: ignore[union-attr]

    def count_skipped(self) -> None:
        """The host has left out this update, which a hook may have skipped as well."""
        if self.trainer.optimizer is not None and self._skipped_at != self.trainer.step:
            self._skipped_at = self.trainer.step
            self.run.note_skipped_update()

    def boundary(self) -> None:
        """Once the host has made its own evaluation and checkpoint of this step."""
        if self.run.is_boundary_due and not self.run.is_over:
            if not self.run.boundary() and self.trainer.stop_reason is not None:
                self.stop_host()
            self.trainer.owes_evaluation = False
        if self.trainer.unsent:
            self.send_logs(now=False)

    def _evaluate(self) -> None:
        if self.trainer.evaluated_at == self.trainer.step:
            return
        # Otherwise the host alone would not have made these draws.
        self._before_draws = None if self.is_hosts_evaluation_due() else self.random.get()
        self.in_boundary = True  # which counts its own time
        self.evaluate_in_host()
        self.in_boundary = False
        self._undo_draws()

    def _undo_draws(self) -> None:
        if self._before_draws is not None:
            self.random.set(self._before_draws)
        self._before_draws = None

    def is_hosts_evaluation_due(self) -> bool:
        """Whether the host saved this step before an evaluation of its own, and now skips that."""
        return False

    def _save(self, _: object) -> None:
        """A run's end is no reason by itself: the user has told the host when to save."""
        trainer = self.trainer
        is_wanted = self.run.was_save_requested or any(
            it.owns == "the checkpoints" for it in trainer.hooks
        )
        trainer.owes_evaluation = False
        if any(trainer.all_gather(is_wanted)):
            self.save_in_host()

    def state(self, *, of_all_ranks: bool = True) -> dict[str, Any]:
        """Only text and tensors, which `torch.load(weights_only=True)` takes."""
        self._undo_draws()  # the host may save from the end of an evaluation that we asked for
        state = self.run.portable_state()
        own = _storable(state["own"])
        every = self.trainer.all_gather(own) if of_all_ranks else [own]
        return {**state, "shared": _storable(state["shared"]), "own": every}

    # Passes

    def begin_pass(self, mode: str, name: str, length: int | None) -> None:
        weights = self.trainer.hosted.weights
        self._pass_began, self.in_pass, weights.is_hosts_pass = perf_counter(), True, True
        self.run.begin_pass(mode, name=name, length=length)
        weights.is_hosts_pass = False

    def end_pass(self, results: Mapping[str, float] | None = None) -> dict[str, float]:
        trainer = self.trainer
        means, self.in_pass = self.run.end_pass(results), False
        if trainer.task == "fit" and not self.in_boundary:
            trainer.clock.paused_seconds += perf_counter() - self._pass_began
        return means

    def note_evaluation(self) -> None:
        self.trainer.evaluated_at, self.trainer.owes_evaluation = self.trainer.step, False


def has_tensor_rate(optimizer: Any) -> bool:
    return any(isinstance(it.get("lr"), torch.Tensor) for it in optimizer.param_groups)


def without_padding(outputs: Any, size: int, real: int) -> Any:
    """Cut off the samples that a distributed sampler has repeated to fill the last batch."""
    return map_batch(
        lambda it: it[:real] if tuple(getattr(it, "shape", ()))[:1] == (size,) else it, outputs
    )


def _storable(half: dict[str, Any]) -> dict[str, Any]:
    archive = io.BytesIO()
    np.savez(archive, **half["arrays"])
    return {
        "json": half["json"],
        "arrays": torch.frombuffer(bytearray(archive.getbuffer()), dtype=torch.uint8),
        # Copies, since the host may write them on another thread.
        "tensors": {key: it.detach().to("cpu", copy=True) for key, it in half["tensors"].items()},
    }


def take_what_was_evaluated(trainer: HostedTrainer, saved: Any) -> None:
    """The host has loaded a checkpoint to evaluate it. If its score was an average's, take that.

    Either way no average of later weights stands in for these.
    """
    averaging = [it for it in trainer.hooks if isinstance(it, ModelEmaHook) and it.evaluate]
    states = trainer.hook_states_in(_loaded(saved, 0)) if saved and averaging else {}
    averages = [states[it.name]["averaged weights"] for it in averaging if it.name in states]
    trainer.set_weights(next(filter(None, averages), {}))


def _loaded(saved: Mapping[str, Any], rank: int) -> dict[str, Any]:
    def half(stored: Mapping[str, Any]) -> dict[str, Any]:
        with np.load(io.BytesIO(stored["arrays"].cpu().numpy()), allow_pickle=False) as archive:
            return {**stored, "arrays": dict(archive)}

    own = saved["own"][rank % len(saved["own"])]
    return {**saved, "shared": half(saved["shared"]), "own": half(own)}
