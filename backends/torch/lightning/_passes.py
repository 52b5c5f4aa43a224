"""Lightning as a host, with its validation, test and prediction loops and its loggers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch

from hookcore import UnsupportedError
from hookcore._data.sizes import doubt_in
from hookcore.backends.torch._hosts.host import TorchHost
from hookcore.backends.torch.lightning import _private as private
from hookcore.backends.torch.lightning._names import named_sets, outputs_of, renamed
from hookcore.backends.torch.lightning._padding import Padding
from hookcore.hooks import PredictionWriterHook
from hookcore.hosts import Trainers, patched, restoring_attributes, wrapped
from hookcore.tools import leading_size, signature

_WITH_WEIGHTS = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}


def hides_weights(strategy: Any) -> bool:
    """Raises for a strategy whose ranks hookcore cannot talk to."""
    kinds = {it.__name__ for it in type(strategy).__mro__}
    is_apart = getattr(strategy, "world_size", 1) > 1 and not torch.distributed.is_initialized()
    if is_apart or any("XLA" in it for it in kinds):
        raise UnsupportedError(
            f"Hooks cannot run under {type(strategy).__name__}, whose ranks do not use "
            "torch.distributed. Use DDP, FSDP, DeepSpeed or ModelParallelStrategy."
        )
    return "DeepSpeedStrategy" in kinds or not kinds & _WITH_WEIGHTS


class LightningHost(TorchHost):
    """Each loader of a loop is one pass."""

    name = "Lightning"
    outputs_advice = "Have the module's step return it in a dict, or log it."

    def __init__(self, native: Any, trainers: Trainers, *, is_fit: bool = False) -> None:
        strategy = native.strategy
        super().__init__(
            native,
            trainers,
            native.lightning_module,
            list(native.optimizers) if is_fit else None,
            device=strategy.root_device,
            is_scheduled=bool(native.lr_scheduler_configs),
            hides_weights=hides_weights(strategy),
        )
        if (mesh := getattr(strategy, "device_mesh", None)) is not None:
            is_split = "tensor_parallel" in (mesh.mesh_dim_names or ())
            self.share_samples(mesh["tensor_parallel"].size() if is_split else 1)
        self._loop_patches = self.bridge.patches.enter_context(ExitStack())
        self._backlog: list[tuple[int, Mapping[str, Any]]] = []
        self._logged: dict[str, Any] = {}
        self._sets: list[tuple[str, Any, Any]] = []
        self._loader: int | None = None
        self._mode = self._step_name = ""
        self._index = 0
        self._stated_size: int | None = None
        self._replacement = ExitStack()

    def evaluate(self) -> None:
        private.validate(self.native)

    def stop(self) -> None:
        self.native.should_stop = True
        for owner, name in private.minimums(self.native):
            self.bridge.patches.enter_context(patched(owner, name, None))

    def close(self) -> None:
        self.bridge.close()
        self.flush_logs()

    # Logs

    def log(self, values: Mapping[str, Any]) -> None:
        """They wait for Lightning's own interval, since sending them reads the device."""
        self._backlog.append((max(0, self.native.global_step - 1), values))  # it counts from 0

    def flush_logs(self) -> None:
        self.bridge.send_logs()
        backlog, self._backlog = self._backlog, []
        for step, values in backlog:
            tensors = {name: torch.as_tensor(it) for name, it in values.items()}
            self.native.callback_metrics.update(tensors)
            for logger in self.native.loggers:
                logger.log_metrics({name: float(it) for name, it in values.items()}, step)

    def listen(self, logged: dict[str, Any], *, training: bool) -> Any:
        """Inside, `logged` gets each batch's own value of what the module logs."""
        results, method = private.logging_in(self.native, training=training)
        names: dict[str, str | None] = {}

        def note(update: Any, key: str, value: Any, batch_size: int) -> None:
            update(key, value, batch_size)
            if batch_size > 1:  # 1 stands in where Lightning needs no size
                self._stated_size = batch_size
            if key not in names:
                it = private.logged_as(results, key)
                names[key] = it.name if it.is_mean else None
            if (name := names[key]) is not None:
                logged[name] = value

        return wrapped(results, method, note)

    # Passes

    def begin_loop(self, stage: str) -> None:
        """`stage` is "val", "test" or "predict", as in the names of Lightning's attributes."""
        native = self.native
        self._mode = "predict" if stage == "predict" else "val"
        writes = any(isinstance(it, PredictionWriterHook) for it in self.trainer.hooks)
        if stage == "predict" and writes and self.trainer.world_size > 1:
            raise UnsupportedError(
                "Lightning deals single samples out to its ranks, so PredictionWriterHook's files "
                "would be out of order. Predict on one device, or use BasePredictionWriter."
            )
        self._step_name = f"{'validation' if stage == 'val' else stage}_step"
        first = "test" if stage == "test" else "val"
        loaders, are_zipped = private.loaders_of(native, stage)
        counts = getattr(native, f"num_{stage}_batches")
        sets = named_sets(getattr(native, f"{stage}_dataloaders"), first)
        if are_zipped:  # each batch has a part from every loader
            sets, counts = {first: loaders}, [counts[0] if len(set(counts)) == 1 else math.inf]
        elif len(counts) != len(sets):
            sets = dict(zip(named_sets([()] * len(counts), stage), loaders, strict=True))
        self._sets, self._loader = list(zip(sets, sets.values(), counts, strict=True)), None
        if self._mode == "val":
            self._loop_patches.enter_context(self.listen(self._logged, training=False))
        # Now, so that the module's own first hooks find the weights that are evaluated.
        self._begin_loader(next((at for at, count in enumerate(counts) if count), 0))

    def _begin_loader(self, index: int) -> None:
        name, data, count = self._sets[index]
        self._loader, self._index = index, 0
        if self._mode == "val":
            self._padding = Padding(data, self.trainer)
        self.bridge.begin_pass(self._mode, name, count if isinstance(count, int) else None)

    def begin_batch(self, batch: Any, loader: int) -> None:
        if loader != self._loader:
            self._end_loader(is_last=False)
            self._begin_loader(loader)
        self._logged.clear()
        self.bridge.run.begin_iter(batch)
        if (new := self.trainer.batch) is not batch:
            self._replacement = self._loop_patches.enter_context(ExitStack())
            self._replacement.enter_context(
                wrapped(self.native.strategy, self._step_name, lambda it, _, *rest: it(new, *rest))
            )

    def end_batch(self, result: Any) -> None:
        self._replacement.close()
        if self._mode == "predict":
            self.bridge.end_batch(result)
        else:
            outputs = outputs_of(result, self._logged, testing=self._step_name == "test_step")
            size = self.samples_in(self.trainer.batch)
            self.bridge.end_batch(*self._padding.cut(outputs, self._index, size))
            self._index += 1

    def samples_in(self, batch: Any) -> int:
        """Where the batch leaves a doubt, as Lightning counts them for its own means."""
        size, stated, self._stated_size = leading_size(batch), self._stated_size, None
        return stated or int(size) if doubt_in(size) else size

    def end_loop(self) -> None:
        self._end_loader(is_last=True)
        self._loop_patches.close()

    def _end_loader(self, *, is_last: bool) -> None:
        if self._mode == "predict":
            self.bridge.end_pass()
            return
        results: dict[str, float] = {}
        of_loop: dict[str, float] = {}
        first = self._sets[0][0]
        for it in private.all_logged(private.logging_in(self.native, training=False)[0]):
            if it.loader != self._loader and not (it.loader is None and is_last):
                continue
            if (value := self.over_all_ranks(it)) is None:
                continue
            # Without a loader it is of the whole loop, not of its last loader.
            (of_loop if it.loader is None and self._loader else results)[it.name] = value
        rename = partial(renamed, testing=self._step_name == "test_step")
        self.bridge.record_values({f"{first}/{name}": it for name, it in rename(of_loop).items()})
        if is_last and self.trainer.task == "fit":
            self.bridge.note_evaluation()
        self.bridge.end_pass(rename(results))
        self.flush_logs()

    def over_all_ranks(self, logged: private.Logged) -> float | None:
        if logged.totals is not None and self.trainer.world_size > 1:
            sums, weights = zip(*self.trainer.all_gather(logged.totals()), strict=True)
            return float(sum(sums) / sum(weights))
        value = logged.over_epoch()
        return None if value is None or value.numel() != 1 else float(value)

    # A hook's own evaluation

    def evaluate_batch(self, model: Any, batch: Any) -> dict[str, Any]:
        """The module's `validation_step`, outside any loop."""
        logged: dict[str, Any] = {}

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            if not isinstance(value, torch.nn.Module):
                logged[name] = value

        plugin = self.native.precision_plugin
        batch = model.on_before_batch_transfer(plugin.convert_input(batch), 0)
        batch = self.native.strategy.batch_to_device(batch)
        parameters = signature(model.validation_step).parameters.values()
        count = sum(it.kind is it.POSITIONAL_OR_KEYWORD for it in parameters)
        with patched(model, "log", log), plugin.val_step_context():
            result = model.validation_step(*(batch, 0, 0)[: count or 2])
        if not (outputs := outputs_of(result, logged)):
            raise UnsupportedError(
                "A hook evaluates data of its own, and validation_step gives it nothing. Return "
                "or log the loss there, or pass HookCallback(eval_fn=...)."
            )
        return outputs

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """A step may add to metric objects, lists and counts of Lightning's next validation."""
        module = self.trainer.model
        metrics = [it for it in module.modules() if hasattr(type(it), "metric_state")]
        states = [
            {
                k: it.clone() if torch.is_tensor(it) else copy(it)
                for k, it in own.metric_state.items()
            }
            for own in metrics
        ]
        try:
            with restoring_attributes(module):
                yield
        finally:
            for metric, state in zip(metrics, states, strict=True):
                for name, value in state.items():
                    setattr(metric, name, value)
