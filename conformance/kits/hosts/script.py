"""A scenario's trainer as the script of a host's user, which knows only `HookCallback`."""

from __future__ import annotations

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, History, Hook, PerRank, UpdateOptions
from hookcore._data.batches import fingerprint
from hookcore._data.outputs import named_outputs
from hookcore._data.sources import unwrapped
from hookcore._hook.registration import listed
from hookcore._run.run import run_of
from hookcore._trainer import call_model
from hookcore.conformance._kit import Kit, NotTested
from hookcore.hooks import BackwardHook, CheckpointHook, EvalHook, LogHook, LrHook

_REPEATED_IN_THE_HOST = ("register_state", "set_value", "load_weights")


class Script(ABC):
    """`fit`, `evaluate` and `predict` call the host's, and all else is `callback.trainer`'s.

    As a user would, it gives the host the scenario's gradient accumulation, clipping, scheduler
    and precision, and resumes from the newest checkpoint. A subclass makes the three calls.
    """

    def __init__(self, kit: Kit, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> None:
        if options.get("step_fn") or options.get("compile") or isinstance(optimizer, list):
            raise NotTested("The kit's script has one optimizer and one uncompiled loss.")
        self.kit, self.network, self.given_optimizer = kit, model, optimizer
        self.functions = {"train": loss_fn, "val": options.get("eval_fn") or loss_fn}
        self.given_precision, self.given_seed = (
            options.get("precision", "fp32"),
            options.get("seed"),
        )
        self.update_options = UpdateOptions()
        self.scheduler: Any = None
        self._scratch = tempfile.TemporaryDirectory()
        self._early = _EarlyCalls()
        hooks = self._without_the_hosts_jobs(listed(options.get("hooks", ())))
        has_defaults = options.get("default_hooks", True)
        self.evaluates_epochs = has_defaults and not _has(hooks, EvalHook)
        if "checkpoints" in kit.host_owns:  # one's own next fit needs a checkpoint too
            every = "1 epoch" if has_defaults and options.get("work_dir") else None
            hooks += [] if _has(hooks, CheckpointHook) else [CheckpointHook(every)]
        hooks += [LogHook()] if has_defaults and not _has(hooks, LogHook) else []
        self.given_hooks = [*hooks, self._early]
        names = ("work_dir", "default_hooks", "time_hooks", "config")
        self.callback_options = {name: options[name] for name in names if name in options}
        self.callback: Any = None

    def _without_the_hosts_jobs(self, hooks: list[Hook]) -> list[Hook]:
        kept = []
        for hook in hooks:
            if type(hook) is BackwardHook and _is_any_hosts(options := _options_of(hook)):
                self.update_options = options
            elif type(hook) is LrHook and _only_steps_a_scheduler(hook):
                self.scheduler = hook.scheduler
            else:
                kept.append(hook)
        return kept

    @abstractmethod
    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, resume: Any) -> None:
        """If the host owns the checkpoints, `resume` is the newest one's path, or None."""

    @abstractmethod
    def evaluate_in_host(self, data: Any, name: str) -> None: ...

    @abstractmethod
    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        """The host's step is to return `fn(batch)`."""

    # The trainer

    @cached_property
    def plain(self) -> BaseTrainer:
        """The backend's own, for a look at the model before the host has run."""
        plain: BaseTrainer = self.kit.plain_trainer(self.network, self.given_optimizer)
        return plain

    @property
    def trainer(self) -> BaseTrainer:
        try:
            return self.plain if self.callback is None else self.callback.trainer
        except ConfigError:
            return self.plain

    @property
    def work_dir(self) -> Path | None:
        return self.callback_options.get("work_dir")

    def __getattr__(self, name: str) -> Any:
        if name in ("callback", "plain", "trainer") or name.startswith("_") != name.endswith("__"):
            raise AttributeError(name)
        if name in _REPEATED_IN_THE_HOST and not self._early.has_run:
            return partial(self._call_early, name)
        return getattr(self.trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "profiler":  # a scenario watches it, before the host has built the trainer
            self._early.calls.append(lambda trainer: setattr(trainer, name, value))
        super().__setattr__(name, value)

    def _call_early(self, name: str, *arguments: Any, **options: Any) -> None:
        getattr(self.plain, name)(*arguments, **options)
        self._early.calls.append(lambda trainer: getattr(trainer, name)(*arguments, **options))

    # For subclasses

    def methods_of_the_network(self) -> dict[str, Any]:
        """Those that hooks look for, which the host's model in its place must have too."""
        names = ("save_pretrained", "generate")
        return {it: getattr(self.network, it) for it in names if hasattr(self.network, it)}

    def outputs_on(self, batch: Any, mode: str) -> dict[str, Any]:
        """What the scenario's function returns, as a dict."""
        engine = run_of(self.trainer).state.engine
        function = engine.with_arguments(self.functions[mode], train=mode == "train")  # type: ignore[attr-defined]
        result = function(self.network, engine.tensors.to_device(batch))
        return named_outputs(result, engine.tensors, training=False)

    def share_of(self, data: Any) -> Any:
        """This rank's batches, for a host that leaves it to the script to divide them."""
        if data is None or isinstance(data, Mapping):
            return data and {name: self.share_of(it) for name, it in data.items()}
        engine = run_of(self.plain).state.engine
        ranks, is_own = engine.ranks, isinstance(data, PerRank) or engine.ranks.world_size == 1
        if is_own or len(set(ranks.all_gather(fingerprint(next(iter(data)), engine.tensors)))) > 1:
            return Share(unwrapped(data), engine.tensors.to_device)
        if len(data) % ranks.world_size:
            raise NotTested("The host needs as many batches on each rank.")
        return Share(data, engine.tensors.to_device, ranks.rank, ranks.world_size)

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.work_dir or self._scratch.name) / "checkpoints"

    def _checkpoints(self) -> dict[int, Path]:
        found = self.checkpoint_folder.glob("*-[0-9]*")
        return {int(re.findall(r"\d+", it.name)[0]): it for it in found}

    # What a scenario calls

    def checkpoint_steps(self) -> list[int]:
        return sorted(self._checkpoints())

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
            raise NotTested("HookCallback has no option to prefetch.")
        if "checkpoints" in self.kit.host_owns:
            if resume != "auto":
                raise NotTested("The kit's script resumes only from the host's newest checkpoint.")
            saved = self._checkpoints()
            resume = saved[max(saved)] if saved else None
        if "seeding" in self.kit.host_owns and self.given_seed is not None:
            run_of(self.plain).state.random.seed(self.given_seed + self.plain.rank)
        self.fit_in_host(train_data, val_data, max_epochs, max_iters, resume)
        return self.trainer.history

    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        if seed is not None:
            raise NotTested("A host's evaluation takes no seed.")
        self.evaluate_in_host(data, name)
        prefixes = tuple(f"{it}/" for it in (data if isinstance(data, Mapping) else [name]))
        metrics = self.trainer.metrics
        return {it: metrics.latest(it) for it in metrics.names() if it.startswith(prefixes)}

    def predict(
        self, data: Any, fn: Any = None, *, seed: Any = None, keep: bool = True
    ) -> list[Any]:
        if seed is not None:
            raise NotTested("A host's prediction takes no seed.")
        results: list[Any] = []

        def predict_batch(batch: Any) -> Any:
            engine: Any = run_of(self.trainer).state.engine
            result = engine.with_arguments(fn or call_model, train=False)(self.network, batch)
            results.extend([self.trainer.to_numpy(result)] * keep)
            return result

        self.predict_in_host(data, predict_batch)
        return results


class Share:
    """Every `step`-th batch from the `start`-th on, as tensors. It is no list, which a host might
    take for several loaders."""

    def __init__(self, data: Any, convert: Any, start: int = 0, step: int = 1) -> None:
        self.data, self._convert, self._start, self._step = data, convert, start, step

    def after(self, count: int) -> Share:
        return Share(self.data, self._convert, self._start + count * self._step, self._step)

    def set_epoch(self, epoch: int) -> None:
        getattr(self.data, "set_epoch", int)(epoch)

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, islice(self.data, self._start, None, self._step))

    def __len__(self) -> int:
        return len(range(self._start, len(self.data), self._step))


class _EarlyCalls(Hook):
    """Makes the calls that a scenario has made before there was a `callback.trainer`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[BaseTrainer], object]] = []
        self.has_run = False

    def after_init(self, trainer: BaseTrainer) -> None:
        self.has_run = True
        for call in self.calls:
            call(trainer)


def _has(hooks: list[Hook], kind: type) -> bool:
    return any(isinstance(it, kind) for it in hooks)


def _options_of(hook: BackwardHook) -> UpdateOptions:
    return UpdateOptions(*(getattr(hook, it) for it in UpdateOptions._fields))


def _is_any_hosts(options: UpdateOptions) -> bool:
    return options._replace(accumulate=1, clip_norm=None) == UpdateOptions()


def _only_steps_a_scheduler(hook: LrHook) -> bool:
    others = (hook.factor, hook.warmup.length or None, hook.base_lr)
    return hook.scheduler is not None and hook.by == "iter" and others == (None, None, None)
