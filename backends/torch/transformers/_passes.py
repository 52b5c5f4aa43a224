"""transformers' Trainer as a host, with its evaluation and prediction loop and its logs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import transformers

from hookcore import UnsupportedError
from hookcore._data.outputs import host_scalar
from hookcore._data.random_state import RandomState
from hookcore.backends.torch._distributed.sharding import is_sharded
from hookcore.backends.torch._hosts.host import TorchHost
from hookcore.backends.torch.transformers._batches import Examples, labels_in, named_outputs
from hookcore.hosts import Trainers, length_of, restoring_attributes, without_padding, wrapped
from hookcore.tools import leading_size

_MEASURED_BY_US = ("runtime", "_per_second", "model_preparation_time", "total_flos")


def hides_weights(native: Any) -> bool:
    """Raises for a scheme whose ranks hookcore cannot talk to."""
    scheme = native.accelerator.distributed_type.value
    if scheme in ("XLA", "MEGATRON_LM"):
        raise UnsupportedError(f"Hooks cannot run under {scheme}. Use DDP, FSDP or DeepSpeed.")
    is_spread = any(map(is_sharded, native.model.parameters()))
    return bool(is_spread or native.is_fsdp_enabled or native.is_deepspeed_enabled)


def pass_name(prefix: str) -> str:
    """`eval` is our `val`, and `eval_NAME` a set of that name."""
    name = "val" if prefix == "eval" else prefix.removeprefix("eval_")
    return "train_set" if name == "train" else name


def _numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    """Without the times, which would make the histories of two equal runs differ."""
    found = {k: host_scalar(it) for k, it in logs.items() if not k.endswith(_MEASURED_BY_US)}
    return {name: it for name, it in found.items() if it is not None and name != "epoch"}


class TransformersHost(TorchHost):
    name = "transformers"
    padding = -100
    outputs_advice = (
        "Hooks get the labels, the logits that prediction_step gives, and what "
        "compute_loss(return_outputs=True) returns. Override one of those to add to them."
    )

    def __init__(self, native: Any, trainers: Trainers, optimizer: Any = None) -> None:
        super().__init__(
            native,
            trainers,
            native.model,
            optimizer and [optimizer],
            device=next(native.model.parameters()).device,
            is_scheduled=True,
            hides_weights=hides_weights(native),
        )
        sizes = (getattr(native, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
        self.share_samples(math.prod(sizes))
        self._prediction_step = native.prediction_step
        self._wanted = {key for it in self.trainer.hooks for key in it.reads_outputs}
        self._unlogged: tuple[str, dict[str, Any]] | None = None
        """The prefix and the metrics of the pass whose loop is over, until it is ended."""
        self.is_deaf = False
        """Whether what the host logs is passed over."""

    def listen(self) -> None:
        wrappers = {"on_log": self._on_log, "on_evaluate": self._on_evaluate}
        self.wrap(self.native.callback_handler, wrappers)

    def evaluate(self) -> None:
        raise NotImplementedError("Only a run that trains is asked to.")

    def stop(self) -> None:
        self.native.control.should_training_stop = True

    # Logs

    def log(self, values: Mapping[str, Any]) -> None:
        """Past a subclass's `log`, which in TRL would use up the means that it is gathering."""
        native, was_deaf, self.is_deaf = self.native, self.is_deaf, True
        is_due = native.control.should_log
        transformers.Trainer.log(native, {name: float(it) for name, it in values.items()})
        native.control.should_log, self.is_deaf = is_due, was_deaf

    def _on_log(self, on_log: Any, arguments: Any, state: Any, control: Any, logs: Any) -> Any:
        if self.is_deaf or "train_loss" in logs:  # its summary of a whole call of `train`
            pass
        elif self._unlogged and any(it.startswith(f"{self._unlogged[0]}_") for it in logs):
            state.log_history[-1].update(self.end_pass(logs))
        elif self.trainer.task == "fit" and not self.bridge.in_pass:
            named = {
                f"val/{name[5:]}" if name.startswith("eval_") else f"train/{name}": it
                for name, it in _numbers(logs).items()
            }
            self.bridge.after_host_log(named)
        return on_log(arguments, state, control, logs)

    def _on_evaluate(
        self, event: Any, arguments: Any, state: Any, control: Any, *more: Any, **named: Any
    ) -> Any:
        self.end_pass(*more, *named.values())  # on a rank that has not logged
        return event(arguments, state, control, *more, **named)

    # Passes

    def run_pass(self, loop: Callable[[], Any], loader: Any, prefix: str, mode: str) -> Any:
        """The pass stays open until `end_pass`: TRL adds its metrics only when it logs them."""
        native = self.native
        native.model.eval()
        # Before weights are lent to the model, as the host's own call would move them.
        if callable(switch := getattr(native.optimizer, "eval", None)):
            switch()
        self._examples = Examples(native, loader, self.trainer.data_world_size, training=False)
        self.bridge.begin_pass(mode, pass_name(prefix), length_of(loader))
        with wrapped(native, "prediction_step", self._predict):
            output = loop()
        self._unlogged = prefix, output.metrics
        return output

    def end_pass(self, logs: dict[str, Any] | None = None) -> dict[str, float]:
        """Return what hooks have logged in it, which joins the host's metrics and `logs`."""
        if self._unlogged is None:
            return {}
        (prefix, metrics), self._unlogged = self._unlogged, None
        theirs = _numbers({**metrics, **(logs or {})}).items()
        own = {k.removeprefix(f"{prefix}_"): it for k, it in theirs if k.startswith(f"{prefix}_")}
        means = self.bridge.end_pass(own)
        # So that metric_for_best_model can name them.
        ours = {
            f"{prefix}_{name.removeprefix(f'{pass_name(prefix)}/')}": means[name]
            for name in self.bridge.take_unsent(means)
        }
        for values in (metrics, {} if logs is None else logs):
            values.update(ours)
        return ours

    def _predict(self, _: Any, model: Any, inputs: Any, loss_only: bool, **options: Any) -> Any:
        run, trainer = self.bridge.run, self.trainer
        run.begin_iter(inputs)
        inputs = trainer.batch
        size, rows = self._examples.count(inputs), leading_size(inputs)
        result, outputs = self._step_on(model, inputs, loss_only, **options)
        real = size
        if trainer.world_size > 1 and (rest := self._examples.rest()):
            # accelerate fills the ranks' last batches with samples from the start.
            real = min(size, max(0, rest - trainer.data_rank * size))
        outputs = outputs if trainer.mode == "val" else result[1]
        own = without_padding(outputs, size, real) if rows == size else outputs
        self.bridge.end_batch(own, real)
        return (result[0], None, None) if loss_only else result

    def _step_on(self, model: Any, inputs: Any, loss_only: bool, **options: Any) -> Any:
        """What `prediction_step` returns, and the outputs for hooks."""
        computed: dict[str, Any] = {}
        given = labels_in(inputs)  # the step may take them out

        def note(compute: Any, *arguments: Any, **named: Any) -> Any:
            computed.update(named_outputs(result := compute(*arguments, **named), None))
            return result

        # The host alone would neither compute these nor draw for them, as in sampling a text.
        asks_for_more = bool(loss_only and self._wanted - {"labels"})
        apart = RandomState(self.engine.random).forked() if asks_for_more else nullcontext()
        with apart, wrapped(self.native, "compute_loss", note):
            result = self._prediction_step(
                model, inputs, loss_only and not asks_for_more, **options
            )
        named = zip(("loss", "logits", "labels"), result, strict=True)
        returned = {name: it for name, it in named if it is not None}
        outputs = {**given, **returned, **computed}
        return result, outputs | {k: returned[k] for k in ("loss", "labels") if k in returned}

    # A hook's own evaluation

    def evaluate_batch(self, model: Any, batch: Any) -> Any:
        """On a batch as the host's collator makes it, and as the host would."""
        own = dict(batch) if type(batch) is dict else batch
        return self._step_on(model, own, True)[1]

    def leaving_no_trace(self) -> AbstractContextManager[object]:
        return restoring_attributes(self.native)
