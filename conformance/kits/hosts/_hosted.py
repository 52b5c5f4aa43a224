"""What the kits of Lightning and transformers share: a scenario's trainer, run by a host."""

from __future__ import annotations

import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from hookcore import CheckpointPolicy, Driver, History, Hook, UnsupportedError, UpdateOptions
from hookcore._data.outputs import named_outputs
from hookcore._hook.registration import listed
from hookcore._run.run import run_of
from hookcore._trainer import call_model
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.conformance.kits.backends.torch_kit import TorchKit
from hookcore.hooks import CheckpointHook, EvalHook
from hookcore.hooks._defaults import with_defaults

ONE_UPDATE = "The host has one loop, with one loss, and chooses its precision and compiler itself."
OWN_CHECKS = "The host checks its own arguments, data and loss, with its own errors."
OWN_FILES = "The host writes, finds, checks and prunes its own checkpoints."
OWN_DATA = "The host reads the data, and gives its samplers their epoch."
OWN_WEIGHTS = "The host weighs the batches of an update, and decides about a non-finite one."
OWN_MODES = "The host sets the model's modes."
OWN_SIGNALS = "The host handles signals, and saves nothing after an error."
_KEPT_BY_BOTH = {
    OWN_CHECKS: ["bad_input.*", "experiments.a_rate_that_stays_at_zero_*"],
    ONE_UPDATE: ["own_loop.*"],
    OWN_FILES: [
        "checkpoint_files.[!s]*",
        "checkpoint_refusals.*",
        "dialects.a_named_checkpoint_*",
        "dialects.scepter_configuration",
        "belongings.*",
        "edits.*",
        "experiments.another_config_*",
        "identity.*",
        "last_saves.any_legal_folder_name_*",
        "looking_in.runs_without_fingerprints_*",
        "steering.requests_and_settings_*",
    ],
    OWN_SIGNALS: [
        "experiments.an_evaluation_that_fails_*",
        "last_saves.a_loader_that_fails_*",
        "last_saves.a_signal_*",
        "last_saves.an_evaluation_that_fails_*",
    ],
    OWN_MODES: ["evaluation.a_failed_evaluation_*", "fine_tuning.a_loaded_model_*"],
    OWN_DATA: ["updates.streams_that_end_early_*", "rank_shares.*"],
    OWN_WEIGHTS: [
        "updates.accumulation_equals_*",
        "updates.accumulation_follows_*",
        "whole_sets.a_batch_of_no_weight_*",
    ],
    "The host's own evaluation and checkpoint come only after the epoch's end.": [
        "dialects.modelscope_hook_stops_*",
        "resume.an_epochs_end_happens_once",
    ],
}
_HOSTS_LOGS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "transformers")


class KitTrainer(HostedTrainer):
    """`fit`, `evaluate` and `predict` call the host's. As a user's script would, it hands the host
    the accumulation and the clipping, a folder for checkpoints, and the newest one there."""

    def __init__(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> None:
        is_plain = options.get("precision", "fp32") == "fp32" and not isinstance(optimizer, list)
        if options.get("step_fn") or options.get("compile") or not is_plain:
            raise UnsupportedError(ONE_UPDATE)
        eval_fn = options["eval_fn"] = options.get("eval_fn") or loss_fn
        if not all(it is None or callable(it) for it in (loss_fn, eval_fn)):
            raise UnsupportedError(OWN_CHECKS)
        self.update_options, self._is_in_host = UpdateOptions(), False
        self._given = {"train": loss_fn, "val": eval_fn}
        self._scratch = tempfile.TemporaryDirectory()
        options["hooks"] = listed(options.get("hooks", ()))
        super().__init__(model, [optimizer] * bool(optimizer), is_scheduled=False, **options)

    def completed(self, hooks: list[Hook], with_usual: bool, work_dir: Any) -> list[Hook]:
        hooks = super().completed(hooks, False, work_dir)
        self.host_evaluates = with_usual and not any(isinstance(it, EvalHook) for it in hooks)
        if work_dir is None and not any(isinstance(it, CheckpointHook) for it in hooks):
            hooks += super().completed([CheckpointHook(None)], False, None)  # for the next fit
        usual = with_defaults(hooks)[len(hooks) :] if with_usual else []
        return hooks + [it for it in usual if not isinstance(it, EvalHook)]

    def outputs_on(self, batch: Any, mode: str) -> dict[str, Any]:
        function = self.hosted.with_arguments(self._given[mode], train=mode == "train")
        return named_outputs(function(self.model, batch), self.hosted.tensors, training=False)

    def configure_update(self, options: UpdateOptions) -> None:
        if options._replace(accumulate=1, clip_norm=None) != UpdateOptions():
            raise UnsupportedError(OWN_WEIGHTS)
        self.update_options = options

    def configure_checkpoints(self, policy: CheckpointPolicy) -> None:
        super().configure_checkpoints(policy._replace(keep=None))

    @property
    def checkpoint_folder(self) -> Path:
        return (self.work_dir or Path(self._scratch.name)) / "checkpoints"

    def _checkpoints(self) -> dict[int, Path]:
        found = self.checkpoint_folder.glob("*-*")
        return {int(re.findall(r"\d+", it.name)[0]): it for it in found}

    def checkpoint_steps(self) -> list[int]:
        return sorted(self._checkpoints())

    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, path: Any) -> None:
        raise NotImplementedError

    def evaluate_in_host(self, data: Any, name: str) -> None:
        raise NotImplementedError

    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        raise NotImplementedError

    @contextmanager
    def _in_host(self) -> Iterator[None]:
        logs = list(map(logging.getLogger, _HOSTS_LOGS))
        levels, self._is_in_host = [it.level for it in logs], True
        try:
            for log in logs:
                log.setLevel(logging.ERROR)
            yield
        finally:
            self._is_in_host = False
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        *,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        resume: Any = "auto",
        prefetch: int = 0,
    ) -> History:
        if prefetch:
            raise UnsupportedError("The host reads the data itself, so there is no prefetch.")
        if resume != "auto":
            raise UnsupportedError(OWN_FILES)
        saved = self._checkpoints()
        run_of(self).state.seed_random_state()
        with self._in_host():
            path = saved[max(saved)] if saved else None
            self.fit_in_host(train_data, val_data, max_epochs, max_iters, path)
        return self.history

    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        if self.task is not None or seed is not None:  # as for any user of HookCallback
            return super().evaluate(data, name=name, seed=seed)
        with self._in_host():
            self.evaluate_in_host(data, name)
        prefixes = tuple(f"{it}/" for it in (data if isinstance(data, Mapping) else [name]))
        return {
            it: self.metrics.latest(it) for it in self.metrics.names() if it.startswith(prefixes)
        }

    def predict(self, data: Any, fn: Callable[..., Any] | None = None, **options: Any) -> list[Any]:
        if self.task is not None or options.get("seed") is not None:
            return super().predict(data, fn, **options)
        results = []
        function = self.hosted.with_arguments(fn or call_model, train=False)

        def predict_batch(batch: Any) -> Any:
            result = function(self.model, batch)
            results.extend([self.to_numpy(result)] * options.get("keep", True))
            return result

        with self._in_host():
            self.predict_in_host(data, predict_batch)
        return results

    def drive(self, *arguments: Any, **options: Any) -> Driver:
        if not self._is_in_host:
            raise UnsupportedError(ONE_UPDATE)
        return super().drive(*arguments, **options)

    def add_optimizer(self, name: str, *arguments: Any, **options: Any) -> None:
        if self.optimizer is not None:
            raise UnsupportedError(ONE_UPDATE)
        super().add_optimizer(name, *arguments, **options)


class HostKit(TorchKit):
    has_boundary_before_epochs_end = False
    out_of_scope: ClassVar[Mapping[str, str]] = {
        pattern: reason for reason, patterns in _KEPT_BY_BOTH.items() for pattern in patterns
    }

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        raise UnsupportedError(
            "On several processes the host divides the data and wraps the model in its own way. "
            "HookCallback has its own tests there."
        )
