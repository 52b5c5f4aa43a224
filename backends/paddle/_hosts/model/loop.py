"""One call of paddle.Model's fit, evaluate or predict.

Callbacks alone cannot do this: they see no batch and no exception, and can neither stop an
epoch nor skip one. So for the length of the call, this stands between the `Model` and its
callbacks, and hands Paddle's loop its batches. That loop still makes every step.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.io import DistributedBatchSampler

from hookcore import ConfigError, Every, PerRank, UnsupportedError
from hookcore._data.batches import map_batch
from hookcore._data.sizes import leading_size
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.host import Logs, Options, PaddleHost
from hookcore.backends.paddle._hosts.state import apply_reduced_rate, counting_apart
from hookcore.backends.paddle._trainer import PaddleEngine
from hookcore.backends.paddle._weights import PaddleWeights
from hookcore.checks import whole_number
from hookcore.engine import Engine, EngineOptions
from hookcore.hosts import Trainers, length_of, patched, wrapped


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _by_name(metric: Any, values: Any) -> Logs:
    names = _listed(metric.name())
    values = _listed(values)
    found = zip(names, values, strict=True) if len(values) == len(names) else ()
    return {name: value for name, value in found if value is not None}


def _totals(model: Any) -> dict[str, float]:
    """What each of Paddle's metrics has accumulated."""
    return {
        name: float(value)
        for metric in _private_fit.metrics_of(model)
        for name, value in _by_name(metric, metric.accumulate()).items()
        if isinstance(value, numbers.Real)
    }


def _outputs(model: Any, result: Any) -> Logs:
    """The result of `train_batch` or `eval_batch`, as a `loss_fn` would give it."""
    metrics = _private_fit.metrics_of(model)
    if not _private_fit.loss_of(model):
        result = [], result
    losses, values = result if metrics else (result, [])
    outputs: Logs = {"loss": sum(float(it.item()) for it in losses)} if losses else {}
    for metric, value in zip(metrics, values, strict=True):
        outputs.update(_by_name(metric, value))
    return outputs


class _Batches:
    """Paddle's loop asks for a length, by which it would decide when to update."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return 0


class _ReplicatedWeights(PaddleWeights):
    def freeze(self, parameter: Any, is_frozen: bool) -> None:
        raise UnsupportedError(
            "On several processes paddle.Model averages the gradients of just those parameters "
            "that were trainable when it was built, so none can be frozen or unfrozen later. Use "
            "hookcore's Trainer."
        )


class ModelCall(PaddleHost):
    """Receives the events of one call, and passes them on to the hooks and to `callbacks`."""

    name = "paddle.Model"

    def __init__(
        self,
        model: Any,
        call: _private_fit.Call,
        callbacks: list[Any],
        trainers: Trainers,
        options: Options,
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("HookCallback needs dynamic mode: call paddle.disable_static().")
        _private_fit.check(model)
        is_prepared = _private_fit.optimizer_of(model) is not None and _private_fit.loss_of(model)
        if call.task == "fit" and not is_prepared:
            raise ConfigError("fit needs an optimizer and a loss. Call model.prepare first.")
        super().__init__(model, model.network, call.task, callbacks, trainers, options)
        self._call, self._patches, self._trainers = call, self.bridge.patches, trainers
        self._paddle_pass: Callable[..., Any]
        self._logs: Logs = {}
        self._means: dict[str, float] = {}
        self._batches_left = math.inf
        self._skipped_batches = self._depth = 0

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        engine = PaddleEngine(model, options)
        if engine.ranks.world_size > 1:
            engine.weights = _ReplicatedWeights(model, engine.tensors)
        return engine

    def evaluate_batch(self, model: Any, batch: Any) -> Any:
        """The loss that the `Model` was prepared with, outside Paddle's loop."""
        inputs, labels = _private_fit.split_batch(self.native, batch)
        losses = _private_fit.loss_of(self.native)(*_listed(model(*inputs)), *labels)
        return paddle.add_n(_listed(losses))

    def loss_scale(self) -> float | None:
        scaler = _private_fit.loss_scaler(self.native)
        return float(scaler.state_dict()["scale"].item()) if scaler and scaler.is_enable() else None

    def receive(self, event: str, *arguments: Any) -> None:
        """Every event of the `CallbackList` comes here."""
        with self._ending_on_error():
            if event.endswith(("_batch_begin", "_batch_end")):
                self._on_batch(event, *arguments)
            elif self._call.task != "fit":
                self._on_lone_pass(event, *arguments)
            elif event == "on_train_begin":
                self._begin_fit()
            elif event == "on_epoch_begin":
                self._begin_epoch()
            elif event == "on_epoch_end":
                self._end_epoch()
            elif event == "on_train_end":
                self._end_fit()
            # fit's own evaluation is left out: it has been made at the boundary, if it was due.

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Paddle calls nothing after an exception, so the run is ended on the way out."""
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if self._depth == 1:  # not before all that is inside the run has unwound
                self._is_between_steps = False
                self.bridge.close(error)
            raise
        finally:
            self._depth -= 1

    def _take_over(self) -> None:
        model = self.native
        self._patches.callback(self._leave_reusable)
        self._paddle_pass = self._patches.enter_context(
            patched(model, _private_fit.PASS_METHOD, self._run_pass)
        )

    def _leave_reusable(self) -> None:
        self.native.stop_training = False
        if self._call.task == "fit":
            self.native.network.clear_gradients()  # of a window that an error has cut short
        for metric in _private_fit.metrics_of(self.native):
            metric.reset()

    def _run_pass(self, loader: Any, callbacks: Any, mode: str, *more: Any) -> Any:
        if callbacks is not self._call.callbacks:  # a callback is evaluating by itself
            return self._paddle_pass(loader, callbacks, mode, *more)
        with self._ending_on_error():
            if self._call.task == "fit":
                return self._train() if mode == "train" else self._logs
            limit = _private_fit.take_num_iters(self.native) if mode == "eval" else None
            self.bridge.open(self._call.task)
            result = self._evaluate(loader, limit) if mode == "eval" else self._predict(loader)
            self.bridge.close()
        return result

    def _on_lone_pass(self, event: str, logs: Logs) -> None:
        if event.endswith("_begin"):
            self._take_over()
        self._tell(event, logs)

    def _on_batch(self, event: str, step: int, logs: Logs) -> None:
        if event.startswith("on_train"):
            step += self._skipped_batches
            if event.endswith("_end"):
                logs["step"] = step
        self._tell(event, step, logs)
        # Setting num_iters is how a callback stops Paddle in mid-epoch, but it would tear a window.
        if (left := _private_fit.take_num_iters(self.native)) is not None:
            self._batches_left = left
        if event == "on_train_batch_end":
            self._batches_left -= 1
            if self._batches_left <= 0:
                self.native.stop_training = True

    # Training

    def _begin_fit(self) -> None:
        self._take_over()
        self.native.stop_training = False
        self._tell("on_train_begin", None)  # first, or it would wipe what is restored
        call, limits = self._call, dict[str, int | None]()
        accumulate = whole_number("accumulate_grad_batches", call.accumulate)
        if (batches := _private_fit.take_num_iters(self.native)) is not None:
            length = length_of(call.train_data)
            epochs, rest = divmod(batches, length) if length else (0, batches)
            updates = epochs * -(-(length or 0) // accumulate) + -(-rest // accumulate)
            limits = {"max_iters": min(updates, self._options.max_iters or updates)}
            limits |= {"max_epochs": None} if length else {}  # Paddle then ignores epochs too
        # Paddle's other intervals start at epoch 0, which no `Every` describes.
        every = Every("1 epoch") if call.eval_freq == 1 else None
        self.open_fit(call.train_data, call.val_data, every, accumulate=accumulate, **limits)

    def _begin_epoch(self) -> None:
        # Paddle counts from 0 in every call. Its loop only supplies epochs; the run numbers them.
        self._logs = {}
        if self.bridge.run.begin_epoch():
            self._tell_of_epoch()
            self._skipped_batches = self.bridge.run.finished_iters * self._call.accumulate
            for callback in self._callbacks:
                _private_fit.skip_into_epoch(callback, self._skipped_batches)

    def _train(self) -> Logs:
        model, run, trainer = self.native, self.bridge.run, self.trainer
        waiting: list[Any] = []

        def train_batch(inputs: Any, labels: Any = None, update: bool = True) -> Any:
            with self._showing_gradients() if self.bridge.shows_gradients else nullcontext():
                result = paddle_step(inputs, labels, len(waiting) == 1)
            outputs = _outputs(model, result)
            run.record(outputs)
            if len(waiting) == 1:  # a metric without a value for each batch gives its total
                totals = _totals(model).items()
                trainer.log({f"train/{name}": it for name, it in totals if name not in outputs})
            return result

        def batches() -> Iterator[Any]:
            while True:
                self._is_between_steps = False
                waiting[:] = run.next_iter()
                if not waiting:
                    return
                while waiting:
                    yield waiting[0]
                    del waiting[0]
                self._is_between_steps = True
                self._notice_a_stop()
                run.end_iter()

        with patched(model, "train_batch", train_batch) as paddle_step:
            self._paddle_pass(_Batches(batches()), self._call.callbacks, "train", self._logs)
        return self._logs

    def _showing_gradients(self) -> AbstractContextManager[Any]:
        """Paddle calls `minimize` when the gradients are complete, and clips within it."""
        optimizer, scaler = self.trainer.optimizer, _private_fit.loss_scaler(self.native)
        is_scaled = scaler is not None and scaler.is_enable()

        def minimize(step: Any, *arguments: Any) -> None:
            if is_scaled:
                scaler.unscale_(optimizer)  # it remembers not to do so again
            if not self.bridge.before_update():
                optimizer.clear_grad(set_to_zero=False)  # it passes over those without one
            step(*arguments)

        return wrapped(scaler if is_scaled else optimizer, "minimize", minimize)

    def _end_epoch(self) -> None:
        run, trainer, epoch = self.bridge.run, self.trainer, self.trainer.epoch
        self._is_between_steps = True
        if run.end_epoch(boundary=False):  # not if a stop or a rollback has cut it short
            self._tell("on_epoch_end", epoch, self._logs)
            if self._follows_interval and epoch % self._call.eval_freq == 0:
                trainer.request_eval()
            self._notice_a_stop()
            run.boundary()
        self.native.stop_training = run.is_over

    def _end_fit(self) -> None:
        while not self.bridge.run.is_over:  # a rollback has used up Paddle's epochs
            self._begin_epoch()
            self._train()
            self._end_epoch()
        self._is_between_steps = False
        self.bridge.close()
        self._tell_of_score("on_train_end", self._logs)

    def _tell_of_score(self, event: str, logs: Logs) -> None:
        """What a callback saves then, as `best_model` or `final`, is the model that was scored."""

        def save(write: Any, *arguments: Any, **options: Any) -> Any:
            with self._trainers.as_evaluated():
                return write(*arguments, **options)

        with wrapped(self.native, "save", save):
            self._tell(event, logs)

    # Evaluation and prediction

    def evaluate(self) -> dict[str, float]:
        model, loader = self.native, self._call.val_data
        metrics = _private_fit.metrics_of(model)
        names = ["loss"] * bool(_private_fit.loss_of(model))
        names += [name for metric in metrics for name in _listed(metric.name())]
        self._tell("on_eval_begin", {"steps": length_of(loader), "metrics": names})
        _private_fit.begin_evaluation(model, loader)
        with counting_apart(metrics):
            logs = self._evaluate(loader, None)
        self._tell_of_score("on_eval_end", logs)
        for callback in self._callbacks:
            apply_reduced_rate(callback, self.trainer.optimizer)
        self._notice_a_stop()
        return self._means

    def _evaluate(self, loader: Any, limit: int | None) -> Logs:
        model, run = self.native, self.bridge.run
        totals: dict[str, float] = {}
        name = self._eval_name
        real_samples = _real_samples(loader)

        def eval_batch(inputs: Any, labels: Any = None) -> Any:
            nonlocal real_samples
            result, batch = paddle_step(inputs, labels), self.trainer.batch
            outputs, samples = _outputs(model, result), leading_size(batch)
            if real_samples is not None:
                if 0 < real_samples < samples and "loss" in outputs:
                    real = map_batch(lambda it: it[:real_samples], batch)
                    outputs["loss"] = float(self.evaluate_batch(model.network, real))
                samples, real_samples = min(samples, real_samples), max(0, real_samples - samples)
            run.record(outputs, samples=samples)
            totals.update(_totals(model))
            return result

        run.begin_pass(name=name, data=PerRank(loader), length=limit)
        logs: Logs = {}
        with patched(model, "eval_batch", eval_batch) as paddle_step:
            self._paddle_pass(self._pass_batches(limit), self._call.callbacks, "eval", logs)
        self._means = run.end_pass(totals)
        for key, mean in self._means.items():
            key = key.removeprefix(f"{name}/")
            logs[key] = [mean] if key == "loss" else mean  # Paddle's loss is the last batch's
        return logs

    def _predict(self, loader: Any) -> Any:
        def predict_batch(inputs: Any) -> Any:
            result = paddle_step(inputs)
            self.bridge.run.record(result[0] if len(result) == 1 else result)
            return result

        _private_fit.take_num_iters(self.native)  # what an earlier fit has left would cut it short
        self.bridge.run.begin_pass("predict", data=PerRank(loader))
        with patched(self.native, "predict_batch", predict_batch) as paddle_step:
            result = self._paddle_pass(
                self._pass_batches(None), self._call.callbacks, "predict", {}
            )
        self.bridge.run.end_pass()
        return result

    def _pass_batches(self, limit: int | None) -> Iterator[Any]:
        count = 0
        while count != limit and (window := self.bridge.run.next_iter()):
            yield window[0]
            self.bridge.run.end_iter()
            count += 1


def _real_samples(loader: Any) -> int | None:
    """How many of this rank's samples come before the padding of a distributed sampler."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if type(sampler) is not DistributedBatchSampler or sampler.nranks == 1 or sampler.shuffle:
        return None
    whole, rest = divmod(len(sampler.dataset), sampler.batch_size * sampler.nranks)
    share = -(-rest // sampler.nranks)
    return int(whole * sampler.batch_size + min(max(rest - sampler.local_rank * share, 0), share))
