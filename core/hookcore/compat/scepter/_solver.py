"""The solver as scepter's hooks see it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every
from hookcore._contracts.errors import warn
from hookcore._run.run import run_of
from hookcore.compat._adapter import first_of
from hookcore.compat._handover import FOR_THE_UPDATE
from hookcore.compat._named_files import states_of, weights_of
from hookcore.compat._outputs import FixedDict, Watched
from hookcore.compat._view import NotProvided, View
from hookcore.compat.scepter._probes import Probes
from hookcore.engine import host_scalar
from hookcore.hooks import EvalHook

READER = "scepter solver"
"""The name under which the training epoch's means are collected."""


def mode_of(trainer: BaseTrainer) -> str | None:
    """scepter's name for the current pass; None for one that a hook makes for itself."""
    if trainer.mode == "train":
        return "train"
    if trainer.mode == "predict" or trainer.eval_name == "test":
        return "test"
    return "eval" if trainer.eval_name == "val" or trainer.task != "fit" else None


class _ByMode(dict[str, Any]):
    """Like a `defaultdict`, but what is assigned under a mode is not lost with it."""

    def __init__(self, of_mode: Any, modes: list[str]) -> None:
        super().__init__({mode: of_mode(mode) for mode in modes})
        self._of_mode = of_mode

    def __missing__(self, mode: str) -> Any:
        return self._of_mode(mode)

    def __setitem__(self, mode: str, values: Mapping[str, Any]) -> None:
        self[mode].update(values)


class SolverView(View):
    called = "solver"
    without_effect = (
        *("_epoch", "_iter", "_mode", "_max_epochs", "_loss", "_num_folds", "_iter_outputs"),
        *("hooks_dict", "use_amp", "run_step_train", "run_step_eval", "run_step_test"),
    )
    replaceable = ("run_step_val", "save_checkpoint", "load_checkpoint", "save_safetensors")
    updates_at = 0
    num_folds = 1

    def __init__(self, trainer: BaseTrainer) -> None:
        super().__init__(trainer)
        self.scaler = self.resume_from = None
        self.use_fsdp = False
        self.assigned_interval: int | None = None
        self._switched: str | None = None
        self._evaluation = ExitStack()
        self._probes: defaultdict[str | None, Probes] = defaultdict(lambda: Probes(trainer))
        self._of_iteration: tuple[int, dict[str, Any]] = -1, {}
        self._of_pass: dict[str | None, tuple[Any, dict[str, Any]]] = {}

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
            warn(
                f"{self._caller.name} has not undone eval_mode(). Training goes on in its own mode."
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
        return evaluator.every.n if evaluator.every and evaluator.every.unit == "iter" else -1

    @eval_interval.setter
    def eval_interval(self, interval: int) -> None:
        if interval != self.eval_interval and (hook := first_of(EvalHook, self.native.hooks)):
            hook.every = Every(interval) if interval > 0 else None
            run_of(self.native).hooks.refresh()
        self.assigned_interval = interval

    # An iteration's results

    @property
    def iter_outputs(self) -> dict[str, Any]:
        if self._stage.endswith("_iter") and self._stage.startswith("after_"):
            return self._outputs()
        return FixedDict({}, "solver.iter_outputs outside after_iter")

    def _notice_output(self, name: str, value: Any) -> None:
        """A number that a hook adds is averaged and logged, like the loss function's."""
        native = self.native
        if isinstance(native.outputs, Mapping) and name in native.outputs:
            return
        if getattr(value, "ndim", 0) or (number := host_scalar(native.to_numpy(value))) is None:
            return
        values = self._kept("added").setdefault(name, {"sum": 0.0, "count": 0, "at": None})
        if values["at"] == native.inner_iter:  # assigned again
            values["sum"], values["count"] = values["sum"] - values["last"], values["count"] - 1
        values.update(sum=values["sum"] + number, count=values["count"] + 1)
        values.update(at=native.inner_iter, last=number)
        if native.mode == "train":
            native.log({f"train/{name}": number})
        elif native.mode == "val":
            native.log({f"{native.eval_name}/{name}": values["sum"] / values["count"]})

    def _this_iteration(self) -> dict[str, Any]:
        if self._of_iteration[0] != self.native.step:
            self._of_iteration = self.native.step, {}
        return self._of_iteration[1]

    @property
    def loss(self) -> Any:
        own = self._this_iteration() if self._stage == "after_train_iter" else {}
        return own["loss"] if "loss" in own else self.iter_outputs.get("loss")

    @loss.setter
    def loss(self, loss: Any) -> None:
        self._assign("loss", loss)

    @property
    def backward_step(self) -> bool:
        """Whether the optimizer has stepped in this training iteration."""
        has_run = self._stage == "after_train_iter"
        return has_run and bool(self._this_iteration().get("backward_step", True))

    @backward_step.setter
    def backward_step(self, has_stepped: bool) -> None:
        self._assign("backward_step", has_stepped)

    def _assign(self, name: str, value: Any) -> None:
        if self._stage != "after_train_iter" or not self._outputs().is_live:
            raise NotProvided(f"hookcore does not let a hook set solver.{name}. {FOR_THE_UPDATE}")
        self._this_iteration()[name] = value

    # A pass's results

    def _kept(self, what: str, mode: str | None = None) -> dict[str, Any]:
        """What hooks have written about the latest pass of a mode."""
        native, mode = self.native, mode or mode_of(self.native)
        place: Any = native.step
        if mode == "train":
            place = native.epoch if native.max_epochs else None, native.resume_step
        elif mode != mode_of(native) and mode in self._of_pass:
            place = self._of_pass[mode][0]
        if mode not in self._of_pass or self._of_pass[mode][0] != place:
            self._of_pass[mode] = place, defaultdict(dict)
        kept: dict[str, Any] = self._of_pass[mode][1][what]
        return kept

    def _means(self, what: str) -> dict[str, dict[str, float]]:
        """By mode, the means of this training epoch and of the latest evaluations."""
        means = self.native.metrics.take(READER, mode="train", clear=False)
        found = {
            "train": {name.removeprefix("train/"): value for name, value in means.items()},
            "eval": self._latest_of(self.native.eval_name if self.is_eval_mode else "val"),
            "test": self._latest_of("test"),
        }
        added = self._kept("added", "train").items()
        found["train"] |= {name: it["sum"] / it["count"] for name, it in added}

        def watched(mode: str) -> Watched:
            def notice(name: str, value: Any) -> None:
                kept[name] = value
                with suppress(ConfigError):  # not a number
                    self.native.log({f"{'val' if mode == 'eval' else mode}/{name}": value})

            kept = self._kept(what, mode)
            return Watched({**found.get(mode, {}), **kept}, notice)

        return _ByMode(watched, [it for it in found if watched(it)])

    @property
    def agg_iter_outputs(self) -> dict[str, dict[str, float]]:
        return self._means("aggregated")

    @agg_iter_outputs.setter
    def agg_iter_outputs(self, means: dict[str, float]) -> None:
        self._kept("aggregated").update(means)

    @property
    def epoch_outputs(self) -> dict[str, dict[str, float]]:
        return self._means("of the epoch")

    def current_means(self) -> dict[str, float]:
        """The means of training, and over them those of an evaluation of these weights."""
        native, progress = self.native, run_of(self.native).state.progress
        if native.mode == "train" and native.val_data is not None:
            place = self._stage, self._caller
            if progress.evaluated_step != native.step:
                progress.evaluated_step = native.step
                native.evaluate(native.val_data)
            self.enter(*place)
        return {**self.epoch_outputs["train"], **self.epoch_outputs["eval"]}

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
