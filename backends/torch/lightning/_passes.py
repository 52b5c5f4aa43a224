"""Lightning's validation, test and prediction loops, told to a `Driver`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import lru_cache, partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from hookcore import UnsupportedError
from hookcore._data.sizes import leading_size
from hookcore.backends.torch._hosts.bridge import Bridge, patched, without_padding
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.backends.torch.lightning import _private as private
from hookcore.hooks import PredictionWriterHook

_OF_TRAINING = ("train", "training")
_OF_VALIDATION = ("val", "valid", "validation", "eval", "test")


def renamed(values: Mapping[str, Any], *, training: bool = False, testing: bool = False) -> Any:
    """`val_loss` and `val/loss` are the loss of an evaluation, and so is `loss` by itself.

    A name keeps a prefix of the other mode, and one without which it would be taken for another.
    """
    prefixes = _OF_TRAINING if training else ("test",) * testing + _OF_VALIDATION
    return {ours: values[theirs] for ours, theirs in _names(tuple(values), prefixes).items()}


@lru_cache(256)
def _names(names: tuple[str, ...], prefixes: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for start in (prefix + mark for prefix in prefixes for mark in "_/"):
        for name in map(str, names):
            if name.startswith(start) and name != start:
                found.setdefault(name.removeprefix(start), name)
    taken = set(found.values())
    return {**{it: it for it in names if it not in taken}, **found}


def as_outputs(logged: Mapping[str, Any], **mode: bool) -> dict[str, Any]:
    """Among a step's outputs, "weight" would be taken for the batch's weight in all means."""
    outputs: dict[str, Any] = renamed(logged, **mode)
    if "weight" in outputs:
        outputs["logged_weight"] = outputs.pop("weight")
    return outputs


def outputs_of(result: Any, logged: Mapping[str, Any], *, testing: bool = False) -> dict[str, Any]:
    """What an evaluation step has returned and logged, as from a `loss_fn`."""
    logged = as_outputs(logged, testing=testing)
    if isinstance(result, Mapping):
        return {**logged, **renamed(result, testing=testing)}
    if isinstance(result, torch.Tensor) and not result.ndim and "loss" not in logged:
        return {**logged, "loss": result}
    return dict(logged) if result is None else {**logged, "outputs": result}


def named_sets(data: Any, first: str) -> dict[str, Any]:
    """Several loaders have the names of their dict, or else `val`, `val_1` and so on."""
    data = getattr(data, "iterables", data)  # a CombinedLoader
    if isinstance(data, Mapping):
        return {str(name): it for name, it in data.items()}
    is_several = type(data) in (list, tuple) and all(
        hasattr(it, "__iter__") and not isinstance(it, torch.Tensor | Mapping) for it in data
    )
    loaders = data if is_several and not _holds_tensors(data) else [data]
    return {f"{first}_{at}" if at else first: it for at, it in enumerate(loaders)}


def _holds_tensors(batches: Any) -> bool:
    return any(type(it) in (list, tuple) and it and torch.is_tensor(it[0]) for it in batches)


def step_as_eval_fn(host: Any) -> Callable[[Any, Any], dict[str, Any]]:
    """For a hook's own `trainer.evaluate`: the module's `validation_step`, outside any loop."""

    def eval_fn(module: Any, batch: Any) -> dict[str, Any]:
        logged: dict[str, Any] = {}

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            if not isinstance(value, torch.nn.Module):
                logged[name] = value

        plugin = host.precision_plugin
        batch = module.on_before_batch_transfer(plugin.convert_input(batch), 0)
        batch = host.strategy.batch_to_device(batch)
        with patched(module, "log", lambda _: log), _leaving_no_trace(module):
            parameters = inspect.signature(module.validation_step).parameters.values()
            count = sum(it.kind is it.POSITIONAL_OR_KEYWORD for it in parameters)
            with plugin.val_step_context():
                result = module.validation_step(*(batch, 0, 0)[: count or 2])
        if not (outputs := outputs_of(result, logged)):
            raise UnsupportedError(
                "A hook evaluates data of its own, and validation_step gives it nothing. Return "
                "or log the loss there, or pass HookCallback(eval_fn=...)."
            )
        return outputs

    return eval_fn


@contextmanager
def _leaving_no_trace(module: Any) -> Iterator[None]:
    """A step may add to metric objects and lists, which belong to Lightning's next validation."""
    lists = [(it, list(it)) for it in vars(module).values() if type(it) is list]
    metrics = [it for it in module.modules() if hasattr(type(it), "metric_state")]
    states = [
        {k: it.clone() if torch.is_tensor(it) else copy(it) for k, it in own.metric_state.items()}
        for own in metrics
    ]
    try:
        yield
    finally:
        for held, before in lists:
            held[:] = before
        for metric, state in zip(metrics, states, strict=True):
            for name, value in state.items():
                setattr(metric, name, value)


class LightningPasses(Bridge):
    """Each loader of a loop is one pass."""

    def __init__(self, trainer: HostedTrainer, host: Any) -> None:
        super().__init__(trainer)
        self.host, self._loop_patches = host, ExitStack()
        self.patches.enter_context(self._loop_patches)
        self._backlog: list[tuple[int, dict[str, Any]]] = []
        self._logged: dict[str, Any] = {}
        self._sets: list[tuple[str, Any, Any]] = []
        self._loader: int | None = None
        self._mode = self._step = ""
        self._seen = 0
        self._replacement = ExitStack()

    def send_logs(self, *, now: bool) -> None:
        trainer, host = self.trainer, self.host
        if trainer.unsent:
            # Lightning's loggers count from 0.
            self._backlog.append((max(0, host.global_step - 1), trainer.unsent))
            trainer.unsent = {}
        if now or not trainer.step % (host.log_every_n_steps or 1):
            backlog, self._backlog = self._backlog, []
            for step, values in backlog:
                host.callback_metrics.update({k: torch.as_tensor(it) for k, it in values.items()})
                for logger in host.loggers:
                    logger.log_metrics({name: float(it) for name, it in values.items()}, step)

    def listen(self, logged: dict[str, Any], *, training: bool) -> Any:
        """Inside, `logged` gets each batch's own value of what the module logs."""
        results, method = private.logging_in(self.host, training=training)
        names: dict[str, str | None] = {}

        def wrap(update: Any) -> Any:
            def note(key: str, value: Any, batch_size: int) -> None:
                update(key, value, batch_size)
                if key not in names:
                    it = private.logged_as(results, key)
                    names[key] = it.name if it.is_mean else None
                if (name := names[key]) is not None:
                    logged[name] = value

            return note

        return patched(results, method, wrap)

    def begin_loop(self, stage: str) -> None:
        """`stage` is "val", "test" or "predict", as in the names of Lightning's attributes."""
        host = self.host
        self._mode = "predict" if stage == "predict" else "val"
        writes = any(isinstance(it, PredictionWriterHook) for it in self.trainer.hooks)
        if stage == "predict" and writes and self.trainer.world_size > 1:
            raise UnsupportedError(
                "Lightning deals single samples out to its ranks, so PredictionWriterHook's files "
                "would be out of order. Predict on one device, or use BasePredictionWriter."
            )
        self._step = f"{'validation' if stage == 'val' else stage}_step"
        sets = named_sets(
            getattr(host, f"{stage}_dataloaders"), "test" * (stage == "test") or "val"
        )
        counts = getattr(host, f"num_{stage}_batches")
        if len(counts) != len(sets):
            sets = dict(zip(named_sets([()] * len(counts), stage), counts, strict=True))
        self._sets, self._loader = list(zip(sets, sets.values(), counts, strict=True)), None
        if self._mode == "val":
            self._loop_patches.enter_context(self.listen(self._logged, training=False))
        # Now, so that the module's own first hooks find the weights that are evaluated.
        self._begin_loader(next((at for at, count in enumerate(counts) if count), 0))

    def _begin_loader(self, index: int) -> None:
        name, _, count = self._sets[index]
        self._loader, self._seen = index, 0
        self.begin_pass(self._mode, name, count if isinstance(count, int) else None)

    def begin_batch(self, batch: Any, loader: int) -> None:
        if loader != self._loader:
            self._end_loader(is_last=False)
            self._begin_loader(loader)
        self._logged.clear()
        self.run.begin_iter(batch)
        if (new := self.trainer.batch) is not batch:
            self._replacement = self._loop_patches.enter_context(ExitStack())
            self._replacement.enter_context(
                patched(self.host.strategy, self._step, lambda it: lambda _, *rest: it(new, *rest))
            )

    def end_batch(self, result: Any) -> None:
        self._replacement.close()
        if self._mode == "predict":
            self.run.record(result)
        else:
            outputs = outputs_of(result, self._logged, testing=self._step == "test_step")
            size = leading_size(self.trainer.batch)
            real = self._real_samples(size)
            if real < size:
                outputs = without_padding(outputs, size, real)
            self.run.record(outputs, samples=real)
        self.run.end_iter()

    def _real_samples(self, size: int) -> int:
        sampler = getattr(self._sets[self._loader or 0][1], "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return size
        own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        left, self._seen = own - self._seen, self._seen + size
        return min(size, max(0, left))

    def end_loop(self) -> None:
        self._end_loader(is_last=True)
        self._loop_patches.close()

    def _end_loader(self, *, is_last: bool) -> None:
        if self._mode == "predict":
            self.end_pass()
            return
        results: dict[str, float] = {}
        of_loop: dict[str, float] = {}
        first = self._sets[0][0]
        for it in private.all_logged(private.logging_in(self.host, training=False)[0]):
            if it.loader != self._loader and not (it.loader is None and is_last):
                continue
            if (value := self.over_all_ranks(it)) is None:
                continue
            # Without a loader it is of the whole loop, not of its last loader.
            (of_loop if it.loader is None and self._loader else results)[it.name] = value
        rename = partial(renamed, testing=self._step == "test_step")
        self.trainer.log_for_host({f"{first}/{name}": it for name, it in rename(of_loop).items()})
        if is_last and self.trainer.task == "fit":
            self.note_evaluation()
        self.end_pass(rename(results))
        self.send_logs(now=True)

    def over_all_ranks(self, logged: private.Logged) -> float | None:
        if logged.totals is not None and self.trainer.world_size > 1:
            sums, weights = zip(*self.trainer.all_gather(logged.totals()), strict=True)
            return float(sum(sums) / sum(weights))
        value = logged.over_epoch()
        return None if value is None or value.numel() != 1 else float(value)
