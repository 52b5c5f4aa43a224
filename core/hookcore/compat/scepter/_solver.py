"""The solver as scepter's hooks see it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every
from hookcore._run.run import run_of
from hookcore.compat._adapter import first_of
from hookcore.compat._named_files import states_of, weights_of
from hookcore.compat._outputs import FixedDict
from hookcore.compat._view import NotProvided
from hookcore.compat.scepter._probes import Probes
from hookcore.compat.scepter._results import Results, mode_of
from hookcore.hooks import EvalHook


class SolverView(Results):
    called = "solver"
    without_effect = (
        *("_epoch", "_iter", "_mode", "_max_epochs", "_loss", "_num_folds", "_iter_outputs"),
        *("hooks_dict", "num_folds", "use_amp", "run_step_train", "run_step_eval", "run_step_test"),
    )
    num_folds = 1

    def __init__(self, trainer: BaseTrainer) -> None:
        super().__init__(trainer)
        self.scaler = self.resume_from = None
        self.use_fsdp = False
        self.assigned_interval: int | None = None
        self._switched: str | None = None
        self._evaluation = ExitStack()
        self._probes: defaultdict[str | None, Probes] = defaultdict(lambda: Probes(trainer))

    @property
    def mode(self) -> str | None:
        return self._switched or mode_of(self.native)

    def eval_mode(self) -> None:
        """Evaluation mode, without gradients, until `train_mode`."""
        if self.mode == "train":
            self._evaluation.enter_context(self.evaluating())
            self._switched = "eval"

    def train_mode(self) -> None:
        if self.native.mode != "train":
            raise NotProvided("hookcore does not let a hook leave an evaluation by train_mode().")
        self._switched = None
        self._evaluation.close()

    def leave(self) -> None:
        if self._switched and self.native.mode == "train":
            self.train_mode()
            raise ConfigError(
                f"{self._caller.name} has not undone eval_mode(), and hookcore does not train in "
                "evaluation mode. Call solver.train_mode() before the stage returns."
            )

    @property
    def is_train_mode(self) -> bool:
        return self.mode == "train"

    @property
    def is_eval_mode(self) -> bool:
        return self.mode == "eval"

    @property
    def is_test_mode(self) -> bool:
        return self.mode == "test"

    @property
    def epoch(self) -> int:
        """From 1. It moves at an epoch's first batch, so `before_epoch` sees the one before."""
        native = self.native
        if self._stage in ("before_run", "before_train_epoch"):
            return native.finished_epochs
        return native.epoch + 1 if native.step or self._stage == "before_train_iter" else 0

    @property
    def iter(self) -> int:
        """The index in the current pass; after the pass, its length."""
        native = self.native
        if native.mode == "train":
            return self._iters_done() - (native.epoch_start_step if native.max_epochs else 0)
        is_over = self._stage.startswith("after_") and not self._stage.endswith("_iter")
        return native.inner_iter + is_over

    @property
    def total_iter(self) -> int:
        """The index among all iterations of the current mode."""
        if self.native.mode == "train":
            return self._iters_done()
        return int(self._caller.earlier_iters + self.iter)

    @property
    def _total_iter(self) -> dict[str | None, int]:
        counts = {"train": self._iters_done(), self.mode: self.total_iter}
        return FixedDict(counts, "solver._total_iter")

    @property
    def epoch_max_iter(self) -> int | None:
        native = self.native
        if native.mode == "train" or native.val_data is None:
            return native.iters_per_epoch
        return len(native.val_data) if hasattr(native.val_data, "__len__") else None

    @property
    def max_epochs(self) -> int:
        return self.native.max_epochs or -1

    @property
    def max_steps(self) -> int:
        return self.native.total_iters or -1

    @property
    def datas(self) -> dict[str, Any]:
        found = {}
        for mode, data in {"train": self.native.train_data, "eval": self.native.val_data}.items():
            if data is not None:
                size = {"batch_size": data.batch_size} if hasattr(data, "batch_size") else {}
                found[mode] = SimpleNamespace(dataloader=data, **size)
        return FixedDict(found, "solver.datas")

    @property
    def eval_interval(self) -> int:
        """Only where training is limited by steps alone, as in the diffusion solvers."""
        evaluator = first_of(EvalHook, self.native.hooks)
        if evaluator is None or self.native.task != "fit" or self.native.max_epochs:
            raise NotProvided("solver.eval_interval needs an EvalHook, and fit without max_epochs.")
        return int(evaluator.every.n) if evaluator.every and evaluator.every.unit == "iter" else -1

    @eval_interval.setter
    def eval_interval(self, interval: int) -> None:
        if interval != self.eval_interval and (hook := first_of(EvalHook, self.native.hooks)):
            hook.every = Every(interval) if interval > 0 else None
            run_of(self.native).hooks.refresh()
        self.assigned_interval = interval

    def collect_log_vars(self) -> dict[str, float]:
        native, lr = self.native, self.native.lr
        if native.mode != "train" or lr is None:
            return {}
        bases = native.get_base_lrs()
        rates = [lr, *(base * lr / bases[0] if bases[0] else base for base in bases[1:])]
        return {f"pg{index}_lr": rate for index, rate in enumerate(rates)}

    def register_probe(self, probe_data: Mapping[str, Any]) -> None:
        for name, value in probe_data.items():
            self.native.probe(name, value)

    def probes(self) -> Probes:
        return self._probes[self.mode]

    @property
    def probe_data(self) -> dict[str, Any]:
        """This iteration's probes, of all ranks. All ranks must read it."""
        return self.probes().gather()

    def clear_probe(self) -> None:
        self.probes().offered.clear()

    # For the hooks that save and load, on PyTorch

    def save_checkpoint(self) -> dict[str, Any]:
        """With the keys of the diffusion solvers, or with `max_epochs` those of the others."""
        native = self.native
        if run_of(native).state.engine.weights.forward_communicates:
            raise NotProvided(
                "solver.save_checkpoint cannot gather a sharded model. Use CheckpointHook."
            )
        model, optimizer = (
            ("state_dict", "checkpoint") if native.max_epochs else ("model", "optimizer")
        )
        states = states_of(**{optimizer: self.optimizer}, lr_scheduler=self.lr_scheduler)
        counters = {"epoch": self.epoch, "total_iters": {"train": native.step}}
        return {**counters, model: weights_of(native), **states}

    def load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        native = self.native
        if step := checkpoint.get("total_iters", {}).get("train"):
            if self._stage != "before_run":
                raise NotProvided("A checkpoint with counters can be loaded only in before_solve.")
            self.go_on_from(step, *divmod(step, native.iters_per_epoch or step + 1))
        self.model.load_state_dict(
            checkpoint.get("model", checkpoint.get("state_dict", checkpoint))
        )
        if state := checkpoint.get("optimizer", checkpoint.get("checkpoint")):
            self.optimizer.load_state_dict(state)
        if self.steps_scheduler and "lr_scheduler" in checkpoint:
            self.lr_scheduler.load_state_dict(checkpoint["lr_scheduler"])

    def save_safetensors(self) -> tuple[dict[str, Any], dict[str, str]]:
        weights = {name: it.contiguous() for name, it in weights_of(self.native).items()}
        return weights, {"format": "pt"}

    @property
    def save_pretrained(self) -> Any:
        """Only for a model that has scepter's two methods for it."""
        model = getattr(self.model, "module", self.model)
        if not hasattr(model, "save_pretrained_config"):
            raise NotProvided("solver.save_pretrained needs the model's save_pretrained_config.")
        return lambda: (model.save_pretrained(), model.save_pretrained_config())

    # For ValLossHook

    @property
    def timesteps(self) -> Any:
        count = vars(self).get("timesteps") or getattr(self.model, "timesteps", None)
        if count is None:
            raise NotProvided("solver.timesteps needs hookcore.compat.provide(timesteps=...).")
        return count

    @timesteps.setter
    def timesteps(self, count: int) -> None:
        vars(self)["timesteps"] = count

    def run_step_val(self, batch_data: Any, noise_generator: Any = None) -> dict[int, Any]:
        """The `eval_fn`'s loss by `sample_id`, with its draws seeded as `noise_generator` is."""
        run = run_of(self.native)
        seed = None if noise_generator is None else noise_generator.initial_seed() % 2**32
        with run.state.random.forked(seed):
            outputs, _ = run.evaluator()(run.state.engine.tensors.to_device(batch_data), 0)
        return dict.fromkeys(
            map(int, batch_data["sample_id"]), self.native.to_numpy(outputs["loss"])
        )
